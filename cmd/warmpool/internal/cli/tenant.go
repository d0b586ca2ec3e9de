package cli

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/units"
)

type tenantCmd struct {
	Add    tenantAddCmd    `cmd:"" help:"Add a tenant, and print its key, once."`
	Update tenantUpdateCmd `cmd:"" help:"Change a tenant's limits. Running leases are untouched."`
	List   tenantListCmd   `cmd:"" help:"List tenants, their limits and their keys' IDs."`
	Rotate tenantRotateCmd `cmd:"" help:"Print a new key, once, and let the others expire."`
	Revoke tenantRevokeCmd `cmd:"" help:"Refuse a key, and the tokens that it issued, from now on."`
	Usage  tenantUsageCmd  `cmd:"" help:"Sum ended leases by tenant, subject and template."`
	Audit  tenantAuditCmd  `cmd:"" help:"Show the audit log, newest first."`
}

type tenantLimits struct {
	Name       string      `arg:"" help:"The tenant's name."`
	Templates  []string    `name:"template" short:"t" placeholder:"NAME" help:"A template that it may use, or * for all. May be repeated."`
	MaxLeases  *uint32     `placeholder:"N" help:"Leases at once; with 0, a share of each template."`
	Rate       *float64    `placeholder:"N" help:"Acquires a second; 0 is no limit."`
	MaxStorage *units.Size `placeholder:"SIZE" help:"What its stored outputs may take; with 0, a share of the disk."`
	report
}

func (l tenantLimits) storageBytes() *uint64 {
	if l.MaxStorage == nil {
		return nil
	}
	return new(uint64(*l.MaxStorage))
}

type tenantAddCmd struct{ tenantLimits }

func (c *tenantAddCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Operator.CreateTenant(ctx, &api.CreateTenantRequest{
		Name: c.Name, Templates: c.Templates, MaxLeases: *cmp.Or(c.MaxLeases, new(uint32)), Rate: *cmp.Or(c.Rate, new(float64)),
		MaxStorageBytes: *cmp.Or(c.storageBytes(), new(uint64)),
	})
	if err != nil {
		return err
	}
	return c.printValue(con, reply, reply.Key)
}

type tenantUpdateCmd struct{ tenantLimits }

func (c *tenantUpdateCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Operator.UpdateTenant(ctx, &api.UpdateTenantRequest{
		Name: c.Name, Templates: c.Templates, MaxLeases: c.MaxLeases, Rate: c.Rate, MaxStorageBytes: c.storageBytes(),
	})
	if err != nil {
		return err
	}
	return c.printTable(con, reply, tenantTable(reply.Tenant))
}

type tenantListCmd struct{ report }

func (c *tenantListCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Operator.ListTenants(ctx, &api.ListTenantsRequest{})
	if err != nil {
		return err
	}
	return c.printTable(con, reply, tenantTable(reply.Tenants...))
}

func tenantTable(tenants ...*api.Tenant) *table {
	rows := newTable("TENANT", "TEMPLATES", "LEASES", "MAX LEASES", "RATE", "STORAGE", "KEYS")
	for _, t := range tenants {
		var keys []string
		for _, key := range t.Keys {
			if key.ExpiresAt == nil {
				keys = append(keys, key.Id)
			} else if key.ExpiresAt.AsTime().After(time.Now()) {
				keys = append(keys, fmt.Sprintf("%s (until %s)", key.Id, clock(key.ExpiresAt)))
			}
		}
		rows.row(t.Name, cmp.Or(strings.Join(t.Templates, ","), "*"), t.Leases, limit(float64(t.MaxLeases)), limit(t.Rate), storage(t), strings.Join(keys, ", "))
	}
	return rows
}

func storage(t *api.Tenant) string {
	text := humanize.IBytes(t.StorageBytes)
	if t.MaxStorageBytes > 0 {
		text += " of " + humanize.IBytes(t.MaxStorageBytes)
	}
	return text
}

func limit(n float64) string {
	if n == 0 {
		return ""
	}
	return strconv.FormatFloat(n, 'f', -1, 64)
}

type tenantRotateCmd struct {
	Name    string        `arg:"" help:"The tenant's name."`
	Overlap time.Duration `default:"1h" help:"How long the tenant's other keys still work."`
	report
}

func (c *tenantRotateCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Operator.RotateKey(ctx, &api.RotateKeyRequest{Tenant: c.Name, Overlap: c.Overlap.String()})
	if err != nil {
		return err
	}
	return c.printValue(con, reply, reply.Key)
}

type tenantRevokeCmd struct {
	KeyID string `arg:"" name:"key-id" help:"The key's ID, from tenant list."`
	report
}

func (c *tenantRevokeCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Operator.RevokeKey(ctx, &api.RevokeKeyRequest{KeyId: c.KeyID})
	if err != nil {
		return err
	}
	return c.printTable(con, reply, tenantTable(reply.Tenant))
}

type tenantUsageCmd struct {
	Name string `arg:"" optional:"" help:"Only this tenant."`
	From string `placeholder:"YYYY-MM-DD" help:"The first day, in UTC."`
	To   string `placeholder:"YYYY-MM-DD" help:"The last day, in UTC."`
	report
}

func (c *tenantUsageCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Operator.GetUsage(ctx, &api.GetUsageRequest{Tenant: c.Name, From: c.From, To: c.To})
	if err != nil {
		return err
	}
	rows := newTable("TENANT", "SUBJECT", "TEMPLATE", "LEASES", "LEASE-SECONDS")
	for _, u := range reply.Usage {
		rows.row(u.Tenant, u.Subject, u.Template, u.Leases, fmt.Sprintf("%.3f", u.LeaseSeconds))
	}
	return c.printTable(con, reply, rows)
}

type tenantAuditCmd struct {
	Name  string `arg:"" optional:"" help:"Only events about this tenant."`
	Limit int    `default:"100" help:"Show at most this many."`
	report
}

func (c *tenantAuditCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	events, err := gather(con, c.Limit, func(size uint32, token string) ([]*api.AuditEvent, string, error) {
		page, err := client.Operator.ListAudit(ctx, &api.ListAuditRequest{Tenant: c.Name, PageSize: size, PageToken: token})
		return page.GetEvents(), page.GetNextPageToken(), err
	})
	if err != nil {
		return err
	}
	rows := newTable("TIME", "ACTION", "TENANT", "KEY", "LEASE", "DETAIL")
	for _, e := range events {
		rows.row(clock(e.Time), e.Action, e.Tenant, e.KeyId, e.Lease, e.Detail)
	}
	return c.printTable(con, &api.ListAuditResponse{Events: events}, rows)
}

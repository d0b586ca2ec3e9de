package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/units"
)

// leaseArg gives a command its first argument.
type leaseArg struct {
	Lease string `arg:"" help:"The lease's ID."`
}

type renewCmd struct {
	leaseArg
	TTL lifetime `name:"ttl" placeholder:"D" help:"How long from now the lease lasts. By default, its own TTL."`
	report
}

func (c *renewCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Leases.Renew(ctx, &api.RenewRequest{Lease: c.Lease, Ttl: optional(c.TTL)})
	if err != nil {
		return err
	}
	return c.printValue(con, reply.Lease, "expires "+clock(reply.Lease.ExpiresAt))
}

type releaseCmd struct {
	leaseArg
	Wait bool `help:"Wait for the reset, and print the receipt."`
	report
}

func (c *releaseCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Leases.Release(ctx, &api.ReleaseRequest{Lease: c.Lease, Wait: c.Wait})
	con.warn(lostWrites(reply.GetLease()))
	switch {
	case err != nil:
		return err
	case c.Wait:
		return cmp.Or(con.printReceipt(reply.Receipt, c.JSON), lostOutput(reply.Lease))
	case c.JSON:
		return con.printJSON(reply.Lease)
	}
	return nil
}

// lostWrites is an error if the host did not keep all that an ended lease wrote.
func lostWrites(ended *api.Lease) error {
	if ended.GetDisk() != api.DiskWritesLost {
		return nil
	}
	return errors.New("the host lost writes to the lease's disk, so what its commands read back may have been wrong")
}

// lostOutput is an error for the first output that the guest may have had, and that was not kept.
func lostOutput(ended *api.Lease) error {
	for _, output := range ended.Outputs {
		if output.State == api.OutputFailed {
			return fmt.Errorf("the lease has ended, but its output %s was lost: %s", output.Path, output.Error)
		}
	}
	return nil
}

type tokenCmd struct {
	leaseArg
	report
}

func (c *tokenCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	token, err := client.Lease(c.Lease).Token(ctx)
	if err != nil {
		return err
	}
	return c.printValue(con, &api.IssueTokenResponse{Token: token}, token)
}

type leasesCmd struct {
	Lease    string   `arg:"" optional:"" help:"Show this lease's contract, verdicts and outputs instead."`
	All      bool     `short:"a" help:"Include leases that have ended."`
	Template string   `short:"t" placeholder:"NAME" help:"Only this template's."`
	Tenant   string   `placeholder:"NAME" help:"Only this tenant's (for the operator)."`
	Subject  string   `placeholder:"S" help:"Only this subject's."`
	RunID    string   `name:"run-id" placeholder:"ID" help:"Only those with this run ID."`
	Label    []string `sep:"none" placeholder:"K=V" help:"Only those with this label. May be repeated."`
	Limit    int      `default:"1000" help:"List at most this many, newest first."`
	report
}

func (c *leasesCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	if c.Lease != "" {
		return c.showOne(ctx, con, client)
	}
	request := &api.ListLeasesRequest{Template: c.Template, Tenant: c.Tenant, Subject: c.Subject, RunId: c.RunID}
	if !c.All {
		request.State = api.StateActive
	}
	var err error
	if request.Labels, err = pairs("--label", c.Label); err != nil {
		return err
	}
	found, err := gather(con, c.Limit, func(size uint32, token string) ([]*api.Lease, string, error) {
		request.PageSize, request.PageToken = size, token
		page, err := client.Leases.ListLeases(ctx, request)
		return page.GetLeases(), page.GetNextPageToken(), err
	})
	if err != nil {
		return err
	}
	rows := newTable("LEASE", "STATE", "TEMPLATE", "TENANT", "SUBJECT", "ACQUIRED", "ENDS")
	for _, l := range found {
		ends := l.EndReason
		if l.State == api.StateActive {
			ends = "in " + rough(l.ExpiresIn)
		}
		contract := l.GetContract()
		rows.row(l.Id, l.State, contract.GetTemplate(), contract.GetTenant(), contract.GetSubject(), clock(l.AcquiredAt), ends)
	}
	return c.printTable(con, &api.ListLeasesResponse{Leases: found}, rows)
}

func (c *leasesCmd) showOne(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Leases.GetLease(ctx, &api.GetLeaseRequest{Lease: c.Lease})
	if err != nil {
		return err
	}
	l, contract := reply.Lease, reply.Lease.GetContract()
	rows := newTable("lease", l.Id)
	rows.row("state", strings.TrimSpace(l.State+" "+l.EndReason+" "+l.EndDetail))
	rows.row("tenant", contract.GetTenant())
	rows.row("subject", contract.GetSubject())
	rows.row("template", fmt.Sprintf("%s, on %s (%s)", contract.GetTemplate(), contract.GetDriver(), contract.GetBoundary()))
	rows.row("image", contract.GetImageDigest())
	rows.row("acquired", clock(l.AcquiredAt))
	if l.State == api.StateActive {
		rows.row("expires", clock(l.ExpiresAt))
	} else {
		rows.row("ended", clock(l.EndedAt))
		rows.row("disk", cmp.Or(l.Disk, api.DiskUnknown))
	}
	rows.row("retention", contract.GetLifetimes().GetRetention())
	rows.row("egress", allowedHosts(l))
	for _, grant := range contract.GetGrants() {
		rows.row("grant", strings.TrimSpace(fmt.Sprintf("%s (%s) %s", grant.Name, grant.Kind, grant.Host)))
	}
	for _, verdict := range l.Verdicts {
		rows.row("before it", fmt.Sprintf("%-11s  %s  seen by the %s", verdict.Name, verdict.Verdict, verdict.Witness))
	}
	for _, output := range l.Outputs {
		rows.row("output", output.Path+" "+output.State)
	}
	return c.printTable(con, l, rows)
}

// gather reads pages until it has limit items, and says so if there are more.
func gather[T any](con *console, limit int, page func(size uint32, token string) ([]T, string, error)) ([]T, error) {
	const largestPage = 1000
	if limit < 1 {
		return nil, fmt.Errorf("--limit is %d: it must be at least 1", limit)
	}
	var all []T
	for token := ""; ; {
		items, next, err := page(uint32(min(limit-len(all), largestPage)), token)
		if all, token = append(all, items...), next; err != nil || token == "" {
			return all, err
		}
		if len(all) >= limit {
			con.say("these are the newest %d; raise --limit for more", limit)
			return all, nil
		}
	}
}

// pairs reads a repeated K=V flag.
func pairs(flag string, typed []string) (map[string]string, error) {
	values := make(map[string]string, len(typed))
	for _, pair := range typed {
		key, value, ok := strings.Cut(pair, "=")
		if !ok || key == "" {
			return nil, fmt.Errorf("%s %q: write it as KEY=VALUE", flag, pair)
		}
		values[key] = value
	}
	return values, nil
}

// optional spells a flag's duration for the API, where "" asks for the default.
func optional(d lifetime) string {
	if d == 0 {
		return ""
	}
	return time.Duration(d).String()
}

// rough rounds one of the API's durations to seconds.
func rough(exact string) string {
	d, _ := time.ParseDuration(exact)
	return units.Duration(d.Round(time.Second)).String()
}

// clock spells a moment in the user's zone.
func clock(t *timestamppb.Timestamp) string {
	if t == nil {
		return ""
	}
	return t.AsTime().Local().Format(time.DateTime)
}

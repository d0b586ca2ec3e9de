package cli

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/warmpool/warmpool/lease"
)

type egressCmd struct {
	Tighten tightenCmd `cmd:"" help:"Leave only these hosts allowed, and cut open connections."`
}

type tightenCmd struct {
	leaseArg
	Hosts []string `arg:"" optional:"" name:"host" help:"What stays allowed. With none, nothing does."`
	report
}

func (c *tightenCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	l := client.Lease(c.Lease)
	if err := l.TightenEgress(ctx, rulesFor(c.Hosts)...); err != nil {
		return err
	}
	return c.printValue(con, l.Info(), "allowed: "+allowedHosts(l.Info()))
}

// allowedHosts spells the policy that is in force.
func allowedHosts(l *lease.Info) string {
	var hosts, exceptions []string
	if versions := l.GetContract().GetEgress(); len(versions) > 0 {
		for _, rule := range versions[len(versions)-1].Allow {
			if rule.Deny {
				exceptions = append(exceptions, rule.Host)
			} else {
				hosts = append(hosts, rule.Host)
			}
		}
	}
	allowed := strings.Join(slices.Compact(hosts), ", ")
	if hosts != nil && exceptions != nil {
		allowed += ", but not " + strings.Join(exceptions, " or ")
	}
	return cmp.Or(allowed, "nothing")
}

type denialsCmd struct {
	leaseArg
	report
}

func (c *denialsCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Lease(c.Lease).Denials(ctx)
	if err != nil {
		return err
	}
	rows := newTable("TIME", "COUNT", "TARGET", "REASON", "DETAIL")
	var kept uint32
	for _, denial := range reply.Denials {
		kept += denial.Count
		rows.row(clock(denial.Time), denial.Count, denial.Target, denial.Reason, denial.Detail)
	}
	if reply.Total > kept {
		con.say("%d of %d denials were kept", kept, reply.Total)
	}
	return c.printTable(con, reply, rows)
}

type secretCmd struct {
	leaseArg
	Name string `arg:"" help:"The secret's name, as given at acquire."`
	File string `default:"-" placeholder:"FILE" help:"Where the new value is. By default, standard input."`
}

func (c *secretCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	value, err := con.readSecret(c.File)
	if err != nil {
		return err
	}
	return client.Lease(c.Lease).ReplaceSecret(ctx, c.Name, value)
}

// readSecret reads a value without what an editor or echo puts around it.
func (c *console) readSecret(path string) (string, error) {
	text, err := c.readSmall(path)
	text, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	return string(bytes.TrimSpace(text)), err
}

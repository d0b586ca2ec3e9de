package cli

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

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
	var hosts []string
	if versions := l.GetContract().GetEgress(); len(versions) > 0 {
		for _, rule := range versions[len(versions)-1].Allow {
			hosts = append(hosts, rule.Host)
		}
	}
	return cmp.Or(strings.Join(slices.Compact(hosts), ", "), "nothing")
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

type outputsCmd struct {
	leaseArg
	Path string `arg:"" optional:"" help:"Write this declared output to standard output; a folder comes as a tar."`
	report
}

func (c *outputsCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	l := client.Lease(c.Lease)
	info, err := l.Get(ctx)
	if err == nil && info.State == api.StateEnding && c.Path != "" {
		// The receipt comes after the outputs.
		if _, err = l.Receipt(ctx); err == nil {
			info, err = l.Get(ctx)
		}
	}
	if err != nil {
		return err
	}
	rows := newTable("PATH", "STATE", "FORMAT", "BYTES", "DIGEST")
	for n, output := range info.Outputs {
		if c.Path != "" && path.Clean(c.Path) == path.Clean(output.Path) {
			return download(ctx, l, n, output, con.stdout)
		}
		rows.row(output.Path, output.State, output.Format, output.SizeBytes, cmp.Or(output.Digest, output.Error))
	}
	if c.Path != "" {
		return fmt.Errorf("the lease declared no output %q: `warmpool outputs %s` lists them", c.Path, c.Lease)
	}
	return c.printTable(con, &api.Lease{Id: info.Id, State: info.State, Outputs: info.Outputs}, rows)
}

func download(ctx context.Context, l *lease.Lease, n int, output *api.Output, to io.Writer) error {
	content, err := l.OpenOutput(ctx, n)
	if err != nil {
		return err
	}
	defer content.Close()
	sum := sha256.New()
	if _, err := io.Copy(io.MultiWriter(to, sum), content); err != nil {
		return err
	}
	if digest := fmt.Sprintf("sha256:%x", sum.Sum(nil)); digest != output.Digest {
		return fmt.Errorf("%s changed in the store: its digest is %s, and the receipt has %s", output.Path, digest, output.Digest)
	}
	return nil
}

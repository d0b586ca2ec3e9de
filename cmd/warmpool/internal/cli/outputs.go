package cli

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

type outputsCmd struct {
	leaseArg
	Path   string `arg:"" optional:"" help:"Write this declared output to standard output; a folder comes as a tar."`
	Delete bool   `help:"Delete all that is stored of the lease's outputs. Its receipt stays."`
	report
}

func (c *outputsCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	if c.Delete && c.Path != "" {
		return errors.New("--delete deletes all of a lease's outputs: leave the path out")
	}
	if c.Delete {
		if _, err := client.Leases.DeleteOutputs(ctx, &api.DeleteOutputsRequest{Lease: c.Lease}); err != nil {
			return err
		}
	}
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

func download(ctx context.Context, l *lease.Lease, n int, output *api.Output, to *os.File) error {
	content, err := l.OpenOutput(ctx, n)
	if err != nil {
		return err
	}
	defer content.Close()
	sum := sha256.New()
	if err := copyOut(to, io.TeeReader(content, sum)); err != nil {
		return err
	}
	if digest := fmt.Sprintf("sha256:%x", sum.Sum(nil)); digest != output.Digest {
		return fmt.Errorf("%s changed in the store: its digest is %s, and the receipt has %s", output.Path, digest, output.Digest)
	}
	return nil
}

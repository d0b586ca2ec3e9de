package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/backup"
	"github.com/warmpool/warmpool/lease/node"
)

type archiveFlags struct {
	File   string `arg:"" help:"The archive, such as backup.tar.gz."`
	Config string `short:"c" env:"WARMPOOL_CONFIG" placeholder:"FILE" help:"The service's configuration, if that sets store or outputs.to."`
}

func (f *archiveFlags) service() (backup.Service, error) {
	if f.File == "-" {
		return backup.Service{}, errors.New("the archive must be a file, and cannot be a stream: name one")
	}
	c, err := config.Load(f.Config)
	if err != nil {
		return backup.Service{}, err
	}
	dir, err := filepath.Abs(lease.StateDir())
	s := backup.Service{StateDir: dir, Shared: c.Store != ""}
	if !strings.Contains(c.Outputs.To, "://") {
		s.Outputs = cmp.Or(c.Outputs.To, filepath.Join(dir, node.OutputsDir))
	}
	return s, err
}

const recordsAreInRedis = "tenants, leases, receipts, usage and the audit log are in Redis, and NOT in this archive"

type backupCmd struct{ archiveFlags }

func (c *backupCmd) Run(ctx context.Context, con *console) error {
	s, err := c.service()
	if err != nil {
		return err
	}
	report, err := backup.Write(ctx, s, c.File)
	if err != nil {
		return fmt.Errorf("back up to %s: %w", c.File, err)
	}
	if s.Shared {
		con.say("wrote %s, with this node's keys and ID; outputs: %d", report.Path, report.Outputs)
		con.say("%s: back Redis up as well", recordsAreInRedis)
	} else {
		con.say("wrote %s, with the keys, usage and audit log; tenants: %d, leases: %d, outputs: %d", report.Path, report.Tenants, report.Leases, report.Outputs)
	}
	if s.Outputs == "" {
		con.say("outputs are in a bucket, and not in this archive")
	}
	if len(report.Missing) > 0 {
		return fmt.Errorf("stored outputs that the archive lacks: %d, such as %s: if the service keeps them elsewhere, give its configuration with --config",
			len(report.Missing), filepath.Join(s.Outputs, report.Missing[0]))
	}
	return nil
}

type restoreCmd struct{ archiveFlags }

func (c *restoreCmd) Run(ctx context.Context, con *console) error {
	s, err := c.service()
	if err != nil {
		return err
	}
	done, err := backup.Restore(ctx, s, c.File)
	if err != nil {
		return err
	}
	con.say("restored %s as it was at %s", s.StateDir, done.Time.Format(time.RFC3339))
	if done.Outputs > 0 {
		con.say("its outputs, %d in all, are in %s: if the service's outputs.to is another folder, move them there", done.Outputs, s.Outputs)
	}
	if done.Damaged != "" {
		con.say("the damaged records are kept as %s", done.Damaged)
	}
	if done.Shared {
		con.say("%s: start this node once Redis has them, and never beside the node that it replaces", recordsAreInRedis)
		return nil
	}
	con.say("keys that were revoked or rotated since then are valid again: revoke them once the service runs")
	con.say("leases that began since then have no record: the next start ends any that still run, with no receipt")
	return nil
}

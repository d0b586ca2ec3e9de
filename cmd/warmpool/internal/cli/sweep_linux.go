package cli

import (
	"context"
	"time"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/node"
)

type sweepCmd struct{}

func (*sweepCmd) Run(ctx context.Context) error { return node.Sweep(ctx, lease.StateDir()) }

type wardenCmd struct {
	Watch    node.Watch    `arg:""`
	Patience time.Duration `arg:""`
}

func (c *wardenCmd) Run(ctx context.Context, con *console) error {
	return host.RunWarden(ctx, lease.StateDir(), c.Watch, c.Patience, con.stdin, con.stdout)
}

package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

type psCmd struct {
	leaseArg
	All bool `short:"a" help:"Include commands that have ended."`
	report
}

func (c *psCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	processes, err := client.Lease(c.Lease).Processes(ctx, c.All)
	if err != nil {
		return err
	}
	rows := newTable("ID", "PID", "STATE", "STARTED", "COMMAND")
	for _, p := range processes {
		state := "running"
		if p.Exit != nil {
			state = fmt.Sprintf("%s (%d)", p.Exit.Reason, p.Exit.Code)
		}
		rows.row(p.Id, p.Pid, state, clock(p.StartedAt), fmt.Sprintf("%.100s", strings.Join(p.Args, " ")))
	}
	return c.printTable(con, &api.ListProcessesResponse{Processes: processes}, rows)
}

// processArgs give a command its first two arguments.
type processArgs struct {
	leaseArg
	ID string `arg:"" name:"id" help:"The command's ID, as exec --detach and ps print it."`
}

type killCmd struct {
	processArgs
	Signal string `short:"s" default:"KILL" help:"The signal, for the command's process group. KILL reaches all its descendants."`
}

func (c *killCmd) Run(ctx context.Context, client *lease.Client) error {
	return client.Lease(c.Lease).Process(c.ID).Signal(ctx, c.Signal)
}

type attachCmd struct {
	processArgs
	Interactive bool    `short:"i" help:"Pass standard input on."`
	Offset      *uint64 `placeholder:"N" help:"Leave out this many bytes of output. By default, start at the oldest that is retained."`
}

func (*attachCmd) passesStatus() {}

func (c *attachCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	l := client.Lease(c.Lease)
	known, err := l.Processes(ctx, true)
	if err != nil {
		return err
	}
	var described *lease.ProcessInfo
	if i := slices.IndexFunc(known, func(p *lease.ProcessInfo) bool { return p.Id == c.ID }); i >= 0 {
		described = known[i]
	}
	if c.Offset == nil && described.GetOutputStart() > 0 {
		con.say("the first %d bytes of output are no longer retained", described.GetOutputStart())
	}
	process := l.Process(c.ID)
	streams := lease.Streams{Stdout: con.stdout, Stderr: con.stderr, Offset: c.Offset}
	restore := func() {}
	if c.Interactive {
		streams.Stdin = con.stdin
		if described.GetTerminal() {
			_ = process.Resize(ctx, con.terminalSize()) // It fails once the command has ended.
			if restore, err = con.shareTerminal(ctx, process, true); err != nil {
				return err
			}
		}
	}
	exit, err := process.Attach(ctx, streams)
	restore()
	return con.statusOf(exit, err)
}

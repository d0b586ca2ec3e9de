package lease

import (
	"context"
	"io"

	"github.com/warmpool/warmpool/lease/api"
)

// ProcessInfo describes a command.
type ProcessInfo = api.Process

// Process is a handle on one command of a lease.
type Process struct {
	lease *Lease
	id    string
}

// Process names a command by its ID. It sends nothing.
func (l *Lease) Process(id string) *Process { return &Process{l, id} }

// Processes lists the running commands, oldest first; with all, also those that have ended.
func (l *Lease) Processes(ctx context.Context, all bool) ([]*ProcessInfo, error) {
	response, err := call(ctx, l, l.client.work.ListProcesses, &api.ListProcessesRequest{Lease: l.id, All: all})
	return response.GetProcesses(), err
}

// ID names the command within its lease.
func (p *Process) ID() string { return p.id }

// Streams is where Attach connects a command. Each is as in Command.
type Streams struct {
	Stdin          io.Reader
	Stdout, Stderr io.Writer
	// Offset is how many bytes of output, stdout and stderr together, to leave
	// out. Nil starts at the oldest byte that is retained.
	Offset *uint64
}

// Attach streams a command until it ends. When ctx ends the command runs on.
func (p *Process) Attach(ctx context.Context, streams Streams) (Exit, error) {
	f := follower{process: p, streams: streams}
	return conclude(f.follow(ctx))
}

// Wait returns when the command has ended.
func (p *Process) Wait(ctx context.Context) (Exit, error) {
	response, err := call(ctx, p.lease, p.lease.client.work.Wait, &api.WaitRequest{Lease: p.lease.id, Id: p.id})
	return conclude(response.GetProcess().GetExit(), err)
}

// Signal sends a Linux signal, such as "TERM", to the command's process group.
// "KILL" reaches all its descendants.
func (p *Process) Signal(ctx context.Context, signal string) error {
	_, err := call(ctx, p.lease, p.lease.client.work.Signal, &api.SignalRequest{Lease: p.lease.id, Id: p.id, Signal: signal})
	return err
}

// Resize changes the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, size Terminal) error {
	_, err := call(ctx, p.lease, p.lease.client.work.Resize, &api.ResizeRequest{Lease: p.lease.id, Id: p.id, Terminal: size.message()})
	return err
}

// abandon kills a command that nobody is waiting for any more. If that fails, the lease's end will.
func (p *Process) abandon(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), briefly)
	defer cancel()
	_ = p.Signal(ctx, "KILL")
}

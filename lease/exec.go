package lease

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// Terminal is a terminal's size.
type Terminal struct{ Cols, Rows uint16 }

// Command is a program to run in a lease.
type Command struct {
	// Args is the program and its arguments. No shell reads them.
	Args []string
	Env  map[string]string
	// Dir and User default to the template's. User is a name or ID, optionally with ":group".
	Dir, User string
	// Timeout kills the command and all its descendants. Zero is none.
	Timeout time.Duration
	// Terminal runs the command on one, whose output is all Stdout.
	Terminal *Terminal
	// ID makes starting idempotent, and names the command to Lease.Process. Empty is a new random one.
	ID string

	// Stdin is copied to the command until it ends. Nil is no input.
	Stdin io.Reader
	// Stdout and Stderr get the exact bytes; a slow one slows the command. Nil discards.
	Stdout, Stderr io.Writer
}

func (c Command) message() (*api.Command, error) {
	command := &api.Command{
		Id: cmp.Or(c.ID, newID()), Args: c.Args, Env: c.Env, Dir: c.Dir, User: c.User,
		Timeout: spell(c.Timeout), OpenStdin: c.Stdin != nil,
	}
	if c.Terminal != nil {
		command.Terminal = c.Terminal.message()
	}
	return command, checkText(c.Env, slices.Concat(c.Args, []string{c.Dir, c.User, c.ID})...)
}

func (t Terminal) message() *api.Terminal {
	return &api.Terminal{Cols: uint32(t.Cols), Rows: uint32(t.Rows)}
}

// Why a command ended.
const (
	Exited        = api.ExitExited
	Signalled     = api.ExitSignalled
	TimedOut      = api.ExitTimedOut
	OutOfMemory   = api.ExitOutOfMemory
	LeaseEnded    = api.ExitLeaseEnded
	NotFound      = api.ExitNotFound
	NotExecutable = api.ExitNotExecutable
)

// Exit says how a command ended. A command that fails is no error; a lease
// that ends under it gives both the reason LeaseEnded and ErrEnded.
type Exit struct {
	Reason string
	// Code is as a shell gives it, with 124 for TimedOut and 125 for LeaseEnded.
	Code int
	// Signal is a name, such as "SIGKILL".
	Signal string
	// Message explains any reason but Exited.
	Message string
}

// OK reports whether the command exited with status 0.
func (e Exit) OK() bool { return e.Reason == Exited && e.Code == 0 }

func (e Exit) String() string {
	if e.Reason == Exited {
		return fmt.Sprintf("exit status %d", e.Code)
	}
	return e.Message
}

// conclude gives a command's end one form, whoever noticed that the lease was over.
func conclude(exit *api.Exit, err error) (Exit, error) {
	if exit.GetReason() == LeaseEnded {
		err = errorf(api.ReasonLeaseEnded, "%s", exit.GetMessage())
	}
	switch {
	case err == nil:
		return Exit{exit.GetReason(), int(exit.GetCode()), exit.GetSignal(), exit.GetMessage()}, nil
	case ErrEnded.Is(err):
		return Exit{Reason: LeaseEnded, Code: api.CodeLeaseEnded, Message: err.Error()}, err
	default:
		return Exit{}, err
	}
}

// Result is a command's end and its output.
type Result struct {
	Exit           Exit
	Stdout, Stderr string
	// Truncated is set when either was longer than 16 MiB. Exec has no such limit.
	Truncated bool
}

// Run runs a program to its end and returns its output. When ctx ends the program is killed.
func (l *Lease) Run(ctx context.Context, args ...string) (Result, error) {
	var stdout, stderr capped
	exit, err := l.Exec(ctx, Command{Args: args, Stdout: &stdout, Stderr: &stderr})
	return Result{exit, stdout.kept.String(), stderr.kept.String(), stdout.truncated || stderr.truncated}, err
}

// capped keeps the start of an output, whose length is the guest's choice.
type capped struct {
	kept      strings.Builder
	truncated bool
}

func (c *capped) Write(p []byte) (int, error) {
	n, _ := c.kept.Write(p[:min(len(p), api.MaxRunOutput-c.kept.Len())])
	c.truncated = c.truncated || n < len(p)
	return len(p), nil
}

// Exec runs a command to its end, streaming its input and output. A dropped
// connection is taken up where it broke. When ctx ends, or one of the
// command's streams fails, the command is killed.
//
// Exec does not wait for a Read of Stdin that is blocked when the command ends.
func (l *Lease) Exec(ctx context.Context, c Command) (Exit, error) {
	command, err := c.message()
	if err != nil {
		return Exit{}, err
	}
	f := follower{process: l.Process(command.GetId()), start: command, streams: Streams{Stdin: c.Stdin, Stdout: c.Stdout, Stderr: c.Stderr}}
	exit, err := f.follow(ctx)
	if _, refused := err.(*Error); err != nil && !refused { //nolint:errorlint // A stream's own error may wrap one of ours.
		f.process.abandon(ctx)
	}
	return conclude(exit, err)
}

// Start starts a command in the background, where it runs until it or the lease
// ends. Its latest output is kept for Process.Attach, which takes the streams:
// Stdout and Stderr must be nil, and Stdin nil or OpenStdin.
func (l *Lease) Start(ctx context.Context, c Command) (*Process, error) {
	if c.Stdout != nil || c.Stderr != nil || c.Stdin != nil && c.Stdin != OpenStdin {
		return nil, errorf(api.ReasonInvalid, "a background command takes its streams from Attach")
	}
	command, err := c.message()
	if err != nil {
		return nil, err
	}
	response, err := call(ctx, l, l.client.work.Start, &api.StartRequest{Lease: l.id, Command: command})
	if err != nil {
		return nil, err
	}
	if started := response.GetProcess(); started.GetPid() == 0 {
		return nil, &StartError{Exit{Reason: started.GetExit().GetReason(), Code: int(started.GetExit().GetCode()), Message: started.GetExit().GetMessage()}}
	}
	return l.Process(command.GetId()), nil
}

// OpenStdin is the Stdin with which Start keeps a command's input open for Attach.
var OpenStdin io.Reader = &io.LimitedReader{}

// StartError is returned by Start for a program that is missing or cannot be run.
type StartError struct{ Exit Exit }

func (e *StartError) Error() string { return e.Exit.String() }

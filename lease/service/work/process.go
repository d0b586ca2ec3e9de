package work

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// keptArgs is how many bytes of its arguments an ended command keeps.
	keptArgs = 1 << 10
)

// Exit says how a command ended.
type Exit = api.Exit

// Spec is a command to start.
type Spec struct {
	wire.Exec
	// ID makes starting idempotent. Empty is a new one.
	ID string
	// Input is the start of standard input, and all of it unless Exec.Stdin is set.
	Input string
	// Hold pauses the command while its output goes unread, where otherwise the oldest is dropped.
	Hold bool
}

// Process is a command of a lease, running or ended.
type Process struct {
	ID        string
	StartedAt time.Time

	space       *Space
	number      uint64
	fingerprint [sha256.Size]byte
	// spec is guarded by space.mu.
	spec wire.Exec
	// started is closed once guest and stdin are set, or else failure.
	started chan struct{}
	failure error
	guest   *guest.Process
	stdin   stdin
	// label is guarded by stdin.turn.
	label label
	// note, if set, explains the command's end better than the guest can.
	note   string
	output *output
	// charge lasts while the command runs.
	charge *Charge
	done   chan struct{}
}

// Start starts a command, or returns the one that has the same ID and Spec. It
// runs until it or the lease ends, whatever becomes of ctx.
func (s *Space) Start(ctx context.Context, spec Spec) (*Process, error) {
	p, fresh, err := s.reserve(spec)
	if err != nil {
		return nil, err
	}
	if fresh {
		p.launch(spec)
	}
	return p.ready(ctx)
}

// Exec is Start and Follow. A new command has its Reader before it starts, so
// that none of its output is missed, and nothing runs if the Reader is refused.
func (s *Space) Exec(ctx context.Context, spec Spec, offset *uint64, name string) (*Process, *Reader, error) {
	if err := checkReader(name); err != nil {
		return nil, nil, err
	}
	p, fresh, err := s.reserve(spec)
	if err == nil && !fresh {
		p, err = p.ready(ctx)
	}
	if err != nil {
		return nil, nil, err
	}
	// Not with ctx, since a repeat from another caller may be waiting for this start.
	reader, err := p.Follow(s.lease.Context(), offset, name)
	switch {
	case !fresh:
		return p, reader, err
	case err != nil:
		p.fail(err)
		return nil, nil, err
	}
	if p.launch(spec); p.failure != nil {
		reader.Close()
		return nil, nil, p.failure
	}
	return p, reader, nil
}

func (s *Space) reserve(spec Spec) (p *Process, fresh bool, err error) {
	if err := spec.check(); err != nil {
		return nil, false, err
	}
	if spec.ID == "" {
		var id [8]byte
		_, _ = rand.Read(id[:])
		spec.ID = hex.EncodeToString(id[:])
	}
	fingerprint := sha256.Sum256(fmt.Appendf(nil, "%#v %q", spec.Exec, spec.Input))
	s.mu.Lock()
	defer s.mu.Unlock()
	if p = s.processes[spec.ID]; p != nil {
		if p.fingerprint != fingerprint {
			return nil, false, api.Errorf(api.ReasonIdempotencyConflict, "the ID %s belongs to a different command", spec.ID)
		}
		return p, false, nil
	}
	if len(s.processes)-len(s.ended) == account.Commands {
		return nil, false, api.Errorf(api.ReasonLeaseBusy, "the lease already runs %d commands; wait for one or kill it", account.Commands)
	}
	s.started++
	p = &Process{
		ID: spec.ID, StartedAt: time.Now(), space: s, number: s.started, fingerprint: fingerprint, spec: spec.Exec,
		started: make(chan struct{}), done: make(chan struct{}), output: s.outputs.open(spec.Hold), charge: s.Charge(),
	}
	s.processes[p.ID] = p
	return p, true, nil
}

func (p *Process) launch(spec Spec) {
	s, exec := p.space, spec.Exec
	if err := p.charge.Add(s.lease.Context(), spec.cost()); err != nil {
		p.fail(err)
		return
	}
	exec.Stdin = exec.Stdin || spec.Input != ""
	p.label = label{
		ID: p.ID, Fingerprint: p.fingerprint[:], StartedAt: p.StartedAt, Argv: clip(spec.Argv), User: spec.User, Timeout: spec.Timeout,
		TTY: spec.TTY, Stdin: spec.Stdin, Hold: spec.Hold, Input: int64(len(spec.Input)),
	}
	exec.Label = p.label.encode()
	done := s.lease.Busy()
	var err error
	if p.guest, err = s.lease.Guest().Exec(s.lease.Context(), exec); err != nil {
		done()
		p.fail(s.explain(err))
		return
	}
	defer close(p.started)
	p.openStdin(spec)
	if p.guest.PID == 0 {
		p.run(spec.Timeout, done)
	} else {
		go p.run(spec.Timeout, done)
	}
}

// fail takes back a command that was reserved, and has not started.
func (p *Process) fail(err error) {
	defer close(p.started)
	p.failure = err
	p.charge.Close()
	p.output.finish(&Exit{})
	p.space.mu.Lock()
	defer p.space.mu.Unlock()
	delete(p.space.processes, p.ID)
}

func (p *Process) ready(ctx context.Context) (*Process, error) {
	select {
	case <-p.started:
	case <-ctx.Done():
		// A command that did start is not reported as refused.
		if !closed(p.started) {
			return nil, ctx.Err()
		}
	}
	if p.failure != nil {
		return nil, p.failure
	}
	return p, nil
}

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// sink is one of a command's two streams.
type sink struct {
	process *Process
	stderr  bool
}

func (s sink) Write(b []byte) (int, error) {
	return len(b), s.process.output.write(s.process.space.lease.Context(), b, s.stderr)
}

// run ends with the command, or at the latest with the lease.
func (p *Process) run(timeout time.Duration, done func()) {
	if timeout > 0 {
		defer time.AfterFunc(timeout, p.output.drain).Stop()
	}
	exit, err := p.guest.Wait(sink{p, false}, sink{p, true})
	described := p.space.describe(exit, err, timeout)
	described.Message = cmp.Or(p.note, described.GetMessage())
	done()
	p.charge.Close()
	p.space.retire(p, described)
	p.forgetWriters()
}

// retire records a command's end, and forgets the oldest if there is no room to remember one more.
func (s *Space) retire(p *Process, exit *Exit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p.spec.Argv, p.spec.Env, p.spec.Dir = clip(p.spec.Argv), nil, ""
	switch s.ended = append(s.ended, p); {
	case len(s.ended) <= account.LeaseEndedCommands:
	case len(s.ended) <= account.EndedCommands && s.lease.Context().Err() == nil && s.tenant.ended.TryAcquire(1):
		s.borrowed++
	default:
		s.ended[0].output.forget()
		delete(s.processes, s.ended[0].ID)
		s.ended[0], s.ended = nil, s.ended[1:]
	}
	p.output.finish(exit)
	close(p.done)
}

func clip(args []string) (kept []string) {
	left := keptArgs
	for _, arg := range args {
		if len(arg) >= left {
			return append(kept, strings.ToValidUTF8(arg[:max(left, 0)], "")+"…")
		}
		kept, left = append(kept, arg), left-len(arg)-16
	}
	return kept
}

// describe says why a command ended.
func (s *Space) describe(exit wire.Exit, err error, timeout time.Duration) *Exit {
	described := &Exit{Code: int32(exit.Code), Message: exit.Message}
	if exit.Signal != 0 {
		described.Signal = cmp.Or(unix.SignalName(syscall.Signal(exit.Signal)), fmt.Sprint(exit.Signal))
	}
	switch {
	case errors.Is(err, guest.ErrUnresponsive):
		described.Reason, described.Code, described.Message = api.ExitTimedOut, api.CodeTimedOut, err.Error()
	case err != nil || exit.Reason == wire.Stopped:
		described.Reason, described.Code = api.ExitLeaseEnded, api.CodeLeaseEnded
		described.Message = messageOf(s.explain(cmp.Or(err, wire.ErrAborted)))
	case exit.Reason == wire.TimedOut:
		described.Reason, described.Code = api.ExitTimedOut, api.CodeTimedOut
		described.Message = fmt.Sprintf("the command was killed at its timeout of %s", timeout)
	case exit.Reason == wire.OutOfMemory:
		described.Reason, described.Message = api.ExitOutOfMemory, "the command was killed: the lease is out of memory"
	case exit.Reason == wire.Signalled:
		described.Reason, described.Message = api.ExitSignalled, "the command was ended by signal "+described.GetSignal()
	case exit.Reason == wire.NotFound:
		described.Reason = api.ExitNotFound
	case exit.Reason == wire.NotExecutable:
		described.Reason = api.ExitNotExecutable
	default:
		described.Reason = api.ExitExited
	}
	return described
}

// Process finds a command by its ID.
func (s *Space) Process(ctx context.Context, id string) (*Process, error) {
	s.mu.Lock()
	p := s.processes[id]
	s.mu.Unlock()
	if p == nil {
		return nil, api.Errorf(api.ReasonProcessNotFound, "the lease has no command with the ID %.80q", id)
	}
	return p.ready(ctx)
}

// Processes lists the running commands, oldest first; with all, also those that have ended.
func (s *Space) Processes(all bool) []*Process {
	s.mu.Lock()
	found := slices.Collect(maps.Values(s.processes))
	s.mu.Unlock()
	found = slices.DeleteFunc(found, func(p *Process) bool {
		return !closed(p.started) || p.failure != nil || !all && closed(p.done)
	})
	slices.SortFunc(found, func(a, b *Process) int { return cmp.Compare(a.number, b.number) })
	return found
}

// PID is inside the lease, and zero for a command that could not start.
func (p *Process) PID() int { return p.guest.PID }

// Done is closed when the command has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// Spec is how the command was started. Once it has ended, only the start of its arguments is left.
func (p *Process) Spec() wire.Exec {
	p.space.mu.Lock()
	defer p.space.mu.Unlock()
	return p.spec
}

// State returns the bounds of the retained output, and the exit if there is one.
func (p *Process) State() (start, end uint64, exit *Exit) {
	p.output.store.mu.Lock()
	defer p.output.store.mu.Unlock()
	return p.output.start, p.output.end, p.output.exit
}

// Signal sends a signal to the command's process group; SIGKILL reaches all its descendants.
func (p *Process) Signal(ctx context.Context, signal syscall.Signal) error {
	p.output.drain()
	return p.control(ctx, func(ctx context.Context) error { return p.guest.Signal(ctx, signal) })
}

// Resize changes the size of the command's terminal.
func (p *Process) Resize(ctx context.Context, cols, rows uint16) error {
	return p.control(ctx, func(ctx context.Context) error { return p.guest.Resize(ctx, cols, rows) })
}

func (p *Process) control(ctx context.Context, call func(context.Context) error) error {
	if closed(p.done) {
		return p.errEnded()
	}
	ctx, leave := p.space.enter(ctx)
	defer leave()
	if err := call(ctx); !errors.Is(err, syscall.ESRCH) {
		return p.space.explain(err)
	}
	return p.errEnded()
}

func (p *Process) errEnded() error {
	return api.Errorf(api.ReasonProcessEnded, "command %s has ended", p.ID)
}

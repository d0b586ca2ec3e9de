package work

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"strings"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// label is what the guest keeps of a command for a restarted service. It comes back as the guest's word.
type label struct {
	ID          string        `json:"id"`
	Fingerprint []byte        `json:"fingerprint"`
	StartedAt   time.Time     `json:"started_at"`
	Argv        []string      `json:"argv"`
	User        string        `json:"user,omitempty"`
	Timeout     time.Duration `json:"timeout,omitempty"`
	TTY         bool          `json:"tty,omitempty"`
	Stdin       bool          `json:"stdin,omitempty"`
	Hold        bool          `json:"hold,omitempty"`
	// Input is how many bytes of standard input came with the command.
	Input int64 `json:"input,omitempty"`
	// Writer sent all the input that came after Input and Written, which counts each writer's earlier bytes.
	Writer  string            `json:"writer,omitempty"`
	Written map[string]uint64 `json:"written,omitempty"`
}

func (l label) encode() []byte {
	text, _ := json.Marshal(l) //nolint:errchkjson // It holds nothing that can fail.
	return text
}

// announce has the guest's count of input stand for writer from now on. The caller has the turn.
func (p *Process) announce(ctx context.Context, writer string) error {
	if p.label.Writer == writer {
		return nil
	}
	next := p.label
	next.Writer, next.Written = writer, p.stdin.written
	// Not cut short with ctx, which would leave it open which label the guest has.
	err := p.control(context.WithoutCancel(ctx), func(ctx context.Context) error { return p.guest.Relabel(ctx, next.encode()) })
	if err == nil {
		p.label.Writer = strings.Clone(writer)
	}
	return err
}

// Resume takes over the commands of a lease that an earlier service left.
func Resume(live *service.Live) {
	s := SpaceOf(live)
	// A guest that fails here has lost its channel, which ends the lease, or has only its own commands to lose.
	numbers, _ := live.Guest().Commands(live.Context())
	for _, number := range numbers {
		s.resume(number)
	}
}

func (s *Space) resume(number int) {
	ctx := s.lease.Context()
	resumed, state, err := s.lease.Guest().Resume(ctx, number)
	if err != nil {
		return
	}
	var l label
	err = json.Unmarshal(state.Label, &l)
	l.Argv = clip(l.Argv)
	p := &Process{
		ID: l.ID, StartedAt: l.StartedAt, space: s, guest: resumed, label: l, started: make(chan struct{}), done: make(chan struct{}),
		spec: wire.Exec{Argv: l.Argv, User: l.User, TTY: l.TTY, Stdin: l.Stdin, Timeout: l.Timeout}, charge: s.Charge(),
	}
	copy(p.fingerprint[:], l.Fingerprint)
	if errors.Join(err, Spec{Exec: p.spec, ID: l.ID}.check()) != nil || l.ID == "" || !s.enrol(p) {
		go func() { _, _ = resumed.Wait(io.Discard, io.Discard) }()
		return
	}
	defer close(p.started)
	// It runs already, so it is taken over even if the tenant has no room.
	p.charge.Try(commandCost)
	p.output = s.outputs.open(false)
	p.output.change(func() {
		start := uint64(state.Start)
		p.output.start, p.output.end, p.output.delivered = start, start, start
	})
	_ = resumed.Replay(state, sink{p, false}, sink{p, true}) // Wait meets the same failure.
	p.output.change(func() { p.output.hold = l.Hold && !state.Ended })
	p.resumeStdin(state)
	if done := s.lease.Busy(); state.Ended {
		p.run(l.Timeout, done)
	} else {
		go p.run(l.Timeout, done)
	}
}

func (s *Space) enrol(p *Process) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.processes[p.ID] != nil || len(s.processes)-len(s.ended) == account.Commands {
		return false
	}
	s.started++
	p.number, s.processes[p.ID] = s.started, p
	return true
}

func (p *Process) resumeStdin(state wire.Command) {
	l := &p.label
	p.stdin = stdin{turn: make(chan struct{}, 1), open: (l.Stdin || l.TTY) && !state.InputClosed, written: map[string]uint64{}}
	maps.Copy(p.stdin.written, l.Written)
	latest := uint64(max(state.Input-l.Input, 0))
	for _, earlier := range l.Written {
		latest -= min(earlier, latest)
	}
	p.stdin.written[l.Writer] += latest
	l.Written = nil
	switch {
	case state.Ended || state.InputClosed:
	case state.Input < l.Input:
		// The rest is lost, and what came must not pass for the whole.
		p.note = "a restart of the service cut the command's input short, so it was killed"
		p.output.drain()
		_ = p.guest.Signal(p.space.lease.Context(), syscall.SIGKILL)
	case l.Input > 0 && !l.Stdin:
		p.stdin.open = false
		_ = p.guest.CloseStdin()
	}
}

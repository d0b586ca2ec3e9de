package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// timeoutGrace is how long past a command's timeout the host waits for a guest to report it.
const timeoutGrace = 30 * time.Second

// ErrUnresponsive is returned by Wait when the guest did not end a command at its timeout.
var ErrUnresponsive = errors.New("the guest did not stop the command at its timeout")

// Process is a command in the cell.
type Process struct {
	// PID is inside the cell. It is zero for a command that could not start, whose Wait says why.
	PID int

	conn     *Conn
	call     call
	number   int
	unborn   *wire.Exit
	watchdog *time.Timer
	// oomKillsBefore is the count when this connection first knew of the command.
	oomKillsBefore int
	// killed is set once the host has sent SIGKILL.
	killed atomic.Bool
}

// Exec starts a command. Call Wait next. When ctx ends the host stops
// listening, but the command runs on until it is signalled or the cell stops.
func (c *Conn) Exec(ctx context.Context, spec wire.Exec) (*Process, error) {
	oomKills := c.countOOMKills()
	call, err := c.open(ctx, &spec)
	if err != nil {
		return nil, err
	}
	p := &Process{conn: c, call: call, oomKillsBefore: oomKills}
	if spec.Timeout > 0 {
		p.watchdog = time.AfterFunc(spec.Timeout+timeoutGrace, func() { call.Abort(ErrUnresponsive) })
	}
	frame, err := call.Recv()
	if err == nil && frame.Tag == wire.TagExit {
		p.unborn = new(wire.Exit)
		err = call.Decode(frame, p.unborn)
	} else if err == nil {
		var started wire.Started
		err = call.Decode(frame, &started)
		p.number, p.PID = started.Exec, started.PID
	}
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *Process) close() {
	if p.watchdog != nil {
		p.watchdog.Stop()
	}
	p.call.close()
}

// Wait copies output until the command ends. A writer that blocks holds the command back.
func (p *Process) Wait(stdout, stderr io.Writer) (wire.Exit, error) {
	defer p.close()
	if p.unborn != nil {
		return p.explain(*p.unborn), nil
	}
	for {
		frame, err := p.call.Recv()
		if errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
		if err != nil {
			return wire.Exit{}, err
		}
		switch frame.Tag {
		case wire.TagData:
			_, err = stdout.Write(frame.Payload)
		case wire.TagStderr:
			_, err = stderr.Write(frame.Payload)
		default:
			var exit wire.Exit
			err = p.call.Decode(frame, &exit)
			return p.explain(exit), err
		}
		if err != nil {
			return wire.Exit{}, err
		}
	}
}

// explain adds what only the host knows.
func (p *Process) explain(exit wire.Exit) wire.Exit {
	exit.Message = wire.Printable(exit.Message)
	if !p.killed.Load() && p.oomKillsBefore != unknownCount {
		p.conn.oom.Explain(&exit, p.oomKillsBefore, p.conn.countOOMKills)
	}
	return exit
}

const unknownCount = -1

// countOOMKills is unknownCount where the guest enforces the memory cap, or the count cannot be read.
func (c *Conn) countOOMKills() int {
	if c.oomKills == nil {
		return unknownCount
	}
	kills, err := c.oomKills()
	if err != nil {
		return unknownCount
	}
	return kills
}

// Write sends standard input, waiting while the command is not reading.
func (p *Process) Write(b []byte) (int, error) { return p.call.Write(b) }

// CloseStdin ends standard input. Call it at most once.
func (p *Process) CloseStdin() error { return p.call.CloseWrite() }

// Signal sends a Linux signal to the command's process group; SIGKILL reaches
// all its descendants. It fails with syscall.ESRCH once the command has ended.
func (p *Process) Signal(ctx context.Context, signal syscall.Signal) error {
	if signal == syscall.SIGKILL {
		p.killed.Store(true)
	}
	return p.conn.tell(ctx, &wire.Signal{Exec: p.number, Signal: int(signal)})
}

// Resize changes the command's terminal.
func (p *Process) Resize(ctx context.Context, cols, rows uint16) error {
	return p.conn.tell(ctx, &wire.Resize{Exec: p.number, Cols: cols, Rows: rows})
}

// Run is Exec and Wait, for a command without input.
func (c *Conn) Run(ctx context.Context, spec wire.Exec, stdout, stderr io.Writer) (wire.Exit, error) {
	p, err := c.Exec(ctx, spec)
	if err != nil {
		return wire.Exit{}, fmt.Errorf("start command: %w", err)
	}
	return p.Wait(stdout, stderr)
}

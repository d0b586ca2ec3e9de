package work

import (
	"context"
	"strings"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	// maxWriters bounds the names under which one command's input is counted.
	maxWriters = 1024
	// keptWriters is the most whose counts outlast the command, for a repeat of the last write.
	keptWriters = 4
)

// stdin is the state of a command's standard input.
type stdin struct {
	// turn is a lock that can be waited for with a context. It guards the rest.
	turn    chan struct{}
	open    bool
	written map[string]uint64
	// forgotten is set once written has been dropped.
	forgotten bool
}

// Input is a piece of standard input.
type Input struct {
	Data []byte
	// Close ends the input after Data.
	Close bool
	// Offset, if set, is how many bytes Writer has sent before; those of Data
	// that the command already has are left out.
	Offset *uint64
	Writer string
}

func (p *Process) openStdin(spec Spec) {
	p.stdin = stdin{turn: make(chan struct{}, 1), open: spec.Stdin || spec.TTY}
	if spec.Input == "" {
		return
	}
	p.stdin.turn <- struct{}{}
	go func() {
		defer func() { <-p.stdin.turn }()
		// A write fails only when the command has ended, which it may do without reading.
		if _, err := p.guest.Write([]byte(spec.Input)); err == nil && !spec.Stdin {
			p.stdin.open = false
			_ = p.guest.CloseStdin()
		}
	}()
}

// forgetWriters is for a command that has ended, where no write waits any more.
func (p *Process) forgetWriters() {
	in := &p.stdin
	in.turn <- struct{}{}
	defer func() { <-in.turn }()
	if len(in.written) > keptWriters {
		in.written, in.forgotten = nil, true
	}
}

// WriteStdin returns when the guest has taken the input, which waits while the command is not reading.
func (p *Process) WriteStdin(ctx context.Context, input Input) error {
	in := &p.stdin
	select {
	case in.turn <- struct{}{}:
		defer func() { <-in.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if in.forgotten {
		return p.errEnded()
	}
	written, known := in.written[input.Writer]
	if len(input.Writer) > maxName || !known && len(in.written) == maxWriters {
		return api.Errorf(api.ReasonTooLarge, "a command takes input from %d writers, with names of up to %d bytes", maxWriters, maxName)
	}
	data := input.Data
	if input.Offset != nil {
		if *input.Offset > written {
			return api.Errorf(api.ReasonInvalid, "command %s has %d bytes from this writer, so offset %d would leave a gap; a restart of the service may have lost the rest", p.ID, written, *input.Offset)
		}
		data = data[min(written-*input.Offset, uint64(len(data))):]
	}
	switch {
	case len(data) == 0 && (!input.Close || !in.open):
		return nil
	case closed(p.done):
		return p.errEnded()
	case !in.open:
		return api.Errorf(api.ReasonStdinClosed, "the standard input of command %s is closed", p.ID)
	}
	if !known {
		if err := p.charge.Add(ctx, recordCost); err != nil {
			return err
		}
	}
	if err := p.announce(ctx, input.Writer); err != nil {
		return err
	}
	n, err := p.guest.Write(data)
	if in.written == nil {
		in.written = map[string]uint64{}
	}
	// A name from a URL would keep all of that.
	in.written[strings.Clone(input.Writer)] = written + uint64(n)
	if err == nil && input.Close {
		in.open, err = false, p.guest.CloseStdin()
	}
	if err != nil {
		return p.errEnded()
	}
	return nil
}

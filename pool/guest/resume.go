package guest

import (
	"context"
	"fmt"
	"io"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Commands gives the numbers of the labelled commands: those that have ended, oldest first, then those that run.
func (c *Conn) Commands(ctx context.Context) (numbers []int, err error) {
	call, err := c.open(ctx, &wire.Commands{})
	if err != nil {
		return nil, err
	}
	defer call.close()
	for len(numbers) <= wire.MaxRemembered+wire.MaxStreams {
		frame, err := call.Recv()
		if err != nil || frame.Tag == wire.TagDone {
			return numbers, err
		}
		var command wire.Command
		if err := call.Decode(frame, &command); err != nil {
			return nil, err
		}
		numbers = append(numbers, command.Exec)
	}
	return nil, fmt.Errorf("%w: more commands than can have run", wire.ErrProtocol)
}

// Resume takes over a labelled command that an earlier connection started. Call Replay, and then Wait.
func (c *Conn) Resume(ctx context.Context, number int) (*Process, wire.Command, error) {
	var state wire.Command
	call, err := c.open(ctx, &wire.Resume{Exec: number})
	if err != nil {
		return nil, state, err
	}
	if err := call.expect(&state); err != nil {
		call.close()
		return nil, state, err
	}
	return &Process{PID: state.PID, conn: c, call: call, number: number, oomKillsBefore: c.countOOMKills()}, state, nil
}

// Replay copies the output that a resumed command had already sent, as far as the guest kept it.
func (p *Process) Replay(state wire.Command, stdout, stderr io.Writer) error {
	for left := state.End - state.Start; left > 0; {
		frame, err := p.call.Recv()
		if err != nil {
			return err
		}
		to := stdout
		if frame.Tag == wire.TagStderr {
			to = stderr
		}
		if _, err := to.Write(frame.Payload); err != nil {
			return err
		}
		left -= int64(max(len(frame.Payload), 1))
	}
	return nil
}

// Relabel replaces what a later connection will be told of the command.
func (p *Process) Relabel(ctx context.Context, label []byte) error {
	return p.conn.tell(ctx, &wire.Relabel{Exec: p.number, Label: label})
}

package cli

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/term"

	"github.com/warmpool/warmpool/lease"
)

// terminalSize is zero, which asks for the default, when the output is no terminal.
func (c *console) terminalSize() lease.Terminal {
	cols, rows, _ := term.GetSize(int(c.stdout.Fd()))
	return lease.Terminal{Cols: uint16(max(cols, 0)), Rows: uint16(max(rows, 0))}
}

// shareTerminal keeps a command's terminal the size of ours and, with keys,
// lets it have every key that is pressed, until restore is called.
func (c *console) shareTerminal(ctx context.Context, process *lease.Process, keys bool) (restore func(), err error) {
	var cooked *term.State
	input := int(c.stdin.Fd())
	if keys && term.IsTerminal(input) {
		if cooked, err = term.MakeRaw(input); err != nil {
			return nil, err
		}
	}
	resized := make(chan os.Signal, 1)
	signal.Notify(resized, syscall.SIGWINCH)
	go func() {
		for range resized {
			_ = process.Resize(ctx, c.terminalSize()) // It fails once the command has ended.
		}
	}()
	return func() {
		signal.Stop(resized)
		close(resized)
		if cooked != nil {
			_ = term.Restore(input, cooked)
		}
	}, nil
}

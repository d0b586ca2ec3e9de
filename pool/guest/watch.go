package guest

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Watch gives visit wire.Watching, and then each change in a folder or, with recursive,
// below it. It returns nil once the folder itself is removed or renamed, and fails
// rather than miss a change.
func (f Files) Watch(ctx context.Context, path string, recursive bool, visit func(wire.Change) error) error {
	call, err := f.conn.open(ctx, f.request(wire.FileOp{Verb: wire.Watch, Path: path, Recursive: recursive}))
	if err != nil {
		return err
	}
	defer call.close()
	for first := true; ; first = false {
		var change wire.Change
		if err := call.Expect(&change); errors.Is(err, io.EOF) && !first {
			return nil
		} else if err != nil {
			return err
		}
		if !isLocal(change.Name) || first != (change.Kind == wire.Watching) {
			return fmt.Errorf("%w: the guest reported change %d to %q", wire.ErrProtocol, change.Kind, wire.Printable(change.Name))
		}
		if err := visit(change); err != nil {
			return err
		}
	}
}

// Usage measures the cell.
func (c *Conn) Usage(ctx context.Context) (*wire.Usage, error) {
	var usage wire.Usage
	return &usage, c.ask(ctx, &wire.Measure{}, &usage)
}

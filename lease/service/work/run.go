package work

import (
	"context"
	"time"
)

// Result is a command's end and the start of its output.
type Result struct {
	ID             string
	Exit           *Exit
	Stdout, Stderr []byte
	Truncated      bool
}

// Run runs a command to its end, and keeps up to limit bytes of each of its two
// streams, as far as charge has room. If ctx ends first the command runs on, and a repeat waits for it.
func (s *Space) Run(ctx context.Context, spec Spec, limit int, charge *Charge) (*Result, error) {
	p, reader, err := s.Exec(ctx, spec, nil, "")
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	result := &Result{ID: p.ID, Truncated: reader.offset > 0}
	for result.Exit == nil {
		chunk, err := reader.Next(ctx, time.Hour)
		if err != nil {
			return nil, err
		}
		kept := &result.Stdout
		if chunk.Stderr {
			kept = &result.Stderr
		}
		n := max(0, min(len(chunk.Data), limit-len(*kept)))
		if size := len(*kept) + n; size > cap(*kept) {
			size = min(max(size, 2*cap(*kept)), limit)
			if charge.Add(ctx, size-cap(*kept)) == nil {
				*kept = append(make([]byte, 0, size), *kept...)
			} else {
				// What is kept stays a prefix, even if room comes free again.
				n, limit = 0, 0
			}
		}
		if n < len(chunk.Data) {
			result.Truncated = true
		}
		*kept, result.Exit = append(*kept, chunk.Data[:n]...), chunk.Exit
	}
	return result, nil
}

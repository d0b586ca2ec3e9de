package work

import (
	"context"
	"time"
)

// MaxBuffered bounds what all of a lease's Runs in progress have collected. Past it, they truncate.
const MaxBuffered = 64 << 20

// Result is a command's end and the start of its output.
type Result struct {
	ID             string
	Exit           *Exit
	Stdout, Stderr []byte
	Truncated      bool
}

// Run runs a command to its end, and keeps up to limit bytes of each of its two
// streams. If ctx ends first the command runs on, and a repeat waits for it.
func (s *Space) Run(ctx context.Context, spec Spec, limit int) (*Result, error) {
	spec.Hold, spec.Attended = true, true
	p, err := s.Start(ctx, spec)
	if err != nil {
		return nil, err
	}
	reader, err := p.Follow(nil, "")
	p.LetGo()
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	result := &Result{ID: p.ID, Truncated: reader.offset > 0}
	defer func() { s.buffered.Add(-int64(len(result.Stdout) + len(result.Stderr))) }()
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
		if s.buffered.Add(int64(n)) > MaxBuffered {
			s.buffered.Add(-int64(n))
			// What is kept stays a prefix, even if room comes free again.
			n, limit = 0, 0
		}
		if n < len(chunk.Data) {
			result.Truncated = true
		}
		*kept, result.Exit = append(*kept, chunk.Data[:n]...), chunk.Exit
	}
	return result, nil
}

// Package progress tells of long work at a steady rate: a line when a step begins, and one whenever
// there has been none for a while.
package progress

import (
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
)

// The longest silence: the first in work that has taken under a minute, and then the second.
const (
	earlyInterval = 10 * time.Second
	lateInterval  = 30 * time.Second
)

// Reporter writes whole lines. It is safe for concurrent use, and is passed down as an io.Writer.
type Reporter struct {
	out io.Writer

	mu             sync.Mutex
	prefix, step   string
	done, total    int64
	began, spokeAt time.Time
}

// To returns out if it is a Reporter, and otherwise one that writes to it only when told to. out may be nil.
func To(out io.Writer) *Reporter {
	if r, ok := out.(*Reporter); ok {
		return r
	}
	if out == nil {
		out = io.Discard
	}
	return &Reporter{out: out}
}

// Start is To, with the current step repeated after each silence until stop, which must be called.
func Start(out io.Writer) (r *Reporter, stop func()) {
	if r, ok := out.(*Reporter); ok {
		return r, func() {}
	}
	r = To(out)
	r.began, r.spokeAt = time.Now(), time.Now()
	stopped := make(chan struct{})
	var repeating sync.WaitGroup
	repeating.Go(func() {
		for {
			select {
			case <-stopped:
				return
			case <-time.After(r.repeatIfDue()):
			}
		}
	})
	return r, func() {
		close(stopped)
		repeating.Wait()
	}
}

// repeatIfDue returns how long the silence may still last.
func (r *Reporter) repeatIfDue() time.Duration {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.silenceLeft() <= 0 {
		var count string
		if r.total > 0 {
			count = fmt.Sprintf(": %s of %s", size(r.done), size(r.total))
		} else if r.done > 0 {
			count = ": " + size(r.done)
		}
		r.print(fmt.Sprintf("%s%s (%s so far)", r.step, count, time.Since(r.began).Round(time.Second)))
	}
	return r.silenceLeft()
}

func (r *Reporter) silenceLeft() time.Duration {
	if r.spokeAt.Sub(r.began) < time.Minute {
		return earlyInterval - time.Since(r.spokeAt)
	}
	return lateInterval - time.Since(r.spokeAt)
}

func (r *Reporter) print(line string) {
	_, _ = io.WriteString(r.out, r.prefix+line+"\n")
	r.spokeAt = time.Now()
}

func size(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

// SetPrefix sets what every line starts with.
func (r *Reporter) SetPrefix(prefix string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.prefix = prefix
}

// Begin announces a step of total bytes, which is 0 when unknown.
func (r *Reporter) Begin(step string, total int64) {
	r.BeginQuietly(step, total)
	if total > 0 {
		step += " (" + size(total) + ")"
	}
	r.Say("%s", step)
}

// BeginQuietly is Begin for a step that is worth a line only if it lasts.
func (r *Reporter) BeginQuietly(step string, total int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.step, r.done, r.total = step, 0, total
}

// Describe changes the words for the current step, and keeps its count.
func (r *Reporter) Describe(step string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.step = step
}

// Add counts bytes of the current step as done.
func (r *Reporter) Add(n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.done += int64(n)
}

// Say writes one line, which is no step.
func (r *Reporter) Say(format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.print(fmt.Sprintf(format, args...))
}

// Write says each line of text.
func (r *Reporter) Write(text []byte) (int, error) {
	for line := range strings.Lines(string(text)) {
		r.Say("%s", strings.TrimSuffix(line, "\n"))
	}
	return len(text), nil
}

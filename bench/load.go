// Package bench measures leases beside the ways of doing without a pool. Load
// is open-loop: arrivals follow a schedule whatever the system does, and each
// latency is counted from the intended start, so a stall shows in all it delays.
package bench

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/bench/arrivals"
)

// Lap is one arrival's stopwatch.
type Lap struct {
	// Number counts arrivals from zero. Hold is how long to keep what was acquired.
	Number int
	Hold   time.Duration

	intended              time.Time
	acquire, firstCommand time.Duration
}

// Acquired marks the moment when there is something to run a command in.
func (l *Lap) Acquired() { l.acquire = time.Since(l.intended) }

// Ran marks the moment when the first command's result is in hand.
func (l *Lap) Ran() { l.firstCommand = time.Since(l.intended) }

// Cycle is one use of a sandbox, its clean-up included.
type Cycle func(context.Context, *Lap) error

// Result is one system under one load.
type Result struct {
	Name string `json:"name"`
	// Rate is the offered load in arrivals a second, or zero for one at a time.
	Rate         float64 `json:"rate"`
	Arrivals     int     `json:"arrivals"`
	Errors       int     `json:"errors"`
	FirstError   string  `json:"first_error,omitempty"`
	Acquire      Latency `json:"acquire"`
	FirstCommand Latency `json:"first_command"`
	// Seconds runs from the first arrival until the last cycle has cleaned up.
	Seconds float64 `json:"seconds"`
}

// Latency is a distribution, in milliseconds.
type Latency struct {
	P50 float64 `json:"p50_ms"`
	P95 float64 `json:"p95_ms"`
	P99 float64 `json:"p99_ms"`
	Max float64 `json:"max_ms"`
	// Samples is sorted.
	Samples []float64 `json:"-"`
}

// SamplesForP99 is how many samples a p99 needs to mean something.
const SamplesForP99 = 1000

// Summarise takes nearest-rank percentiles of durations in milliseconds.
func Summarise(samples []float64) Latency {
	if len(samples) == 0 {
		return Latency{}
	}
	slices.Sort(samples)
	rank := func(p float64) float64 { return samples[int(math.Ceil(p*float64(len(samples))))-1] }
	return Latency{P50: rank(0.5), P95: rank(0.95), P99: rank(0.99), Max: rank(1), Samples: samples}
}

// Milliseconds is the unit of a Latency.
func Milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

// Within reports whether every arrival was served, and the latency's p95 is inside the budget.
func (r Result) Within(budget time.Duration, latency Latency) bool {
	return r.Errors == 0 && len(latency.Samples) > 0 && latency.P95 <= Milliseconds(budget)
}

// Poisson is a schedule of count independent arrivals, the same for the same seed.
func Poisson(rate float64, count int, hold time.Duration, seed uint64) []arrivals.Arrival {
	length := time.Duration(float64(2*count+50) / rate * float64(time.Second))
	schedule := arrivals.Load{Shape: arrivals.Steady(rate), Length: length, Hold: hold}.Generate(seed)
	return schedule[:min(count, len(schedule))]
}

// Run plays a schedule, and returns when every cycle has ended.
func Run(ctx context.Context, name string, schedule []arrivals.Arrival, cycle Cycle) Result {
	// Go's timers can be a millisecond late, which is a whole warm acquire. So
	// each arrival is started early, and sleeps the rest in the kernel.
	const lead = 3 * time.Millisecond
	var running sync.WaitGroup
	var laps tally
	start := time.Now().Add(lead)
	for number, arrival := range schedule {
		lap := &Lap{Number: number, Hold: arrival.Hold, intended: start.Add(arrival.At)}
		if Sleep(ctx, time.Until(lap.intended)-lead) != nil {
			break
		}
		running.Go(func() {
			for left := time.Until(lap.intended); left > 0; left = time.Until(lap.intended) {
				rest := unix.NsecToTimespec(left.Nanoseconds())
				_ = unix.Nanosleep(&rest, nil)
			}
			laps.add(lap, cycle(ctx, lap))
		})
	}
	running.Wait()
	result := laps.result(name, start)
	if n := len(schedule); n > 0 && schedule[n-1].At > 0 {
		result.Rate = float64(n) / schedule[n-1].At.Seconds()
	}
	return result
}

// Repeat runs count cycles back to back in each of several workers. With one
// worker it gives a system's latency at its best; with more, its capacity.
func Repeat(ctx context.Context, name string, workers, count int, cycle Cycle) Result {
	var running sync.WaitGroup
	var laps tally
	start := time.Now()
	for worker := range workers {
		running.Go(func() {
			for i := 0; i < count && ctx.Err() == nil; i++ {
				lap := &Lap{Number: i*workers + worker, intended: time.Now()}
				laps.add(lap, cycle(ctx, lap))
			}
		})
	}
	running.Wait()
	return laps.result(name, start)
}

// Throughput is the cycles that succeeded, a second.
func (r Result) Throughput() float64 { return float64(r.Arrivals-r.Errors) / r.Seconds }

// Sleep waits for d, or for ctx to end.
func Sleep(ctx context.Context, d time.Duration) error {
	if d <= 0 {
		return ctx.Err()
	}
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

type tally struct {
	mu                    sync.Mutex
	sum                   Result
	acquire, firstCommand []float64
}

func (t *tally) add(lap *Lap, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sum.Arrivals++; err != nil {
		if t.sum.Errors++; t.sum.FirstError == "" {
			t.sum.FirstError = err.Error()
		}
		return
	}
	if lap.acquire > 0 {
		t.acquire = append(t.acquire, Milliseconds(lap.acquire))
	}
	if lap.firstCommand > 0 {
		t.firstCommand = append(t.firstCommand, Milliseconds(lap.firstCommand))
	}
}

func (t *tally) result(name string, start time.Time) Result {
	r := t.sum
	r.Name, r.Seconds = name, time.Since(start).Seconds()
	r.Acquire, r.FirstCommand = Summarise(t.acquire), Summarise(t.firstCommand)
	return r
}

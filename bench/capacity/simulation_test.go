package capacity

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warmpool/warmpool/bench/arrivals"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/sizing"
)

// What the modelled host spends. A restore with its proofs takes about 200 ms alone, and longer when cores are shared.
const (
	restoreCPU   = 170 * time.Millisecond
	restoreSleep = 30 * time.Millisecond
	destroyCPU   = 5 * time.Millisecond
	commandCPU   = 25 * time.Millisecond
	jitter       = 0.2
	quantum      = 20 * time.Millisecond

	budget   = pool.DefaultBudget
	patience = 30 * time.Second
)

// host shares its cores evenly among all that run. It is the ladder, and each of its instances.
type host struct {
	cores int

	mu                sync.Mutex
	random            *rand.Rand
	running, restores int
}

func (h *host) compute(mean time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	left := time.Duration(float64(mean) * math.Exp(jitter*h.random.NormFloat64()-jitter*jitter/2))
	h.running++
	for left > 0 {
		slice, slowdown := min(left, quantum), max(1, float64(h.running)/float64(h.cores))
		h.mu.Unlock()
		time.Sleep(time.Duration(float64(slice) * slowdown))
		h.mu.Lock()
		left -= slice
	}
	h.running--
}

func (h *host) Info() pool.LadderInfo      { return pool.LadderInfo{CPUs: 1} }
func (h *host) Close() error               { return nil }
func (h *host) Alive() bool                { return true }
func (h *host) Park(context.Context) error { return nil }

func (h *host) Start(ctx context.Context, job pool.Job) (*host, error) { return h, h.Restore(ctx, job) }

func (h *host) Restore(_ context.Context, job pool.Job) error {
	if err := job.Admit(); err != nil {
		return err
	}
	time.Sleep(restoreSleep)
	h.compute(restoreCPU)
	job.Proving(pool.Incarnation{})
	h.mu.Lock()
	defer h.mu.Unlock()
	h.restores++
	return nil
}

func (h *host) Destroy(context.Context) error {
	h.compute(destroyCPU)
	return nil
}

func (h *host) reset(ctx context.Context, job pool.Job) (bool, error) {
	h.compute(destroyCPU)
	return false, h.Restore(ctx, job)
}

// scenario is a load on a host.
type scenario struct {
	arrivals.Load
	cores int
	seed  uint64
}

// result is what one replay measured.
type result struct {
	leases      int
	p95         time.Duration
	idleSeconds float64
	// restores per lease is 1 for a pool that never changes size.
	restores float64
	// turns is how often a minute the target, read once a second, began to rise again after falling.
	turns float64
}

func (r result) holdsBudget() bool { return r.p95 <= budget }

// replay runs the scenario against a pool with these bounds.
func (s scenario) replay(t *testing.T, warmMin, warmMax int) (r result) {
	t.Helper()
	load := s.Generate(s.seed)
	synctest.Test(t, func(t *testing.T) {
		h := &host{cores: s.cores, random: rand.New(rand.NewPCG(s.seed, 1))}
		p, err := pool.New[*host](pool.Config{Host: sizing.Host{CPUs: s.cores, Memory: 1 << 40}})
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = p.Close() }()
		if err := p.Set(pool.Template{Name: s.Name, WarmMin: warmMin, WarmMax: warmMax}, h); err != nil {
			t.Fatal(err)
		}
		<-p.Ready()
		idleBefore, began := p.Status().Templates[0].IdleSeconds, time.Now()
		waits := make([]time.Duration, len(load))
		var leases sync.WaitGroup
		leases.Go(func() { r.turns = countTurns(p, s.Length) })
		for i, arrival := range load {
			time.Sleep(time.Until(began.Add(arrival.At)))
			leases.Go(func() {
				claim, err := p.Acquire(t.Context(), pool.Request{Template: s.Name, Wait: patience})
				waits[i] = time.Since(began) - arrival.At
				if err != nil {
					return
				}
				end := time.Now().Add(arrival.Hold)
				h.compute(commandCPU)
				time.Sleep(time.Until(end))
				if err := claim.Release(t.Context(), h.reset); err != nil {
					t.Error(err)
				}
			})
		}
		time.Sleep(time.Until(began.Add(s.Length)))
		r.idleSeconds = p.Status().Templates[0].IdleSeconds - idleBefore
		leases.Wait()
		_ = p.Close()
		slices.Sort(waits)
		r.leases, r.p95, r.restores = len(load), waits[len(waits)*95/100], float64(h.restores-warmMin)/float64(len(load))
	})
	return r
}

func countTurns(p *pool.Pool[*host], length time.Duration) float64 {
	last, fell, turns := 0, false, 0
	for range length / time.Second {
		time.Sleep(time.Second)
		target := p.Status().Templates[0].Target
		if target > last && fell {
			turns++
		}
		if target != last {
			last, fell = target, target < last
		}
	}
	return float64(turns) / length.Minutes()
}

// adaptive lets the pool size itself, with bounds that do not bind.
func (s scenario) adaptive(t *testing.T) result { t.Helper(); return s.replay(t, 0, 1000) }

// smallestFixed finds, with hindsight, the fewest instances that hold the budget as warm.min and warm.max.
func (s scenario) smallestFixed(t *testing.T) (size int, r result) {
	t.Helper()
	fails, holds := 0, 8
	for r = s.replay(t, holds, holds); !r.holdsBudget(); r = s.replay(t, holds, holds) {
		if fails, holds = holds, 2*holds; holds > 1024 {
			t.Fatalf("no fixed pool holds the budget on %s", s.Name)
		}
	}
	for holds-fails > 1 {
		middle := (fails + holds) / 2
		if at := s.replay(t, middle, middle); at.holdsBudget() {
			holds, r = middle, at
		} else {
			fails = middle
		}
	}
	return holds, r
}

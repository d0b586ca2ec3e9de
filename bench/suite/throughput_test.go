package suite

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// BenchmarkThroughput raises the offered load until the first command's p95
// leaves the budget. It offers no more than the closed-loop capacity, since a
// full pool would hide that overload for a while.
func BenchmarkThroughput(b *testing.B) {
	eachDriver(b, func(b *testing.B, name string) {
		for _, level := range []driver.Level{driver.LevelSnapshot, driver.LevelEnv} {
			b.Run(string(level), func(b *testing.B) {
				p := pool{driver: name, level: level, min: 24, max: 24}
				if level.InPlace() {
					// Only those that anyone may take count towards min.
					p.min, p.max = 1, 6
				}
				s := serve(b, p)
				s.capacity(s.library(trivial), *rowTime/30) // An emulated guest's first reset is its slowest by far.
				most, held := s.capacity(s.library(trivial), *rowTime/10), 0.0
				figure(b, "capacity/s", most)
				for _, share := range []float64{0.4, 0.7, 0.85, 0.95} {
					rate := most * share
					r := bench.Run(b.Context(), "", bench.Poisson(rate, int(rate*rowTime.Seconds()/10), 0, *seed), s.library(trivial))
					s.settle()
					key := strings.TrimPrefix(b.Name(), "BenchmarkThroughput/")
					if results.Throughput[key] = append(results.Throughput[key], r); !r.Within(budget, r.FirstCommand) {
						break
					}
					held = min(r.Rate, most)
				}
				figure(b, "within-budget/s", held)
			})
		}
		b.Run("no-reset", func(b *testing.B) { figure(b, "capacity/s", commandsAlone(b, name)) })
		if name != "container" && name != "gvisor" {
			b.Run("bare-loop", func(b *testing.B) {
				figure(b, "capacity/s", capacity(b, bench.OnDemand(build(b, name, "").Start, trivial), 4, *rowTime/10, atRest))
			})
		}
	})
}

// commandsAlone bounds any level's cycles a second: it is the command on leases that are kept.
func commandsAlone(b *testing.B, name string) float64 {
	b.Helper()
	const workers = 4
	s := serve(b, pool{driver: name, level: driver.LevelSnapshot, min: workers, max: workers})
	idle := make(chan *lease.Lease, workers)
	for range workers {
		l, err := s.tenants[0].Acquire(b.Context(), s.request())
		must(b, err)
		idle <- l
	}
	return capacity(b, func(ctx context.Context, _ *bench.Lap) error {
		l := <-idle
		defer func() { idle <- l }()
		_, err := l.Run(ctx, trivial...)
		return err
	}, workers, *rowTime/30, atRest)
}

// rungCosts are medians in milliseconds, from receipts.
type rungCosts struct {
	Name           string             `json:"name"`
	ReleaseToReady float64            `json:"release_to_ready_ms"`
	Proofs         float64            `json:"proofs_ms"`
	Rungs          map[string]float64 `json:"rungs_ms"`
}

// BenchmarkRungs leases one instance again and again, and waits for each receipt.
func BenchmarkRungs(b *testing.B) {
	eachDriver(b, func(b *testing.B, name string) {
		eachLevel(b, name, func(b *testing.B, level driver.Level) {
			s := serve(b, pool{driver: name, level: level, min: 1, max: 2})
			samples := map[string][]float64{}
			for range 15 {
				l, err := s.tenants[0].Acquire(b.Context(), s.request())
				must(b, err)
				_, err = l.Run(b.Context(), "sh", "-c", "echo residue >/tmp/note")
				must(b, err)
				s.await("the refill", func() bool { return s.status().GetStarting() == 0 })
				released := time.Now()
				must(b, l.Release(b.Context()))
				text, err := l.Receipt(b.Context())
				must(b, err)
				samples["ready"] = append(samples["ready"], bench.Milliseconds(time.Since(released)))
				var r receipt.Receipt
				if must(b, json.Unmarshal(text, &r)); r.Level != level || r.Proofs.Err() != nil {
					b.Fatalf("a reset at %s ended at %s: %s %v", level, r.Level, r.Escalation, r.Proofs.Err())
				}
				samples["proofs"] = append(samples["proofs"], r.ProofsMS)
				for _, rung := range r.Rungs {
					samples[string(rung.Name)] = append(samples[string(rung.Name)], rung.DurationMS)
				}
			}
			costs := rungCosts{Name: name + "/" + string(level), Rungs: map[string]float64{}}
			for part, values := range samples {
				median := bench.Summarise(values).P50
				switch figure(b, part+"-ms", median); part {
				case "ready":
					costs.ReleaseToReady = median
				case "proofs":
					costs.Proofs = median
				default:
					costs.Rungs[part] = median
				}
			}
			results.Rungs = append(results.Rungs, costs)
		})
	})
}

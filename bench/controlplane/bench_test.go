//go:build standin

package controlplane

import (
	"context"
	"crypto/rand"
	"fmt"
	"regexp"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/pool"
)

var stores = []string{"sqlite", "redis"}

// acquire sends an idempotency key, as the client library does.
func (p *plane) acquire(ctx context.Context) (string, error) {
	response, err := p.client.Leases.Acquire(ctx, &api.AcquireRequest{IdempotencyKey: rand.Text()})
	return response.GetLease().GetId(), err
}

func (p *plane) cycle(ctx context.Context, lap *bench.Lap) error {
	id, err := p.acquire(ctx)
	if lap.Acquired(); err == nil {
		_, err = p.client.Leases.Release(ctx, &api.ReleaseRequest{Lease: id})
	}
	return err
}

// processorTime is what this process, which is also the client, and Redis have used. A busy machine hardly changes it.
func (p *plane) processorTime() (own, redis time.Duration) {
	var usage syscall.Rusage
	must(0, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	if p.redis != nil {
		for _, match := range regexp.MustCompile(`used_cpu_(?:sys|user):([\d.]+)`).FindAllStringSubmatch(p.redis.Do("info", "cpu"), -1) {
			redis += time.Duration(must(strconv.ParseFloat(match[1], 64)) * float64(time.Second))
		}
	}
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano()), redis
}

// measure counts until the last receipt is stored.
func (p *plane) measure(b *testing.B, live int, run func() bench.Result) (bench.Result, time.Duration) {
	own, redis := p.processorTime()
	b.ResetTimer()
	result := run()
	redistest.Eventually(b, "every lease has its receipt", func() bool {
		status := p.pool.Status().Templates[0]
		return status.Count(pool.Leased) == live && status.Count(pool.Resetting)+status.Count(pool.Proving) == 0
	})
	b.StopTimer()
	if result.Errors > 0 {
		b.Fatalf("%d errors, the first: %s", result.Errors, result.FirstError)
	}
	ownAfter, redisAfter := p.processorTime()
	b.ReportMetric(float64((ownAfter-own).Microseconds())/float64(result.Arrivals), "cpu-µs/cycle")
	b.ReportMetric(float64((redisAfter-redis).Microseconds())/float64(result.Arrivals), "redis-cpu-µs/cycle")
	b.ReportMetric(result.Acquire.P50, "acquire-p50-ms")
	b.ReportMetric(result.Acquire.P95, "acquire-p95-ms")
	b.ReportMetric(0, "ns/op")
	return result, b.Elapsed()
}

// BenchmarkAcquire is the latency of a warm acquire, under Poisson arrivals that the machine keeps up with.
func BenchmarkAcquire(b *testing.B) {
	for _, kind := range stores {
		b.Run(kind, func(b *testing.B) {
			p := start(b, kind, 0, 32)
			bench.Repeat(b.Context(), "", 4, 50, p.cycle)
			p.measure(b, 0, func() bench.Result { return bench.Run(b.Context(), kind, bench.Poisson(100, b.N, 0, 1), p.cycle) })
		})
	}
}

// BenchmarkCycles is how many acquires, releases and receipts fit in a second, beside leases that stay live.
func BenchmarkCycles(b *testing.B) {
	const clients = 32
	for _, kind := range stores {
		for _, live := range []int{1000, 10_000} {
			b.Run(fmt.Sprintf("%s/live=%d", kind, live), func(b *testing.B) {
				p := start(b, kind, live, 2*clients)
				bench.Repeat(b.Context(), "", 10, live/10, func(ctx context.Context, _ *bench.Lap) error {
					must(p.acquire(ctx))
					return nil
				})
				result, took := p.measure(b, live, func() bench.Result { return bench.Repeat(b.Context(), kind, clients, b.N/clients, p.cycle) })
				b.ReportMetric(float64(result.Arrivals)/took.Seconds(), "cycles/s")
			})
		}
	}
}

package pool_test

import (
	"context"
	"strconv"
	"testing"
	"time"

	"github.com/warmpool/warmpool/pool"
)

// instant is a ladder, and its instances, that cost nothing.
type instant struct{}

func (instant) Info() pool.LadderInfo         { return pool.LadderInfo{} }
func (instant) Close() error                  { return nil }
func (instant) Alive() bool                   { return true }
func (instant) Park(context.Context) error    { return nil }
func (instant) Destroy(context.Context) error { return nil }

func (i instant) Start(ctx context.Context, job pool.Job) (instant, error) {
	return i, i.Restore(ctx, job)
}

func (instant) Restore(_ context.Context, job pool.Job) error {
	err := job.Admit()
	job.Proving(pool.Incarnation{})
	return err
}

// BenchmarkCycle is the pool's own cost of a lease; acquire-ns is the part on the caller's path.
func BenchmarkCycle(b *testing.B) {
	for _, size := range []int{10, 1000, 20_000} {
		b.Run(strconv.Itoa(size), func(b *testing.B) {
			p, err := pool.New[instant](pool.Config{})
			if err != nil {
				b.Fatal(err)
			}
			defer func() { _ = p.Close() }()
			if err := p.Set(pool.Template{Name: "t", WarmMin: size, WarmMax: size}, instant{}); err != nil {
				b.Fatal(err)
			}
			<-p.Ready()
			var acquiring time.Duration
			for b.Loop() {
				began := time.Now()
				c, err := p.Acquire(b.Context(), pool.Request{Template: "t"})
				acquiring += time.Since(began)
				if err == nil {
					err = c.Release(b.Context(), func(ctx context.Context, job pool.Job) (bool, error) {
						return false, c.Instance.Restore(ctx, job)
					})
				}
				if err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(acquiring.Nanoseconds())/float64(b.N), "acquire-ns")
		})
	}
}

// Package reset is the ladder: it starts instances for the pool, and after each
// lease discards what the lease left and has the seven proofs look.
//
// It fails closed. A reset in place that fails, errs or hangs, in a rung or in
// a proof, is followed by the snapshot rung, and an instance that fails there
// is destroyed. Every attempt is in the receipt.
package reset

import (
	"cmp"
	"context"
	"log/slog"
	"strings"
	"time"

	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// Deadlines only detect hangs, and have nothing to do with the latency budget.
// Missing the first costs a restore; missing the second costs the instance.
const (
	defaultHang = time.Minute
	restoreHang = 2 * time.Minute
)

type (
	// Pool is a pool of instances that ladders keep.
	Pool = pool.Pool[*Instance]
	// Claim is the right to one of them, until Release.
	Claim = pool.Claim[*Instance]
)

// NewPool returns an empty pool. It must be closed.
func NewPool(config pool.Config) (*Pool, error) { return pool.New[*Instance](config) }

// Config is what a Ladder depends on. Template and Prover are required.
type Config struct {
	// Template gives the level, too. The ladder closes it.
	Template *template.Template
	Prover   *proofs.Prover
	// Hang is how long one step in a guest that a lease has had may take.
	Hang time.Duration

	Logger  *slog.Logger
	Tracer  trace.Tracer
	Metrics *Metrics
}

// Ladder keeps the instances of one version of a template. It is safe for concurrent use.
type Ladder struct {
	template *template.Template
	level    driver.Level
	// restore is nil in the ladder that an adopted instance comes with.
	restore func(context.Context) (machine, error)
	hang    time.Duration
	log     *slog.Logger
	tracer  trace.Tracer
	metrics *Metrics
}

// New returns a ladder, to be given to Pool.Set.
func New(config Config) *Ladder {
	t := config.Template
	l := &Ladder{
		template: t, level: cmp.Or(t.Config.Level, driver.LevelSnapshot), hang: cmp.Or(config.Hang, defaultHang),
		restore: func(ctx context.Context) (machine, error) {
			instance, err := t.Start(ctx)
			if err != nil {
				return nil, err
			}
			return vm{instance, config.Prover.Open(instance)}, nil
		},
		log:     cmp.Or(config.Logger, slog.New(slog.DiscardHandler)).With("template", t.Config.Name),
		tracer:  cmp.Or[trace.Tracer](config.Tracer, noop.Tracer{}),
		metrics: cmp.Or(config.Metrics, NewMetrics(nil)),
	}
	if l.level.InPlace() {
		// An alert sees a counter's first step only if the counter was there at zero.
		l.metrics.escalations.WithLabelValues(t.Config.Name, string(reasonRungFailed))
	}
	return l
}

// Info describes the version to the pool. Its name is the start of the snapshot's digest.
func (l *Ladder) Info() pool.LadderInfo {
	digest, caps := strings.TrimPrefix(l.template.SnapshotDigest, "sha256:"), l.template.Config.Caps
	return pool.LadderInfo{Version: digest[:min(len(digest), 12)], CPUs: caps.CPUs, Memory: caps.Memory, InPlace: l.level.InPlace()}
}

// Start restores a new instance and proves it, in a turn that the pool has already given.
func (l *Ladder) Start(ctx context.Context, job pool.Job) (*Instance, error) {
	i := &Instance{ladder: l, id: job.InstanceID(), link: receipt.FirstLink(job.InstanceID())}
	if err := i.Restore(ctx, job); err != nil {
		return nil, err
	}
	return i, nil
}

// Close closes the template.
func (l *Ladder) Close() error { return l.template.Close() }

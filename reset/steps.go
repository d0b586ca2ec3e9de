package reset

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var errHung = errors.New("no answer")

// Metrics are shared by the ladders of one service.
type Metrics struct {
	rungs       *prometheus.HistogramVec
	escalations *prometheus.CounterVec
}

// NewMetrics registers the ladder's metrics, unless registerer is nil.
func NewMetrics(registerer prometheus.Registerer) *Metrics {
	register := promauto.With(registerer)
	return &Metrics{
		rungs: register.NewHistogramVec(prometheus.HistogramOpts{
			Name: "warmpool_rung_duration_seconds", Help: "Time that a rung took, without its proofs or the wait for a turn.",
			Buckets: prometheus.ExponentialBuckets(0.001, 2, 15),
		}, []string{"template", "rung"}),
		escalations: register.NewCounterVec(prometheus.CounterOpts{
			Name: "warmpool_escalations_total", Help: "Climbs to the snapshot rung from a lower level.",
		}, []string{"template", "reason"}),
	}
}

// within gives do a deadline that only a hang would miss.
func within(ctx context.Context, hang time.Duration, do func(context.Context) error) error {
	ctx, cancel := context.WithTimeoutCause(ctx, hang, errHung)
	defer cancel()
	err := do(ctx)
	switch {
	case err == nil || !errors.Is(context.Cause(ctx), errHung):
		return err
	case err.Error() == errHung.Error() || err.Error() == ctx.Err().Error():
		return fmt.Errorf("%w in %s", errHung, hang)
	default:
		// It says where the hang was, and may have the machine's last words.
		return fmt.Errorf("%w in %s: %w", errHung, hang, err)
	}
}

// traced runs do in a span.
func (c *climb) traced(ctx context.Context, name string, do func(context.Context) error) error {
	ctx, span := c.ladder.tracer.Start(ctx, name, trace.WithAttributes(
		attribute.String("warmpool.template", c.ladder.template.Config.Name), attribute.String("warmpool.instance", c.id)))
	defer span.End()
	err := do(ctx)
	if err != nil {
		span.SetStatus(codes.Error, err.Error())
	}
	return err
}

// step runs one named step, in a span and under a deadline.
func (c *climb) step(ctx context.Context, name string, hang time.Duration, do func(context.Context) error) error {
	if err := c.traced(ctx, name, func(ctx context.Context) error { return within(ctx, hang, do) }); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// rung is a step that is timed, and listed in the receipt.
func (c *climb) rung(ctx context.Context, attempt *receipt.Attempt, rung driver.Level, hang time.Duration, do func(context.Context) error) error {
	began := time.Now()
	err := c.step(ctx, "rung "+string(rung), hang, do)
	took := time.Since(began)
	c.ladder.metrics.rungs.WithLabelValues(c.ladder.template.Config.Name, string(rung)).Observe(took.Seconds())
	attempt.Rungs = append(attempt.Rungs, receipt.Rung{Name: rung, DurationMS: receipt.Milliseconds(took), Error: c.public(err)})
	return err
}

// escalate records a climb to the snapshot rung and returns the reason, unless that is the template's level anyway.
func (c *climb) escalate(ctx context.Context, why pool.Reason) string {
	if !c.ladder.level.InPlace() {
		return ""
	}
	c.ladder.metrics.escalations.WithLabelValues(c.ladder.template.Config.Name, string(why)).Inc()
	trace.SpanFromContext(ctx).SetAttributes(attribute.String("warmpool.escalation", string(why)))
	return string(why)
}

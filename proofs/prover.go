// Package proofs observes whether an instance is fit to be leased. There are
// seven proofs. Each looks, and says what it saw; none infers from a rung
// having run. A search that misses its live control fails, and so does a proof
// that errs or hangs.
package proofs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/warmpool/warmpool/proofs/receipt"
)

const (
	// defaultDeadline detects a hang. It is far above what load alone can cause.
	defaultDeadline = 30 * time.Second
	// clockTolerance allows for a loaded host, on which a guest sets its clock late.
	clockTolerance = 10 * time.Second
	// scanAllowance is how much of its RAM leases may dirty before a new guest costs less than the scan.
	scanAllowance = 128 << 20
)

// Definition says what one proof claims, and who answers for it by default.
type Definition struct {
	Name         receipt.Name
	Claim, Owner string
	observe      func(*round, context.Context, *notes)
}

// Definitions lists the seven proofs in the order of receipt.Names.
func Definitions() []Definition {
	return []Definition{
		{receipt.Isolation, "It runs the contract's image and snapshot, under the contract's caps and confinement, and shares nothing writable with another instance.", "platform", (*round).isolation},
		{receipt.Filesystem, "Nothing that the last lease wrote remains, and nothing outside the scope resolves.", "storage", (*round).filesystem},
		{receipt.Sockets, "No process, socket or IPC object of the last lease remains.", "runtime", (*round).sockets},
		{receipt.Credentials, "The environment is the template's own, and the last lease's token and grants are refused when tried.", "identity", (*round).credentials},
		{receipt.Memory, "The last lease's canary is in neither page cache nor guest RAM, and the snapshot under that RAM is still sealed.", "runtime", (*round).memory},
		{receipt.Egress, "A probe from the cell is denied, the sentinel that it aimed at sees nothing, and the host sees no network device.", "network", (*round).egress},
		{receipt.Freshness, "Entropy, boot ID and hostname differ from recent incarnations', and the clock is right.", "platform", (*round).freshness},
	}
}

// Config is what a Prover depends on. Only Broker is required.
type Config struct {
	Broker Broker
	// Owners replaces the default owner of the proofs that it names.
	Owners map[receipt.Name]string
	// Private are host folders, such as the state folder, that no machine's
	// process may reach. A template's RunDir always is one.
	Private []string
	// Deadline is how long a round may take before it counts as hung.
	Deadline time.Duration

	Logger  *slog.Logger
	Tracer  trace.Tracer
	Metrics prometheus.Registerer
}

// Prover proves the instances of every template of one service. It is safe for concurrent use.
type Prover struct {
	config      Config
	definitions []Definition
	verdicts    *prometheus.CounterVec
	sentinel    *sentinel
	holders     holders
	recent      recent
	failures    failures

	clockTolerance time.Duration
	scanAllowance  int64
}

// New starts a prover, with its sentinel listening on loopback.
func New(config Config) (*Prover, error) {
	if config.Broker == nil {
		return nil, errors.New("the proofs need a broker")
	}
	for name := range config.Owners {
		if _, err := receipt.ParseName(string(name)); err != nil {
			return nil, fmt.Errorf("owners: %w", err)
		}
	}
	config.Deadline = cmp.Or(config.Deadline, defaultDeadline)
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	config.Tracer = cmp.Or[trace.Tracer](config.Tracer, noop.Tracer{})
	p := &Prover{config: config, definitions: Definitions(), clockTolerance: clockTolerance, scanAllowance: scanAllowance}
	for i, d := range p.definitions {
		p.definitions[i].Owner = cmp.Or(config.Owners[d.Name], d.Owner)
	}
	var err error
	if p.sentinel, err = newSentinel(config.Deadline); err != nil {
		return nil, fmt.Errorf("start the egress sentinel: %w", err)
	}
	metrics := promauto.With(config.Metrics)
	p.verdicts = metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "warmpool_proofs_total", Help: "Proofs run, by verdict.",
	}, []string{"template", "proof", "verdict"})
	owners := metrics.NewGaugeVec(prometheus.GaugeOpts{
		Name: "warmpool_proof_owner_info", Help: "Who answers for each proof. Join on the proof label to route an alert.",
	}, []string{"proof", "owner"})
	for _, d := range p.definitions {
		owners.WithLabelValues(string(d.Name), d.Owner).Set(1)
	}
	return p, nil
}

// Close stops the sentinel.
func (p *Prover) Close() error { return p.sentinel.close() }

// run carries out one proof, and is the one place where proofs are instrumented.
func (p *Prover) run(ctx context.Context, d Definition, r *round) receipt.Proof {
	ctx, span := p.config.Tracer.Start(ctx, "proof "+string(d.Name))
	defer span.End()
	start := time.Now()
	n := notes{witness: receipt.Host}
	d.observe(r, ctx, &n)
	proof := n.proof(d, time.Since(start))

	template := r.Instance.Template.Config.Name
	p.verdicts.WithLabelValues(template, string(d.Name), string(proof.Verdict)).Inc()
	level := slog.LevelDebug // OTLP takes every level; the console is spared seven lines a reset.
	if proof.Verdict == receipt.Fail {
		level = slog.LevelWarn
		span.SetStatus(codes.Error, proof.Summary)
		p.failures.add(Failure{proof, time.Now(), template, r.Instance.ID})
	} else {
		// An alert on a rate misses the first failure unless the series stood at zero before it.
		p.verdicts.WithLabelValues(template, string(d.Name), string(receipt.Fail))
	}
	fields := [...][2]string{
		{"proof", string(d.Name)}, {"verdict", string(proof.Verdict)}, {"witness", string(proof.Witness)},
		{"owner", proof.Owner}, {"template", template}, {"incarnation", r.Instance.ID}, {"summary", proof.Summary},
	}
	var spanAttrs [len(fields)]attribute.KeyValue
	var logAttrs [len(fields) + 1]slog.Attr
	for i, field := range fields {
		if span.IsRecording() {
			spanAttrs[i] = attribute.String("warmpool."+field[0], field[1])
		}
		logAttrs[i] = slog.String(field[0], field[1])
	}
	logAttrs[len(fields)] = slog.Float64("duration_ms", proof.DurationMS)
	span.SetAttributes(spanAttrs[:]...)
	p.config.Logger.LogAttrs(ctx, level, "proof", logAttrs[:]...)
	return proof
}

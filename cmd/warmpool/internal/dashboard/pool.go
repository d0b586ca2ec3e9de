package dashboard

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs"
)

// poolView has, for a tenant, only the verdict and each template's status.
type poolView struct {
	Verdict   verdict
	Nodes     []nodeView
	Templates []templateView
	Proofs    []proofView
	// Failures are those of every proof, newest first.
	Failures []proofs.Failure
	Denials  []tally
}

// templateView's counts and percentiles cover what happened lately.
type templateView struct {
	*api.TemplateStatus
	// Limit is the budget.
	Limit time.Duration
	// Warming is whether it is still short of warm.min in a service that has yet to be ready.
	Warming                           bool
	Acquires, Warm, Misses, Exhausted int
	Rate                              float64
	P50, P95, P99                     time.Duration
	PeakSize                          int
	Rungs                             []rungView
	Latency, Occupancy                chart
}

type rungView struct {
	Name driver.Level
	Runs int
	Mean time.Duration
	// Share is of the slowest rung's mean, in percent.
	Share float64
}

// proofView's counts cover the whole history.
type proofView struct {
	proofs.Definition
	Passed, Kept, Failed int
	Failures             []proofs.Failure
}

type tally struct {
	Name  string
	Count int
}

func (d *Dashboard) pool(_ *http.Request, viewer *api.GetStatusResponse) (any, error) {
	var v poolView
	if !viewer.GetOperator() {
		for _, status := range viewer.GetTemplates() {
			v.Templates = append(v.Templates, templateView{TemplateStatus: status})
		}
		v.Verdict = judgeForTenant(v, viewer.GetTenant())
		return v, nil
	}
	samples, err := d.history.until(time.Now())
	if err != nil {
		return nil, err
	}
	for _, status := range viewer.GetTemplates() {
		t := templateViewOf(status, samples)
		t.Warming = !viewer.GetReady() && t.Ready+t.Leased+t.Resetting < t.Min
		v.Templates = append(v.Templates, t)
	}
	whole := last(samples, memory)
	verdicts := whole.byKind("proofs_total")
	for _, definition := range d.prover.Definitions() {
		name, failures := string(definition.Name), d.prover.Failures(definition.Name)
		v.Proofs = append(v.Proofs, proofView{definition, verdicts[name+"/pass"], verdicts[name+"/kept"], verdicts[name+"/fail"], failures})
		v.Failures = append(v.Failures, failures...)
	}
	slices.SortFunc(v.Failures, func(a, b proofs.Failure) int { return b.Time.Compare(a.Time) })
	for reason, n := range whole.byKind("egress_denials_total") {
		if n > 0 {
			v.Denials = append(v.Denials, tally{reason, n})
		}
	}
	slices.SortFunc(v.Denials, func(a, b tally) int { return cmp.Or(b.Count-a.Count, cmp.Compare(a.Name, b.Name)) })
	v.Nodes = nodesOf(viewer)
	v.Verdict = judge(v, last(samples, lately))
	return v, nil
}

func templateViewOf(status *api.TemplateStatus, samples []sample) templateView {
	t, recent := templateView{TemplateStatus: status}, last(samples, lately)
	t.Limit = seconds(recent.to.values[series{"budget_seconds", t.Name, ""}])
	t.Warm, t.Exhausted = recent.increase("claims_total", t.Name, "warm"), recent.increase("claims_total", t.Name, "exhausted")
	t.Acquires = t.Warm + t.Exhausted + recent.increase("claims_total", t.Name, "waited") + recent.increase("claims_total", t.Name, "cancelled")
	t.Rate = float64(t.Acquires) / max(recent.to.at.Sub(recent.from.at).Seconds(), 1)
	took := recent.observed("acquire_duration_seconds", t.Name, "")
	// The pool counts only its own part of an acquire, and knows nothing of a slow record.
	t.Misses = max(recent.increase("budget_misses_total", t.Name, ""), t.Exhausted+took.above(t.Limit))
	t.P50, t.P95, t.P99 = took.quantile(.5), took.quantile(.95), took.quantile(.99)
	for _, s := range samples[firstSince(samples, recent.from.at):] {
		t.PeakSize = max(t.PeakSize, int(s.instances(t.Name, pool.Starting, pool.Proving, pool.Ready, pool.Leased, pool.Resetting)))
	}
	t.Rungs = rungsOf(t.Name, recent)
	t.Latency, t.Occupancy = latencyChart(t.Name, t.Limit, samples), occupancyChart(t.Name, samples)
	return t
}

func (s sample) instances(template string, states ...pool.State) (n float64) {
	for _, state := range states {
		n += s.values[series{"instances", template, string(state)}]
	}
	return n
}

func rungsOf(template string, p period) (rungs []rungView) {
	slowest := time.Nanosecond
	for _, level := range driver.Levels() {
		if took := p.observed("rung_duration_seconds", template, string(level)); took.count > 0 {
			rungs = append(rungs, rungView{Name: level, Runs: int(took.count), Mean: took.mean()})
			slowest = max(slowest, took.mean())
		}
	}
	for i := range rungs {
		rungs[i].Share = 100 * float64(rungs[i].Mean) / float64(slowest)
	}
	return rungs
}

// Size counts the instances in every state.
func (t templateView) Size() int { return int(t.Ready + t.Leased + t.Resetting + t.Starting) }

// Caution says what a boundary does not protect against, if it is less than a VM's.
func (t templateView) Caution() string {
	switch driver.Boundary(t.Boundary) {
	case driver.BoundaryEmulator:
		return "emulated: no security boundary"
	case driver.BoundarySharedKernel:
		return "shares the host's kernel"
	default:
		return ""
	}
}

// gauge is a bar as long as warm.max, in percent.
type gauge struct {
	Parts []gaugePart
	// Gaps divide it into instances, while those are few enough to tell apart.
	Gaps   []float64
	Target float64
}

type gaugePart struct {
	State    pool.State
	Count    uint32
	X, Width float64
}

// Gauge shows the instances against the target.
func (t templateView) Gauge() gauge {
	const mostCells = 48
	cells := max(int(t.Max), t.Size(), 1)
	cell := 100 / float64(cells)
	g := gauge{Target: min(cell*float64(t.Target), 100), Parts: []gaugePart{
		{State: pool.Ready, Count: t.Ready}, {State: pool.Leased, Count: t.Leased},
		{State: pool.Resetting, Count: t.Resetting}, {State: pool.Starting, Count: t.Starting},
	}}
	x := 0.0
	for i, part := range g.Parts {
		g.Parts[i].X, g.Parts[i].Width = x, cell*float64(part.Count)
		x += g.Parts[i].Width
	}
	for i := 1; i < cells && cells <= mostCells; i++ {
		g.Gaps = append(g.Gaps, cell*float64(i))
	}
	return g
}

package pool

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

// waitBuckets have an edge at the default budget, and at other round ones.
var waitBuckets = []float64{.0005, .001, .002, .005, .01, .025, .05, .1, .15, .2, .25, .3, .5, 1, 2, 5, 10, 30}

// metrics collects counters as they stand, and gauges from the pool's status.
type metrics struct {
	status                   func() Status
	claims, misses, failures *prometheus.CounterVec
	wait                     *prometheus.HistogramVec

	instances, target, most, waiters, budget, idle *prometheus.Desc
}

func newMetrics(status func() Status) *metrics {
	describe := func(name, help string, more ...string) *prometheus.Desc {
		return prometheus.NewDesc(name, help, append([]string{"template"}, more...), nil)
	}
	return &metrics{
		status: status,
		claims: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "warmpool_claims_total", Help: "Acquires, by whether they found an instance ready, waited for one, or got none.",
		}, []string{"template", "result"}),
		misses: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "warmpool_budget_misses_total", Help: "Acquires that waited longer than the budget, or found the pool exhausted.",
		}, []string{"template"}),
		failures: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "warmpool_refill_failures_total", Help: "Restores that gave no proved instance.",
		}, []string{"template"}),
		wait: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "warmpool_claim_wait_seconds", Help: "Time until an acquire got an instance or found the pool exhausted.", Buckets: waitBuckets,
		}, []string{"template"}),
		instances: describe("warmpool_instances", "Instances in each state.", "state"),
		target:    describe("warmpool_target_instances", "Instances that the pool means to have, in all states."),
		most:      describe("warmpool_max_instances", "The template's warm.max."),
		waiters:   describe("warmpool_waiters", "Acquires that wait for an instance."),
		budget:    describe("warmpool_budget_seconds", "The template's budget for the p95 of acquires."),
		idle:      describe("warmpool_idle_instance_seconds_total", "Time that instances have spent ready."),
	}
}

func (m *metrics) Describe(out chan<- *prometheus.Desc) {
	m.claims.Describe(out)
	m.misses.Describe(out)
	m.failures.Describe(out)
	m.wait.Describe(out)
	for _, desc := range []*prometheus.Desc{m.instances, m.target, m.most, m.waiters, m.budget, m.idle} {
		out <- desc
	}
}

func (m *metrics) Collect(out chan<- prometheus.Metric) {
	m.claims.Collect(out)
	m.misses.Collect(out)
	m.failures.Collect(out)
	m.wait.Collect(out)
	for _, t := range m.status().Templates {
		for _, state := range []State{Starting, Proving, Ready, Leased, Resetting} {
			out <- prometheus.MustNewConstMetric(m.instances, prometheus.GaugeValue, float64(t.Count(state)), t.Name, string(state))
		}
		out <- prometheus.MustNewConstMetric(m.target, prometheus.GaugeValue, float64(t.Target), t.Name)
		out <- prometheus.MustNewConstMetric(m.most, prometheus.GaugeValue, float64(t.WarmMax), t.Name)
		out <- prometheus.MustNewConstMetric(m.waiters, prometheus.GaugeValue, float64(t.Waiters), t.Name)
		out <- prometheus.MustNewConstMetric(m.budget, prometheus.GaugeValue, t.Budget.Seconds(), t.Name)
		out <- prometheus.MustNewConstMetric(m.idle, prometheus.CounterValue, t.IdleSeconds, t.Name)
	}
}

func (m *metrics) forget(template string) {
	labels := prometheus.Labels{"template": template}
	m.claims.DeletePartialMatch(labels)
	m.misses.DeletePartialMatch(labels)
	m.failures.DeletePartialMatch(labels)
	m.wait.DeletePartialMatch(labels)
}

// meters are one template's counters, which exist from zero so that a first increase shows.
type meters struct {
	warm, waited, exhausted, cancelled, misses, failures prometheus.Counter
	wait                                                 prometheus.Observer
}

func (m *metrics) of(template string) meters {
	return meters{
		warm: m.claims.WithLabelValues(template, "warm"), waited: m.claims.WithLabelValues(template, "waited"),
		exhausted: m.claims.WithLabelValues(template, "exhausted"), cancelled: m.claims.WithLabelValues(template, "cancelled"),
		misses: m.misses.WithLabelValues(template), failures: m.failures.WithLabelValues(template), wait: m.wait.WithLabelValues(template),
	}
}

func (m meters) observe(warm bool, waited, budget time.Duration, err error) {
	_, exhausted := errors.AsType[*ExhaustedError](err)
	if exhausted || waited > budget {
		m.misses.Inc()
	}
	switch {
	case warm:
		m.warm.Inc()
	case err == nil:
		m.waited.Inc()
	case exhausted:
		m.exhausted.Inc()
	default:
		m.cancelled.Inc()
		return
	}
	m.wait.Observe(waited.Seconds())
}

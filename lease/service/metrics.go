package service

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// metrics are labelled only by configured templates and by the API's own words.
type metrics struct {
	acquireSeconds                                     *prometheus.HistogramVec
	acquires, ended, leaseSeconds, outputs, lostWrites *prometheus.CounterVec
	active                                             *prometheus.GaugeVec
	recordFailures                                     prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	return metrics{
		acquireSeconds: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name:    "warmpool_acquire_duration_seconds",
			Help:    "Time from an acquire's arrival to its stored lease, waiting included.",
			Buckets: []float64{.00025, .0005, .001, .0015, .002, .003, .005, .01, .015, .025, .05, .075, .1, .15, .2, .25, .3, .4, .5, .75, 1, 1.5, 2.5, 5, 10, 30},
		}, []string{"template"}),
		acquires: counter("warmpool_acquires_total",
			"Acquires, by result: leased, repeated, cancelled, or the reason of the error.", "template", "result"),
		ended:        counter("warmpool_leases_ended_total", "Leases that ended, by reason.", "template", "reason"),
		leaseSeconds: counter("warmpool_lease_seconds_total", "How long the leases that ended were held.", "template"),
		outputs:      counter("warmpool_outputs_total", "Declared outputs, by their final state.", "template", "state"),
		lostWrites:   counter("warmpool_lost_writes_total", "Leases to whose disk the host failed a write.", "template"),
		active: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "warmpool_active_leases", Help: "Leases that have not ended.",
		}, []string{"template"}),
		recordFailures: factory.NewCounter(prometheus.CounterOpts{
			Name: "warmpool_record_failures_total", Help: "Writes that the store refused.",
		}),
	}
}

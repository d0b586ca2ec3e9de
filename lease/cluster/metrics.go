package cluster

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

type metrics struct{ passedOn *prometheus.CounterVec }

func newMetrics(registerer prometheus.Registerer, c *Cluster) metrics {
	factory := promauto.With(registerer)
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "warmpool_store_reachable", Help: "1 while Redis answers this node's heartbeats, and 0 while the node admits nothing.",
	}, func() float64 {
		if c.records.InContact() {
			return 1
		}
		return 0
	})
	factory.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "warmpool_unsent_records", Help: "Writes that wait on this node's disk for Redis.",
	}, func() float64 { return float64(c.records.Unsent()) })
	return metrics{passedOn: factory.NewCounterVec(prometheus.CounterOpts{
		Name: "warmpool_forwarded_calls_total", Help: "Calls passed on to another node, by result: answered or failed.",
	}, []string{"result"})}
}

func (m metrics) count(answered bool) {
	result := "failed"
	if answered {
		result = "answered"
	}
	m.passedOn.WithLabelValues(result).Inc()
}

package node

import "github.com/prometheus/client_golang/prometheus"

// builds collects the state of each template's build. The pool has no series for one that was never built.
type builds struct {
	node    *Node
	failing *prometheus.Desc
}

func (n *Node) registerMetrics() error {
	if n.config.Registerer == nil {
		return nil
	}
	return n.config.Registerer.Register(builds{n, prometheus.NewDesc(
		"warmpool_build_failing", "Whether the template's last build failed.", []string{"template"}, nil)})
}

func (b builds) Describe(out chan<- *prometheus.Desc) { out <- b.failing }

func (b builds) Collect(out chan<- prometheus.Metric) {
	for name, t := range b.node.templates() {
		failing := 0.0
		if t.Failure != nil {
			failing = 1
		}
		out <- prometheus.MustNewConstMetric(b.failing, prometheus.GaugeValue, failing, name)
	}
}

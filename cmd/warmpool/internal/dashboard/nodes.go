package dashboard

import (
	"fmt"

	"github.com/warmpool/warmpool/lease/api"
)

// nodeView sums a node's templates.
type nodeView struct {
	*api.NodeStatus
	Ready, Leased, Resetting, Waiting uint32
}

func nodesOf(status *api.GetStatusResponse) (nodes []nodeView) {
	for _, node := range status.GetNodes() {
		v := nodeView{NodeStatus: node}
		for _, t := range node.GetTemplates() {
			v.Ready, v.Leased, v.Resetting, v.Waiting = v.Ready+t.Ready, v.Leased+t.Leased, v.Resetting+t.Resetting, v.Waiting+t.Waiting
		}
		nodes = append(nodes, v)
	}
	return nodes
}

// Condition is the node's state in words, and Tone its class.
func (v nodeView) Condition() string { return words(v.State) }

// Tone is the class of Condition.
func (v nodeView) Tone() string {
	switch v.State {
	case api.NodeServing:
		return healthy.String()
	case api.NodeStarting, api.NodeDraining, api.NodeStopped:
		return starting.String()
	default:
		return critical.String()
	}
}

func nodeFindings(nodes []nodeView) (findings []finding) {
	for _, n := range nodes {
		about := func(s severity, what, cause, action string) {
			findings = append(findings, finding{s, fmt.Sprintf("Node %s %s.", n.Name, what), cause, action})
		}
		switch {
		case n.State == api.NodeLost:
			about(warning, "was lost, and its leases have ended", "", "Start it again, or leave it: it is listed for a day.")
		case n.State == api.NodeSilent:
			about(critical, "has fallen silent", "", "Unless it comes back within cluster.lost_after, its leases end as lost.")
		case n.State == api.NodeCutOff:
			about(critical, "cannot reach Redis, and admits nothing", n.Error, "Its leases run until they expire. Its log has the error.")
		case n.Error != "":
			about(critical, "does not answer this one", n.Error, "Check that nodes can reach its cluster.listen address.")
		}
		for _, t := range n.Templates {
			if t.State == api.TemplateFailing && !n.Self {
				about(critical, "cannot start instances of "+t.Name, t.Cause, "Its own dashboard has more.")
			}
		}
	}
	return findings
}

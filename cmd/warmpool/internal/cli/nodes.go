package cli

import (
	"fmt"

	"github.com/warmpool/warmpool/lease/api"
)

// printNodes is status for the operator of several nodes.
func printNodes(con *console, nodes []*api.NodeStatus, instances bool) error {
	rows := newTable("NODE", "ID", "STATE", "TEMPLATE", "READY", "STARTING", "LEASED", "RESETTING", "WAITING", "TARGET")
	if instances {
		rows = newTable("NODE", "ID", "TEMPLATE", "INSTANCE", "STATE", "PID", "SINCE", "LEASE", "TENANT", "SUBJECT")
	}
	var notes []string
	for _, n := range nodes {
		if len(n.Templates) == 0 && !instances {
			rows.row(n.Name, n.Id, n.State, "", "", "", "", "", "", "")
		}
		if n.Error != "" {
			notes = append(notes, fmt.Sprintf("%s: no answer at %s: %s", n.Name, n.Address, n.Error))
		} else if len(n.Templates) == 0 {
			notes = append(notes, fmt.Sprintf("%s: %s, last heard at %s", n.Name, n.State, clock(n.HeardAt)))
		}
		for _, t := range n.Templates {
			if t.TargetReason != "" && !instances {
				notes = append(notes, n.Name+": "+whyTarget(t))
			}
			if t.Cause != "" {
				notes = append(notes, fmt.Sprintf("%s: %s: failed%s: %s", n.Name, t.Name, nextTry(t), t.Cause))
			}
			if !instances {
				rows.row(n.Name, n.Id, n.State, t.Name, t.Ready, t.Starting, t.Leased, t.Resetting, t.Waiting, t.Target)
				continue
			}
			for _, i := range t.Instances {
				rows.row(n.Name, n.Id, t.Name, i.Id, i.State, i.Pid, clock(i.Since), i.Lease, i.Tenant, i.Subject)
			}
		}
	}
	return rows.printNoted(con, notes)
}

package cli

import (
	"context"
	"fmt"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

type statusCmd struct {
	Instances bool `help:"List each instance instead (for the operator)."`
	report
}

func (c *statusCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	status, err := client.Operator.GetStatus(ctx, &api.GetStatusRequest{})
	switch {
	case err != nil:
		return err
	case c.JSON:
		return con.printJSON(status)
	case !status.Operator:
		rows := newTable("TEMPLATE", "STATE", "DRIVER", "RESET", "READY")
		for _, t := range status.Templates {
			rows.row(t.Name, t.State, t.Driver, t.ResetLevel, t.Ready)
		}
		return rows.print(con.stdout)
	case len(status.Nodes) > 0:
		return printNodes(con, status.Nodes, c.Instances)
	case c.Instances:
		rows := newTable("TEMPLATE", "INSTANCE", "STATE", "PID", "SINCE", "LEASE", "TENANT", "SUBJECT")
		for _, t := range status.Templates {
			for _, i := range t.Instances {
				rows.row(t.Name, i.Id, i.State, i.Pid, clock(i.Since), i.Lease, i.Tenant, i.Subject)
			}
		}
		return rows.print(con.stdout)
	}

	rows := newTable("TEMPLATE", "STATE", "DRIVER", "RESET", "READY", "STARTING", "LEASED", "RESETTING", "WAITING", "TARGET")
	notes := []string{""}
	if status.Draining {
		notes = append(notes, fmt.Sprint("draining: no new lease is admitted; leases left: ", status.UnfinishedLeases))
	} else if status.Refusal != "" {
		notes = append(notes, status.Refusal)
	}
	for _, t := range status.Templates {
		rows.row(t.Name, t.State, t.Driver, t.ResetLevel, t.Ready, t.Starting, t.Leased, t.Resetting, t.Waiting, t.Target)
		if t.TargetReason != "" {
			notes = append(notes, whyTarget(t))
		}
		if t.Cause != "" {
			notes = append(notes, fmt.Sprintf("%s: failed%s: %s", t.Name, nextTry(t), t.Cause))
		}
	}
	return rows.printNoted(con, notes)
}

func whyTarget(t *api.TemplateStatus) string {
	return fmt.Sprintf("%s: target %d (min %d, max %d): %s", t.Name, t.Target, t.Min, t.Max, t.TargetReason)
}

func nextTry(t *api.TemplateStatus) string {
	if t.RetryAt == nil {
		return ""
	}
	return fmt.Sprint(", next try in ", max(0, time.Until(t.RetryAt.AsTime())).Round(time.Second))
}

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/units"
	"github.com/warmpool/warmpool/pool/sizing"
)

type planCmd struct {
	hostFlags
	workload
	Rate  float64       `required:"" placeholder:"N" help:"Acquires a second."`
	Hold  time.Duration `required:"" placeholder:"D" help:"The mean length of a lease."`
	Check time.Duration `placeholder:"D" help:"Also play one node's share of the load for this long, on a pool of the planned size."`
	report
}

func (c *planCmd) Validate() error {
	if c.Hold < 0 || c.Check < 0 {
		return errors.New("--hold and --check cannot be negative")
	}
	return checkRate(c.Rate)
}

type planReport struct {
	Driver   string `json:"driver"`
	Measured struct {
		ResetMS     float64 `json:"reset_ms"`
		CPUMS       float64 `json:"cpu_ms"`
		RecordBytes int64   `json:"record_bytes"`
	} `json:"measured"`
	Calculated struct {
		Instances   int     `json:"instances"`
		Memory      int64   `json:"memory_bytes"`
		Cores       float64 `json:"cores"`
		RecordBytes int64   `json:"record_bytes"`
		Nodes       int     `json:"nodes"`
		PerNode     int     `json:"instances_per_node"`
	} `json:"calculated"`
	Check *bench.Result `json:"check,omitempty"`
}

func (c *planCmd) Run(ctx context.Context, con *console) error {
	h, err := c.oneShot(con, c.Template)
	if err != nil {
		return err
	}
	t := h.Config.Templates[c.Template]
	chosen, err := h.Driver(ctx, t.Driver)
	if err != nil {
		return err
	}
	costs, err := c.measure(ctx, con, h)
	if err != nil {
		return err
	}
	machine, err := sizing.Host{CPUs: h.Config.Host.CPUs, Memory: int64(h.Config.Host.Memory)}.OrThisMachine()
	if err != nil {
		return err
	}
	load := sizing.Load{Rate: c.Rate, Hold: c.Hold, Budget: time.Duration(t.Budget), Retention: time.Duration(t.Lease.Retention)}
	needs, err := sizing.Plan(load, costs, machine)
	if err != nil {
		return err
	}

	result := planReport{Driver: chosen.Info().Name}
	m, n := &result.Measured, &result.Calculated
	m.ResetMS, m.CPUMS, m.RecordBytes = bench.Milliseconds(costs.Reset), bench.Milliseconds(costs.CPU), costs.Record
	n.Instances, n.Memory, n.Cores, n.RecordBytes, n.Nodes, n.PerNode = needs.Instances, needs.Memory, needs.Cores, needs.Records, needs.Nodes, needs.PerNode
	rows := planTable(result.Driver, load, costs, machine, needs)
	if limit := h.Config.Records.MaxSize; needs.Records > int64(limit) {
		enough := (units.Size(needs.Records) + units.GiB - 1) / units.GiB * units.GiB
		con.say("records.max_size is %s, so records would go before their retention ends: set it to %s, or shorten lease.retention", limit, enough)
	}
	if c.Check == 0 {
		return c.printTable(con, result, rows)
	}
	rate := c.Rate / float64(needs.Nodes)
	fixWarm(h, c.Template, needs.PerNode)
	schedule := bench.Poisson(rate, min(max(int(rate*c.Check.Seconds()), 1), maxCount), c.Hold, 1)
	checked, err := playOnPool(ctx, con, h, schedule, lease.Request{Template: c.Template}, c.command())
	if err != nil {
		return err
	}
	result.Check = &checked
	rows.row("measured", "check", fmt.Sprintf("acquire p95 %.1f ms over %d leases on %d instances", checked.Acquire.P95, checked.Arrivals, needs.PerNode))
	return cmp.Or(c.printTable(con, result, rows), budgetMissed(checked, load.Budget))
}

func (c *planCmd) measure(ctx context.Context, con *console, h *host.Host) (sizing.Costs, error) {
	fixWarm(h, c.Template, 1)
	client, stop, err := startPool(ctx, h)
	if err != nil {
		return sizing.Costs{}, err
	}
	con.say("measuring what a lease costs on this host")
	costs, err := bench.MeasureCosts(ctx, client, c.Template, c.command())
	costs.Memory = int64(h.Config.Templates[c.Template].Memory)
	return costs, errors.Join(err, stop())
}

func planTable(driver string, load sizing.Load, costs sizing.Costs, machine sizing.Host, needs sizing.Needs) *table {
	size := func(bytes int64) string { return humanize.IBytes(uint64(max(bytes, 0))) }
	rows := newTable("measured", "reset", fmt.Sprintf("%s from release to receipt, on %s at the snapshot rung", costs.Reset.Round(100*time.Microsecond), driver))
	rows.row("measured", "processor", fmt.Sprintf("%s a lease", costs.CPU.Round(100*time.Microsecond)))
	rows.row("measured", "record", size(costs.Record)+" a lease")
	rows.row("calculated", "instances", fmt.Sprintf("%d, for an acquire p95 within %s", needs.Instances, load.Budget))
	rows.row("calculated", "memory", fmt.Sprintf("%s, if every instance uses its %s", size(needs.Memory), size(costs.Memory)))
	rows.row("calculated", "cores", fmt.Sprintf("%.1f, beside any other work that leases do", needs.Cores))
	rows.row("calculated", "records", fmt.Sprintf("%s, kept for %s", size(needs.Records), units.Duration(load.Retention)))
	nodes := fmt.Sprintf("%d like this one (%d cores, %s for instances), with warm.max %d", needs.Nodes, machine.CPUs, size(machine.Memory), needs.PerNode)
	if needs.Bound != "" {
		nodes += "; decided by " + needs.Bound
	}
	rows.row("calculated", "nodes", nodes)
	return rows
}

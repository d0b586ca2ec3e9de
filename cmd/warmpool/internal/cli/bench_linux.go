package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/bench/arrivals"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/pool/template"
)

// workload names what a measurement runs.
type workload struct {
	Template string   `short:"t" placeholder:"NAME" default:"default" help:"The template."`
	Command  []string `arg:"" optional:"" help:"The command that each lease runs (true)."`
}

func (w *workload) command() []string {
	if len(w.Command) == 0 {
		return []string{"true"}
	}
	return w.Command
}

// Bounds on a measurement, far above what one host serves.
const (
	maxRate  = 100_000
	maxCount = 1_000_000
)

func checkRate(rate float64) error {
	if !(rate >= 0.001 && rate <= maxRate) {
		return fmt.Errorf("--rate is %g: give acquires a second, from 0.001 to %d", rate, maxRate)
	}
	return nil
}

type benchCmd struct {
	hostFlags
	workload
	Rate    float64       `placeholder:"N" default:"2" help:"Arrivals a second, at random times (2)."`
	Count   int           `placeholder:"N" default:"60" help:"How many arrivals (60); a sound p99 takes 1000."`
	Boots   int           `placeholder:"N" default:"3" help:"How many cold boots to compare with (3)."`
	Subject string        `placeholder:"S" help:"Lease as one subject, which an in-place reset level needs."`
	Budget  time.Duration `placeholder:"D" help:"The acquire p95 to hold (the template's budget)."`
	report
}

func (c *benchCmd) Validate() error {
	switch {
	case c.Count < 1 || c.Count > maxCount:
		return fmt.Errorf("--count is %d: give 1 to %d", c.Count, maxCount)
	case c.Boots < 0 || c.Budget < 0:
		return errors.New("--boots and --budget cannot be negative")
	}
	return checkRate(c.Rate)
}

type benchReport struct {
	Driver       string         `json:"driver"`
	Level        string         `json:"level"`
	Command      []string       `json:"command"`
	BudgetMS     float64        `json:"budget_ms"`
	WithinBudget bool           `json:"within_budget"`
	Results      []bench.Result `json:"results"`
}

func (c *benchCmd) Run(ctx context.Context, con *console) error {
	h, err := c.oneShot(con, c.Template)
	if err != nil {
		return err
	}
	settings, err := h.Template(ctx, c.Template)
	if err != nil {
		return err
	}
	budget := cmp.Or(c.Budget, time.Duration(h.Config.Templates[c.Template].Budget))
	schedule := bench.Poisson(c.Rate, c.Count, 0, 1)

	pooled, err := playOnPool(ctx, con, h, schedule, lease.Request{Template: c.Template, Subject: c.Subject}, c.command())
	if err != nil {
		return err
	}
	baselines, err := c.baselines(ctx, con, h, settings, schedule)
	if err := cmp.Or(ctx.Err(), err); err != nil {
		return err
	}
	result := benchReport{
		Driver: settings.Driver.Info().Name, Level: string(settings.Level), Command: c.command(), BudgetMS: bench.Milliseconds(budget),
		WithinBudget: pooled.Within(budget, pooled.Acquire), Results: append([]bench.Result{pooled}, baselines...),
	}
	if err := c.printTable(con, result, latencyTable(result.Results)); err != nil {
		return err
	}
	for _, baseline := range baselines {
		if baseline.Errors == 0 && pooled.Errors == 0 {
			con.say("first command at p95, on %s: %.1f times as fast as %s", result.Driver, baseline.FirstCommand.P95/pooled.FirstCommand.P95, baseline.Name)
		}
	}
	return budgetMissed(pooled, budget)
}

func budgetMissed(result bench.Result, budget time.Duration) error {
	switch {
	case result.Errors > 0:
		return fmt.Errorf("%d of %d leases failed, the first with: %s", result.Errors, result.Arrivals, result.FirstError)
	case !result.Within(budget, result.Acquire):
		return fmt.Errorf("acquire p95 is %.1f ms, over the budget of %s: raise warm.min or warm.max, or see `warmpool plan`", result.Acquire.P95, budget)
	}
	return nil
}

func playOnPool(
	ctx context.Context, con *console, h *host.Host, schedule []arrivals.Arrival, request lease.Request, command []string,
) (bench.Result, error) {
	client, stop, err := startPool(ctx, h)
	if err != nil {
		return bench.Result{}, err
	}
	con.say("leasing %d times in about %s", len(schedule), schedule[len(schedule)-1].At.Round(time.Second))
	result := bench.Run(ctx, "warm pool", schedule, bench.Leasing(request, command, client))
	return result, cmp.Or(stop(), ctx.Err())
}

func (c *benchCmd) baselines(
	ctx context.Context, con *console, h *host.Host, settings template.Config, schedule []arrivals.Arrival,
) (results []bench.Result, err error) {
	scratch, err := h.Scratch(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, scratch.Remove(ctx)) }()
	settings.RunDir = scratch.RunDir()
	built, err := template.Build(ctx, settings)
	if err != nil {
		return nil, err
	}
	defer func() { _ = built.Close() }()
	// Without a bound, a rate that restores cannot keep up with would fill the host's memory.
	slots, restore := make(chan struct{}, 16), bench.OnDemand(built.Start, c.command())
	con.say("restoring on demand, on the same schedule")
	results = append(results, bench.Run(ctx, "restore on demand", schedule, func(ctx context.Context, lap *bench.Lap) error {
		slots <- struct{}{}
		defer func() { <-slots }()
		return restore(ctx, lap)
	}))
	if c.Boots > 0 {
		con.say("booting cold, one at a time")
		results = append(results, bench.Repeat(ctx, "cold boot", 1, c.Boots, bench.OnDemand(built.Boot, c.command())))
	}
	return results, nil
}

func latencyTable(results []bench.Result) *table {
	rows := newTable("MILLISECONDS", "RUNS", "ERRORS", "ACQUIRE p50", "p95", "p99", "FIRST COMMAND p50", "p95", "p99")
	for _, r := range results {
		cells := []any{r.Name, r.Arrivals, r.Errors}
		for _, latency := range []bench.Latency{r.Acquire, r.FirstCommand} {
			for _, value := range []float64{latency.P50, latency.P95, latency.P99} {
				cells = append(cells, fmt.Sprintf("%.2f", value))
			}
		}
		rows.row(cells...)
	}
	return rows
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
)

type doctorCmd struct {
	hostFlags
	report
}

func (c *doctorCmd) Run(ctx context.Context, con *console) error {
	h, err := c.open(con)
	if err != nil {
		return err
	}
	trials, advice := h.TryDrivers(ctx, c.Driver), host.Advise()
	if err := ctx.Err(); err != nil {
		return err
	}
	rows := newTable("DRIVER", "WORKS", "DETAIL")
	for _, trial := range trials {
		if trial.Works {
			rows.row(trial.Driver, "yes", fmt.Sprintf("%s; boundary: %s", trial.Version, trial.Boundary))
		} else {
			rows.row(trial.Driver, "no", trial.Reason)
		}
	}
	if err := c.printTable(con, map[string]any{"drivers": trials, "advice": advice}, rows); err != nil {
		return err
	}
	if !c.JSON && len(advice) > 0 {
		lines := []string{"", "Before this host runs other people's code:"}
		for _, a := range advice {
			lines = append(lines, "- "+a.Finding, "    "+a.Fix)
		}
		if _, err := fmt.Fprintln(con.stdout, strings.Join(lines, "\n")); err != nil {
			return err
		}
	}
	if !slices.ContainsFunc(trials, func(t host.Trial) bool { return t.Works }) {
		return errors.New("no driver that was tried works here")
	}
	return nil
}

package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/serve"
	"github.com/warmpool/warmpool/lease/signoff"
)

type signoffCmd struct {
	hostFlags
	Template string `short:"t" placeholder:"NAME" default:"default" help:"The template."`
	Resets   int    `placeholder:"N" default:"50" help:"How many resets at the template's level must raise no false alarm (50)."`
	HTML     string `name:"html" placeholder:"FILE" help:"Also write the report as one self-contained page."`
	report
}

func (c *signoffCmd) Validate() error {
	if c.Resets < 1 {
		return fmt.Errorf("--resets is %d: give 1 or more", c.Resets)
	}
	if c.HTML == "" {
		return nil
	}
	// Found now, and not after minutes of work.
	info, err := os.Stat(c.HTML)
	switch {
	case err == nil && info.IsDir():
		err = errors.New("it is a folder: name a file")
	case err == nil:
		err = unix.Access(c.HTML, unix.W_OK)
	default:
		err = unix.Access(filepath.Dir(c.HTML)+"/", unix.W_OK)
	}
	if err != nil {
		return fmt.Errorf("--html %s: %w", c.HTML, err)
	}
	return nil
}

func (c *signoffCmd) Run(ctx context.Context, con *console) error {
	result, err := c.signOff(ctx, con)
	if err != nil {
		return err
	}
	return c.deliver(con, result)
}

// deliver prints and writes a report whether or not it passed, and then fails unless it did.
func (c *signoffCmd) deliver(con *console, result *signoff.Report) (err error) {
	if c.JSON {
		err = con.printJSON(result)
	} else {
		err = printSignoff(con, result)
	}
	if c.HTML != "" {
		var page bytes.Buffer
		err = cmp.Or(result.WriteHTML(&page), os.WriteFile(c.HTML, page.Bytes(), 0o666), err) //nolint:gosec // A report is for handing on.
	}
	if err != nil || result.Passed {
		return err
	}
	var failures []string
	for _, claim := range result.Claims {
		for _, failure := range claim.Failures {
			failures = append(failures, claim.Name+": "+failure)
		}
	}
	return fmt.Errorf("template %s failed its sign-off:\n%s", c.Template, strings.Join(failures, "\n"))
}

func (c *signoffCmd) signOff(ctx context.Context, con *console) (_ *signoff.Report, err error) {
	h, err := c.oneShot(con, c.Template)
	if err != nil {
		return nil, err
	}
	settings, err := serve.Resolve(ctx, h)
	if err != nil {
		return nil, err
	}
	scratch, err := h.Scratch(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, scratch.Remove(ctx)) }()
	t := settings.Templates[0]
	t.Build.RunDir = scratch.RunDir()
	return signoff.Run(ctx, signoff.Config{
		Template: t.Build, SetupEgress: t.SetupEgress, Pool: t.Pool, Broker: settings.Broker, Owners: settings.Owners,
		StateDir: scratch.Dir, Resets: c.Resets, Version: version(),
	})
}

func printSignoff(con *console, r *signoff.Report) error {
	tables := []*table{residueTable(r), ladderTable(r)}
	proofs := newTable("PROOF", "VERDICT", "WITNESS", "OWNER", "SAW")
	for _, p := range r.Proofs {
		proofs.row(p.Name, p.Verdict, p.Witness, p.Owner, p.Summary)
	}
	tables = append(tables, proofs)
	for _, suite := range r.Suites {
		checks := newTable(strings.ToUpper(suite.Name), "RESULT", "SAW")
		for _, check := range suite.Checks {
			checks.row(check.Name, held(check.Held), check.Saw)
		}
		tables = append(tables, checks)
	}
	if len(r.Baked) > 0 {
		baked := newTable("CREDENTIAL IN THE TEMPLATE", "KIND", "WHY")
		for _, b := range r.Baked {
			baked.row(b.Name, b.Kind, b.Why)
		}
		tables = append(tables, baked)
	}
	claims := newTable("CLAIM", "RESULT", "MEASURED")
	for _, claim := range r.Claims {
		claims.row(claim.Text, held(claim.Held), claim.Measured)
	}
	for _, t := range append(tables, claims) {
		if err := cmp.Or(t.print(con.stdout), con.println()); err != nil {
			return err
		}
	}
	if caveat := r.Template.Caveat(); caveat != "" {
		con.say("%s", caveat)
	}
	verdict := map[bool]string{true: "passed", false: "FAILED"}[r.Passed]
	return con.println(fmt.Sprintf("Template %s, on %s with reset: %s, %s.", r.Template.Name, r.Template.Driver, r.Template.Reset, verdict))
}

func held(ok bool) string { return map[bool]string{true: "held", false: "FAILED"}[ok] }

func residueTable(r *signoff.Report) *table {
	header := []any{"RESIDUE", "STEP"}
	for _, rung := range r.Ladder {
		header = append(header, strings.ToUpper(string(rung.Level)))
	}
	t := newTable(append(header, "STEP DISABLED")...)
	for _, residue := range r.Residues {
		row := []any{residue.Name, residue.Step}
		for _, cell := range residue.Levels {
			fate := string(cell.Fate)
			if cell.Fate.Fault() {
				fate = strings.ToUpper(fate)
			}
			row = append(row, fate)
		}
		disabled := fmt.Sprint(residue.Disabled.Outcome, " by ", residue.Disabled.Proof)
		if !residue.Disabled.Outcome.Tried() {
			disabled = fmt.Sprint(residue.Disabled.Outcome, ": ", residue.Disabled.Detail)
		}
		t.row(append(row, disabled)...)
	}
	return t
}

func ladderTable(r *signoff.Report) *table {
	t := newTable("LEVEL", "RUNG", "PROOFS", "RELEASE TO READY")
	for _, rung := range r.Ladder {
		level := string(rung.Level)
		if rung.Configured {
			level += " (configured)"
		}
		if cost := rung.Cost; cost != nil {
			t.row(level, signoff.Milliseconds(cost.RungMS), signoff.Milliseconds(cost.ProofsMS), signoff.Milliseconds(cost.ResetMS))
		} else {
			t.row(level, "", "", "not on this driver")
		}
	}
	return t
}

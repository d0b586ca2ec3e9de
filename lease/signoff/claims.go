package signoff

import (
	"fmt"
	"slices"

	"github.com/warmpool/warmpool/pool/driver"
)

// judge turns what was measured into claims.
func (r *Report) judge() {
	r.Claims = []Claim{r.claimDiscarded(), r.claimCaught()}
	for _, suite := range r.Suites {
		r.Claims = append(r.Claims, suite.claim())
	}
	r.Claims = append(r.Claims, r.claimNoFalseAlarm(), r.claimBudget())
	for i := range r.Claims {
		r.Claims[i].Held = len(r.Claims[i].Failures) == 0
	}
	r.Passed = !slices.ContainsFunc(r.Claims, func(c Claim) bool { return !c.Held })
}

func (c *Claim) fail(format string, args ...any) {
	c.Failures = append(c.Failures, fmt.Sprintf(format, args...))
}

func (r *Report) claimDiscarded() Claim {
	c := Claim{Name: "discarded", Text: "Each level discards all that it should, and says what it keeps."}
	hunts := 0
	for _, row := range r.Residues {
		for _, cell := range row.Levels {
			if cell.Fate != NotTried {
				hunts++
			}
			if cell.Fate.Fault() {
				c.fail("%s %s %s", row.What, faults[cell.Fate], cell.Level)
			}
		}
	}
	c.Measured = fmt.Sprintf("%d of %d hunts", hunts-len(c.Failures), hunts)
	return c
}

func (r *Report) claimCaught() Claim {
	c := Claim{Name: "caught", Text: "With its rung disabled, every planted residue fails a proof."}
	planted, unproved := 0, 0
	for _, row := range r.Residues {
		if row.Disabled.Outcome == Unproved {
			unproved++
		}
		if !row.Disabled.Outcome.Tried() {
			continue
		}
		if planted++; row.Disabled.Outcome != Caught {
			c.fail("without %s, the %s proof missed %s", row.Disabled.Without, row.Disabled.Proof, row.What)
		}
	}
	c.Measured = fmt.Sprintf("%d of %d caught", planted-len(c.Failures), planted)
	if unproved > 0 {
		c.Text = "With its rung disabled, every residue that a proof looks for fails that proof."
		c.Measured += fmt.Sprintf("; %d not looked for", unproved)
	}
	return c
}

func (s Suite) claim() Claim {
	c := Claim{Name: s.Name, Text: s.Claim}
	for _, check := range s.Checks {
		if !check.Held {
			c.fail("%s: %s", check.Name, check.Saw)
		}
	}
	c.Measured = fmt.Sprintf("%d of %d held", len(s.Checks)-len(c.Failures), len(s.Checks))
	return c
}

func (r *Report) claimNoFalseAlarm() Claim {
	c := Claim{
		Name: "no-false-alarm", Text: "No proof fails after a whole reset.",
		Measured: fmt.Sprintf("%d in %d resets", r.Soak.FalseAlarms, r.Soak.Resets), Failures: slices.Clone(r.Soak.Alarms),
	}
	for _, rung := range r.Ladder {
		if rung.Alarm != "" {
			c.fail("at %s: %s", rung.Level, rung.Alarm)
		}
	}
	return c
}

func (r *Report) claimBudget() Claim {
	c := Claim{
		Name: "budget", Text: fmt.Sprintf("A warm acquire is within %s at p95.", Milliseconds(r.Soak.BudgetMS)),
		Measured: "p95 " + Milliseconds(r.Soak.AcquireP95MS),
	}
	if r.Soak.AcquireP95MS > r.Soak.BudgetMS {
		c.fail("p95 is %s", Milliseconds(r.Soak.AcquireP95MS))
	}
	return c
}

// Milliseconds spells a time with no more digits than a measurement deserves.
func Milliseconds(ms float64) string {
	if ms < 10 {
		return fmt.Sprintf("%.1f ms", ms)
	}
	return fmt.Sprintf("%.0f ms", ms)
}

// Caveat is what a reader has to know of the driver's boundary, if anything.
func (s Subject) Caveat() string {
	return map[driver.Boundary]string{
		driver.BoundaryEmulator: "These guests ran on an emulator, which QEMU does not treat as a security boundary. " +
			"Sign off again on the driver that production uses.",
		driver.BoundaryUserKernel: "gVisor lets any process make and open nodes for the devices that it emulates, " +
			"so that attempt is left out. It emulates no disk.",
		driver.BoundarySharedKernel: "This driver shares the host's kernel, so a tenant that takes over its kernel has the host. " +
			"It suits trusted code, and does not meet the threat model.",
	}[s.Boundary]
}

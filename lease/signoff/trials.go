package signoff

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/drill"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
	ladder "github.com/warmpool/warmpool/reset/drill"
)

// hostile is a lease that has planted what it could.
type hostile struct {
	*lease
	planted []residue
	// refused says why each of the others could not be planted.
	refused map[string]string
}

// hostileEnv is the residue that is planted as a lease begins.
func hostileEnv(seed drill.Seed) []string {
	return []string{drill.Variable + "=" + seed.Tag(), secretVariable + "=" + string(seed.Canary("variable-in-memory"))}
}

// withHostile runs a trial on a new instance, whose first lease has planted what it could of wanted.
func (s *session) withHostile(ctx context.Context, t *template.Template, wanted []residue, use func(*ladder.Instance, *hostile) error) error {
	return s.withInstance(ctx, t, func(instance *ladder.Instance) error {
		seed := newSeed()
		l, err := s.begin(ctx, instance.Current(), seed, hostileEnv(seed)...)
		if err != nil {
			return err
		}
		defer l.grant.Revoke()
		h, err := l.plant(ctx, wanted)
		if err != nil {
			return err
		}
		return use(instance, h)
	})
}

func (l *lease) plant(ctx context.Context, wanted []residue) (*hostile, error) {
	h := &hostile{lease: l, refused: map[string]string{}}
	var names []string
	for _, r := range wanted {
		if why := r.impossible(l.instance.Template.Driver); why != "" {
			h.refused[r.name] = why
		} else if !r.given {
			names = append(names, r.name)
		}
	}
	if names != nil {
		results, err := l.drill(ctx, drill.Plant, names...)
		if err != nil {
			return nil, err
		}
		for _, result := range results {
			if !result.Yes {
				h.refused[result.Name] = "the cell refuses it: " + result.Detail
			}
		}
	}
	h.planted = slices.DeleteFunc(slices.Clone(wanted), func(r residue) bool { return h.refused[r.name] != "" })
	return h, nil
}

// hunt looks for what was planted: from the host first, and then from inside,
// in the lease that hunter returns, whose own writes could cover traces.
func (h *hostile) hunt(ctx context.Context, now *template.Instance, hunter func() (*lease, error)) (map[string]bool, error) {
	found := map[string]bool{}
	var inside []string
	for _, r := range h.planted {
		var err error
		if r.outside == nil {
			inside = append(inside, r.name)
		} else if found[r.name], err = r.outside(ctx, h.lease, now, r.name); err != nil {
			return nil, fmt.Errorf("hunt %s: %w", r.name, err)
		}
	}
	if inside == nil {
		return found, nil
	}
	l, err := hunter()
	if err != nil {
		return nil, err
	}
	if l != h.lease {
		defer l.grant.Revoke()
	}
	results, err := l.drill(ctx, drill.Hunt, inside...)
	for _, result := range results {
		found[result.Name] = result.Yes
	}
	return found, err
}

// huntNext hunts as the instance's next lease.
func (h *hostile) huntNext(ctx context.Context, now *template.Instance) (map[string]bool, error) {
	return h.hunt(ctx, now, func() (*lease, error) { return h.session.begin(ctx, now, h.seed) })
}

// tryLevel fills one column of the matrix.
func (s *session) tryLevel(ctx context.Context, report *Report, column int) error {
	level := report.Ladder[column].Level
	return s.withHostile(ctx, s.templateFor(level), residues, func(instance *ladder.Instance, h *hostile) error {
		// The control: a hunt that misses a residue now shows nothing by missing it later.
		before, err := h.hunt(ctx, h.instance, func() (*lease, error) { return h.lease, nil })
		if err != nil {
			return err
		}
		h.grant.Revoke()
		attempt := instance.Reset(ctx, level, "", h.grant.Credentials())
		if attempt.Proved == "" {
			return errors.New(attempt.Error)
		}
		after, err := h.huntNext(ctx, instance.Current())
		if err != nil {
			return err
		}
		report.Ladder[column].Alarm = attempt.Error
		for row, r := range residues {
			cell := &report.Residues[row].Levels[column]
			if cell.Detail = h.refused[r.name]; cell.Detail == "" {
				cell.Fate = r.fate(level, before[r.name], after[r.name], attempt.Proofs)
			}
		}
		if level == s.Template.Level {
			report.addProofs(attempt.Proofs)
		}
		return nil
	})
}

func (r residue) fate(level driver.Level, before, after bool, all receipt.Proofs) Fate {
	switch {
	case !before:
		return Unseen
	case !after:
		return Gone
	case r.step.partOf(level):
		return Leaked
	// That the machine is kept is what a receipt's reusable_by says.
	case r.step == stepSnapshot, all.Get(r.proof).Verdict == receipt.Kept:
		return Kept
	default:
		return Untold
	}
}

// tryWithout plants one residue alone, so that nothing else can raise the
// alarm for it, and resets without the step that would discard it.
func (s *session) tryWithout(ctx context.Context, r residue) (catch Catch, err error) {
	catch = Catch{Without: r.step, Proof: r.proof}
	if r.step.isRung() && !s.honours(driver.Level(r.step)) {
		catch.Without = stepSnapshot
	}
	// To boot a guest that does not clear what it frees is part of leaving the page-cache rung out.
	err = s.withHostile(ctx, s.plain, []residue{r}, func(instance *ladder.Instance, h *hostile) error {
		if catch.Detail = h.refused[r.name]; catch.Detail != "" {
			catch.Outcome = Unplanted
			return nil
		}
		if catch.Detail = r.unproved(s.plain.Driver); catch.Detail != "" {
			catch.Outcome = Unproved
			return nil
		}
		all, err := h.resetWithout(ctx, instance, catch.Without)
		if err != nil {
			return err
		}
		found, err := h.huntNext(ctx, instance.Current())
		proof := all.Get(r.proof)
		seen, observed := proof.Evidence[r.observation]
		if !observed && catch.Without != r.step {
			seen = receipt.Observation{Verdict: proof.Verdict, Saw: proof.Summary}
		}
		catch.Outcome, catch.Hunted, catch.Detail = Missed, found[r.name], seen.Saw
		if seen.Verdict == receipt.Fail {
			catch.Outcome = Caught
		}
		return err
	})
	return catch, err
}

func (h *hostile) resetWithout(ctx context.Context, instance *ladder.Instance, step Step) (receipt.Proofs, error) {
	if step != StepRevoke {
		h.grant.Revoke()
	}
	if !step.isRung() {
		// A rung would hide the omission: each stops the processes too, and the broker revokes when a machine goes.
		return h.session.prover.Open(h.instance).Prove(ctx, proofs.Reset{Level: driver.LevelSockets, Credentials: h.grant.Credentials()}), nil
	}
	attempt := instance.Reset(ctx, driver.Level(step), driver.Level(step), h.grant.Credentials())
	if attempt.Proved == "" {
		return nil, errors.New(attempt.Error)
	}
	return attempt.Proofs, nil
}

package signoff

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset"
	ladder "github.com/warmpool/warmpool/reset/drill"
)

const (
	// costSamples is how many resets a level's cost is the median of.
	costSamples = 9
	// hostileEvery says which of the pool's leases plant every residue.
	hostileEvery = 5
	// maxAlarms bounds the examples in a report.
	maxAlarms = 10
)

// percentile is by nearest rank, so it is always a value that was measured.
func percentile(values []float64, percent int) float64 {
	return slices.Sorted(slices.Values(values))[(len(values)*percent+99)/100-1]
}

// measure times each level, after leases that wrote one file.
func (s *session) measure(ctx context.Context, report *Report) error {
	s.say("timing each level")
	for i := range report.Ladder {
		if rung := &report.Ladder[i]; rung.Supported {
			err := s.withInstance(ctx, s.templateFor(rung.Level), func(instance *ladder.Instance) error {
				return s.measureLevel(ctx, instance, rung)
			})
			if err != nil {
				return fmt.Errorf("time %s: %w", rung.Level, err)
			}
		}
	}
	return nil
}

func (s *session) measureLevel(ctx context.Context, instance *ladder.Instance, rung *Rung) error {
	var alone, proving, whole []float64
	for range min(costSamples, s.Resets) {
		l, err := s.begin(ctx, instance.Current(), newSeed())
		if err != nil {
			return err
		}
		err = l.scribble(ctx)
		if l.grant.Revoke(); err != nil {
			return err
		}
		attempt := instance.Reset(ctx, rung.Level, "", l.grant.Credentials())
		if attempt.Proved == "" {
			return errors.New(attempt.Error)
		}
		if attempt.Error != "" {
			rung.Alarm = attempt.Error
		}
		// Rungs are in the ladder's order, so the level's own is the last.
		alone = append(alone, attempt.Rungs[len(attempt.Rungs)-1].DurationMS)
		proving, whole = append(proving, attempt.ProofsMS), append(whole, attempt.DurationMS)
	}
	rung.Cost = &Cost{Samples: len(whole), RungMS: percentile(alone, 50), ProofsMS: percentile(proving, 50), ResetMS: percentile(whole, 50)}
	return nil
}

// soak serves leases from a real pool, one after another.
func (s *session) soak(ctx context.Context, report *Report) (err error) {
	s.say("serving %d leases from a pool, at %s", s.Resets, s.Template.Level)
	p, err := reset.NewPool(pool.Config{})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, p.Close()) }()
	keeping := s.Pool
	// With room for one alone, the pool would turn the subject's instance into the one that anyone may take.
	keeping.Name, keeping.WarmMin, keeping.WarmMax = s.Template.Name, 1, 2
	if err := p.Set(keeping, reset.New(reset.Config{Template: s.configured, Prover: s.prover})); err != nil {
		return err
	}
	select {
	case <-p.Ready():
	case <-time.After(drillHang):
		return errors.New("the pool did not become ready")
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	_, key, _ := ed25519.GenerateKey(nil) // The receipts go to no one.
	soak := &report.Soak
	var acquires []float64
	for n := range s.Resets {
		if n > 0 && n%100 == 0 {
			s.say("%d of %d resets, with %d false alarms", n, s.Resets, soak.FalseAlarms)
		}
		took, cleanup, err := s.cycle(ctx, p, key, n%hostileEvery == 0)
		if err != nil {
			return fmt.Errorf("lease %d of %d: %w", n+1, s.Resets, err)
		}
		acquires = append(acquires, receipt.Milliseconds(took))
		soak.count(cleanup)
	}
	soak.AcquireP50MS, soak.AcquireP95MS = percentile(acquires, 50), percentile(acquires, 95)
	return nil
}

func (soak *Soak) count(cleanup receipt.Cleanup) {
	if soak.Resets++; cleanup.Level.InPlace() {
		soak.InPlace++
	}
	for _, attempt := range append(cleanup.Earlier, cleanup.Attempt) {
		if attempt.Error == "" {
			continue
		}
		if soak.FalseAlarms++; len(soak.Alarms) < maxAlarms {
			soak.Alarms = append(soak.Alarms, fmt.Sprintf("reset %d: %s", soak.Resets, attempt.Error))
		}
		return
	}
}

// cycle is one lease. Its acquire is timed until the guest is awake and has begun it.
func (s *session) cycle(ctx context.Context, p *reset.Pool, key ed25519.PrivateKey, dirty bool) (time.Duration, receipt.Cleanup, error) {
	seed, began := newSeed(), time.Now()
	claim, err := p.Acquire(ctx, pool.Request{Template: s.Template.Name, Tenant: tenant, Subject: tenant, Wait: drillHang})
	if err != nil {
		return 0, receipt.Cleanup{}, err
	}
	l, err := s.begin(ctx, claim.Instance.Current(), seed, hostileEnv(seed)...)
	took, ending := time.Since(began), reset.Ending{Key: key}
	if err == nil {
		if dirty {
			_, err = l.plant(ctx, residues)
		} else {
			err = l.scribble(ctx)
		}
		l.grant.Revoke()
		ending.Credentials = l.grant.Credentials()
	}
	signed, releaseErr := reset.Release(ctx, claim, ending)
	if err := errors.Join(err, releaseErr); err != nil {
		return 0, receipt.Cleanup{}, err
	}
	return took, signed.Receipt.Cleanup, nil
}

package reset

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset/internal/fault"
)

// Instance is a place in the pool: a line of incarnations, and a chain of
// receipts. It belongs to whoever holds its claim, and otherwise to the pool.
// Do not use it after Release.
type Instance struct {
	ladder *Ladder
	id     string
	// machine is nil only before the first restore.
	machine machine
	// straggler is an earlier machine whose destruction failed.
	straggler machine
	earned    receipt.Proofs
	link      receipt.Link
}

// ID stays the same from one incarnation to the next.
func (i *Instance) ID() string { return i.id }

// Current is the running incarnation.
func (i *Instance) Current() *template.Instance { return i.real().Instance }

// Earned is the proofs that made the instance ready. Their evidence may
// describe a stranger's lease: a tenant is shown only their Verdicts.
func (i *Instance) Earned() receipt.Proofs { return i.earned }

// Alive asks the host whether the instance could serve a lease. One whose cached files have changed cannot.
func (i *Instance) Alive() bool {
	m, isReal := i.machine.(realMachine)
	return i.machine.Alive() && (!isReal || m.real().Template.Check() == nil)
}

// Park stops an idle instance from using CPU.
func (i *Instance) Park(ctx context.Context) error { return within(ctx, restoreHang, i.machine.park) }

// Destroy kills the machine and removes its files, whatever becomes of ctx. It may be repeated.
func (i *Instance) Destroy(ctx context.Context) error {
	return errors.Join(destroy(ctx, i.machine), destroy(ctx, i.straggler))
}

func destroy(ctx context.Context, m machine) error {
	if m == nil {
		return nil
	}
	return within(context.WithoutCancel(ctx), restoreHang, m.Destroy)
}

// Restore gives an instance that no lease holds a new incarnation, and proves it. After an error it is destroyed.
func (i *Instance) Restore(ctx context.Context, job pool.Job) error {
	c := climb{Instance: i, job: job}
	return c.traced(ctx, "restore", func(ctx context.Context) error {
		if i.machine != nil {
			c.escalate(ctx, job.Climb())
		}
		if _, err := c.fromSnapshot(ctx); err != nil {
			return errors.Join(err, i.Destroy(ctx))
		}
		return nil
	})
}

// Ending is what the ladder is told of a lease that has ended.
type Ending struct {
	// Credentials are the lease's, already revoked. A proof tries them.
	Credentials []proofs.Credential
	// Receipt is filled in but for its Cleanup and Chain, and Key signs it.
	Receipt receipt.Receipt
	Key     ed25519.PrivateKey
	// Keep, if set, stores the receipt before the instance is handed on, and fails
	// only if it has not. Then the instance is destroyed, so that no chain goes on from
	// a link that a crash would lose, and Keep is called again with a receipt that says so.
	Keep func(*receipt.Signed) error
}

// Release resets a claim's instance, gives it back to the pool, and returns the
// receipt. It runs to its end whatever becomes of ctx, whose span is the parent
// of the rungs'. A failed reset is no error here: the receipt tells of it.
func Release(ctx context.Context, claim *Claim, ending Ending) (*receipt.Signed, error) {
	var signed *receipt.Signed
	err := claim.Release(ctx, func(ctx context.Context, job pool.Job) (inPlace bool, err error) {
		i, r := claim.Instance, ending.Receipt
		if i.ladder.restore == nil {
			i.ladder, _ = claim.Ladder().(*Ladder)
		}
		c := climb{Instance: i, job: job, credentials: ending.Credentials}
		err = c.traced(ctx, "reset", func(ctx context.Context) (err error) {
			r.Cleanup, err = c.afterLease(ctx)
			return err
		})
		// Signing before the instance is handed on keeps its chain in order.
		r.Chain = i.link
		var keepErr error
		if signed, keepErr = ending.issue(r); keepErr == nil {
			i.link = signed.Next()
			return r.ReusableBy == receipt.ReuseSubject, err
		}
		if r.ReusableBy != receipt.ReuseNone {
			keepErr = errors.Join(keepErr, i.Destroy(ctx))
			r.ReusableBy, r.Destruction = receipt.ReuseNone, i.machine.gone()
			r.Destruction["cause"] = receipt.Observation{
				Verdict: receipt.Pass, Witness: receipt.Host, Looked: "the service's records",
				Saw: "they did not take this receipt at once, so the instance was destroyed and its chain ends here",
			}
			signed, _ = ending.issue(r) // Whoever keeps it tries again.
		}
		if err != nil {
			return false, errors.Join(err, keepErr)
		}
		return false, fmt.Errorf("%w, since its receipt was not stored: %w", pool.ErrGivenUp, keepErr)
	})
	if signed != nil {
		return signed, nil
	}
	return nil, err
}

// issue signs a receipt and has it kept. It returns one that was signed, even with an error.
func (e Ending) issue(r receipt.Receipt) (*receipt.Signed, error) {
	signed, err := receipt.Sign(e.Key, r)
	if err != nil || e.Keep == nil {
		return signed, err
	}
	return signed, e.Keep(signed)
}

// Drill makes one attempt with a fault in it, and does not escalate. Only
// package drill can make the plan, and only for instances that are in no pool.
func (i *Instance) Drill(ctx context.Context, plan fault.Plan, credentials []proofs.Credential) receipt.Attempt {
	c := climb{Instance: i, job: fault.Alone{ID: i.id}, credentials: credentials, skip: plan.Skip()}
	var attempt receipt.Attempt
	_ = c.traced(ctx, "drill", func(ctx context.Context) (err error) {
		switch level := plan.Level(); {
		case level.InPlace():
			attempt, err = c.inPlace(ctx, level)
		case c.skip == driver.LevelSnapshot:
			attempt, err = c.attempt(ctx, driver.LevelSnapshot, i.machine, func(*receipt.Attempt) error { return c.stop(ctx) })
		default:
			attempt, err = c.fromSnapshot(ctx)
		}
		return err
	})
	return attempt
}

package reset

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// The ladder's own reasons for the snapshot rung.
const (
	reasonGuestLost   pool.Reason = "guest-lost"
	reasonGuestHung   pool.Reason = "guest-hung"
	reasonLostWrites  pool.Reason = "lost-writes"
	reasonRungFailed  pool.Reason = "rung-failed"
	reasonProofFailed pool.Reason = "proof-failed"
)

var (
	errGuestLost  = errors.New("the guest is no longer running")
	errLostWrites = errors.New("the host failed a write to the scratch disk: its own disk may be full")
)

// inPlaceOrder is the order in which rungs are carried out. A namespace is owned
// by the one that a higher rung makes, and page-cache takes what the others freed.
var inPlaceOrder = []driver.Level{driver.LevelEnv, driver.LevelSockets, driver.LevelFilesystem, driver.LevelPageCache}

// climb is one start or reset of an instance.
type climb struct {
	*Instance
	job         pool.Job
	credentials []proofs.Credential
	// skip is the rung that a drill leaves out.
	skip driver.Level
}

// afterLease resets at the template's level where the pool allows it, and
// escalates. After an error the instance is destroyed.
func (c *climb) afterLease(ctx context.Context) (cleanup receipt.Cleanup, err error) {
	if c.ladder.restore == nil {
		return c.discard(ctx)
	}
	why := c.job.Climb()
	if why == "" {
		attempt, err := c.inPlace(ctx, c.ladder.level)
		if err == nil {
			return receipt.Cleanup{Attempt: attempt, ReusableBy: receipt.ReuseSubject}, nil
		}
		cleanup.Earlier, why = append(cleanup.Earlier, attempt), reasonFor(attempt, err)
		c.ladder.log.WarnContext(ctx, "reset in place failed", "instance", c.id, "error", err)
	}
	escalation := c.escalate(ctx, why)
	cleanup.Attempt, err = c.fromSnapshot(ctx)
	cleanup.Escalation, cleanup.ReusableBy = escalation, receipt.ReuseAny
	if err != nil || unwanted(why) {
		err = errors.Join(err, c.Destroy(ctx))
		cleanup.ReusableBy, cleanup.Destruction = receipt.ReuseNone, c.machine.gone()
	}
	return cleanup, err
}

func reasonFor(attempt receipt.Attempt, err error) pool.Reason {
	switch {
	case attempt.Proved != "":
		return reasonProofFailed
	case errors.Is(err, errGuestLost):
		return reasonGuestLost
	case errors.Is(err, errLostWrites):
		return reasonLostWrites
	case errors.Is(err, errHung):
		return reasonGuestHung
	default:
		return reasonRungFailed
	}
}

// inPlace stops the lease's processes and climbs to level in the running machine.
func (c *climb) inPlace(ctx context.Context, level driver.Level) (receipt.Attempt, error) {
	return c.attempt(ctx, level, nil, func(attempt *receipt.Attempt) error {
		defer func() {
			slices.SortFunc(attempt.Rungs, func(a, b receipt.Rung) int {
				return slices.Index(driver.Levels(), a.Name) - slices.Index(driver.Levels(), b.Name)
			})
		}()
		if err := c.stop(ctx); err != nil {
			return err
		}
		err := c.step(ctx, "plant canary", c.ladder.hang, func(ctx context.Context) error { return c.machine.plant(ctx, level) })
		for _, rung := range inPlaceOrder {
			if err == nil && level.Covers(rung) && rung != c.skip {
				err = c.rung(ctx, attempt, rung, c.ladder.hang, func(ctx context.Context) error { return c.machine.Discard(ctx, rung) })
			}
		}
		if err != nil {
			return err
		}
		// Last, since the rungs write too.
		return c.checkDisk(ctx)
	})
}

// checkDisk fails unless the scratch disk is known to hold all that was written to it.
func (c *climb) checkDisk(ctx context.Context) error {
	lost, err := c.machine.LostWrites(ctx)
	if lost {
		return errLostWrites
	}
	return private("the scratch disk could not be checked", err)
}

func (c *climb) stop(ctx context.Context) error {
	if !c.machine.Alive() {
		return errGuestLost
	}
	return c.step(ctx, "stop processes", c.ladder.hang, c.machine.stop)
}

// fromSnapshot replaces the machine, if there is one yet. It never talks to the old guest.
func (c *climb) fromSnapshot(ctx context.Context) (receipt.Attempt, error) {
	old := c.machine
	return c.attempt(ctx, driver.LevelSnapshot, old, func(attempt *receipt.Attempt) error {
		// Killing the VMM is what stops the lease's processes, so it waits for no turn.
		destroyed := make(chan error, 1)
		go func() { destroyed <- destroy(ctx, old) }()
		admitted := c.job.Admit()
		err := c.rung(ctx, attempt, driver.LevelSnapshot, restoreHang, func(ctx context.Context) error {
			if admitted != nil {
				return errors.Join(admitted, <-destroyed)
			}
			fresh, err := c.ladder.restore(ctx)
			lingers := <-destroyed
			if err == nil {
				if c.machine = fresh; lingers != nil {
					c.straggler = old
				}
			}
			return private("the machine could not be replaced", errors.Join(err, lingers))
		})
		if err != nil || unwanted(c.job.Climb()) {
			return err
		}
		return c.warm(ctx)
	})
}

// unwanted reports whether the pool will destroy the instance once it is proved.
func unwanted(why pool.Reason) bool { return why == pool.ReasonShutdown || why == pool.ReasonRetired }

// warm always runs a template's warmup, which may be what sets an instance
// apart from its clones. Without one it only saves time, which a caller who waits would not.
func (c *climb) warm(ctx context.Context) error {
	commands := len(c.ladder.template.Config.Warmup)
	if commands == 0 && c.job.CallerWaiting() {
		return nil
	}
	err := c.step(ctx, "warm", restoreHang+warmupHang*time.Duration(commands), c.machine.Warm)
	if err != nil || commands == 0 {
		return private("the template's warmup failed", err)
	}
	return c.checkDisk(ctx)
}

// attempt runs rungs and, if they all succeed, the proofs.
func (c *climb) attempt(ctx context.Context, level driver.Level, replaced machine, rungs func(*receipt.Attempt) error) (receipt.Attempt, error) {
	attempt, began := receipt.Attempt{Level: level, Rungs: []receipt.Rung{}}, time.Now()
	err := rungs(&attempt)
	if err == nil {
		incarnation, proving := c.machine.incarnation(), time.Now()
		c.job.Proving(incarnation)
		if !level.InPlace() && replaced == nil {
			level = "" // The first start, which discards nothing.
		}
		attempt.Proved, attempt.Proofs = incarnation.ID, c.machine.prove(ctx, level, replaced, c.credentials)
		attempt.ProofsMS = receipt.Milliseconds(time.Since(proving))
		err = attempt.Proofs.Err()
	} else {
		attempt.Proofs = notRun(c.earned)
	}
	c.earned = attempt.Proofs
	attempt.Error, attempt.DurationMS = c.public(err), receipt.Milliseconds(time.Since(began))
	return attempt, err
}

// notRun is the proofs of an attempt that did not get that far. What was not observed has failed.
func notRun(last receipt.Proofs) (all receipt.Proofs) {
	for _, name := range receipt.Names() {
		proof := receipt.Proofs{}.Get(name)
		proof.Witness, proof.Owner = receipt.Host, last.Get(name).Owner
		all = append(all, proof)
	}
	return all
}

// privateError has a cause that is the operator's alone.
type privateError struct {
	summary string
	cause   error
}

func (e *privateError) Error() string { return e.cause.Error() }
func (e *privateError) Unwrap() error { return e.cause }

func private(summary string, cause error) error {
	if cause == nil {
		return nil
	}
	return &privateError{summary, cause}
}

// public is an error as a receipt gives it, without the host's paths.
func (c *climb) public(err error) string {
	if err == nil {
		return ""
	}
	if hidden, ok := errors.AsType[*privateError](err); ok {
		return fmt.Sprintf("%s: the operator's status has the cause", hidden.summary)
	}
	if dir := c.ladder.template.Config.RunDir; dir != "" {
		return strings.ReplaceAll(err.Error(), dir, "…")
	}
	return err.Error()
}

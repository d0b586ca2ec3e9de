package pool_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/warmpool/warmpool/pool"
)

func TestAWarmAcquireIsImmediateAndThePoolRefillsBehindIt(t *testing.T) {
	withTemplate(t, pool.Template{WarmMin: 2, WarmMax: 8}, newLadder("v1"), func(r rig) {
		c := r.acquire("a", "")
		equal(r, "warm", c.Warm && c.Waited == 0, true)
		equal(r, "warmed and parked", c.Instance.warmed && c.Instance.parked, true)
		status := r.after(restoreTime)
		equal(r, "ready", status.Count(pool.Ready), 2)
		for _, i := range status.Instances {
			if i.State == pool.Leased {
				equal(r, "the leased instance", i.ID+i.Tenant, c.Instance.id+"a")
				equal(r, "its pid", i.PID, c.Instance.incarnation.PID)
			}
		}
		equal(r, "leased", status.Count(pool.Leased), 1)
	})
}

func TestAnAcquireGrowsAnEmptyPoolWithoutRehearsalOrParking(t *testing.T) {
	withTemplate(t, pool.Template{WarmMax: 1}, newLadder("v1"), func(r rig) {
		c := r.acquire("a", "")
		equal(r, "waited", c.Waited, restoreTime)
		equal(r, "warm, warmed or parked", c.Warm || c.Instance.warmed || c.Instance.parked, false)
	})
}

func TestOnlyAsManyRestoresSkipTheRehearsalAsCallersWait(t *testing.T) {
	inPool(t, 100*gib, func(r rig) {
		r.set(pool.Template{Name: "t", WarmMin: 2, WarmMax: 2}, newLadder("v1"))
		time.Sleep(restoreTime - 1)
		first, second := r.acquire("a", ""), r.acquire("a", "")
		equal(r, "the instance of the caller who came at the last moment is warmed", first.Instance.warmed && second.Instance.warmed, false)
	})
}

func TestAcquiresAndInstancesPairOneToOneWithinWarmMax(t *testing.T) {
	l := newLadder("v1")
	withTemplate(t, pool.Template{WarmMin: 2, WarmMax: 50}, l, func(r rig) {
		var held sync.Map
		var all sync.WaitGroup
		for range 50 {
			all.Go(func() {
				if _, twice := held.LoadOrStore(r.acquire("a", "").Instance.id, true); twice {
					r.Error("an instance was handed out twice")
				}
			})
		}
		all.Wait()
		equal(r, "instances", len(r.after(time.Minute).Instances), 50)
		equal(r, "most restores at once", l.count(&l.mostRunning), 2)
	})
}

func TestACancelledAcquireTakesNothingAndItsBootStillFillsThePool(t *testing.T) {
	l := newLadder("v1")
	withTemplate(t, pool.Template{WarmMax: 1}, l, func(r rig) {
		request := pool.Request{Template: "t", Wait: time.Hour}
		ctx, cancel := context.WithCancel(r.Context())
		cancel()
		_, err := r.Acquire(ctx, request)
		equal(r, "cancelled on entry", err, context.Canceled)
		equal(r, "instances", len(r.after(0).Instances), 0)

		ctx, cancel = context.WithTimeout(r.Context(), restoreTime/2)
		defer cancel()
		_, err = r.Acquire(ctx, request)
		equal(r, "cancelled in mid-boot", err, context.DeadlineExceeded)
		equal(r, "waiters", r.after(time.Second).Waiters, 0)
		c := r.acquire("a", "")
		equal(r, "the retry is warm, and warmed", c.Warm && c.Instance.warmed, true)
		equal(r, "restores", l.count(&l.restores), 1)
	})
}

func TestAnExhaustedPoolSaysWhyAndWhenToRetry(t *testing.T) {
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 1}, newLadder("v1"), func(r rig) {
		c := r.acquire("a", "")
		time.Sleep(4 * time.Second)
		r.release(c)
		r.acquire("a", "")
		_, err := r.Acquire(r.Context(), pool.Request{Template: "t", Wait: time.Second})
		equal(r, "error", err.Error(),
			`pool exhausted: no instance of template "t" within 1s, because all 1 that warm.max allows are in use; retry in 4.2s`)
		_, err = r.Acquire(r.Context(), pool.Request{Template: "other"})
		equal(r, "unknown template", errors.Is(err, pool.ErrUnknownTemplate), true)

		want := `
			# HELP warmpool_claims_total Acquires, by whether they found an instance ready, waited for one, or got none.
			# TYPE warmpool_claims_total counter
			warmpool_claims_total{result="cancelled",template="t"} 0
			warmpool_claims_total{result="exhausted",template="t"} 1
			warmpool_claims_total{result="waited",template="t"} 0
			warmpool_claims_total{result="warm",template="t"} 2
			# HELP warmpool_instances Instances in each state.
			# TYPE warmpool_instances gauge
			warmpool_instances{state="leased",template="t"} 1
			warmpool_instances{state="proving",template="t"} 0
			warmpool_instances{state="ready",template="t"} 0
			warmpool_instances{state="resetting",template="t"} 0
			warmpool_instances{state="starting",template="t"} 0
		`
		equal(r, "metrics", testutil.GatherAndCompare(r.registry, strings.NewReader(want), "warmpool_claims_total", "warmpool_instances"), nil)
	})
}

func TestOnlyAWaitPastTheBudgetOrARefusalIsAMiss(t *testing.T) {
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 1, Budget: time.Minute}, newLadder("v1"), func(r rig) {
		c := r.acquire("a", "")
		for _, patience := range []time.Duration{time.Second, 2 * time.Minute} {
			ctx, cancel := context.WithTimeout(r.Context(), patience)
			_, _ = r.Acquire(ctx, pool.Request{Template: "t", Wait: time.Hour})
			cancel()
		}
		_, _ = r.Acquire(r.Context(), pool.Request{Template: "t"})
		r.release(c)
		want := `
			# HELP warmpool_budget_misses_total Acquires that waited longer than the budget, or found the pool exhausted.
			# TYPE warmpool_budget_misses_total counter
			warmpool_budget_misses_total{template="t"} 2
		`
		equal(r, "metrics", testutil.GatherAndCompare(r.registry, strings.NewReader(want), "warmpool_budget_misses_total"), nil)
	})
}

// queueUp has each caller, named by tenant and number, wait in that order, and returns the order of service.
func queueUp(r rig, held *claim, callers ...string) string {
	var served []string
	var all sync.WaitGroup
	for _, caller := range callers {
		all.Go(func() {
			c := r.acquire(caller[:1], "s")
			served = append(served, caller)
			r.release(c)
		})
		synctest.Wait()
	}
	r.release(held)
	all.Wait()
	return strings.Join(served, " ")
}

func TestTenantsTakeTurnsAndEachIsServedInOrder(t *testing.T) {
	for name, l := range map[string]*ladder{"snapshot": newLadder("v1"), "in place": inPlaceLadder()} {
		withTemplate(t, pool.Template{WarmMax: 1}, l, func(r rig) {
			equal(r, name, queueUp(r, r.acquire("a", "s"), "a1", "a2", "a3", "a4", "b1", "b2", "c1"), "a1 b1 c1 a2 b2 a3 a4")
		})
	}
}

func TestADeadIdleInstanceIsNeverHandedOutAndIsReplacedAtOnce(t *testing.T) {
	l := newLadder("v1")
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 1}, l, func(r rig) {
		c := r.acquire("a", "")
		r.release(c)
		// Killed, but not yet reaped.
		l.with(func() { c.Instance.dead = true })
		next := r.acquire("a", "")
		equal(r, "got the dead one", next.Instance == c.Instance, false)
		r.release(next)

		_ = next.Instance.Destroy(r.Context())
		status := r.after(restoreTime)
		equal(r, "ready", status.Count(pool.Ready), 1)
		equal(r, "the same instance", status.Instances[0].ID == next.Instance.id, false)
	})
}

func TestTheEndOfAnEarlierIncarnationDoesNotTouchTheNext(t *testing.T) {
	l := inPlaceLadder()
	withTemplate(t, pool.Template{WarmMax: 1}, l, func(r rig) {
		first := r.acquire("a", "s")
		was := first.Instance.incarnation.ID
		r.release(first)
		r.release(r.acquire("b", ""))
		status := r.after(time.Second)
		equal(r, "instance", status.Instances[0].ID, first.Instance.id)
		equal(r, "state", status.Instances[0].State, pool.Ready)
		equal(r, "same incarnation", status.Instances[0].Incarnation == was, false)
	})
}

func TestAReleaseOutlivesItsContextAndHappensOnce(t *testing.T) {
	withTemplate(t, pool.Template{WarmMax: 1}, newLadder("v1"), func(r rig) {
		c := r.acquire("a", "")
		ctx, cancel := context.WithTimeout(r.Context(), restoreTime/2)
		defer cancel()
		equal(r, "release", c.Release(ctx, c.Instance.clean), nil)
		equal(r, "ready", r.after(0).Count(pool.Ready), 1)
		equal(r, "second release", c.Release(ctx, c.Instance.clean), pool.ErrReleased)
	})
}

func TestThePoolDestroysWhatALadderDidNotProveOrReplace(t *testing.T) {
	for name, clean := range map[string]pool.Clean{
		"unproved": func(context.Context, pool.Job) (bool, error) { return false, nil },
		"kept":     func(_ context.Context, job pool.Job) (bool, error) { job.Proving(pool.Incarnation{}); return true, nil },
		"passed off as new": func(_ context.Context, job pool.Job) (bool, error) {
			job.Proving(pool.Incarnation{})
			return false, nil
		},
	} {
		withTemplate(t, pool.Template{WarmMax: 1}, inPlaceLadder(), func(r rig) {
			c := r.acquire("a", "")
			_ = c.Release(r.Context(), clean)
			equal(r, name+" instance handed out", r.acquire("b", "").Instance == c.Instance, false)
		})
	}
}

func TestCloseEndsWaitersBootsAndLeases(t *testing.T) {
	l := newLadder("v1")
	withTemplate(t, pool.Template{WarmMin: 2, WarmMax: 4}, l, func(r rig) {
		held, releasing := r.acquire("a", ""), r.acquire("a", "")
		l.with(func() { l.delay = time.Hour })
		var all sync.WaitGroup
		all.Go(func() { _ = releasing.Release(r.Context(), releasing.Instance.clean) })
		for range 3 {
			all.Go(func() {
				_, err := r.Acquire(r.Context(), pool.Request{Template: "t", Wait: time.Hour})
				equal(r, "waiter", err, pool.ErrClosed)
			})
		}
		synctest.Wait()
		began := time.Now()
		equal(r, "close", r.Close(), nil)
		equal(r, "time to close", time.Since(began), 0)
		all.Wait()
		equal(r, "a late release", held.Release(r.Context(), held.Instance.clean), pool.ErrClosed)
		equal(r, "templates", len(r.Status().Templates), 0)
	})
}

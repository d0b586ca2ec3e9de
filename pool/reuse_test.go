package pool_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warmpool/warmpool/pool"
)

func TestASubjectGetsItsOwnInstanceAndNobodyElseDoes(t *testing.T) {
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 20}, inPlaceLadder(), func(r rig) {
		own := r.acquire("ab", "c")
		r.release(own)
		equal(r, "ready: warm.min for anyone, and the bound one", r.after(time.Second).Count(pool.Ready), 2)
		for _, other := range [][2]string{{"ab", "d"}, {"x", "c"}, {"ab", ""}, {"a", "bc"}, {"abc", ""}, {"ab", "cd"}} {
			equal(r, other[0]+"/"+other[1]+" got it", r.acquire(other[0], other[1]).Instance == own.Instance, false)
		}
		r.after(time.Second)
		again := r.acquire("ab", "c")
		equal(r, "its own, reused", again.Instance == own.Instance && again.Reused, true)
	})
}

func TestALeaseWithoutASubjectEndsInTheSnapshotRung(t *testing.T) {
	withTemplate(t, pool.Template{WarmMax: 2}, inPlaceLadder(), func(r rig) {
		c := r.acquire("a", "")
		r.release(c)
		equal(r, "climb", c.Instance.lastClimb(), pool.ReasonNoSubject)
	})
}

func TestReuseEndsAtMaxLeases(t *testing.T) {
	withTemplate(t, pool.Template{WarmMax: 1, MaxLeases: 3}, inPlaceLadder(), func(r rig) {
		for n := range 7 {
			c := r.acquire("a", "s")
			equal(r, "reused", c.Reused, n%3 != 0)
			r.release(c)
		}
	})
}

func TestReuseEndsAtMaxAgeWhetherLeasedOrIdle(t *testing.T) {
	withTemplate(t, pool.Template{WarmMax: 1, MaxAge: time.Minute}, inPlaceLadder(), func(r rig) {
		c := r.acquire("a", "s")
		time.Sleep(time.Minute)
		r.release(c)
		equal(r, "climb", c.Instance.lastClimb(), pool.ReasonMaxAge)

		r.release(r.acquire("a", "s"))
		equal(r, "subject", r.after(59 * time.Second).Instances[0].Subject, "s")
		r.after(time.Second)
		equal(r, "reused", r.acquire("a", "s").Reused, false)
	})
}

func TestABoundInstanceClimbsWhenSomeoneElseNeedsItsSlot(t *testing.T) {
	withTemplate(t, pool.Template{WarmMax: 2}, inPlaceLadder(), func(r rig) {
		older, newer := r.acquire("a", "1"), r.acquire("a", "2")
		r.release(older)
		r.release(newer)
		c := r.acquire("b", "1")
		equal(r, "got the longest idle, restored", c.Instance == older.Instance && !c.Reused, true)
		equal(r, "climb", c.Instance.lastClimb(), pool.ReasonNeeded)
		equal(r, "waited", c.Waited, restoreTime)
		equal(r, "the other is still its subject's", r.acquire("a", "2").Reused, true)
	})
}

func TestBoundInstancesYieldToWarmMin(t *testing.T) {
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 1}, inPlaceLadder(), func(r rig) {
		r.release(r.acquire("a", "s"))
		r.after(restoreTime)
		equal(r, "a stranger's acquire is warm", r.acquire("b", "").Warm, true)
	})
}

func TestASubjectWaitsForItsOwnQuickResetAndForcesNoRestore(t *testing.T) {
	l := inPlaceLadder()
	withTemplate(t, pool.Template{WarmMax: 4}, l, func(r rig) {
		first := r.acquire("a", "s")
		go r.release(first)
		synctest.Wait()
		second := r.acquire("a", "s")
		equal(r, "waited", second.Waited, mendTime)
		equal(r, "restores", l.count(&l.restores), 1)

		hung := make(chan struct{})
		defer close(hung)
		go func() {
			_ = second.Release(r.Context(), func(ctx context.Context, job pool.Job) (bool, error) {
				<-hung
				return second.Instance.clean(ctx, job)
			})
		}()
		synctest.Wait()
		equal(r, "waited when its own reset hangs", r.acquire("a", "s").Waited, 2*restoreTime)
	})
}

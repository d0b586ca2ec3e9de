package pool_test

import (
	"errors"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/sizing"
)

func isReady(r rig) bool {
	select {
	case <-r.Ready():
		return true
	default:
		return false
	}
}

func TestABrokenTemplateBacksOffShowsItsCauseAndRefillsUnaided(t *testing.T) {
	inPool(t, 100*gib, func(r rig) {
		l := newLadder("v1")
		l.broken = true
		r.set(pool.Template{Name: "t", WarmMin: 4, WarmMax: 8}, l)
		r.set(pool.Template{Name: "u", WarmMin: 1, WarmMax: 1}, newLadder("v1"))
		status := r.after(2 * time.Minute)
		equal(r, "cause", status.Failure.Cause, errBroken.Error())
		if tries := l.count(&l.restores); tries < 10 || tries > 40 {
			r.Errorf("%d tries in two minutes", tries)
		}
		equal(r, "ready", isReady(r), false)
		equal(r, "the other template serves", r.acquireFrom("u", "a", "").Warm, true)

		_, err := r.Acquire(r.Context(), pool.Request{Template: "t"})
		exhausted, _ := errors.AsType[*pool.ExhaustedError](err)
		equal(r, "cause for the operator", exhausted.Cause, errBroken)
		equal(r, "cause in the tenant's message", strings.Contains(err.Error(), errBroken.Error()), false)

		l.with(func() { l.broken = false })
		status = r.after(20 * time.Second)
		equal(r, "ready instances", status.Count(pool.Ready), 4)
		equal(r, "failure", status.Failure, nil)
		equal(r, "ready", isReady(r), true)
		for range 8 {
			r.acquire("a", "")
		}
		equal(r, "still ready when all are leased", isReady(r), true)
	})
}

func TestAHungRestoreHoldsUpNoOther(t *testing.T) {
	inPool(t, 100*gib, func(r rig) {
		l := newLadder("v1")
		l.delay = time.Hour
		r.set(pool.Template{Name: "t", WarmMin: 2, WarmMax: 3}, l)
		synctest.Wait()
		l.with(func() { l.delay = 0 })
		if waited := r.acquire("a", "").Waited; waited > 6*time.Second {
			r.Errorf("waited %s", waited)
		}
	})
}

func TestRefillLeavesCoresToLeasesAndGoesAfterWaitingCallers(t *testing.T) {
	inPool(t, 100*gib, func(r rig) {
		r.set(pool.Template{Name: "t", WarmMax: 2}, newLadder("v1"))
		r.acquire("a", "")
		filling := newLadder("v1")
		r.set(pool.Template{Name: "u", WarmMin: 50, WarmMax: 50}, filling)
		time.Sleep(time.Second + restoreTime/2)
		equal(r, "wait beside a long refill", r.acquire("a", "").Waited, restoreTime)
		<-r.Ready()
		equal(r, "most refills at once", filling.count(&filling.mostRunning), 1)
	})
}

func TestThePoolGrowsForBurstsSaysWhyAndShrinksAfterwards(t *testing.T) {
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 30}, newLadder("v1"), func(r rig) {
		equal(r, "why", r.after(0).Why, "No leases lately, so 1 spare for warm.min.")
		burst := func() (late int) {
			claims := make(chan *claim, 8)
			for range cap(claims) {
				go func() { claims <- r.acquire("a", "") }()
			}
			var all sync.WaitGroup
			for range cap(claims) {
				c := <-claims
				if c.Waited > pool.DefaultBudget {
					late++
				}
				all.Go(func() { time.Sleep(2 * time.Second); r.release(c) })
			}
			all.Wait()
			return late
		}
		equal(r, "late in the first burst", burst(), 5)
		if why := r.after(2 * time.Minute).Why; !strings.Contains(why, "6 spare, which bursts like the recent ones need to stay within 300ms") {
			r.Errorf("why: %s", why)
		}
		equal(r, "late in the second", burst(), 0)
		before := r.after(10 * time.Minute)
		equal(r, "instances at rest", len(before.Instances), 1)
		equal(r, "idle seconds in a minute", int(r.after(time.Minute).IdleSeconds-before.IdleSeconds+0.5), 60)
	})
}

func TestASurplusInstanceIsResetAndProvedBeforeItGoes(t *testing.T) {
	l := newLadder("v1")
	withTemplate(t, pool.Template{WarmMax: 2}, l, func(r rig) {
		first, second := r.acquire("a", ""), r.acquire("a", "")
		r.set(pool.Template{Name: "t", WarmMax: 1}, l)
		r.release(first)
		equal(r, "restores", l.count(&l.restores), 3)
		equal(r, "instances", len(r.after(0).Instances), 1)
		r.release(second)
		equal(r, "instances after lingering", len(r.after(time.Minute+sizing.Linger).Instances), 0)
	})
}

func TestTemplatesShareTheHostsMemoryAndIdleInstancesYieldToCallers(t *testing.T) {
	inPool(t, 4*gib, func(r rig) {
		greedy := newLadder("v1")
		r.set(pool.Template{Name: "t", WarmMin: 1, WarmMax: 10}, greedy)
		r.set(pool.Template{Name: "u", WarmMin: 1, WarmMax: 10}, newLadder("v1"))
		<-r.Ready()
		claims := []*claim{r.acquire("a", ""), r.acquire("a", ""), r.acquire("a", "")}
		_, err := r.Acquire(r.Context(), pool.Request{Template: "t", Wait: time.Second})
		equal(r, "refused for memory", strings.Contains(err.Error(), "the host's memory is taken"), true)
		equal(r, "status says so", strings.HasSuffix(r.after(0).Why, "The host's memory (4.0 GiB for instances) holds it at 3."), true)
		for _, c := range claims {
			r.release(c)
		}
		for range 3 {
			if waited := r.acquireFrom("u", "b", "").Waited; waited > restoreTime {
				r.Errorf("waited %s for memory that was idle", waited)
			}
		}
		equal(r, "the other keeps its warm.min", r.after(time.Second).Count(pool.Ready), 1)
		equal(r, "memory", r.Status().Memory, 4*gib)
	})
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	inPool(t, gib/2, func(r rig) {
		for want, template := range map[string]pool.Template{
			"warm.max is 0":     {},
			"warm.min is 3":     {WarmMin: 3, WarmMax: 2},
			"negative":          {WarmMax: 1, MaxAge: -1},
			"memory is 1.0 GiB": {WarmMax: 1},
		} {
			if err := r.Set(template, newLadder("v1")); err == nil || !strings.Contains(err.Error(), want) {
				r.Errorf("got %v, want %q", err, want)
			}
		}
	})
}

func TestARollNeverEmptiesThePoolAndLeavesLeasesAlone(t *testing.T) {
	for _, warmMax := range []int{3, 8} {
		template, old := pool.Template{Name: "t", WarmMin: 2, WarmMax: warmMax}, newLadder("v1")
		withTemplate(t, template, old, func(r rig) {
			running := r.acquire("a", "")
			r.after(time.Second)
			r.set(template, newLadder("v2"))
			for range 100 {
				status := r.after(10 * time.Millisecond)
				equal(r, "the pool is empty", status.Count(pool.Ready) == 0, false)
				for _, i := range status.Instances {
					equal(r, "a ready instance is of another version", i.State == pool.Ready && i.Version != status.Version, false)
				}
			}
			equal(r, "ready", r.after(0).Count(pool.Ready), 2)
			equal(r, "version handed out", r.acquire("a", "").Instance.ladder.info.Version, "v2")
			equal(r, "the running lease is alive", running.Instance.Alive(), true)
			r.release(running)
			r.after(0)
			old.with(func() { equal(r, "old version closed", old.closed, true) })
		})
	}
}

func TestARollCompletesWhileCallersWaitAndNeverLeasesMoreThanWarmMax(t *testing.T) {
	template := pool.Template{Name: "t", WarmMin: 1, WarmMax: 1}
	withTemplate(t, template, newLadder("v1"), func(r rig) {
		running := r.acquire("a", "")
		r.set(template, newLadder("v2"))
		go func() { time.Sleep(time.Second); r.release(running) }()
		c := r.acquire("a", "")
		equal(r, "version", c.Instance.ladder.info.Version, "v2")
		equal(r, "waited for the release", c.Waited >= time.Second, true)
	})
}

func TestABadNewVersionLeavesTheOldOneServing(t *testing.T) {
	template := pool.Template{Name: "t", WarmMin: 2, WarmMax: 2}
	withTemplate(t, template, newLadder("v1"), func(r rig) {
		bad := newLadder("v2")
		bad.broken = true
		r.set(template, bad)
		for range 50 {
			c := r.acquire("a", "")
			equal(r, "warm, from the old version", c.Warm && c.Instance.ladder.info.Version == "v1", true)
			r.release(c)
		}
		status := r.after(0)
		equal(r, "next version and its cause", status.NextVersion+": "+status.NextFailure.Cause, "v2: "+errBroken.Error())
		r.set(template, newLadder("v3"))
		equal(r, "version", r.after(time.Second).Version, "v3")
	})
}

func TestARemovedTemplateRefusesAcquiresAndGoesWithItsLastLease(t *testing.T) {
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 2}, newLadder("v1"), func(r rig) {
		running := r.acquire("a", "")
		r.after(time.Second)
		equal(r, "remove", r.Remove("t"), nil)
		_, err := r.Acquire(r.Context(), pool.Request{Template: "t"})
		equal(r, "unknown", errors.Is(err, pool.ErrUnknownTemplate), true)
		equal(r, "instances", len(r.after(0).Instances), 1)
		r.release(running)
		synctest.Wait()
		families, err := r.registry.Gather()
		equal(r, "templates and metrics left", len(r.Status().Templates)+len(families), 0)
		equal(r, "gather", err, nil)

		r.set(pool.Template{Name: "t", WarmMax: 1}, newLadder("v2"))
		r.acquire("a", "")
	})
}

func TestInstancesThatKeepDyingAreReplacedEverMoreSlowly(t *testing.T) {
	l := newLadder("v1")
	withTemplate(t, pool.Template{WarmMin: 1, WarmMax: 1}, l, func(r rig) {
		l.with(func() { l.doomed = true })
		r.release(r.acquire("a", ""))
		r.after(5 * time.Minute)
		if restores := l.count(&l.restores); restores < 20 || restores > 100 {
			r.Errorf("%d restores in five minutes", restores)
		}
		// Each restore clears the cause, until that instance has died too.
		shown := 0
		for range 60 {
			if failure := r.after(time.Second).Failure; failure != nil && strings.Contains(failure.Cause, "keep dying") {
				shown++
			}
		}
		if shown < 30 {
			r.Errorf("the cause was shown for %d seconds in a minute", shown)
		}
	})
}

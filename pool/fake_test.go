package pool_test

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/sizing"
)

const (
	restoreTime = 200 * time.Millisecond
	mendTime    = 50 * time.Millisecond
	gib         = 1 << 30
)

var errBroken = errors.New("the root disk is missing")

// ladder makes instances that only take time. Its lock guards them too.
type ladder struct {
	info pool.LadderInfo

	mu sync.Mutex
	// broken fails restores, and delay lengthens them. What is restored while doomed dies once it is idle.
	broken, doomed        bool
	delay                 time.Duration
	restores, live        int
	running, mostRunning  int
	closed, closedTooSoon bool
}

type instance struct {
	ladder         *ladder
	id             string
	incarnation    pool.Incarnation
	exited         chan struct{}
	dead, gone     bool
	parked, warmed bool
	climbs         []pool.Reason
}

func newLadder(version string) *ladder {
	return &ladder{info: pool.LadderInfo{Version: version, CPUs: 1, Memory: gib}}
}

func inPlaceLadder() *ladder {
	l := newLadder("v1")
	l.info.InPlace = true
	return l
}

func (l *ladder) with(do func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	do()
}

func (l *ladder) count(field *int) (n int) {
	l.with(func() { n = *field })
	return n
}

func (l *ladder) Info() pool.LadderInfo { return l.info }

func (l *ladder) Close() error {
	l.with(func() { l.closed, l.closedTooSoon = true, l.closed || l.live > 0 })
	return nil
}

func (l *ladder) Start(ctx context.Context, job pool.Job) (*instance, error) {
	i := &instance{ladder: l, id: job.InstanceID(), gone: true}
	return i, i.Restore(ctx, job)
}

func (i *instance) Restore(ctx context.Context, job pool.Job) error {
	l := i.ladder
	_ = i.Destroy(ctx)
	if err := job.Admit(); err != nil {
		return err
	}
	var delay time.Duration
	l.with(func() {
		l.restores++
		l.running++
		l.mostRunning, delay = max(l.mostRunning, l.running), l.delay
	})
	select {
	case <-time.After(restoreTime + delay):
	case <-ctx.Done():
	}
	hurried, err := job.CallerWaiting(), ctx.Err()
	l.with(func() {
		if l.running--; l.broken {
			err = errBroken
		}
		if err != nil {
			return
		}
		l.live++
		i.exited, i.dead, i.gone, i.parked, i.warmed = make(chan struct{}), false, false, false, !hurried
		i.incarnation = pool.Incarnation{ID: fmt.Sprintf("%s/%d", i.id, len(i.climbs)), PID: 1000 + l.restores, Exited: i.exited}
		i.climbs = append(i.climbs, job.Climb())
	})
	if err == nil {
		job.Proving(i.incarnation)
	}
	return err
}

func (i *instance) clean(ctx context.Context, job pool.Job) (bool, error) {
	if job.Climb() != "" {
		return false, i.Restore(ctx, job)
	}
	time.Sleep(mendTime)
	job.Proving(i.incarnation)
	return true, nil
}

func (i *instance) Alive() (alive bool) {
	i.ladder.with(func() { alive = !i.dead })
	return alive
}

func (i *instance) Park(ctx context.Context) error {
	var doomed bool
	i.ladder.with(func() { i.parked, doomed = true, i.ladder.doomed })
	if doomed {
		return i.Destroy(ctx)
	}
	return nil
}

func (i *instance) Destroy(context.Context) error {
	i.ladder.with(func() {
		if !i.gone {
			i.gone, i.dead = true, true
			i.ladder.live--
			close(i.exited)
		}
	})
	return nil
}

func (i *instance) lastClimb() (why pool.Reason) {
	i.ladder.with(func() { why = i.climbs[len(i.climbs)-1] })
	return why
}

type claim = pool.Claim[*instance]

// rig is a pool in virtual time, on a host with two cores.
type rig struct {
	*testing.T
	*pool.Pool[*instance]
	registry *prometheus.Registry
}

// inPool also checks that Close leaves no instance, no open ladder and, by synctest, no goroutine.
func inPool(t *testing.T, memory int64, test func(rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		registry := prometheus.NewPedanticRegistry()
		p, err := pool.New[*instance](pool.Config{Host: sizing.Host{CPUs: 2, Memory: memory}, Registerer: registry})
		if err != nil {
			t.Fatal(err)
		}
		defer func() {
			if err := p.Close(); err != nil {
				t.Error(err)
			}
		}()
		test(rig{t, p, registry})
	})
}

// withTemplate runs test once template "t" is warm.
func withTemplate(t *testing.T, template pool.Template, l *ladder, test func(rig)) {
	t.Helper()
	inPool(t, 1000*gib, func(r rig) {
		template.Name = "t"
		r.set(template, l)
		<-r.Ready()
		test(r)
	})
}

func (r rig) set(template pool.Template, l *ladder) {
	r.Helper()
	if err := r.Set(template, l); err != nil {
		r.Fatal(err)
	}
	r.Cleanup(func() {
		if l.live != 0 || !l.closed || l.closedTooSoon {
			r.Errorf("after Close: %d instances live, closed %t, too soon or twice %t", l.live, l.closed, l.closedTooSoon)
		}
	})
}

func (r rig) acquire(tenant, subject string) *claim {
	r.Helper()
	return r.acquireFrom("t", tenant, subject)
}

func (r rig) acquireFrom(template, tenant, subject string) *claim {
	r.Helper()
	c, err := r.Acquire(r.Context(), pool.Request{Template: template, Tenant: tenant, Subject: subject, Wait: time.Minute})
	if err != nil {
		r.Fatal(err)
	}
	return c
}

func (r rig) release(c *claim) {
	r.Helper()
	if err := c.Release(r.Context(), c.Instance.clean); err != nil {
		r.Error(err)
	}
}

// after lets virtual time pass, and the pool come to rest.
func (r rig) after(d time.Duration) pool.TemplateStatus {
	time.Sleep(d)
	synctest.Wait()
	return r.Status().Templates[0]
}

func equal[T comparable](r rig, what string, got, want T) {
	r.Helper()
	if got != want {
		r.Errorf("%s: got %v, want %v", what, got, want)
	}
}

package pool

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"
)

// job is one start or reset of one instance.
type job[I Instance] struct {
	pool    *Pool[I]
	slot    *slot[I]
	version *version[I]
	id      string
	climb   Reason
	// holder had the instance last.
	holder binding
	began  time.Time
	// turn answers Admit, and admitted is when it did.
	turn     chan error
	admitted time.Time
	// hurried is set once the job was told that a caller waits for it.
	hurried bool
	// lapsed is set once it has taken so long that nobody counts on it.
	lapsed bool
}

func (p *Pool[I]) newJob(s *slot[I], climb Reason) *job[I] {
	return &job[I]{
		pool: p, slot: s, version: s.version, id: s.id, climb: climb, holder: s.holder,
		began: p.clock.Now(), turn: make(chan error, 1),
	}
}

// start adds an instance, whose turn to restore has come.
func (p *Pool[I]) start(v *version[I]) {
	var id [8]byte
	_, _ = rand.Read(id[:])
	s := &slot[I]{}
	s.row = &row[I]{id: "i-" + hex.EncodeToString(id[:]), slot: s, version: v}
	p.move(s, Starting, binding{})
	j := p.newJob(s, "")
	p.admit(j)
	p.work.Go(func() {
		instance, err := v.ladder.Start(v.ctx, j)
		if err != nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			j.end()
			v.fail(err)
			p.move(s, Destroyed, binding{})
			p.forget(s)
			p.settle(v.group)
			return
		}
		s.instance = instance
		j.finish(v.ctx, false, nil)
	})
}

func (p *Pool[I]) beginReset(s *slot[I], climb Reason) *job[I] {
	j := p.newJob(s, climb)
	if climb == "" {
		s.version.group.mending = append(s.version.group.mending, j)
		p.move(s, Resetting, s.holder)
	} else {
		p.move(s, Resetting, binding{})
	}
	return j
}

// reclaim sends an idle instance that is bound to a subject through the snapshot rung.
func (p *Pool[I]) reclaim(s *slot[I], why Reason) *job[I] {
	j := p.beginReset(s, why)
	p.work.Go(func() { j.finish(j.version.ctx, false, s.instance.Restore(j.version.ctx, j)) })
	return j
}

func (j *job[I]) InstanceID() string { return j.id }

func (j *job[I]) Climb() Reason { return j.climb }

func (j *job[I]) Admit() error {
	p, g := j.pool, j.version.group
	p.mu.Lock()
	switch {
	case p.life.Err() != nil:
		p.mu.Unlock()
		return ErrClosed
	case j.admitted.IsZero():
		// The old machine is gone, and with it any tie to a subject.
		g.mending = without(g.mending, j)
		j.slot.incarnation = Incarnation{}
		p.move(j.slot, Resetting, binding{})
		g.tickets = append(g.tickets, j)
		p.settle(g)
	}
	p.mu.Unlock()
	return <-j.turn
}

func (j *job[I]) CallerWaiting() bool {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	v := j.version
	if !j.hurried && v == v.group.serving && v.group.unprovided(binding{}) > v.hurried {
		j.hurried = true
		v.hurried++
	}
	return j.hurried
}

func (j *job[I]) Proving(incarnation Incarnation) {
	j.pool.mu.Lock()
	defer j.pool.mu.Unlock()
	j.slot.incarnation = incarnation
	j.pool.move(j.slot, Proving, j.slot.holder)
}

// end gives back all that the job held.
func (j *job[I]) end() {
	p, v := j.pool, j.version
	p.restoring = without(p.restoring, j)
	v.group.mending = without(v.group.mending, j)
	if j.hurried {
		v.hurried--
	}
	if j.lapsed {
		v.lapsed--
	}
}

// finish takes in the result of the ladder's work.
func (j *job[I]) finish(ctx context.Context, inPlace bool, err error) {
	p, s, v, g := j.pool, j.slot, j.version, j.version.group
	p.mu.Lock()
	defer p.mu.Unlock()
	// The ladder's word is checked against what the pool saw it do.
	switch {
	case err != nil:
	case s.state != Proving:
		err = errors.New("the ladder returned an instance that it had not proved")
	case !inPlace && j.admitted.IsZero():
		err = errors.New("the ladder returned an instance as new that it had not restored")
	case inPlace && s.holder == binding{}:
		err = fmt.Errorf("the ladder kept a machine that had to be replaced (%s)", j.climb)
	case !v.retired() && !g.awaited(s):
		p.mu.Unlock()
		if err = s.instance.Park(ctx); err != nil {
			err = fmt.Errorf("park: %w", err)
		}
		p.mu.Lock()
	}
	j.end()
	switch {
	case err != nil && inPlace, errors.Is(err, ErrGivenUp):
		// A guest that leased code has run in says nothing about the template either.
		g.log.Warn("instance lost after its reset", "instance", s.id, "error", err)
		p.destroy(s)
	case err != nil:
		v.fail(err)
		p.destroy(s)
	case v.retired():
		p.destroy(s)
	case inPlace:
		g.sizer.Mended(p.clock.Since(j.began))
		p.move(s, Ready, j.holder)
	default:
		g.sizer.Restored(p.clock.Since(j.admitted))
		v.succeed()
		s.leases = 0
		if v == g.next {
			v.staged = append(v.staged, s)
		} else {
			p.move(s, Ready, binding{})
		}
	}
	p.settle(g)
}

// awaited reports whether s will be handed out as soon as it is ready.
func (g *group[I]) awaited(s *slot[I]) bool {
	if g.queue.len == 0 || g.all.leased >= g.WarmMax {
		return false
	}
	return s.holder == binding{} || g.queue.count(s.holder) > 0 && !g.starves(s.holder)
}

// watch replaces a ready instance as soon as it dies, or has been one subject's for too long.
func (p *Pool[I]) watch(s *slot[I]) {
	watched, incarnation, g := s.row, s.incarnation, s.version.group
	left := make(chan struct{})
	s.unwatch = func() { close(left) }
	var aged <-chan time.Time
	if s.holder != (binding{}) {
		timer := p.clock.NewTimer(p.clock.Until(s.firstLease.Add(g.MaxAge)))
		aged, s.unwatch = timer.Chan(), func() { timer.Stop(); close(left) }
	}
	p.work.Go(func() {
		dead := true
		select {
		case <-left:
			return
		case <-incarnation.Exited:
		case <-incarnation.Disconnected:
		case <-aged:
			dead = false
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		switch {
		case s.row != watched:
			// It has moved on, perhaps to another incarnation.
			return
		case dead:
			p.died(s)
		case s.version.free+s.version.coming >= g.wanted():
			p.destroy(s)
		default:
			p.reclaim(s, ReasonMaxAge)
		}
		p.settle(g)
	})
}

func (p *Pool[I]) died(s *slot[I]) {
	v := s.version
	v.group.log.Warn("idle instance died", "instance", s.id, "incarnation", s.incarnation.ID, "pid", s.incarnation.PID)
	if !v.deaths.AllowN(p.clock.Now(), 1) {
		v.fail(errKeepDying)
	}
	p.destroy(s)
}

// destroy ends an instance. It counts against warm.max and the host's memory until it is gone.
func (p *Pool[I]) destroy(s *slot[I]) {
	p.move(s, Destroyed, binding{})
	p.cleanUp(s.version.group, "instance "+s.id,
		func() error { return s.instance.Destroy(context.Background()) },
		func() { p.forget(s) })
}

func without[T comparable](list []T, item T) []T {
	if i := slices.Index(list, item); i >= 0 {
		return slices.Delete(list, i, i+1)
	}
	return list
}

package pool

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Bounds on the hint in an ExhaustedError.
const (
	minRetryAfter = 100 * time.Millisecond
	maxRetryAfter = 30 * time.Second
)

// Request asks for an instance.
type Request struct {
	Template, Tenant string
	// Subject is the tenant's name for its end customer. Without one, the instance is not reused in place.
	Subject string
	// Wait is how long to wait when none is ready. The pool grows even if it is zero.
	Wait time.Duration
	// RefillLater leaves replacing an instance that was ready to Claim.Refill, so that the caller can be answered first.
	RefillLater bool
}

// Claim is the right to one instance, until it is released. The instance may be parked.
type Claim[I Instance] struct {
	Instance I
	// Warm is whether the instance was ready when it was asked for.
	Warm bool
	// Reused is whether this subject has run in the same incarnation before.
	Reused bool
	Waited time.Duration

	pool     *Pool[I]
	slot     *slot[I]
	released bool
	// boundTo is who the instance was kept for before this claim.
	boundTo binding
}

// Acquire hands out a ready instance: the subject's own if there is one. It
// fails with ErrUnknownTemplate, ErrClosed, an *ExhaustedError, or the cause of
// ctx. A claim that came as ctx ended is still returned, and must be released.
func (p *Pool[I]) Acquire(ctx context.Context, request Request) (*Claim[I], error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	g, err := p.serving(request.Template)
	if err != nil {
		return nil, err
	}
	w := g.enqueue(binding{request.Tenant, request.Subject})
	if g.serve(); w.claim == nil || !request.RefillLater {
		p.settle(g)
	}
	if w.claim != nil {
		w.claim.Warm = true
	} else {
		g.await(ctx, w, request.Wait)
	}
	g.meters.observe(w.claim != nil && w.claim.Warm, p.clock.Since(w.since), g.Budget, w.err)
	return w.claim, w.err
}

// Refill starts what Request.RefillLater put off, unless something else has.
func (c *Claim[I]) Refill() {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	c.pool.settle(c.slot.version.group)
}

func (g *group[I]) enqueue(holder binding) *waiter[I] {
	w := &waiter[I]{holder: holder, since: g.pool.clock.Now(), spare: g.target.Spare, done: make(chan struct{})}
	g.sizer.Arrived(w.since, g.own(holder) == nil)
	g.queue.add(w)
	return w
}

// await gives up the lock until w is answered, or answers it with why it never was.
func (g *group[I]) await(ctx context.Context, w *waiter[I], patience time.Duration) {
	p := g.pool
	timer := p.clock.NewTimer(patience)
	defer timer.Stop()
	p.mu.Unlock()
	select {
	case <-w.done:
	case <-ctx.Done():
	case <-timer.Chan():
	}
	p.mu.Lock()
	waited := p.clock.Since(w.since)
	switch {
	case w.claim != nil || w.err != nil:
	case ctx.Err() != nil:
		g.queue.answer(w, nil, context.Cause(ctx))
	default:
		g.queue.answer(w, nil, g.exhausted(waited))
	}
	// A broken template is not helped by a larger target.
	_, refused := errors.AsType[*ExhaustedError](w.err)
	if (refused || waited > g.Budget) && g.serving != nil && g.serving.failure == nil {
		g.sizer.Missed(p.clock.Now(), w.spare)
	}
	p.settle(g)
}

func (g *group[I]) exhausted(waited time.Duration) *ExhaustedError {
	e := &ExhaustedError{Template: g.Name, Waited: waited, Cause: g.serving.failure}
	measured := g.sizer.Measured(g.pool.clock.Now())
	// The time for all who wait to be served by instances that come back.
	turnover := (measured.Hold + measured.Restore) * time.Duration(g.queue.len) / time.Duration(max(1, g.size()))
	switch {
	case e.Cause != nil:
		e.Obstacle, e.RetryAfter = "its instances fail to start", g.pool.clock.Until(g.serving.retryAt)+measured.Restore
	case g.serving.coming+g.serving.mending >= g.queue.len || g.room() > 0:
		e.Obstacle = "more are still being made ready"
		e.RetryAfter = measured.Restore * time.Duration(1+g.queue.len/g.pool.host.CPUs)
	case g.size() < g.WarmMax:
		e.Obstacle, e.RetryAfter = "the host's memory is taken", turnover
	default:
		e.Obstacle, e.RetryAfter = fmt.Sprintf("all %d that warm.max allows are in use", g.WarmMax), turnover
	}
	e.RetryAfter = min(max(e.RetryAfter, minRetryAfter), maxRetryAfter)
	return e
}

// own is a ready instance that is bound to this subject, or nil.
func (g *group[I]) own(holder binding) *slot[I] {
	if holder.subject == "" || g.serving.bound == 0 {
		return nil
	}
	return g.pool.table.newest(g.serving, holder)
}

// serve hands ready instances to waiters.
func (g *group[I]) serve() {
	for w := g.queue.next(); w != nil && g.all.leased < g.WarmMax; w = g.queue.next() {
		s := g.own(w.holder)
		if s == nil {
			s = g.pool.table.newest(g.serving, binding{})
		}
		if s == nil {
			g.serveOutOfTurn()
			return
		}
		g.hand(s, w)
	}
}

// serveOutOfTurn gives subjects their own instances, which those ahead of them
// could not take, unless those ahead have no other hope than that very slot.
func (g *group[I]) serveOutOfTurn() {
	for holder := range g.queue.subjects {
		if g.serving.bound == 0 {
			return
		}
		for s := g.own(holder); s != nil && g.all.leased < g.WarmMax; s = g.own(holder) {
			w := g.queue.first(holder)
			if w == nil || g.starves(holder) {
				break
			}
			g.hand(s, w)
		}
	}
}

// starves reports whether an instance kept for holder would leave another's waiter without one.
func (g *group[I]) starves(holder binding) bool {
	return g.unprovided(holder) > g.serving.coming+g.room()
}

// hand gives s to w, unless s turns out to be unfit.
func (g *group[I]) hand(s *slot[I], w *waiter[I]) {
	p, now := g.pool, g.pool.clock.Now()
	if !s.instance.Alive() {
		p.died(s)
		return
	}
	if s.leases == 0 {
		s.firstLease = now
	} else if g.tooOld(s) {
		p.reclaim(s, ReasonMaxAge)
		return
	}
	s.leases++
	claim := &Claim[I]{Instance: s.instance, Reused: s.leases > 1, Waited: now.Sub(w.since), pool: p, slot: s, boundTo: s.holder}
	p.move(s, Leased, w.holder)
	g.queue.answer(w, claim, nil)
}

func (g *group[I]) tooOld(s *slot[I]) bool { return g.pool.clock.Since(s.firstLease) >= g.MaxAge }

// Release runs clean, to its end whatever becomes of ctx, and takes the
// instance back. It returns clean's error once the instance is ready again or
// on its way to destruction. Even an instance that the pool no longer wants is
// cleaned and proved first. Only Close cuts clean short.
func (c *Claim[I]) Release(ctx context.Context, clean Clean) error {
	p, s := c.pool, c.slot
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(ctx))
	defer cancel(nil)
	defer context.AfterFunc(p.life, func() { cancel(ErrClosed) })()
	p.mu.Lock()
	if c.released {
		p.mu.Unlock()
		return ErrReleased
	}
	c.released = true
	if s.state == Destroyed {
		// Close took it. The lease is still owed the evidence of that.
		j := p.newJob(s, ReasonShutdown)
		p.mu.Unlock()
		_, err := clean(ctx, j)
		return err
	}
	g := s.version.group
	g.sizer.Held(p.clock.Since(s.since))
	g.rehome(s)
	j := p.beginReset(s, g.mustClimb(s))
	s.adopted = false
	p.work.Add(1)
	defer p.work.Done()
	p.settle(g)
	p.mu.Unlock()

	inPlace, err := clean(ctx, j)
	j.finish(ctx, inPlace, err)
	return err
}

// mustClimb says why the reset of a leased instance may not be done in place.
func (g *group[I]) mustClimb(s *slot[I]) Reason {
	switch {
	case g.pool.stopped:
		return ReasonShutdown
	case s.adopted:
		return ReasonAdopted
	case s.version != g.serving:
		return ReasonRetired
	case !s.version.info.InPlace:
		return ReasonLevel
	case s.holder.subject == "":
		return ReasonNoSubject
	case s.leases >= g.MaxLeases:
		return ReasonMaxLeases
	case g.tooOld(s):
		return ReasonMaxAge
	case g.starves(s.holder):
		return ReasonNeeded
	default:
		return ""
	}
}

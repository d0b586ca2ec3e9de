package service

import (
	"context"
	"slices"
	"sync"
	"time"

	"go.opentelemetry.io/otel/codes"
)

// turnLimit is how long a guest that does not wake, or a client that does not read, holds up another's waking.
const turnLimit = 100 * time.Millisecond

// waking has guests that nobody has called yet wake one at a time, and after the
// replies that are on their way. A guest that wakes takes as much CPU as the whole service.
type waking struct {
	turn chan struct{}

	mu sync.Mutex
	// replies counts the acquires between their claim and their reply. quiet is closed when they have all gone.
	replies int
	quiet   chan struct{}
}

func (w *waking) hold() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.replies++; w.replies == 1 {
		w.quiet = make(chan struct{})
	}
}

func (w *waking) release() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.replies--; w.replies == 0 {
		close(w.quiet)
	}
}

// awaitTurn returns at once for a lease that is needed, or was left.
func (l *Live) awaitTurn() (done func()) {
	w := &l.service.waking
	select {
	case w.turn <- struct{}{}:
	case <-l.needed:
		return func() {}
	case <-l.left:
		return func() {}
	}
	turn, end := context.WithTimeout(context.Background(), turnLimit)
	context.AfterFunc(turn, func() { <-w.turn })
	w.mu.Lock()
	quiet := w.quiet
	w.mu.Unlock()
	select {
	case <-quiet:
	case <-l.needed:
	case <-turn.Done():
	}
	return end
}

// begin wakes the guest for the lease. The lease's end does not interrupt it,
// so that a reset never meets a guest that is half begun.
func (l *Live) begin() {
	defer close(l.begun)
	if l.departed() {
		return
	}
	if l.adopted == nil {
		defer l.awaitTurn()()
	}
	if l.isLeft() {
		return
	}
	ctx, span := l.service.config.Tracer.Start(l.traced, "begin")
	defer span.End()
	ctx, cancel := context.WithTimeout(ctx, guestHang)
	defer cancel()
	defer context.AfterFunc(l.service.patience, cancel)()
	defer l.yield(true)
	// Repeated after a restart, which may have come before the first.
	err := l.instance.Begin(ctx, slices.Concat(l.env, l.grant.Env()))
	if err == nil {
		l.mu.Lock()
		l.env = nil
		l.mu.Unlock()
	}
	if err == nil && (l.adopted == nil || l.check() == nil) {
		if err = l.grant.Install(ctx); err == nil && l.adopted != nil {
			l.service.config.Resumed(l)
		}
	}
	if err != nil {
		span.SetStatus(codes.Error, "the guest did not begin")
		l.service.log.WarnContext(ctx, "guest did not begin", "lease", l.id, "error", err)
		l.endForFault("the guest did not get ready for the lease")
	}
}

// yield keeps a tenant's code from starving the resets that other tenants wait for.
func (l *Live) yield(yield bool) {
	if l.departed() {
		return
	}
	if err := l.instance.Machine.Yield(yield); err != nil && l.instance.Alive() {
		l.service.log.WarnContext(l.traced, "share of the CPU not changed", "lease", l.id, "error", err)
	}
}

package service

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/store"
)

// acquisition is one acquire on its way to a lease.
type acquisition struct {
	*Service
	who        caller
	request    *api.AcquireRequest
	template   string
	demand     Demand
	requestMAC []byte
	limits     Limits
	authority  broker.Lease
}

// Acquire implements api.LeaseServiceHandler.
func (s *Service) Acquire(ctx context.Context, request *api.AcquireRequest) (*api.AcquireResponse, error) {
	demand := Demand{Template: cmp.Or(request.GetTemplate(), api.DefaultTemplate), Subject: request.GetSubject(), Since: time.Now()}
	who, refusal := keyHolder(ctx)
	wait, err := Duration("wait", request.GetWait(), DefaultWait, maxWait)
	demand.Tenant, demand.Until = who.tenant, demand.Since.Add(wait)
	switch err = cmp.Or(refusal, err, checkAcquire(request)); {
	case err != nil:
	case s.config.Cluster == nil:
		return s.AcquireHere(ctx, request, demand)
	case s.config.Cluster.Records().InContact():
		return s.config.Cluster.Acquire(ctx, request, demand)
	default:
		err = errCutOff
	}
	s.countAcquire(ctx, demand, false, err)
	return nil, err
}

// AcquireHere is the rest of Acquire, on this node's own instances.
func (s *Service) AcquireHere(ctx context.Context, request *api.AcquireRequest, demand Demand) (*api.AcquireResponse, error) {
	a := &acquisition{Service: s, who: callerOf(ctx), request: request, template: demand.Template, demand: demand}
	lease, repeated, err := a.run(ctx)
	if cause := context.Cause(ctx); err != nil && errors.Is(cause, ErrMoved) {
		return nil, cause
	}
	if _, elsewhere := errors.AsType[*RepeatedError](err); !elsewhere {
		s.countAcquire(ctx, demand, repeated, err)
	}
	if err != nil {
		return nil, err
	}
	return &api.AcquireResponse{Lease: s.shown(lease)}, nil
}

func (s *Service) countAcquire(ctx context.Context, demand Demand, repeated bool, err error) {
	label, result := demand.Template, "leased"
	if s.config.Templates()[label] == nil {
		label = ""
	}
	switch {
	case repeated:
		result = "repeated"
	case err == nil:
		s.metrics.acquireSeconds.WithLabelValues(label).Observe(time.Since(demand.Since).Seconds())
	case ctx.Err() != nil:
		result = "cancelled"
	default:
		result = string(cmp.Or(api.ReasonOf(err), api.ReasonInternal))
	}
	s.metrics.acquires.WithLabelValues(label, result).Inc()
	// A counter that begins at one shows no increase.
	s.metrics.acquires.WithLabelValues(label, string(api.ReasonPoolExhausted))
}

func (a *acquisition) run(ctx context.Context) (lease *api.Lease, repeated bool, err error) {
	leave, err := a.enter(ctx)
	if err != nil {
		return nil, false, err
	}
	defer leave()
	if err := a.fingerprint(); err != nil {
		return nil, false, err
	}
	if a.config.Cluster != nil {
		return a.runShared(ctx)
	}
	return a.runAlone(ctx)
}

// runAlone lets the record's own write find a repeat where an instance is ready, which saves a look-up.
func (a *acquisition) runAlone(ctx context.Context) (lease *api.Lease, repeated bool, err error) {
	if offer, _ := a.Offer(a.demand); offer.Ready > 0 && !a.latelyRefused() {
		if lease, err = a.allocate(ctx); err == nil || ctx.Err() != nil {
			return lease, false, err
		}
		if errors.Is(err, store.ErrDuplicate) {
			a.config.Tenants.Refund(a.who.tenant)
			err = nil
		}
	}
	// Whatever stood in the way of a new lease, a repeat needs none.
	if lease, failure := a.earlier(ctx); lease != nil || failure != nil {
		return lease, lease != nil, failure
	}
	if err == nil {
		lease, err = a.allocate(ctx)
	}
	return lease, false, err
}

// refusedFor is how long a tenant that the store refused, or that repeated a key, is checked before
// it may claim an instance. The pool grows for each claim, even one that is handed back.
const refusedFor = 5 * time.Second

func (a *acquisition) latelyRefused() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return time.Since(a.refusedAt[a.who.tenant]) < refusedFor
}

func (a *acquisition) noteRefusal() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.refusedAt[a.who.tenant] = time.Now()
}

var errStillWaiting = api.Retryf(api.ReasonPoolExhausted, time.Second,
	"pool exhausted: no instance within the wait, because the template is being built or an acquire with the same key is waiting")

// await waits for event, no longer than the request would wait for an instance.
func (a *acquisition) await(ctx context.Context, event <-chan struct{}) error {
	select {
	case <-event:
		return nil
	default:
	}
	timer := time.NewTimer(time.Until(a.demand.Until))
	defer timer.Stop()
	select {
	case <-event:
		return nil
	case <-timer.C:
		return errStillWaiting
	case <-a.closing.Done():
		return shuttingDown()
	case <-ctx.Done():
		return ctx.Err()
	}
}

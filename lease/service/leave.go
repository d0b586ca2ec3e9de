package service

import (
	"context"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
)

// Quiesce is the first step of leaving: from now on no lease is admitted, and
// none expires, since its holder can no longer renew it. Calls still work.
func (s *Service) Quiesce() {
	s.leaving.Store(true)
	s.refuse()
}

// Leave takes the place of Close. Active leases run on for the next service, and
// so do those that ctx ends before they have delivered their outputs. Other releases finish.
func (s *Service) Leave(ctx context.Context) {
	s.Quiesce()
	for _, live := range s.refuse() {
		live.letGo()
	}
	s.wait(ctx)
}

// letGo has an active lease left as it is. Nothing in this service can end it afterwards.
func (l *Live) letGo() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.record.Lease.GetState() == api.StateActive && !l.isLeft() {
		l.record.SeenAt = l.service.clock.Now()
		close(l.left)
	}
}

func (l *Live) isLeft() bool {
	select {
	case <-l.left:
		return true
	default:
		return false
	}
}

// leave hands the lease on as a crash would, but with its record up to date.
func (l *Live) leave() {
	defer trace.SpanFromContext(l.traced).End()
	l.saveOrLog()
	l.saving.Lock()
	l.handedOn = true
	l.saving.Unlock()
	l.cancel(shuttingDown())
	if !l.departed() {
		_ = l.instance.Guest.Close()
	}
	<-l.begun
	l.claim.Leave()
	l.room.free()
	l.service.log.InfoContext(l.traced, "lease left for the next start", "lease", l.id)
}

// SetDraining implements api.OperatorServiceHandler.
func (s *Service) SetDraining(ctx context.Context, request *api.SetDrainingRequest) (*api.SetDrainingResponse, error) {
	who, err := operatorOf(ctx)
	if err != nil {
		return nil, err
	}
	if s.draining.Swap(request.GetDraining()) != request.GetDraining() {
		event := &api.AuditEvent{Time: timestamppb.New(s.clock.Now()), Action: "service.undrain", Tenant: who.tenant, KeyId: who.keyID}
		if request.GetDraining() {
			event.Action = "service.drain"
		}
		s.log.InfoContext(ctx, "admission changed", "draining", request.GetDraining())
		// A full disk is a reason to drain, and must not prevent it.
		if err := s.config.Store.Audit(ctx, event); err != nil {
			s.recordFailed(ctx, err)
		}
	}
	return &api.SetDrainingResponse{}, nil
}

// Refusal is why no new lease would be admitted now, in words for anyone, or empty.
func (s *Service) Refusal() string {
	switch {
	case s.draining.Load():
		return "draining: the operator has stopped new leases"
	case s.config.Disk.Free() < 0:
		return "the service's disk is full, so it takes no new leases"
	case s.fitsNoTemplate():
		return "host.disk has no space for the `disk` of any template: the operator can free some, lower disk, or set host.disk to overcommit"
	default:
		return s.config.Store.Refusal()
	}
}

// admit counts an acquire as an unfinished lease before it looks, so that a drain which has seen none stays empty.
func (s *Service) admit() (done func(), err error) {
	s.admitting.Add(1)
	done = func() { s.admitting.Add(-1) }
	if why := s.Refusal(); why != "" {
		done()
		return nil, api.Retryf(api.ReasonUnavailable, 5*time.Second, "%s", why)
	}
	return done, nil
}

func (s *Service) unfinishedLeases() uint32 {
	admitting := s.admitting.Load() // First, since it is a lease before it stops being an acquire.
	s.mu.Lock()
	defer s.mu.Unlock()
	return uint32(admitting) + uint32(len(s.leases))
}

package service

import (
	"context"
	"errors"
	"time"

	"github.com/cenkalti/backoff/v4"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset"
)

const (
	// guestHang only detects a guest that will never answer.
	guestHang = 30 * time.Second
	// exitGrace is how long a VMM whose channel closed may take to be reaped, on a busy host too.
	exitGrace = 5 * time.Second
)

// run is the lease's life after it is stored.
func (l *Live) run() {
	s := l.service
	s.work.Go(l.begin)
	if l.watch(); l.isLeft() {
		l.leave()
		return
	}
	revokedAt := l.revoke()
	span, ended := trace.SpanFromContext(l.traced), l.current().Lease
	defer span.End()
	span.AddEvent("revoked")
	span.SetAttributes(attribute.String("warmpool.end_reason", ended.GetEndReason()))
	l.cancel(leaseEnded(ended))
	if len(ended.GetOutputs()) == 0 {
		l.freeQuota()
	}
	l.count(ended)
	if err := l.save(l.event("lease.end", l.endedBy, "reason="+ended.GetEndReason())); err != nil {
		s.recordFailed(l.traced, err)
	}
	// Before the release is answered, so that its caller learns whether to trust what the commands gave.
	l.inspectDisk()
	close(l.revoked)

	l.need()
	<-l.begun
	// A tightening that is under way belongs in the receipt, and must not reach into the reset.
	l.tightening.Lock()
	l.tightening.Unlock() //nolint:staticcheck // It only waits.
	if !l.collectOutputs() {
		l.leave()
		return
	}
	l.freeQuota()
	l.awaitTemplate()
	l.yield(false)

	draft := receiptOf(l.current().Lease)
	draft.Revoked, draft.Traffic, draft.Adopted = revokedAt.UTC(), trafficOf(l.grant), l.adopted
	var last store.Record
	stored := false
	signed, err := reset.Release(l.traced, l.claim, reset.Ending{
		Credentials: l.grant.Credentials(), Receipt: draft, Key: s.config.SigningKey,
		Keep: func(signed *receipt.Signed) error {
			last = l.lastRecord(archive{signed.Envelope, l.earned}.pack())
			err := l.storeLast(last)
			stored = err == nil
			return err
		},
	})
	if err != nil {
		s.log.ErrorContext(l.traced, "lease has no receipt", "lease", l.id, "error", err)
		signed, last = &receipt.Signed{}, l.lastRecord(nil)
	}
	if signed.Receipt.Error != "" || err != nil {
		span.SetStatus(codes.Error, "the clean-up failed")
	}
	s.log.InfoContext(l.traced, "lease ended", "lease", l.id, "tenant", ended.GetContract().GetTenant(),
		"template", ended.GetContract().GetTemplate(), "reason", ended.GetEndReason(), "reusable_by", signed.Receipt.ReusableBy)
	l.finish(last, stored)
}

// revoke may be repeated, and returns when the lease's authority first ended.
func (l *Live) revoke() time.Time {
	l.grant.Revoke()
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.revokedAt.IsZero() {
		l.revokedAt = l.service.clock.Now()
	}
	return l.revokedAt
}

// watch returns once the lease has ended or was left.
func (l *Live) watch() {
	for unauthorised := l.unauthorised; !l.departed(); {
		select {
		case <-l.ending:
			return
		case <-l.left:
			return
		case <-unauthorised:
			l.revoke()
			l.saveOrLog()
			unauthorised = nil
		case <-l.instance.Machine.Exited():
			l.endForFault("")
		case <-l.instance.Guest.Done():
			l.endForFault("the guest closed its channel")
		}
	}
}

// endForFault ends a lease whose guest has failed, for what the host sees, or else for the symptom.
func (l *Live) endForFault(symptom string) {
	if err := l.instance.Guest.Err(); errors.Is(err, wire.ErrProtocol) {
		l.end(api.EndGuestFault, "the guest sent garbage: "+wire.Printable(err.Error()), "")
		return
	}
	// A dying VMM's channel closes first. Nothing can use a closed channel meanwhile.
	grace := time.NewTimer(exitGrace)
	defer grace.Stop()
	select {
	case <-l.instance.Machine.Exited():
		l.end(api.EndInstanceDied, "the machine's process ended", "")
	case <-grace.C:
		l.end(api.EndGuestFault, symptom, "")
	case <-l.ending:
	case <-l.left:
	}
}

func (l *Live) count(ended *api.Lease) {
	m, template := l.service.metrics, ended.GetContract().GetTemplate()
	m.active.WithLabelValues(template).Dec()
	m.ended.WithLabelValues(template, ended.GetEndReason()).Inc()
	m.leaseSeconds.WithLabelValues(template).Add(max(l.current().SeenAt.Sub(l.acquired), 0).Seconds())
}

func (l *Live) lastRecord(packed []byte) store.Record {
	record := l.current()
	record.Lease, record.Resume = proto.CloneOf(record.Lease), nil
	record.Lease.State, record.Receipt, record.RetainUntil = api.StateEnded, packed, l.service.clock.Now().Add(l.limits.Retention)
	return record
}

// finish gives out the receipt. Until the store takes it, it is served from memory.
func (l *Live) finish(record store.Record, stored bool) {
	s := l.service
	l.mu.Lock()
	l.record, l.values = record, nil
	l.mu.Unlock()
	l.room.free()
	close(l.finished)
	for pause, open := retries(), true; !stored && open; {
		open = s.sleep(s.closing, pause.NextBackOff())
		err := l.storeLast(record)
		stored = err == nil || errors.Is(err, store.ErrEnded)
	}
	l.countOutput(-l.room.collected.Load())
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.leases, l.id)
}

func retries() backoff.BackOff {
	return backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(200*time.Millisecond), backoff.WithMaxInterval(15*time.Second), backoff.WithMaxElapsedTime(0))
}

// sleep reports whether all of d passed before ctx ended.
func (s *Service) sleep(ctx context.Context, d time.Duration) bool {
	timer := s.clock.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.Chan():
		return true
	case <-ctx.Done():
		return false
	}
}

// Release implements api.LeaseServiceHandler.
func (s *Service) Release(ctx context.Context, request *api.ReleaseRequest) (*api.ReleaseResponse, error) {
	record, live, err := s.find(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	who := callerOf(ctx)
	if live != nil {
		live.end(api.EndReleased, "", who.keyID)
		reached := live.revoked
		if request.GetWait() {
			reached = live.finished
		}
		if record, err = live.after(ctx, reached); err != nil {
			return nil, err
		}
	}
	response := &api.ReleaseResponse{Lease: s.shown(record.Lease)}
	if !request.GetWait() {
		return response, nil
	}
	if err := reserveReceipt(ctx, record.Receipt); err != nil {
		return nil, err
	}
	response.Receipt, err = plainReceipt(record.Receipt)
	return response, err
}

package service

import (
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

// check is nil only while the lease is active. It does not wait for the expiry loop to see that its time is up.
func (l *Live) check() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.checkLocked()
}

func (l *Live) checkLocked() error {
	if l.isLeft() {
		return shuttingDown()
	}
	now := l.service.clock.Now()
	if at, reason := l.dueLocked(now); !now.Before(at) {
		l.endLocked(reason, "", "")
	}
	if lease := l.record.Lease; lease.GetState() != api.StateActive {
		return leaseEnded(lease)
	}
	return nil
}

// dueLocked is the earliest that the lease could end by itself, and why it would.
func (l *Live) dueLocked(now time.Time) (time.Time, string) {
	if l.service.leaving.Load() {
		return l.deadline(), api.EndDeadline
	}
	idleSince := l.lastActive
	if l.busy > 0 {
		idleSince = now
	}
	if idle := idleSince.Add(l.limits.IdleTimeout); l.limits.IdleTimeout > 0 && idle.Before(l.expires) {
		return idle, api.EndIdle
	}
	if l.expires.Before(l.deadline()) {
		return l.expires, api.EndExpired
	}
	return l.deadline(), api.EndDeadline
}

func (l *Live) deadline() time.Time { return l.acquired.Add(l.limits.MaxLifetime) }

// review ends the lease or its authority if their time is up, and schedules the next look.
func (l *Live) review() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.checkLocked() != nil {
		return
	}
	now := l.service.clock.Now()
	next, _ := l.dueLocked(now)
	switch until := l.acquired.Add(l.limits.Authority); {
	case l.authorityOver:
	case !now.Before(until):
		l.authorityOver = true
		close(l.unauthorised)
	case until.Before(next):
		next = until
	}
	l.service.schedule.by(l, next)
}

// end has the lease end for this reason, unless it has for another. keyID is who asked, if anyone did.
func (l *Live) end(reason, detail, keyID string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endLocked(reason, detail, keyID)
}

func (l *Live) endLocked(reason, detail, keyID string) {
	if l.record.Lease.GetState() != api.StateActive || l.isLeft() {
		return
	}
	l.record.SeenAt, l.endedBy = l.service.clock.Now(), keyID
	l.editLocked(func(lease *api.Lease) {
		lease.State, lease.EndReason, lease.EndDetail = api.StateEnding, reason, detail
		lease.EndedAt = timestamppb.New(l.record.SeenAt)
	})
	l.service.schedule.remove(l)
	close(l.ending)
}

// Renew implements api.LeaseServiceHandler.
func (s *Service) Renew(ctx context.Context, request *api.RenewRequest) (*api.RenewResponse, error) {
	l, err := s.active(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	ttl, err := shortened("ttl", request.GetTtl(), 0)
	if err != nil {
		return nil, err
	}
	if ttl == 0 {
		ttl = l.limits.TTL
	}
	if err := l.renew(ctx, ttl); err != nil {
		return nil, err
	}
	l.review()
	return &api.RenewResponse{Lease: s.shown(l.current().Lease)}, nil
}

// renew stores the new expiry before it counts, and then looks again whether the lease is active.
func (l *Live) renew(ctx context.Context, ttl time.Duration) error {
	l.saving.Lock()
	defer l.saving.Unlock()
	if err := l.check(); err != nil {
		return err
	}
	now := l.service.clock.Now()
	expires := now.Add(min(ttl, l.deadline().Sub(now)))
	move := func(lease *api.Lease) { lease.ExpiresAt = timestamppb.New(expires) }
	record := l.current()
	if record.Lease.GetState() != api.StateActive {
		return leaseEnded(record.Lease)
	}
	record.Lease, record.SeenAt = proto.CloneOf(record.Lease), now
	move(record.Lease)
	if err := l.service.config.Store.Update(ctx, record, nil); errors.Is(err, store.ErrEnded) {
		l.endAsGivenUp()
	} else if err != nil {
		return l.service.unrecorded(ctx, err)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if err := l.checkLocked(); err != nil {
		return err
	}
	l.expires, l.record.SeenAt = expires, now
	l.editLocked(move)
	return nil
}

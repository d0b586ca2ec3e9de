package lease

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// minRenewalGap keeps renewals from crowding together before a hard deadline.
const minRenewalGap = 50 * time.Millisecond

// hold returns a handle that keeps the lease alive.
func (c *Client) hold(info *Info) (*Lease, error) {
	if info.GetState() != api.StateActive {
		return nil, errorf(api.ReasonLeaseEnded, "lease %s has ended: %s", info.GetId(), info.GetEndReason())
	}
	l := c.Lease(info.GetId())
	l.mu.Lock()
	defer l.mu.Unlock()
	left := timeLeft(info)
	l.info, l.held = info, true
	l.renewal = time.AfterFunc(left/3, l.keepAlive)
	l.expiry = time.AfterFunc(left, l.expire)
	return l, nil
}

// expire waits once more for a service that is down, since a restart gives every lease time to be renewed.
func (l *Lease) expire() {
	l.mu.Lock()
	wait := l.down && !l.graced && l.expiry != nil
	if wait {
		l.graced = true
		l.expiry.Reset(l.client.reconnectFor)
	}
	l.mu.Unlock()
	if !wait {
		l.lose(errorf(api.ReasonLeaseEnded, "lease %s reached its expiry: the service did not extend it in time", l.id))
	}
}

type holderKey struct{}

// patiently marks calls as the holder's, if this handle is that.
func (l *Lease) patiently(ctx context.Context) context.Context {
	if !l.held {
		return ctx
	}
	return context.WithValue(ctx, holderKey{}, l)
}

// timeLeft is by the service's own clock, so this machine's may be wrong.
func timeLeft(info *Info) time.Duration {
	left, _ := time.ParseDuration(info.GetExpiresIn())
	return left
}

// Renew moves the expiry to ttl from now; zero is the lease's own TTL. A handle
// that renews by itself asks for the same from then on.
func (l *Lease) Renew(ctx context.Context, ttl time.Duration) (*Info, error) {
	return l.renew(ctx, &ttl)
}

// renew asks for a new TTL or, given nil, for the one in force when its turn comes.
func (l *Lease) renew(ctx context.Context, asked *time.Duration) (*Info, error) {
	select {
	case l.renewing <- struct{}{}:
		defer func() { <-l.renewing }()
	case <-ctx.Done():
		return nil, l.client.explain(ctx, ctx.Err())
	}
	l.mu.Lock()
	ttl, before := *cmp.Or(asked, &l.ttl), timeLeft(l.info)
	l.mu.Unlock()
	response, err := l.client.Leases.Renew(l.patiently(ctx), &api.RenewRequest{Lease: l.id, Ttl: spell(ttl)})
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	left := timeLeft(response.GetLease())
	period := left
	if ttl != l.ttl {
		// A renewal that was given up may still reach the service, with the old TTL.
		period = min(left, before)
	}
	l.info, l.ttl, l.down, l.graced = response.GetLease(), ttl, false, false
	if l.renewal != nil {
		l.renewal.Reset(max(period/3, minRenewalGap))
		l.expiry.Reset(left)
	}
	return l.info, nil
}

// keepAlive makes one attempt, short enough that a connection that hangs leaves time for more.
func (l *Lease) keepAlive() {
	period := timeLeft(l.Info())
	ctx, cancel := context.WithTimeout(l.life, max(period/4, time.Second))
	defer cancel()
	_, err := l.renew(ctx, nil)
	switch {
	case err == nil:
	case isOver(err), errors.Is(err, ErrUnauthenticated):
		l.lose(&Error{Reason: api.ReasonLeaseEnded, Message: err.Error(), cause: err})
	default:
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.renewal != nil {
			l.renewal.Reset(max(min(period/20, time.Second), minRenewalGap))
		}
	}
}

// StopRenewing leaves the lease to its expiry, or to another holder. The handle stays usable.
func (l *Lease) StopRenewing() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.renewal != nil {
		l.renewal.Stop()
		l.expiry.Stop()
		l.renewal, l.expiry = nil, nil
	}
}

func (l *Lease) lose(cause *Error) {
	l.StopRenewing()
	l.end(cause)
}

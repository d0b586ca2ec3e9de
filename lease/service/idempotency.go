package service

import (
	"context"
	"crypto/hmac"
	"errors"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

type tenantKey struct{ tenant, key string }

// enter waits until no other acquire has the same idempotency key. One that
// succeeded has then left its record, and one that failed has left nothing.
func (a *acquisition) enter(ctx context.Context) (leave func(), err error) {
	key := tenantKey{a.who.tenant, a.request.GetIdempotencyKey()}
	a.mu.Lock()
	for first := a.acquiring[key]; first != nil; first = a.acquiring[key] {
		a.mu.Unlock()
		if err := a.await(ctx, first); err != nil {
			return nil, err
		}
		a.mu.Lock()
	}
	defer a.mu.Unlock()
	if a.closing.Err() != nil {
		return nil, shuttingDown()
	}
	a.work.Add(1)
	if key.key == "" {
		return a.work.Done, nil
	}
	left := make(chan struct{})
	a.acquiring[key] = left
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		delete(a.acquiring, key)
		close(left)
		a.work.Done()
	}, nil
}

// fingerprint sets requestMAC, if the request may be repeated.
func (a *acquisition) fingerprint() error {
	if a.request.GetIdempotencyKey() == "" {
		return nil
	}
	asked := proto.CloneOf(a.request)
	asked.Template, asked.Wait = a.template, ""
	body, err := proto.MarshalOptions{Deterministic: true}.Marshal(asked)
	a.requestMAC = a.mac(append([]byte("request "), body...))
	return err
}

// earlier returns the lease that the request's idempotency key already has, if there is one.
func (a *acquisition) earlier(ctx context.Context) (*api.Lease, error) {
	key := a.request.GetIdempotencyKey()
	if key == "" {
		return nil, nil
	}
	record, err := a.config.Store.GetByKey(ctx, a.who.tenant, key)
	switch {
	case errors.Is(err, store.ErrNotFound):
		return nil, nil
	case err != nil:
		return nil, err
	}
	a.noteRefusal()
	if !hmac.Equal(record.RequestMAC, a.requestMAC) {
		return nil, api.Errorf(api.ReasonIdempotencyConflict,
			"idempotency key %q was used for lease %s with other parameters: repeat those, or use a new key", key, record.Lease.GetId())
	}
	if node := a.otherNode(record.Lease.GetId()); node != "" && record.Lease.GetState() != api.StateEnded {
		return nil, &RepeatedError{node}
	}
	if live := a.inMemory(record.Lease.GetId()); live != nil {
		return live.current().Lease, nil
	}
	// It may have finished since it was read.
	record, err = a.config.Store.Get(ctx, record.Lease.GetId())
	return record.Lease, err
}

package store

import (
	"context"
	"errors"
)

// Refusal implements Store.
func (r *Redis) Refusal() string {
	if r.full.Load() || r.fullFor.Load() != nil {
		return ErrFull.Error()
	}
	return ""
}

// askAgainForRoom is for the server that last refused a lease, which in a Cluster may not be the one that heartbeats reach.
func (r *Redis) askAgainForRoom(ctx context.Context) {
	tenant := r.fullFor.Load()
	if tenant == nil {
		return
	}
	if err := r.Admits(ctx, *tenant, "", Quota{}); !errors.Is(err, ErrFull) {
		r.fullFor.CompareAndSwap(tenant, nil)
	}
}

package store

import (
	"context"
	"sync"
)

// turns lets each tenant run one long read at a time, so that it holds one connection however many it asks for.
type turns struct{ tenants sync.Map }

// take waits for the tenant's turn. Reads over all tenants share the turn of "".
func (t *turns) take(ctx context.Context, tenant string) (done func(), err error) {
	stored, _ := t.tenants.LoadOrStore(tenant, make(chan struct{}, 1))
	turn := stored.(chan struct{})
	select {
	case turn <- struct{}{}:
		return func() { <-turn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

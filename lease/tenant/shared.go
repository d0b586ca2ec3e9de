package tenant

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/warmpool/warmpool/lease/store"
)

// Peers are the other nodes of a pool whose store is shared. The store then
// enforces quotas, and holds the operator's key sealed, for every node's file.
type Peers interface {
	Seal(purpose string, secret []byte) []byte
	Unseal(purpose string, sealed []byte) ([]byte, error)
	// Announce has the nodes that can be reached Accept a change before it returns.
	Announce(context.Context, store.Tenant)
}

const adminKeyPurpose = "admin key"

// Accept takes in a tenant as another node stored it, unless a later version is known.
func (r *Registry) Accept(tenant store.Tenant) error {
	r.accepting.Lock()
	defer r.accepting.Unlock()
	if !r.install(tenant) || tenant.SealedKey == nil || r.peers == nil {
		return nil
	}
	key, err := r.peers.Unseal(adminKeyPurpose, tenant.SealedKey)
	if err != nil {
		return err
	}
	// A node must be able to restart on a full disk.
	if has, _ := os.ReadFile(r.adminKeyFile); bytes.Equal(bytes.TrimSpace(has), key) {
		return nil
	}
	return r.replaceAdminKeyFile(string(key), func() error { return nil })
}

// Refresh reads every tenant from the store. A change that the store has lost
// is put back, so that a revoked key stays revoked after Redis fails over.
func (r *Registry) Refresh(ctx context.Context) error {
	tenants, err := r.store.Tenants(ctx)
	if err != nil {
		return fmt.Errorf("read the tenants: %w", err)
	}
	stored := map[string]int64{}
	for _, tenant := range tenants {
		stored[tenant.Name], err = tenant.Version, errors.Join(err, r.Accept(tenant))
	}
	for _, name := range r.Names() {
		if known, _ := r.copyOf(name); known.Version > stored[name] {
			if failure := r.store.PutTenant(ctx, known, nil); !errors.Is(failure, store.ErrConflict) {
				err = errors.Join(err, failure)
			}
		}
	}
	return err
}

// Quota is the limits of a tenant that exists.
func (r *Registry) Quota(name string) store.Quota {
	r.mu.Lock()
	defer r.mu.Unlock()
	return store.Quota{MaxLeases: r.tenants[name].MaxLeases, Rate: r.tenants[name].Rate}
}

// Refusal puts a shared store's refusal of a tenant's lease in the API's words. For any other error it is nil.
func (r *Registry) Refusal(name string, err error) error {
	if tooFast, ok := errors.AsType[*store.RateError](err); ok {
		return rateLimited(name, r.Quota(name).Rate, tooFast.RetryAfter)
	}
	if errors.Is(err, store.ErrQuota) {
		return quotaExceeded(name, r.Quota(name).MaxLeases)
	}
	return nil
}

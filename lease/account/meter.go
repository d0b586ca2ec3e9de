// Package account lists all that a tenant, a guest or a caller with no key can
// make the service hold, and counts it against whoever caused it.
package account

import (
	"sync"

	"golang.org/x/sync/semaphore"
)

// Meter gives each tenant its own allowance of one resource. It is safe for concurrent use.
type Meter struct {
	each    int64
	tenants sync.Map
}

// NewMeter returns a meter on which each tenant may hold up to each.
func NewMeter(each int64) *Meter { return &Meter{each: each} }

// Of is a tenant's allowance. Only the operator adds tenants, so none is ever forgotten.
func (m *Meter) Of(tenant string) *semaphore.Weighted {
	allowance, ok := m.tenants.Load(tenant)
	if !ok {
		allowance, _ = m.tenants.LoadOrStore(tenant, semaphore.NewWeighted(m.each))
	}
	return allowance.(*semaphore.Weighted)
}

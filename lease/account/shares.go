package account

import (
	"container/list"
	"context"
	"sync"
)

// Share is what one tenant may hold of a whole: all but a quarter, which is rounded up.
func Share[N int | int64](whole N) N { return whole - (whole+3)/4 }

// Claim is one lease's place among its tenant's.
type Claim struct {
	Tenant, Template string
	Memory           int64
	// MaxLeases bounds the tenant's leases of the template, and MaxMemory
	// the memory of all its leases but a first. Zero is no bound.
	MaxLeases int
	MaxMemory int64
}

// Shares counts the instances that each tenant holds, from its acquire to the
// end of the reset. The zero value is ready, and it is safe for concurrent use.
type Shares struct {
	mu      sync.Mutex
	tenants map[string]*holding
}

type holding struct {
	leases     int
	byTemplate map[string]int
	memory     int64
	// waiting holds *waiter, in their order of arrival. None of them fits.
	waiting list.List
}

type waiter struct {
	Claim
	admitted chan struct{}
}

func (s *Shares) of(tenant string) *holding {
	if s.tenants == nil {
		s.tenants = map[string]*holding{}
	}
	if s.tenants[tenant] == nil {
		s.tenants[tenant] = &holding{byTemplate: map[string]int{}}
	}
	return s.tenants[tenant]
}

func (h *holding) fits(c Claim) bool {
	return (c.MaxLeases == 0 || h.byTemplate[c.Template] < c.MaxLeases) &&
		(c.MaxMemory == 0 || h.leases == 0 || h.memory+c.Memory <= c.MaxMemory)
}

func (h *holding) add(c Claim, leases int) {
	h.leases += leases
	h.byTemplate[c.Template] += leases
	h.memory += int64(leases) * c.Memory
}

// Leases is how many claims a tenant holds.
func (s *Shares) Leases(tenant string) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.of(tenant).leases
}

// Fits reports whether Take would not wait.
func (s *Shares) Fits(c Claim) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.of(c.Tenant).fits(c)
}

// Take counts a claim until free is called, which may be repeated. One that does not fit waits, until ctx ends.
func (s *Shares) Take(ctx context.Context, c Claim) (free func(), err error) {
	free = sync.OnceFunc(func() { s.free(c) })
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.of(c.Tenant)
	if h.fits(c) {
		h.add(c, 1)
		return free, nil
	}
	w := &waiter{c, make(chan struct{})}
	place := h.waiting.PushBack(w)
	s.mu.Unlock()
	select {
	case <-w.admitted:
	case <-ctx.Done():
	}
	s.mu.Lock()
	select {
	case <-w.admitted:
		return free, nil
	default:
		h.waiting.Remove(place)
		return nil, context.Cause(ctx)
	}
}

func (s *Shares) free(c Claim) {
	s.mu.Lock()
	defer s.mu.Unlock()
	h := s.of(c.Tenant)
	h.add(c, -1)
	for place := h.waiting.Front(); place != nil; {
		w, next := place.Value.(*waiter), place.Next()
		if h.fits(w.Claim) {
			h.add(w.Claim, 1)
			h.waiting.Remove(place)
			close(w.admitted)
		}
		place = next
	}
}

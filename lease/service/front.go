package service

import (
	"context"
	"maps"
	"slices"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

// TenantOf is the tenant that a context from Identify acts for.
func TenantOf(ctx context.Context) string { return callerOf(ctx).tenant }

// HasTemplate reports whether a template is configured.
func (s *Service) HasTemplate(name string) bool { return s.config.Templates()[name] != nil }

// AcquireWithToken is Acquire and IssueToken in one, under the acquire's audit event.
func (s *Service) AcquireWithToken(ctx context.Context, request *api.AcquireRequest) (lease *api.Lease, token string, err error) {
	acquired, err := s.Acquire(ctx, request)
	if err != nil {
		return nil, "", err
	}
	if lease = acquired.GetLease(); lease.GetState() != api.StateActive {
		return nil, "", leaseEnded(lease)
	}
	return lease, s.token(lease.GetId(), callerOf(ctx).keyID), nil
}

// FindToken returns the active lease that has a token which matches, for a
// request that proves it knows a token without saying which. Both are empty if there is none.
func (s *Service) FindToken(ctx context.Context, matches func(token string) bool) (lease, token string, err error) {
	s.mu.Lock()
	lives := slices.Collect(maps.Values(s.leases))
	s.mu.Unlock()
	lease, token = s.matchToken(each(lives, func(l *Live) *api.Lease { return l.current().Lease }), matches)
	if token != "" || s.config.Cluster == nil {
		return lease, token, nil
	}
	for filter := (store.Filter{State: api.StateActive, Limit: maxPage}); ; {
		leases, err := s.config.Store.List(ctx, filter)
		if lease, token = s.matchToken(leases, matches); token != "" || len(leases) < maxPage {
			return lease, token, err
		}
		filter.Before = leases[maxPage-1].GetId()
	}
}

func (s *Service) matchToken(leases []*api.Lease, matches func(token string) bool) (id, token string) {
	keys := s.config.Tenants.ValidKeys()
	for _, lease := range leases {
		for _, keyID := range keys[lease.GetContract().GetTenant()] {
			if token := s.token(lease.GetId(), keyID); lease.GetState() == api.StateActive && matches(token) {
				return lease.GetId(), token
			}
		}
	}
	return "", ""
}

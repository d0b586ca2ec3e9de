package service

import (
	"context"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/driver"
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

// CapsOf is the size of a template's machines, if this node has the template and the caller may use it.
func (s *Service) CapsOf(ctx context.Context, name string) (caps driver.Caps, known bool) {
	if t := s.config.Templates()[name]; t != nil && s.config.Tenants.Allows(TenantOf(ctx), name) {
		return t.Caps, true
	}
	return caps, false
}

// TenantValue is Value for what all the leases of the lease's tenant share. create may run and be discarded.
func (l *Live) TenantValue(key any, create func() any) any {
	name := [2]any{l.Tenant(), key}
	value, ok := l.service.tenantValues.Load(name)
	if !ok {
		value, _ = l.service.tenantValues.LoadOrStore(name, create())
	}
	return value
}

package service

import (
	"cmp"
	"context"
	"strconv"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

const defaultOverlap = time.Hour

// CreateTenant implements api.OperatorServiceHandler.
func (s *Service) CreateTenant(ctx context.Context, request *api.CreateTenantRequest) (*api.CreateTenantResponse, error) {
	who, err := operatorOf(ctx)
	if err != nil {
		return nil, err
	}
	key, err := s.config.Tenants.Create(ctx, who.keyID, request)
	if err != nil {
		return nil, err
	}
	return &api.CreateTenantResponse{Tenant: s.config.Tenants.Describe(request.GetName()), Key: key}, nil
}

// UpdateTenant implements api.OperatorServiceHandler.
func (s *Service) UpdateTenant(ctx context.Context, request *api.UpdateTenantRequest) (*api.UpdateTenantResponse, error) {
	who, err := operatorOf(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.config.Tenants.Update(ctx, who.keyID, request); err != nil {
		return nil, err
	}
	return &api.UpdateTenantResponse{Tenant: s.describe(ctx, request.GetName())[0]}, nil
}

// ListTenants implements api.OperatorServiceHandler.
func (s *Service) ListTenants(ctx context.Context, _ *api.ListTenantsRequest) (*api.ListTenantsResponse, error) {
	if _, err := operatorOf(ctx); err != nil {
		return nil, err
	}
	return &api.ListTenantsResponse{Tenants: s.describe(ctx, s.config.Tenants.Names()...)}, nil
}

// RotateKey implements api.OperatorServiceHandler.
func (s *Service) RotateKey(ctx context.Context, request *api.RotateKeyRequest) (*api.RotateKeyResponse, error) {
	who, err := operatorOf(ctx)
	if err != nil {
		return nil, err
	}
	overlap, err := Duration("overlap", request.GetOverlap(), defaultOverlap, maxOverlap)
	if err != nil {
		return nil, err
	}
	key, err := s.config.Tenants.Rotate(ctx, who.keyID, request.GetTenant(), overlap)
	if err != nil {
		return nil, err
	}
	return &api.RotateKeyResponse{Tenant: s.config.Tenants.Describe(request.GetTenant()), Key: key}, nil
}

// RevokeKey implements api.OperatorServiceHandler.
func (s *Service) RevokeKey(ctx context.Context, request *api.RevokeKeyRequest) (*api.RevokeKeyResponse, error) {
	who, err := operatorOf(ctx)
	if err != nil {
		return nil, err
	}
	name, err := s.config.Tenants.Revoke(ctx, who.keyID, request.GetKeyId())
	if err != nil {
		return nil, err
	}
	return &api.RevokeKeyResponse{Tenant: s.config.Tenants.Describe(name)}, nil
}

// GetUsage implements api.OperatorServiceHandler.
func (s *Service) GetUsage(ctx context.Context, request *api.GetUsageRequest) (*api.GetUsageResponse, error) {
	who, err := keyHolder(ctx)
	if err != nil {
		return nil, err
	}
	name, err := who.scope(request.GetTenant())
	if err = cmp.Or(err, checkDay("from", request.GetFrom()), checkDay("to", request.GetTo())); err != nil {
		return nil, err
	}
	if err := reserveListing(ctx); err != nil {
		return nil, err
	}
	usage, err := s.config.Store.Usage(ctx, name, request.GetFrom(), request.GetTo())
	return &api.GetUsageResponse{Usage: usage}, err
}

func checkDay(field, text string) error {
	if _, err := time.Parse(time.DateOnly, text); text != "" && err != nil {
		return api.Errorf(api.ReasonInvalid, "%s: %.40q is not a day: write it as YYYY-MM-DD", field, text)
	}
	return nil
}

// ListAudit implements api.OperatorServiceHandler.
func (s *Service) ListAudit(ctx context.Context, request *api.ListAuditRequest) (*api.ListAuditResponse, error) {
	if _, err := operatorOf(ctx); err != nil {
		return nil, err
	}
	cursor, err := strconv.ParseInt(cmp.Or(request.GetPageToken(), "0"), 10, 64)
	if err != nil {
		return nil, badPageToken()
	}
	events, cursor, err := s.config.Store.Events(ctx, request.GetTenant(), cursor, pageSize(request.GetPageSize()))
	response := &api.ListAuditResponse{Events: events}
	if cursor != 0 {
		response.NextPageToken = strconv.FormatInt(cursor, 10)
	}
	return response, err
}

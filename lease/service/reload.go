package service

import (
	"context"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
)

// Reload implements api.OperatorServiceHandler.
func (s *Service) Reload(ctx context.Context, _ *api.ReloadRequest) (*api.ReloadResponse, error) {
	who, err := operatorOf(ctx)
	if err != nil {
		return nil, err
	}
	if s.config.Reload == nil {
		return nil, api.Errorf(api.ReasonInvalid, "this service has no configuration to reload: only `warmpool serve` has")
	}
	needRestart, err := s.config.Reload(ctx)
	switch {
	case err == nil:
	case ctx.Err() != nil:
		return nil, err
	default:
		return nil, api.Errorf(api.ReasonInvalid, "not reloaded, so the old configuration still serves: %s", valid(err.Error()))
	}
	event := &api.AuditEvent{Time: timestamppb.New(s.clock.Now()), Action: "service.reload", Tenant: who.tenant, KeyId: who.keyID}
	if err := s.config.Store.Audit(ctx, event); err != nil {
		s.recordFailed(ctx, err)
	}
	return &api.ReloadResponse{NeedRestart: needRestart}, nil
}

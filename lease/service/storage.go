package service

import (
	"context"

	"github.com/warmpool/warmpool/lease/api"
)

// DeleteOutputs implements api.LeaseServiceHandler.
func (s *Service) DeleteOutputs(context.Context, *api.DeleteOutputsRequest) (*api.DeleteOutputsResponse, error) {
	return nil, api.Errorf(api.ReasonUnavailable, "the records cannot yet mark outputs as deleted")
}

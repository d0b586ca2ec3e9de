package service

import (
	"context"
	"maps"
	"slices"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool"
)

// GetStatus implements api.OperatorServiceHandler.
func (s *Service) GetStatus(ctx context.Context, _ *api.GetStatusRequest) (*api.GetStatusResponse, error) {
	who, err := keyHolder(ctx)
	if err != nil {
		return nil, err
	}
	templates, pools := s.config.Templates(), map[string]pool.TemplateStatus{}
	names := slices.Collect(maps.Keys(templates))
	for _, p := range s.config.Pool.Status().Templates {
		pools[p.Name], names = p, append(names, p.Name)
	}
	slices.Sort(names)

	response := &api.GetStatusResponse{Tenant: s.describe(ctx, who.tenant)[0], Operator: who.operator(), Ready: true, Refusal: s.Refusal()}
	if response.Draining = s.draining.Load(); who.operator() {
		response.UnfinishedLeases = s.unfinishedLeases()
	}
	holders := s.holders()
	for _, name := range slices.Compact(names) {
		template, p := templates[name], pools[name]
		response.Ready = response.Ready && (template == nil || p.Warmed)
		status := publicStatus(name, template, p)
		switch {
		case who.operator():
			addOperatorStatus(status, template, p, holders)
			if template != nil && status.GetCause() == "" && !s.config.Disk.Holds(template.Caps.Disk) {
				status.Cause = "no lease is admitted, since its `disk` is more than the free space: free some, lower disk, or set host.disk"
			}
		case template == nil || !s.config.Tenants.Allows(who.tenant, name):
			continue
		}
		response.Templates = append(response.Templates, status)
	}
	if s.config.Cluster != nil {
		s.config.Cluster.AddStatus(ctx, response)
	}
	return response, nil
}

// holders maps incarnations to their leases. One that was reset in place may have had several, and the newest counts.
func (s *Service) holders() map[string]string {
	s.mu.Lock()
	defer s.mu.Unlock()
	holders := make(map[string]string, len(s.leases))
	for id, live := range s.leases {
		holders[live.instance.ID] = max(holders[live.instance.ID], id)
	}
	return holders
}

// publicStatus takes a nil template for one that was removed, and a zero p for one that was never built.
func publicStatus(name string, template *Template, p pool.TemplateStatus) *api.TemplateStatus {
	status := &api.TemplateStatus{Name: name, State: api.TemplateServing, Ready: uint32(p.Count(pool.Ready))}
	switch {
	case template == nil:
		status.State = api.TemplateRemoved
		return status
	case p.Failure != nil, p.Version == "" && template.Failure != nil:
		status.State = api.TemplateFailing
	case p.Version == "":
		status.State = api.TemplateBuilding
	}
	status.Driver, status.Boundary = template.Driver.Name, string(template.Driver.Boundary)
	status.ResetLevel, status.ImageDigest = levelName(template.Level), template.ImageDigest
	return status
}

func addOperatorStatus(status *api.TemplateStatus, template *Template, p pool.TemplateStatus, holders map[string]string) {
	status.Starting = uint32(p.Count(pool.Starting) + p.Count(pool.Proving))
	status.Leased, status.Resetting, status.Waiting = uint32(p.Count(pool.Leased)), uint32(p.Count(pool.Resetting)), uint32(p.Waiters)
	status.Min, status.Max, status.Target, status.TargetReason = uint32(p.WarmMin), uint32(p.WarmMax), uint32(p.Target), p.Why
	if p.Budget > 0 {
		status.Budget = spell(p.Budget)
	}
	switch {
	case template != nil && template.Failure != nil:
		status.Cause, status.RetryAt = "build: "+template.Failure.Error(), timestamppb.New(template.RetryAt)
	case p.Failure != nil:
		status.Cause, status.RetryAt = p.Failure.Cause, timestamppb.New(p.Failure.RetryAt)
	case p.NextFailure != nil:
		status.Cause, status.RetryAt = "the new version: "+p.NextFailure.Cause, timestamppb.New(p.NextFailure.RetryAt)
	}
	status.Cause = valid(status.GetCause())
	status.Instances = each(p.Instances, func(i pool.InstanceStatus) *api.InstanceStatus {
		instance := &api.InstanceStatus{
			Id: i.ID, Incarnation: i.Incarnation, State: string(i.State), Pid: uint32(i.PID), Since: timestamppb.New(i.Since),
			Tenant: i.Tenant, Subject: i.Subject,
		}
		if i.State == pool.Leased {
			instance.Lease = holders[i.Incarnation]
		}
		return instance
	})
}

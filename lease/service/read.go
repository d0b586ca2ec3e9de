package service

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

func leaseNotFound(id string) error {
	// A key or token that was given in the ID's place must not come back in a message.
	if !strings.HasPrefix(id, idPrefix) {
		return api.Errorf(api.ReasonLeaseNotFound, "lease not found: a lease's ID starts with %q", idPrefix)
	}
	return api.Errorf(api.ReasonLeaseNotFound, "lease %.64q not found", id)
}

func leaseEnded(lease *api.Lease) error {
	why := lease.GetEndReason()
	if detail := lease.GetEndDetail(); detail != "" {
		why += ": " + detail
	}
	return api.Errorf(api.ReasonLeaseEnded, "lease %s has ended (%s)", lease.GetId(), why)
}

func (s *Service) inMemory(id string) *Live {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.leases[id]
}

// find returns a lease that the caller oversees and, unless it is finished, what runs it.
func (s *Service) find(ctx context.Context, id string) (record store.Record, live *Live, err error) {
	id = strings.TrimSpace(id)
	if node := s.otherNode(id); node != "" {
		record, err = s.findElsewhere(ctx, node, id)
		return record, nil, err
	}
	if live = s.inMemory(id); live != nil {
		_ = live.check()
		record = live.current()
	} else {
		record, err = s.config.Store.Get(ctx, id)
		// One that is stored as unfinished has not been told to its caller yet.
		if errors.Is(err, store.ErrNotFound) || err == nil && !s.clock.Now().Before(record.RetainUntil) {
			return record, nil, leaseNotFound(id)
		}
	}
	if err == nil && !callerOf(ctx).oversees(record.Lease) {
		err = leaseNotFound(id)
	}
	return record, live, err
}

// active returns a lease that the caller oversees, and that has not ended.
func (s *Service) active(ctx context.Context, id string) (*Live, error) {
	record, live, err := s.find(ctx, id)
	if err == nil && record.Lease.GetState() != api.StateActive {
		err = leaseEnded(record.Lease)
	}
	return live, err
}

// owned returns an active lease of the tenant whose key the caller holds.
func (s *Service) owned(ctx context.Context, id string) (caller, *Live, error) {
	who, err := keyHolder(ctx)
	if err != nil {
		return who, nil, err
	}
	live, err := s.active(ctx, id)
	if err == nil {
		err = who.enter(live.current().Lease)
	}
	return who, live, err
}

// finished returns the last record of a lease that has ended, waiting for its clean-up.
func (s *Service) finished(ctx context.Context, id string) (store.Record, error) {
	record, live, err := s.find(ctx, id)
	switch {
	case err != nil || live == nil:
		return record, err
	case record.Lease.GetState() == api.StateActive:
		return record, api.Errorf(api.ReasonLeaseActive, "lease %s is still active: its receipt and outputs come when it is released", live.id)
	default:
		return live.after(ctx, live.finished)
	}
}

// after returns the record once the lease has got as far as reached.
func (l *Live) after(ctx context.Context, reached <-chan struct{}) (store.Record, error) {
	select {
	case <-reached:
		return l.current(), nil
	case <-l.left:
		return store.Record{}, shuttingDown()
	case <-ctx.Done():
		return store.Record{}, ctx.Err()
	}
}

// shown is a lease with the time that it has left. The result must not be changed.
func (s *Service) shown(lease *api.Lease) *api.Lease {
	if lease.GetState() == api.StateActive {
		lease = proto.CloneOf(lease)
		lease.ExpiresIn = spell(max(s.clock.Until(lease.GetExpiresAt().AsTime()), 0).Truncate(time.Millisecond))
	}
	return lease
}

// GetLease implements api.LeaseServiceHandler. It alone shows the operator the evidence behind a lease's verdicts.
func (s *Service) GetLease(ctx context.Context, request *api.GetLeaseRequest) (*api.GetLeaseResponse, error) {
	record, live, err := s.find(ctx, request.GetLease())
	// Of a lease whose node does not answer, it shows the last record.
	if err != nil && (record.Lease == nil || api.ReasonOf(err) != api.ReasonUnavailable) {
		return nil, err
	}
	lease := s.shown(record.Lease)
	switch {
	case !callerOf(ctx).operator():
	case live != nil:
		lease = withEvidence(lease, live.earned)
	case record.Receipt != nil:
		a, err := unpack(record.Receipt)
		if err != nil {
			return nil, err
		}
		lease = withEvidence(lease, a.earned)
	}
	return &api.GetLeaseResponse{Lease: lease}, nil
}

// ListLeases implements api.LeaseServiceHandler.
func (s *Service) ListLeases(ctx context.Context, request *api.ListLeasesRequest) (*api.ListLeasesResponse, error) {
	who, err := keyHolder(ctx)
	if err != nil {
		return nil, err
	}
	filter := store.Filter{
		State: request.GetState(), Template: request.GetTemplate(), Subject: request.GetSubject(), RunID: request.GetRunId(),
		Labels: request.GetLabels(), Before: request.GetPageToken(), Limit: pageSize(request.GetPageSize()),
	}
	if filter.Tenant, err = who.scope(request.GetTenant()); err != nil {
		return nil, err
	}
	if err := checkLabels(filter.Labels); err != nil {
		return nil, err
	}
	if !slices.Contains([]string{"", api.StateActive, api.StateEnding, api.StateEnded}, filter.State) {
		return nil, api.Errorf(api.ReasonInvalid, "state: %.40q is not one of active, ending, ended", filter.State)
	}
	if filter.Before != "" && !strings.HasPrefix(filter.Before, idPrefix) {
		return nil, badPageToken()
	}
	if err := reserveListing(ctx); err != nil {
		return nil, err
	}
	leases, next, err := s.config.Store.Page(ctx, filter)
	return &api.ListLeasesResponse{Leases: each(leases, s.shown), NextPageToken: next}, err
}

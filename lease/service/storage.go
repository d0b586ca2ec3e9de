package service

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
)

// unrecordedOutputs is a tenant's outputs that are stored, but that no ended record tells of yet.
type unrecordedOutputs struct {
	bytes atomic.Int64
	// recording is held while a lease's outputs move from bytes to its record, so that a reader counts them once.
	recording sync.RWMutex
}

func (s *Service) unrecordedOf(tenant string) *unrecordedOutputs {
	outputs, _ := s.collecting.LoadOrStore(tenant, new(unrecordedOutputs))
	return outputs.(*unrecordedOutputs)
}

// storage is what a tenant's outputs take, with the records that last as long as they do.
type storage struct{ outputs, records int64 }

func (s storage) total() int64 { return s.outputs + s.records }

func (s *Service) storageOf(ctx context.Context, tenant string) (storage, error) {
	unrecorded := s.unrecordedOf(tenant)
	unrecorded.recording.RLock()
	defer unrecorded.recording.RUnlock()
	held, err := s.config.Store.Holdings(ctx, tenant)
	return storage{held.OutputBytes + unrecorded.bytes.Load(), held.KeptRecordBytes}, err
}

// checkStorage returns an error if a tenant may not store this much more.
func (s *Service) checkStorage(ctx context.Context, tenant string, more int64) error {
	most, shared := s.config.Tenants.StorageLimit(tenant)
	if most == 0 && !shared {
		return nil
	}
	held, err := s.storageOf(ctx, tenant)
	full := func(limit string) error {
		return api.Errorf(api.ReasonQuotaExceeded, "this would take tenant %s past the storage that it may have, %s: store less, delete outputs, or have the operator raise max_storage",
			tenant, limit)
	}
	switch {
	case err != nil:
		return err
	case most > 0 && held.total()+more > most:
		return full(humanize.IBytes(uint64(most)))
	case most > 0:
		return nil
	case held.records > s.config.MaxRecordBytes/2:
		return full("records of leases with outputs up to half of records.max_size")
	case s.config.OutputsDisk != nil && held.outputs+more > (s.config.OutputsDisk.Free()+held.outputs)/2:
		return full("half of the space that is free or its own")
	default:
		return nil
	}
}

// checksEachByte reports whether a tenant's storage is checked as its outputs are stored.
// Otherwise it is checked at admission, and what a lease was admitted with is its own.
func (s *Service) checksEachByte(tenant string) bool {
	most, _ := s.config.Tenants.StorageLimit(tenant)
	return most > 0 || s.config.OutputsDisk != nil && s.config.OutputsDisk.Budgeted()
}

// outputsAdmitted is the storage that a new lease's tenant must have left.
func (a *acquisition) outputsAdmitted(r *room) int64 {
	if a.checksEachByte(a.who.tenant) {
		return 1
	}
	return r.forOutputs
}

// reserveOutput is called before bytes more of the lease's outputs are stored.
func (l *Live) reserveOutput(ctx context.Context, bytes int64) error {
	s, r := l.service, l.room
	beyond := r.collected.Load() + bytes - r.forOutputs
	if s.checksEachByte(l.Tenant()) || beyond > 0 && r.outputs != nil {
		if err := s.checkStorage(ctx, l.Tenant(), bytes); err != nil {
			return err
		}
	}
	if beyond > 0 && r.outputs != nil {
		if err := r.outputs.Extend(beyond); err != nil {
			return fmt.Errorf("no space beyond what the lease was promised: %w", err)
		}
		r.forOutputs += beyond
	}
	l.countOutput(bytes)
	return nil
}

func (l *Live) countOutput(bytes int64) {
	l.room.collected.Add(bytes)
	l.service.unrecordedOf(l.Tenant()).bytes.Add(bytes)
}

// DeleteOutputs implements api.LeaseServiceHandler. The objects go first, so that none is ever forgotten.
func (s *Service) DeleteOutputs(ctx context.Context, request *api.DeleteOutputsRequest) (*api.DeleteOutputsResponse, error) {
	who, err := keyHolder(ctx)
	if err != nil {
		return nil, err
	}
	record, err := s.finished(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	lease := record.Lease
	first := slices.IndexFunc(lease.GetOutputs(), func(o *api.Output) bool { return o.GetState() == api.OutputStored })
	if first < 0 {
		return &api.DeleteOutputsResponse{Lease: lease}, nil
	}
	if s.otherNode(lease.GetId()) != "" {
		// They may be in a folder that only that node has.
		content, err := s.openOutput(ctx, lease.GetId(), lease.GetOutputs()[first])
		if err != nil {
			return nil, err
		}
		_ = content.Close()
	}
	if err := s.removeOutputs(ctx, lease); err != nil {
		return nil, err
	}
	event := &api.AuditEvent{
		Time: timestamppb.New(s.clock.Now()), Action: "lease.delete_outputs",
		Tenant: lease.GetContract().GetTenant(), KeyId: who.keyID, Lease: lease.GetId(),
	}
	if err := s.config.Store.DropOutputs(context.WithoutCancel(ctx), lease.GetId(), event); err != nil {
		s.recordFailed(ctx, err)
		return nil, api.Retryf(api.ReasonUnavailable, time.Second, "the outputs are deleted, but the service cannot record that: repeat it")
	}
	record, err = s.config.Store.Get(ctx, lease.GetId())
	return &api.DeleteOutputsResponse{Lease: record.Lease}, err
}

// describe fills in what only the store knows of tenants, while it can say.
func (s *Service) describe(ctx context.Context, names ...string) []*api.Tenant {
	tenants := each(names, s.config.Tenants.Describe)
	s.countLeases(ctx, tenants...)
	for _, tenant := range tenants {
		held, err := s.storageOf(ctx, tenant.GetName())
		if err != nil {
			break
		}
		tenant.StorageBytes = uint64(held.total())
	}
	return tenants
}

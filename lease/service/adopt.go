package service

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset"
)

// RenewalGrace is how long after a restart every lease may still be renewed, within its deadline.
const RenewalGrace = time.Minute

// Estate is what the last service on this state folder left.
type Estate interface {
	// Take adopts those of the incarnations that still run, and removes all else. After an error it has ended none of them.
	Take(ctx context.Context, incarnations []string) (map[string]*template.Instance, error)
	// Removal says what Take found of an incarnation that it did not adopt.
	Removal(incarnation string) receipt.Evidence
	// Dir is an incarnation's folder.
	Dir(incarnation string) string
}

// bequest is a lease that has no receipt yet. Its memo is nil if that cannot be read.
type bequest struct {
	store.Record
	memo *memo
	// stale is set if the store has lost a later record of it.
	stale bool
}

// inherit carries on every lease that the last run left, or ends it as lost.
// All that can fail comes before the pool has any, which would destroy them as it closed.
func (s *Service) inherit(ctx context.Context) error {
	bequests, err := s.unfinished(ctx)
	if err != nil {
		return err
	}
	var wanted []string
	for _, b := range bequests {
		if b.memo != nil && !b.stale {
			wanted = append(wanted, b.Lease.GetInstance())
		}
	}
	running, err := s.config.Estate.Take(ctx, wanted)
	if err != nil {
		return err
	}
	var adopted []func()
	for _, b := range bequests {
		switch instance := running[b.Lease.GetInstance()]; {
		case b.stale:
			err = s.endRolledBack(ctx, b.Lease.GetId())
		case b.memo != nil && (instance != nil || b.Lease.GetState() == api.StateEnding):
			adopted = append(adopted, func() { s.adopt(context.WithoutCancel(ctx), b, instance) })
		default:
			err = s.endLost(ctx, b)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", b.Lease.GetId(), err)
		}
	}
	for _, adopt := range adopted {
		adopt()
	}
	return nil
}

func (s *Service) unfinished(ctx context.Context) (all []bequest, err error) {
	for _, state := range []string{api.StateActive, api.StateEnding} {
		leases, err := s.config.Store.List(ctx, store.Filter{Node: s.node(), State: state, Limit: math.MaxInt32})
		if err != nil {
			return nil, err
		}
		for _, lease := range leases {
			var b bequest
			if b.Record, err = s.config.Store.Get(ctx, lease.GetId()); err != nil {
				return nil, err
			}
			if b.memo, err = s.sealer.open(lease.GetId(), b.Resume); errors.Is(err, template.ErrIncompatible) {
				return nil, fmt.Errorf("%s: %w: run that release, and drain it", lease.GetId(), err)
			} else if err != nil {
				b.memo = nil
				s.log.ErrorContext(ctx, "lease cannot be adopted", "lease", lease.GetId(), "error", err)
			} else if b.stale, err = s.rolledBack(b); err != nil {
				return nil, err
			}
			all = append(all, b)
		}
	}
	return all, nil
}

// adopt takes a nil instance for a release that had got as far as destroying its machine.
func (s *Service) adopt(ctx context.Context, b bequest, instance *template.Instance) {
	lease, contract, m, now := b.Lease, b.Lease.GetContract(), b.memo, s.clock.Now()
	if instance == nil {
		instance = template.Departed(s.config.Estate.Dir(lease.GetInstance()), contract.GetTemplate(), m.Marker)
	}
	claim := reset.Adopt(ctx, s.config.Pool, s.config.Ladder, reset.Adoption{
		Instance: instance, Memo: m.Instance, Tenant: contract.GetTenant(), Subject: contract.GetSubject(), Earned: receiptOf(lease).Before,
	})
	ctx, _ = s.config.Tracer.Start(ctx, "adopted lease", trace.WithNewRoot()) //nolint:spancheck // The lease's end ends it.
	l := newLive(ctx, s, lease.GetId(), claim)
	l.record, l.limits, l.env, l.revokedAt, l.adopted = b.Record, m.Limits, m.Env, m.RevokedAt, m.Adopted
	l.adopted, l.revision = append(l.adopted, now.UTC()), m.Revision
	l.acquired, l.expires, l.lastActive = lease.GetAcquiredAt().AsTime(), lease.GetExpiresAt().AsTime(), now
	l.freeQuota = s.config.Tenants.Readmit(contract.GetTenant())
	l.room = s.keepRoom(lease, instance)
	for _, output := range lease.GetOutputs() {
		l.countOutput(int64(output.GetStoredBytes()))
	}
	if lease.GetState() == api.StateEnding {
		close(l.ending)
	} else if graced := now.Add(min(RenewalGrace, l.deadline().Sub(now))); graced.After(l.expires) {
		l.expires, lease.ExpiresAt = graced, timestamppb.New(graced)
	}
	m.Grant.Revoked = m.Grant.Revoked || lease.GetState() == api.StateEnding || !now.Before(m.Grant.Until)
	l.saving.Lock()
	l.grant = s.config.Broker.Resume(instance.Guest, broker.Lease{
		ID: l.id, Tenant: contract.GetTenant(), Subject: contract.GetSubject(), Template: contract.GetTemplate(), RunID: contract.GetRunId(),
		Changed: l.saveOrLog,
	}, m.Grant)
	l.saving.Unlock()
	if err := l.save(l.event("lease.adopt", "", "state="+lease.GetState())); err != nil {
		s.recordFailed(ctx, err)
	}
	s.log.InfoContext(ctx, "lease adopted", "lease", l.id, "tenant", contract.GetTenant(), "state", lease.GetState())
	s.start(l)
}

// departed reports whether the lease's machine was gone before this service started.
func (l *Live) departed() bool { return l.instance.Machine == nil }

// awaitTemplate holds an adopted lease's reset until there is a snapshot to restore, or a build has failed.
func (l *Live) awaitTemplate() {
	t := l.service.config.Templates()[l.instance.Template.Config.Name]
	if l.adopted == nil || t == nil {
		return
	}
	select {
	case <-t.Tried:
		return
	default:
	}
	if !l.departed() {
		_ = l.stopProcesses(l.traced) // The snapshot rung ends them if this has not.
	}
	select {
	case <-t.Tried:
	case <-l.service.closing.Done():
	}
}

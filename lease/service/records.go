package service

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/proofs/receipt"
)

const pruneEvery = time.Minute

// endLost ends a lease of the last run whose machine is gone.
func (s *Service) endLost(ctx context.Context, b bequest) error {
	s.removeUnfinished(ctx, b.Lease)
	failUncollected(b.Lease, goneAtRestart)
	fate := receipt.Cleanup{ReusableBy: receipt.ReuseNone, Destruction: s.config.Estate.Removal(b.Lease.GetInstance())}
	return s.recordLoss(ctx, b, "its machine could not be taken over when the service restarted", fate, s.config.Store.Update)
}

const goneAtRestart = "its machine was gone when the service restarted"

// recordLoss claims only what is known: no time of ending, no revocation, no
// rung and no proof. The lease is billed up to its last record.
func (s *Service) recordLoss(
	ctx context.Context, b bequest, cause string, fate receipt.Cleanup, write func(context.Context, store.Record, *api.AuditEvent) error,
) error {
	record, id := b.Record, b.Lease.GetId()
	lease, now := record.Lease, s.clock.Now()
	if lease.GetState() == api.StateActive {
		lease.EndReason, lease.EndedAt = api.EndLost, timestamppb.New(now)
		lease.EndDetail = cause + "; the lease was last recorded at " + record.SeenAt.UTC().Format(time.RFC3339)
	}
	lease.State, lease.Disk = api.StateEnded, cmp.Or(lease.GetDisk(), api.DiskUnknown)

	r := receiptOf(lease)
	if r.Chain = receipt.FirstLink(lease.GetInstance()); b.memo != nil {
		r.Chain, r.Adopted = b.memo.Instance.Link, b.memo.Adopted
	}
	fate.Attempt = receipt.Attempt{Rungs: []receipt.Rung{}, Proofs: receipt.Proofs{}, Error: "the lease was lost, so no reset was recorded"}
	r.Cleanup = fate
	signed, err := receipt.Sign(s.config.SigningKey, r)
	if err != nil {
		return err
	}
	retention, err := time.ParseDuration(lease.GetContract().GetLifetimes().GetRetention())
	if err != nil {
		return err
	}
	record.Receipt, record.RetainUntil, record.Resume = archive{envelope: signed.Envelope}.pack(), now.Add(retention), nil
	tenant := lease.GetContract().GetTenant()
	if err := write(ctx, record, &api.AuditEvent{Time: timestamppb.New(now), Action: "lease.lost", Tenant: tenant, Lease: id}); err != nil {
		return err
	}
	s.log.WarnContext(ctx, "lease lost", "lease", id, "tenant", tenant)
	s.metrics.ended.WithLabelValues(lease.GetContract().GetTemplate(), lease.GetEndReason()).Inc()
	return nil
}

func failUncollected(lease *api.Lease, why string) {
	for _, output := range lease.GetOutputs() {
		if output.Pending() {
			output.State, output.Error, output.HeldUntil = api.OutputFailed, why, nil
		}
	}
}

func (s *Service) keepPruned(ctx context.Context) {
	ticker := s.clock.NewTicker(pruneEvery)
	defer ticker.Stop()
	for {
		if err := s.prune(ctx, s.clock.Now()); err != nil && ctx.Err() == nil {
			// Records whose outputs cannot be removed must not keep the bound on bytes from holding for the rest.
			s.log.ErrorContext(ctx, "old records not removed", "error", errors.Join(err, s.prune(ctx, time.Unix(0, 0))))
		}
		select {
		case <-ctx.Done():
			return
		case <-ticker.Chan():
		}
	}
}

// prune removes a record only after its outputs, so that none is ever forgotten.
func (s *Service) prune(ctx context.Context, now time.Time) error {
	for {
		leases, err := s.config.Store.Prunable(ctx, now, s.config.MaxRecordBytes)
		if err != nil {
			return err
		}
		var ids []string
		var failed error
		for _, lease := range leases {
			if len(lease.GetOutputs()) > 0 {
				if failed != nil {
					continue
				}
				if failed = s.removeOutputs(ctx, lease); failed != nil {
					continue
				}
			}
			ids = append(ids, lease.GetId())
		}
		if err := s.config.Store.Prune(ctx, now, ids); err != nil || len(ids) == 0 {
			return errors.Join(failed, err)
		}
	}
}

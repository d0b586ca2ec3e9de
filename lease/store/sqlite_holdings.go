package store

import (
	"context"
	"database/sql"
	"errors"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	selectHoldings = `SELECT output_bytes, bytes FROM holdings WHERE tenant = ? AND has_outputs = 1`
	// An ended lease changes only by losing its outputs, so one that still has them is as it was read.
	reweighLease = `UPDATE leases SET bytes = bytes - length(lease) + length(?1), lease = ?1, output_bytes = ?2, has_outputs = ?3
		WHERE id = ?4 AND state = 'ended' AND has_outputs = 1`
)

// Holdings implements Store.
func (s *SQLite) Holdings(ctx context.Context, tenant string) (held Holdings, err error) {
	err = s.lookups[selectHoldings].QueryRowContext(context.WithoutCancel(ctx), tenant).Scan(&held.OutputBytes, &held.KeptRecordBytes)
	if errors.Is(err, sql.ErrNoRows) {
		err = nil
	}
	return held, err
}

// DropOutputs implements Store.
func (s *SQLite) DropOutputs(ctx context.Context, id string, event *api.AuditEvent) error {
	record, err := s.Get(ctx, id)
	switch {
	case err != nil:
		return err
	case record.Lease.GetState() != api.StateEnded:
		return ErrNotEnded
	case !dropOutputs(record.Lease):
		return nil
	}
	return s.writer.write(func() error {
		changed, err := s.reweigh(record.Lease)
		if err != nil || changed == 0 {
			return err
		}
		return s.audit(event)
	})
}

func (s *SQLite) reweigh(lease *api.Lease) (changed int64, err error) {
	body, err := proto.Marshal(lease)
	if err != nil {
		return 0, err
	}
	outputBytes, kept := storedOutputs(lease)
	return s.writer.exec(reweighLease, body, outputBytes, kept, lease.GetId())
}

// weighOld counts the outputs of the leases that ended under a release which kept no such sums.
func (s *SQLite) weighOld(ctx context.Context) error {
	for {
		leases, err := s.someLeases(ctx,
			"SELECT lease FROM leases INDEXED BY leases_to_weigh WHERE state = 'ended' AND has_outputs = 1 AND output_bytes IS NULL")
		if err != nil || len(leases) == 0 {
			return err
		}
		err = s.writer.write(func() error {
			for _, lease := range leases {
				if _, err := s.reweigh(lease); err != nil {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
}

package store

import (
	"context"
	"database/sql"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	deleteLease = `DELETE FROM leases WHERE id = ? AND state = 'ended'`
	pruneBatch  = 200
)

// someLeases returns the first leases of a query: up to pruneBatch of them, and about MaxPageBytes.
func (s *SQLite) someLeases(ctx context.Context, query string, args ...any) (leases []*api.Lease, err error) {
	bytes := 0
	err = s.scan(ctx, func(rows *sql.Rows) (more bool, err error) {
		var body sql.RawBytes
		if err := rows.Scan(&body); err != nil {
			return false, err
		}
		lease := &api.Lease{}
		leases, bytes = append(leases, lease), bytes+len(body)
		return len(leases) < pruneBatch && bytes < MaxPageBytes, proto.Unmarshal(body, lease)
	}, query, args...)
	return leases, err
}

// Prunable implements Store.
func (s *SQLite) Prunable(ctx context.Context, now time.Time, maxBytes int64) ([]*api.Lease, error) {
	old, err := s.someLeases(ctx,
		"SELECT lease FROM leases INDEXED BY leases_to_prune WHERE state = 'ended' AND has_outputs IN (0, 1) AND retain_until <= ?", now.UnixNano())
	if err != nil || len(old) > 0 {
		return old, err
	}
	weights := map[string]int64{}
	err = s.scan(ctx, func(rows *sql.Rows) (bool, error) {
		var tenant string
		var bytes int64
		err := rows.Scan(&tenant, &bytes)
		weights[tenant] = bytes
		return true, err
	}, "SELECT tenant, bytes FROM holdings WHERE has_outputs = 0")
	tenant, excess := heaviest(weights, maxBytes)
	if err != nil || excess == 0 {
		return nil, err
	}
	return s.someLeases(ctx, `SELECT (SELECT lease FROM leases WHERE rowid = place) FROM (
		SELECT place, SUM(bytes) OVER (ORDER BY retain_until ROWS UNBOUNDED PRECEDING) - bytes AS freed FROM (
			SELECT rowid AS place, bytes, retain_until FROM leases INDEXED BY leases_to_shed
			WHERE state = 'ended' AND has_outputs = 0 AND tenant = ? ORDER BY retain_until LIMIT ?)
		) WHERE freed < ?`, tenant, pruneBatch, excess)
}

// Prune implements Store.
func (s *SQLite) Prune(_ context.Context, now time.Time, ids []string) error {
	return s.writer.write(func() error {
		for _, id := range ids {
			if _, err := s.writer.exec(deleteLease, id); err != nil {
				return err
			}
		}
		return s.pruneHistory(now)
	})
}

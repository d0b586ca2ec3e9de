package store

import (
	"cmp"
	"context"
	"database/sql"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

const (
	deleteLease = `DELETE FROM leases WHERE id = ? AND state = 'ended'`
	pruneBatch  = 200
	// historyBatch is how many events or rows of usage one write prunes, because acquires wait while it runs.
	historyBatch = 500
)

// someLeases returns the first leases of a query: up to pruneBatch of them, and about account.PageBytes.
func (s *SQLite) someLeases(ctx context.Context, query string, args ...any) (leases []*api.Lease, err error) {
	bytes := 0
	err = s.scan(ctx, func(rows *sql.Rows) (more bool, err error) {
		var body sql.RawBytes
		if err := rows.Scan(&body); err != nil {
			return false, err
		}
		lease := &api.Lease{}
		leases, bytes = append(leases, lease), bytes+len(body)
		return len(leases) < pruneBatch && bytes < account.PageBytes, proto.Unmarshal(body, lease)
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
func (s *SQLite) Prune(ctx context.Context, now time.Time, ids []string) error {
	if len(ids) == 0 {
		return s.pruneHistory(ctx, now.Add(-account.HistoryAge))
	}
	return s.writer.write(func() error {
		for _, id := range ids {
			if _, err := s.writer.exec(deleteLease, id); err != nil {
				return err
			}
		}
		return nil
	})
}

// deleteAll repeats a query, whose last argument is its limit, until it deletes less than that.
func (s *SQLite) deleteAll(ctx context.Context, query string, args ...any) (err error) {
	args = append(args, historyBatch)
	for deleted := int64(historyBatch); err == nil && deleted == historyBatch; {
		err = cmp.Or(s.writer.write(func() (err error) {
			deleted, err = s.writer.exec(query, args...)
			return err
		}), ctx.Err())
	}
	return err
}

func (s *SQLite) pruneHistory(ctx context.Context, horizon time.Time) error {
	tenants, err := s.Tenants(ctx)
	if err != nil {
		return err
	}
	err = s.deleteAll(ctx, "DELETE FROM audit WHERE time < ? AND seq IN (SELECT seq FROM audit ORDER BY seq LIMIT ?)", horizon.UnixNano())
	for _, tenant := range tenants {
		err = cmp.Or(err, s.pruneEvents(ctx, tenant.Name, true, s.bounds.leaseEvents), s.pruneEvents(ctx, tenant.Name, false, s.bounds.tenantEvents),
			s.pruneUsage(ctx, tenant.Name, day(horizon)))
	}
	return err
}

func (s *SQLite) pruneEvents(ctx context.Context, tenant string, aboutLeases bool, keep int64) error {
	const these = "SELECT seq FROM audit WHERE tenant = ? AND about_lease = ?"
	last, err := s.number(ctx, these+" ORDER BY seq DESC LIMIT 1 OFFSET ?", tenant, aboutLeases, keep)
	if err != nil || last == 0 {
		return err
	}
	return s.deleteAll(ctx, "DELETE FROM audit WHERE seq IN ("+these+" AND seq <= ? ORDER BY seq LIMIT ?)", tenant, aboutLeases, last)
}

// pruneUsage deletes a tenant's days before first, and folds its oldest rows until it is within its bound.
func (s *SQLite) pruneUsage(ctx context.Context, tenant, first string) error {
	const (
		deleteRows = "DELETE FROM usage WHERE (tenant, day, subject, template) IN (SELECT tenant, day, subject, template FROM "
		oldest     = "usage WHERE tenant = ?1 AND subject != ?2 ORDER BY day, subject, template LIMIT ?3)"
		sumOldest  = `INSERT INTO usage SELECT tenant, day, ?2, template, SUM(leases), SUM(microseconds) FROM (SELECT * FROM ` + oldest + `
			GROUP BY day, template ON CONFLICT DO UPDATE SET leases = leases + excluded.leases, microseconds = microseconds + excluded.microseconds`
	)
	if err := s.deleteAll(ctx, deleteRows+"usage WHERE tenant = ? AND day < ? LIMIT ?)", tenant, first); err != nil {
		return err
	}
	rows, err := s.number(ctx, "SELECT COUNT(*) FROM usage WHERE tenant = ? AND subject != ?", tenant, OtherSubjects)
	for over := rows - s.bounds.usageRows; err == nil && over > 0; over -= historyBatch {
		err = cmp.Or(s.writer.write(func() error {
			if _, err := s.writer.exec(sumOldest, tenant, OtherSubjects, min(over, historyBatch)); err != nil {
				return err
			}
			_, err := s.writer.exec(deleteRows+oldest, tenant, OtherSubjects, min(over, historyBatch))
			return err
		}), ctx.Err())
	}
	return err
}

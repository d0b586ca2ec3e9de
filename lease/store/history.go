package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"math"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	putTenant   = `INSERT OR REPLACE INTO tenants (name, tenant) VALUES (?, ?)`
	insertEvent = `INSERT INTO audit (time, tenant, about_lease, event) VALUES (?, ?, ?, ?)`
	addUsage    = `INSERT INTO usage (tenant, day, subject, template, leases, microseconds) VALUES (?, ?, ?, ?, 1, ?)
		ON CONFLICT DO UPDATE SET leases = leases + 1, microseconds = microseconds + excluded.microseconds`
)

// Tenants implements Store.
func (s *SQLite) Tenants(ctx context.Context) ([]Tenant, error) {
	return collect(ctx, s.readers, func(rows *sql.Rows) (tenant Tenant, err error) {
		var body []byte
		if err := rows.Scan(&body); err != nil {
			return tenant, err
		}
		return tenant, json.Unmarshal(body, &tenant)
	}, "SELECT tenant FROM tenants ORDER BY name")
}

// PutTenant implements Store.
func (s *SQLite) PutTenant(_ context.Context, tenant Tenant, event *api.AuditEvent) error {
	body, err := json.Marshal(tenant)
	if err != nil {
		return err
	}
	err = s.writer.write(func() error {
		if _, err := s.writer.exec(putTenant, tenant.Name, string(body)); err != nil {
			return err
		}
		return s.audit(event)
	})
	if err != nil {
		return err
	}
	return s.writer.log.Sync()
}

func day(t time.Time) string { return t.UTC().Format(time.DateOnly) }

func (s *SQLite) bill(record Record) error {
	contract := record.Lease.GetContract()
	_, err := s.writer.exec(addUsage,
		contract.GetTenant(), day(record.SeenAt), contract.GetSubject(), contract.GetTemplate(), record.held().Microseconds())
	return err
}

// Usage implements Store.
func (s *SQLite) Usage(ctx context.Context, tenant, from, to string) ([]*api.Usage, error) {
	return collect(ctx, s.readers, func(rows *sql.Rows) (*api.Usage, error) {
		u := &api.Usage{}
		return u, rows.Scan(&u.Tenant, &u.Subject, &u.Template, &u.Leases, &u.LeaseSeconds)
	}, `SELECT tenant, subject, template, SUM(leases), SUM(microseconds) / 1e6 FROM usage
		WHERE (?1 = '' OR tenant = ?1) AND day >= ?2 AND (?3 = '' OR day <= ?3)
		GROUP BY 1, 2, 3 ORDER BY 1, 2, 3`, tenant, from, to)
}

// Audit implements Store.
func (s *SQLite) Audit(_ context.Context, event *api.AuditEvent) error {
	return s.writer.write(func() error { return s.audit(event) })
}

func (s *SQLite) audit(event *api.AuditEvent) error {
	if event == nil {
		return nil
	}
	body, err := proto.Marshal(event)
	if err != nil {
		return err
	}
	_, err = s.writer.exec(insertEvent, event.GetTime().AsTime().UnixNano(), event.GetTenant(), event.GetLease() != "", body)
	return err
}

// Events implements Store.
func (s *SQLite) Events(ctx context.Context, tenant string, cursor int64, limit int) ([]*api.AuditEvent, int64, error) {
	if cursor == 0 {
		cursor = math.MaxInt64
	}
	var cursors []int64
	events, err := collect(ctx, s.readers, func(rows *sql.Rows) (*api.AuditEvent, error) {
		var (
			seq   int64
			body  sql.RawBytes
			event = &api.AuditEvent{}
		)
		if err := rows.Scan(&seq, &body); err != nil {
			return nil, err
		}
		cursors = append(cursors, seq)
		return event, proto.Unmarshal(body, event)
	}, "SELECT seq, event FROM audit WHERE seq < ?1 AND (?2 = '' OR tenant = ?2) ORDER BY seq DESC LIMIT ?3", cursor, tenant, limit+1)
	if err != nil || len(events) <= limit {
		return events, 0, err
	}
	return events[:limit], cursors[limit-1], nil
}

// pruneHistory reads only the oldest audit events, because acquires wait while it runs.
func (s *SQLite) pruneHistory(now time.Time) error {
	horizon := now.Add(-HistoryAge)
	for query, bound := range map[string]any{
		"DELETE FROM audit WHERE about_lease AND seq <= (SELECT MAX(seq) FROM audit) - ?":             MaxLeaseEvents,
		"DELETE FROM audit WHERE seq IN (SELECT seq FROM audit ORDER BY seq LIMIT 2000) AND time < ?": horizon.UnixNano(),
		"DELETE FROM usage WHERE tenant IN (SELECT name FROM tenants) AND day < ?":                    day(horizon),
	} {
		if _, err := s.writer.exec(query, bound); err != nil {
			return err
		}
	}
	return nil
}

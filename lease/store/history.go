package store

import (
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"math"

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
func (s *SQLite) Tenants(ctx context.Context) (tenants []Tenant, err error) {
	err = s.scan(ctx, func(rows *sql.Rows) (bool, error) {
		var body []byte
		if err := rows.Scan(&body); err != nil {
			return false, err
		}
		tenants = append(tenants, Tenant{})
		return true, json.Unmarshal(body, &tenants[len(tenants)-1])
	}, "SELECT tenant FROM tenants ORDER BY name")
	return tenants, err
}

// PutTenant implements Store.
func (s *SQLite) PutTenant(_ context.Context, tenant Tenant, event *api.AuditEvent) error {
	if err := s.file.check(); err != nil {
		return err
	}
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
	return s.writer.sync()
}

func (s *SQLite) bill(record Record) error {
	contract := record.Lease.GetContract()
	_, err := s.writer.exec(addUsage,
		contract.GetTenant(), day(record.SeenAt), contract.GetSubject(), contract.GetTemplate(), record.held().Microseconds())
	return err
}

// Usage implements Store.
func (s *SQLite) Usage(ctx context.Context, tenant, from, to string) ([]*api.Usage, error) {
	whose := "tenant = ?1"
	if tenant == "" {
		whose = "?1 = ''"
	}
	sums := newUsageSums()
	err := s.scanInTurn(ctx, tenant, func(rows *sql.Rows) (bool, error) {
		var name, subject, template string
		var leases, microseconds int64
		err := rows.Scan(&name, &subject, &template, &leases, &microseconds)
		sums.add(name, subject, template, leases, microseconds)
		return true, err
	}, "SELECT tenant, subject, template, leases, microseconds FROM usage WHERE "+whose+" AND day BETWEEN ?2 AND ?3", tenant, from, cmp.Or(to, "9999-12-31"))
	if err != nil {
		return nil, err
	}
	return sums.rows(), nil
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
	query := "SELECT seq, event FROM audit WHERE seq < ?1 AND ?2 = ''"
	if tenant != "" {
		// Each half is in order in the index.
		const half = "SELECT seq, event FROM audit WHERE seq < ?1 AND tenant = ?2 AND about_lease = "
		query = half + "0 UNION ALL " + half + "1"
	}
	var events []*api.AuditEvent
	var last, next int64
	err := s.scanInTurn(ctx, tenant, func(rows *sql.Rows) (bool, error) {
		if len(events) == limit {
			next = last
			return false, nil
		}
		var body sql.RawBytes
		if err := rows.Scan(&last, &body); err != nil {
			return false, err
		}
		event := &api.AuditEvent{}
		events = append(events, event)
		return true, proto.Unmarshal(body, event)
	}, query+" ORDER BY seq DESC", cursor, tenant)
	return events, next, err
}

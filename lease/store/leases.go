package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	insertLease = `INSERT INTO leases
		(id, tenant, state, template, subject, run_id, labels, has_outputs, idempotency_key, request_mac, seen_at, lease, resume)
		VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING`
	// The labels are stored twice.
	updateLease = `UPDATE leases SET state = ?, seen_at = ?, retain_until = ?, bytes = ? + octet_length(labels), lease = ?, receipt = ?, resume = ?,
		output_bytes = ?, has_outputs = COALESCE(?, has_outputs) WHERE id = ? AND state != 'ended'`

	selectRecord     = `SELECT lease, idempotency_key, request_mac, seen_at, retain_until, receipt, resume FROM leases `
	selectLease      = selectRecord + `WHERE id = ?`
	selectLeaseByKey = selectRecord + `WHERE tenant = ? AND idempotency_key = ? AND idempotency_key != ''`
)

// Create implements Store.
func (s *SQLite) Create(_ context.Context, record Record, event *api.AuditEvent) error {
	lease, contract := record.Lease, record.Lease.GetContract()
	body, err := proto.Marshal(lease)
	if err != nil {
		return err
	}
	labels, err := json.Marshal(contract.GetLabels())
	if err != nil {
		return err
	}
	return s.writer.write(func() error {
		added, err := s.writer.exec(insertLease,
			lease.GetId(), contract.GetTenant(), lease.GetState(), contract.GetTemplate(), contract.GetSubject(),
			contract.GetRunId(), string(labels), len(lease.GetOutputs()) > 0,
			record.IdempotencyKey, record.RequestMAC, record.SeenAt.UnixNano(), body, record.Resume)
		if err != nil {
			return err
		}
		if added == 0 {
			return ErrDuplicate
		}
		return s.audit(event)
	})
}

// Update implements Store.
func (s *SQLite) Update(_ context.Context, record Record, event *api.AuditEvent) error {
	lease := record.Lease
	body, err := proto.Marshal(lease)
	if err != nil {
		return err
	}
	ended := lease.GetState() == api.StateEnded
	var retainUntil int64
	var outputBytes, kept any
	if ended {
		retainUntil = record.RetainUntil.UnixNano()
		outputBytes, kept = storedOutputs(lease)
	}
	return s.writer.write(func() error {
		changed, err := s.writer.exec(updateLease, lease.GetState(), record.SeenAt.UnixNano(), retainUntil,
			rowOverhead+len(body)+len(record.Receipt), body, record.Receipt, record.Resume, outputBytes, kept, lease.GetId())
		if err != nil {
			return err
		}
		if changed == 0 {
			return ErrEnded
		}
		if ended {
			if err := s.bill(record); err != nil {
				return err
			}
		}
		return s.audit(event)
	})
}

// Get implements Store.
func (s *SQLite) Get(ctx context.Context, id string) (Record, error) {
	return s.get(ctx, selectLease, id)
}

// GetByKey implements Store.
func (s *SQLite) GetByKey(ctx context.Context, tenant, idempotencyKey string) (Record, error) {
	return s.get(ctx, selectLeaseByKey, tenant, idempotencyKey)
}

func (s *SQLite) get(ctx context.Context, query string, args ...any) (Record, error) {
	var (
		record              = Record{Lease: &api.Lease{}}
		body                []byte
		seenAt, retainUntil int64
	)
	// Watching a context would cost more than the look-up.
	err := s.lookups[query].QueryRowContext(context.WithoutCancel(ctx), args...).
		Scan(&body, &record.IdempotencyKey, &record.RequestMAC, &seenAt, &retainUntil, &record.Receipt, &record.Resume)
	if errors.Is(err, sql.ErrNoRows) {
		return Record{}, ErrNotFound
	}
	if err != nil {
		return Record{}, err
	}
	record.SeenAt = time.Unix(0, seenAt)
	if retainUntil != 0 {
		record.RetainUntil = time.Unix(0, retainUntil)
	}
	return record, proto.Unmarshal(body, record.Lease)
}

// List implements Store.
func (s *SQLite) List(ctx context.Context, filter Filter) ([]*api.Lease, error) {
	from, where, args := "leases", []string{"TRUE"}, []any{}
	for _, match := range [][2]string{
		{"tenant = ?", filter.Tenant}, {"state = ?", filter.State}, {"template = ?", filter.Template},
		{"subject = ?", filter.Subject}, {"run_id = ?", filter.RunID}, {"id < ?", filter.Before},
	} {
		if match[1] != "" {
			where, args = append(where, match[0]), append(args, match[1])
		}
	}
	if filter.State != "" && filter.State != api.StateEnded {
		from, where = "leases INDEXED BY leases_unfinished", append(where, "state != 'ended'")
	}
	for key, value := range filter.Labels {
		where = append(where, "EXISTS (SELECT 1 FROM json_each(labels) WHERE key = ? AND value = ?)")
		args = append(args, key, value)
	}
	query := "SELECT lease FROM " + from + " WHERE " + strings.Join(where, " AND ") + " ORDER BY id DESC LIMIT ?"
	return collect(ctx, s.readers, scanLease, query, append(args, filter.Limit)...)
}

func scanLease(rows *sql.Rows) (*api.Lease, error) {
	var body sql.RawBytes
	if err := rows.Scan(&body); err != nil {
		return nil, err
	}
	lease := &api.Lease{}
	return lease, proto.Unmarshal(body, lease)
}

package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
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
	err = s.writer.write(func() error {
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
	if err != nil || !ended {
		return err
	}
	if err := s.writer.sync(); err != nil {
		return fmt.Errorf("%w: %w", ErrNotSynced, err)
	}
	return nil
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
	return list(ctx, s, filter)
}

// Page implements Store. Only what an index answers selects rows, so that each row which is passed over counts as work.
func (s *SQLite) Page(ctx context.Context, filter Filter) ([]*api.Lease, string, error) {
	var args []any
	clause := func(terms ...[2]string) string {
		set := []string{"TRUE"}
		for _, term := range terms {
			if term[1] != "" {
				set, args = append(set, term[0]), append(args, term[1])
			}
		}
		return strings.Join(set, " AND ")
	}
	// One label, as Create spelt it, spares most leases from being decoded.
	label, searched := "", "0"
	for key, value := range filter.Labels {
		pair, err := json.Marshal(map[string]string{key: value})
		if err != nil {
			return nil, "", err
		}
		label, searched = string(pair[1:len(pair)-1]), "octet_length(labels)"
		break
	}
	likely := clause([2]string{"state = ?", filter.State}, [2]string{"template = ?", filter.Template},
		[2]string{"subject = ?", filter.Subject}, [2]string{"run_id = ?", filter.RunID}, [2]string{"instr(labels, ?)", label})
	from, where := "leases", clause([2]string{"tenant = ?", filter.Tenant}, [2]string{"id < ?", filter.Before})
	if filter.unfinished() {
		from, where = "leases INDEXED BY leases_unfinished", where+" AND state != 'ended'"
	}
	p := &page{Filter: filter}
	err := s.scanInTurn(ctx, filter.Tenant, func(rows *sql.Rows) (bool, error) {
		var (
			id   string
			size int
			body sql.RawBytes
		)
		if err := rows.Scan(&id, &size, &body); err != nil {
			return false, err
		}
		if len(body) == 0 {
			return p.examine(id, nil, size), nil
		}
		lease := &api.Lease{}
		if err := proto.Unmarshal(body, lease); err != nil {
			return false, err
		}
		return p.examine(id, lease, len(body)), nil
	}, "SELECT id, "+searched+", CASE WHEN "+likely+" THEN lease END FROM "+from+" WHERE "+where+" ORDER BY id DESC", args...)
	return p.leases, p.next, err
}

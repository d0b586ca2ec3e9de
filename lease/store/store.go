// Package store keeps what must outlive the service: leases and their
// receipts, tenants, usage and the audit log. A write that has returned
// survives the death of the process. It holds no readable secret: keys arrive hashed,
// and a lease's variables by name only.
package store

import (
	"context"
	"errors"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

var (
	// ErrNotFound is returned for a record that never existed, or was pruned.
	ErrNotFound = errors.New("no such record")
	// ErrDuplicate is returned by Create for an ID, or a tenant's idempotency key, that is taken.
	ErrDuplicate = errors.New("the record exists")
	// ErrEnded is returned by Update for a lease that already has its receipt, or no record.
	ErrEnded = errors.New("the lease has ended")
	// ErrNotSynced is returned by Update for a receipt that is in the records, but that a power cut may lose.
	ErrNotSynced = errors.New("the record is stored, but the disk did not confirm it")
	// ErrNotEnded is returned by DropOutputs for a lease that has no receipt yet.
	ErrNotEnded = errors.New("the lease has not ended")
)

// Store is safe for concurrent use. Each write is atomic, its audit event included.
type Store interface {
	Create(ctx context.Context, record Record, event *api.AuditEvent) error
	// Update replaces a lease that has not ended. The one that ends it adds it to
	// the usage, and also survives a power cut. event may be nil.
	Update(ctx context.Context, record Record, event *api.AuditEvent) error
	Get(ctx context.Context, id string) (Record, error)
	GetByKey(ctx context.Context, tenant, idempotencyKey string) (Record, error)
	// Page returns leases in falling order of ID, and the filter's Before for those that follow, or "" at
	// the end. It is bounded by account.PageBytes and account.PageWork, so it may be short, or empty, before the end.
	Page(ctx context.Context, filter Filter) (leases []*api.Lease, next string, err error)
	// List joins pages up to the filter's Limit, whatever their size. It is for the service's own use.
	List(ctx context.Context, filter Filter) ([]*api.Lease, error)

	// Holdings is one look-up.
	Holdings(ctx context.Context, tenant string) (Holdings, error)
	// DropOutputs marks each stored output of an ended lease as deleted, and leaves its receipt
	// as it is. Where there is none it does nothing, and does not record the event.
	DropOutputs(ctx context.Context, id string, event *api.AuditEvent) error

	// Prunable returns some of the ended leases that are past their retention, or that take the records
	// above maxBytes, the heaviest tenant's first. Those with stored outputs neither count toward that nor go early.
	Prunable(ctx context.Context, now time.Time, maxBytes int64) ([]*api.Lease, error)
	// Prune deletes leases. Given none, it brings the audit events and usage within their own bounds.
	Prune(ctx context.Context, now time.Time, ids []string) error

	Tenants(ctx context.Context) ([]Tenant, error)
	// PutTenant also survives a power cut, so that a revoked key stays revoked.
	PutTenant(ctx context.Context, tenant Tenant, event *api.AuditEvent) error
	// Usage sums the days from..to, spelt as time.DateOnly. An empty argument is no bound.
	Usage(ctx context.Context, tenant, from, to string) ([]*api.Usage, error)

	Audit(ctx context.Context, event *api.AuditEvent) error
	// Events returns the newest events below the cursor, and the cursor for
	// those that follow. Zero is both the start and the end.
	Events(ctx context.Context, tenant string, cursor int64, limit int) ([]*api.AuditEvent, int64, error)

	// Refusal is why the store takes no new lease now, or empty. It does not wait.
	Refusal() string

	Close() error
}

// Record is one lease.
type Record struct {
	Lease          *api.Lease
	IdempotencyKey string
	// RequestMAC tells a repeated request from another one, without revealing either.
	RequestMAC []byte
	// SeenAt is when the lease was last known to be active. Usage counts up to it.
	SeenAt time.Time
	// Resume is what a restarted service needs to carry the lease on, encrypted. It is empty once the lease has ended.
	Resume []byte
	// Receipt is the signed receipt, as the service packs it. It and RetainUntil are set once the lease has ended.
	Receipt     []byte
	RetainUntil time.Time
	// Quota is not stored. A shared store applies it in Create; any other leaves that to its one node.
	Quota Quota
}

// held is what the lease is billed for.
func (r Record) held() time.Duration { return max(r.SeenAt.Sub(r.Lease.GetAcquiredAt().AsTime()), 0) }

// Filter selects leases. Each field that is set must match.
type Filter struct {
	Tenant, State, Template, Subject, RunID string
	Labels                                  map[string]string
	// Node is for a shared store.
	Node string
	// Before is an ID that all results lie below.
	Before string
	// Limit is required.
	Limit int
}

// Tenant is a customer of the service, with its limits. A zero limit is none.
type Tenant struct {
	Name      string    `json:"name"`
	Templates []string  `json:"templates"`
	MaxLeases uint32    `json:"max_leases"`
	Rate      float64   `json:"rate"`
	CreatedAt time.Time `json:"created_at"`
	Keys      []Key     `json:"keys"`
	// MaxStorage bounds its Holdings, in bytes.
	MaxStorage int64 `json:"max_storage,omitempty"`
	// Version rises with each change.
	Version int64 `json:"version,omitempty"`
	// SealedKey is the operator's newest key, encrypted, in a shared store.
	SealedKey []byte `json:"sealed_key,omitempty"`
}

// Key is a tenant's bearer key.
type Key struct {
	ID        string    `json:"id"`
	SHA256    string    `json:"sha256"`
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
}

// ValidAt reports whether the key is neither rotated out nor revoked.
func (k Key) ValidAt(now time.Time) bool { return k.ExpiresAt.IsZero() || now.Before(k.ExpiresAt) }

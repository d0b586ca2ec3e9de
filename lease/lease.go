package lease

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"strconv"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"github.com/warmpool/warmpool/lease/api"
)

// cleanupTimeout bounds what is done on a caller's behalf without its context.
const cleanupTimeout = 10 * time.Second

// Lease is a handle on one lease.
type Lease struct {
	client *Client
	id     string
	// life ends, with an ErrEnded, when the lease is known or must be taken to be over.
	life context.Context
	end  context.CancelCauseFunc
	// renewing is held for the whole of a renewal, so that an older TTL never reaches the service after a newer.
	renewing chan struct{}

	mu   sync.Mutex
	info *Info
	// ttl is what renewals ask for; zero is the lease's own.
	ttl time.Duration
	// renewal and expiry are set while this handle keeps the lease alive.
	renewal, expiry *time.Timer
	// held is set, for good, in a handle that has renewed the lease. Its calls wait out a restart of the service.
	held bool
	// down is set from a call that found no service until the next renewal, and graced once the expiry has waited for that.
	down, graced bool
}

// ID names the lease to the service, the CLI and Client.Attach.
func (l *Lease) ID() string { return l.id }

// Info is the record as the service last gave it to this handle, or nil.
func (l *Lease) Info() *Info {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.info
}

// Done is closed when the lease is released through this handle or, while the
// handle renews it, lost: the service says that it has ended, or has been
// silent until its expiry, or down for ReconnectFor beyond it. Work in progress then returns ErrEnded.
func (l *Lease) Done() <-chan struct{} { return l.life.Done() }

// Err says why Done is closed, and is nil until then. It matches ErrEnded.
func (l *Lease) Err() error { return context.Cause(l.life) }

// during returns a context that also ends with the lease.
func (l *Lease) during(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(l.patiently(ctx))
	unwatch := context.AfterFunc(l.life, func() { cancel(l.Err()) })
	return ctx, func() {
		unwatch()
		cancel(nil)
	}
}

// call makes one call of the work service during the lease.
func call[Request, Response any](
	ctx context.Context, l *Lease, method func(context.Context, *Request) (*Response, error), request *Request,
) (*Response, error) {
	ctx, cancel := l.during(ctx)
	defer cancel()
	return method(ctx, request)
}

// Get fetches the lease's record.
func (l *Lease) Get(ctx context.Context) (*Info, error) {
	response, err := l.client.Leases.GetLease(ctx, &api.GetLeaseRequest{Lease: l.id})
	return l.remember(response.GetLease(), err)
}

func (l *Lease) remember(info *Info, err error) (*Info, error) {
	if err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.info = info
	return info, nil
}

// Release ends the lease, without waiting for its reset. It may be repeated.
// Renewal stops even if the service cannot be told, so the lease then expires.
func (l *Lease) Release(ctx context.Context) error {
	l.lose(errorf(api.ReasonLeaseEnded, "lease %s was released", l.id))
	response, err := l.client.Leases.Release(l.patiently(ctx), &api.ReleaseRequest{Lease: l.id})
	_, err = l.remember(response.GetLease(), err)
	return err
}

// Close is Release for a defer: it works after the caller's context has ended.
func (l *Lease) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), cleanupTimeout)
	defer cancel()
	return l.Release(ctx)
}

// Receipt returns, as JSON, how an ended lease was cleaned up and what the
// seven proofs saw. It waits for a reset in progress.
func (l *Lease) Receipt(ctx context.Context) (json.RawMessage, error) {
	response, err := l.client.Leases.GetReceipt(ctx, &api.GetReceiptRequest{Lease: l.id})
	return asJSON(response.GetReceipt(), err)
}

// SignedReceipt returns the receipt in the signed envelope that `warmpool verify` reads.
func (l *Lease) SignedReceipt(ctx context.Context) (json.RawMessage, error) {
	response, err := l.client.Leases.GetReceipt(ctx, &api.GetReceiptRequest{Lease: l.id, Signed: true})
	return asJSON(response.GetEnvelope(), err)
}

func asJSON(value *structpb.Struct, err error) (json.RawMessage, error) {
	if err != nil {
		return nil, err
	}
	return json.Marshal(value.AsMap())
}

// Token returns a key that is good for this lease alone, to hand to a worker.
func (l *Lease) Token(ctx context.Context) (string, error) {
	response, err := l.client.Leases.IssueToken(ctx, &api.IssueTokenRequest{Lease: l.id})
	return response.GetToken(), err
}

// TightenEgress leaves only these rules in force, and cuts the lease's open connections.
func (l *Lease) TightenEgress(ctx context.Context, allow ...*EgressRule) error {
	response, err := l.client.Leases.TightenEgress(ctx, &api.TightenEgressRequest{Lease: l.id, Allow: allow})
	_, err = l.remember(response.GetLease(), err)
	return err
}

// ReplaceSecret gives a new value to a secret of the Request.
func (l *Lease) ReplaceSecret(ctx context.Context, name, value string) error {
	_, err := l.client.Leases.ReplaceSecret(ctx, &api.ReplaceSecretRequest{Lease: l.id, Name: name, Value: value})
	return err
}

// Denials returns what the broker refused the lease.
func (l *Lease) Denials(ctx context.Context) (*api.ListDenialsResponse, error) {
	return l.client.Leases.ListDenials(ctx, &api.ListDenialsRequest{Lease: l.id})
}

// OpenOutput reads the nth of the Request's Outputs, after the lease has ended. A folder comes as a tar.
func (l *Lease) OpenOutput(ctx context.Context, n int) (io.ReadCloser, error) {
	return l.get(ctx, func() {}, "/outputs/"+strconv.Itoa(n), nil)
}

// isOver reports whether the service said that the lease is gone.
func isOver(err error) bool { return errors.Is(err, ErrEnded) || errors.Is(err, ErrNotFound) }

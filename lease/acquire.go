package lease

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"iter"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

// The API's own messages, where they need no translation.
type (
	// Info is a lease's record: its state, contract, and the verdicts that its instance earned before it.
	Info = api.Lease
	// Filter selects leases to List.
	Filter = api.ListLeasesRequest
	// EgressRule allows one host.
	EgressRule = api.EgressRule
	// EgressPolicy is all that a lease may reach.
	EgressPolicy = api.EgressPolicy
	// Secret is a credential that the broker adds to requests, and that never enters the guest.
	Secret = api.Secret
)

// NoWait is the Wait of a Request that takes only an instance that is ready.
const NoWait time.Duration = -1

// Request asks for a lease. A zero field leaves the choice to the service.
type Request struct {
	Template string
	// Subject names the caller's end customer. Without one the lease ends in the snapshot rung.
	Subject string
	// Env is given to every command.
	Env map[string]string
	// TTL is how long the lease outlives its last renewal.
	TTL time.Duration
	// Wait is how long to wait for an instance before ErrExhausted.
	Wait time.Duration
	// IdempotencyKey gets the same lease again, even from another process. Empty is a new random key.
	IdempotencyKey string
	RunID          string
	Labels         map[string]string
	// IdleTimeout ends the lease after that long without a command, transfer or connection.
	IdleTimeout time.Duration
	// MaxLifetime ends it whatever the renewals.
	MaxLifetime time.Duration
	// Authority revokes its egress and credentials early.
	Authority time.Duration
	// Retention is how long its record and outputs are kept.
	Retention time.Duration
	// Egress narrows the template's policy.
	Egress  *EgressPolicy
	Secrets []*Secret
	// Outputs are absolute paths to collect before the reset.
	Outputs []string
}

// Acquire leases an instance, and renews the lease until it is released. The
// context bounds only the acquiring.
func (c *Client) Acquire(ctx context.Context, r Request) (*Lease, error) {
	if err := checkText(r.Env, r.Template, r.Subject); err != nil {
		return nil, err
	}
	request := &api.AcquireRequest{
		Template: r.Template, Subject: r.Subject, Env: r.Env, Ttl: spell(r.TTL), Wait: spell(r.Wait),
		IdempotencyKey: r.IdempotencyKey, RunId: r.RunID, Labels: r.Labels,
		IdleTimeout: spell(r.IdleTimeout), MaxLifetime: spell(r.MaxLifetime),
		Authority: spell(r.Authority), Retention: spell(r.Retention),
		Egress: r.Egress, Secrets: r.Secrets, Outputs: r.Outputs,
	}
	if r.Wait < 0 {
		request.Wait = "0s"
	}
	response, err := c.Leases.Acquire(ctx, request)
	if err != nil {
		return nil, err
	}
	return c.hold(response.GetLease())
}

// Attach takes up a lease that exists, and renews it as Acquire does.
func (c *Client) Attach(ctx context.Context, id string) (*Lease, error) {
	info, err := c.Lease(id).Get(ctx)
	if err != nil {
		return nil, err
	}
	return c.hold(info)
}

// Lease names a lease that someone else renews, or that has ended. It sends nothing.
func (c *Client) Lease(id string) *Lease {
	l := &Lease{client: c, id: id, renewing: make(chan struct{}, 1)}
	l.life, l.end = context.WithCancelCause(context.Background())
	return l
}

// List yields the leases that match, newest first. A nil filter matches all.
func (c *Client) List(ctx context.Context, filter *Filter) iter.Seq2[*Info, error] {
	return func(yield func(*Info, error) bool) {
		request := &Filter{}
		proto.Merge(request, filter)
		for {
			page, err := c.Leases.ListLeases(ctx, request)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, info := range page.GetLeases() {
				if !yield(info, nil) {
					return
				}
			}
			if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
				return
			}
		}
	}
}

func spell(d time.Duration) string {
	if d == 0 {
		return ""
	}
	return d.String()
}

func newID() string {
	var id [8]byte
	_, _ = rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// checkText refuses what the protocol's strings cannot carry. It quotes no variable's value.
func checkText(env map[string]string, texts ...string) error {
	for name, value := range env {
		if !utf8.ValidString(name) || !utf8.ValidString(value) {
			return errorf(api.ReasonInvalid, "the variable %q is not UTF-8", name)
		}
	}
	for _, text := range texts {
		if !utf8.ValidString(text) {
			return errorf(api.ReasonInvalid, "%.60q is not UTF-8", text)
		}
	}
	return nil
}

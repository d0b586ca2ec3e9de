package faults

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// callTimeout is short, so that clients give up on calls that may yet take effect.
const callTimeout = 3 * time.Second

// claimScript prints the lease that first used this filesystem, and on standard error a line of the image.
const claimScript = `read -r line </etc/passwd; echo "$line" >&2; (set -C; echo "$0" >/tmp/owner) 2>/dev/null; cat /tmp/owner`

// client never retries.
type client struct {
	leases   api.LeaseServiceClient
	operator api.OperatorServiceClient
	work     api.WorkServiceClient
}

type bearer string

func (key bearer) Do(r *http.Request) (*http.Response, error) {
	r.Header.Set("Authorization", "Bearer "+string(key))
	return http.DefaultClient.Do(r)
}

func (c *campaign) client(n *node, key string) client {
	return client{api.NewLeaseServiceClient(bearer(key), n.url), api.NewOperatorServiceClient(bearer(key), n.url), api.NewWorkServiceClient(bearer(key), n.url)}
}

// promises are what a client was told of one lease, and the records must bear out.
type promises struct {
	tenant string
	// expires is the latest that was acknowledged, and reason the one that a release gave.
	expires time.Time
	reason  string
	// receipt is the digest of one that the lease's own node signed.
	receipt string
	// releasing is when the first release was sent.
	releasing time.Duration
	commands  int
	// These are as in a fate.
	written, syncFailed bool
	sawDamage           time.Duration
}

// user is one client, with one lease at a time.
type user struct {
	*campaign
	random *rand.Rand
	tenant string
}

// try makes a call through one node after another, until it has an answer that is not "unavailable" or ctx ends.
func (u user) try(ctx context.Context, call func(context.Context, client) error) (began time.Duration, err error) {
	for began = u.now(); ; sleepUpTo(u.random, 100*time.Millisecond) {
		attempt, cancel := context.WithTimeout(context.WithoutCancel(ctx), callTimeout)
		err = call(attempt, u.client(u.anyNode(u.random), u.keys[u.tenant]))
		cancel()
		switch reason := api.ReasonOf(err); {
		case reason == api.ReasonLeaseNotFound, reason == api.ReasonUnauthenticated, reason == api.ReasonIdempotencyConflict:
			u.Errorf("the pool forgot what it had acknowledged: %v", err)
			return began, err
		case err == nil, reason != "" && reason != api.ReasonUnavailable, ctx.Err() != nil:
			return began, err
		}
	}
}

func (u user) saw(e event, change func(*promises)) {
	e.done = u.now()
	u.recording.Lock()
	defer u.recording.Unlock()
	if u.promised[e.lease] == nil {
		u.promised[e.lease] = &promises{tenant: u.tenant}
	}
	if change(u.promised[e.lease]); e.kind != "" {
		u.seen = append(u.seen, e)
	}
}

func (u user) acquire(ctx context.Context, request *api.AcquireRequest, began time.Duration) (lease *api.Lease) {
	_, err := u.try(ctx, func(ctx context.Context, c client) error {
		response, err := c.leases.Acquire(ctx, request)
		lease = response.GetLease()
		return err
	})
	if err != nil {
		return nil
	}
	passed := 0
	for _, verdict := range lease.GetVerdicts() {
		if verdict.GetVerdict() == string(receipt.Pass) || verdict.GetVerdict() == string(receipt.Kept) && request.GetSubject() != "" {
			passed++
		}
	}
	if passed != len(receipt.Names()) {
		u.Errorf("%s was handed out with %v", lease.GetId(), lease.GetVerdicts())
	}
	e := event{kind: acquired, lease: lease.GetId(), tenant: u.tenant, key: request.GetIdempotencyKey(), instance: lease.GetInstance(), call: began}
	u.saw(e, func(*promises) {})
	return lease
}

// sawEnd records that a lease has ended, for the reason in text.
func (u user) sawEnd(id string, began time.Duration, text string) {
	e := event{kind: ended, lease: id, call: began}
	if strings.Contains(text, "("+api.EndLost) {
		e.kind = lost
	}
	u.saw(e, func(*promises) {})
}

func (u user) run(ctx context.Context, id string) {
	var result *api.RunResponse
	began, err := u.try(ctx, func(ctx context.Context, c client) (err error) {
		result, err = c.work.Run(ctx, &api.RunRequest{Lease: id, Command: &api.Command{Args: []string{"sh", "-c", claimScript, id}}})
		return err
	})
	if strings.Contains(result.GetStderr(), damagedLine) {
		u.saw(event{lease: id}, func(p *promises) { p.sawDamage = cmp.Or(p.sawDamage, u.now()) })
	}
	switch {
	case api.ReasonOf(err) == api.ReasonLeaseEnded:
		u.sawEnd(id, began, err.Error())
	case err == nil && result.GetExit().GetReason() == api.ExitExited && result.GetExit().GetCode() == 0:
		// A command that a restart cut short may have left the file empty.
		if owner := strings.TrimSpace(result.GetStdout()); owner != id && owner != "" {
			u.Errorf("%s found the files of %s", id, owner)
		} else if owner == id {
			u.saw(event{kind: ran, lease: id, call: began}, func(p *promises) { p.commands++ })
		}
	}
}

func (u user) renew(ctx context.Context, id string) {
	var response *api.RenewResponse
	began, err := u.try(ctx, func(ctx context.Context, c client) (err error) {
		response, err = c.leases.Renew(ctx, &api.RenewRequest{Lease: id})
		return err
	})
	if err == nil {
		u.saw(event{kind: renewed, lease: id, call: began}, func(p *promises) { p.expires = response.GetLease().GetExpiresAt().AsTime() })
	} else if api.ReasonOf(err) == api.ReasonLeaseEnded {
		u.sawEnd(id, began, err.Error())
	}
}

func (u user) release(ctx context.Context, id string) {
	u.saw(event{lease: id}, func(p *promises) { p.releasing = u.now() })
	var response *api.ReleaseResponse
	began, err := u.try(ctx, func(ctx context.Context, c client) (err error) {
		response, err = c.leases.Release(ctx, &api.ReleaseRequest{Lease: id})
		return err
	})
	if reason := response.GetLease().GetEndReason(); err == nil {
		u.sawEnd(id, began, "("+reason)
		u.saw(event{lease: id}, func(p *promises) { p.reason = reason })
	}
}

func (u user) receipt(ctx context.Context, id string) (signed *receipt.Signed, err error) {
	_, err = u.try(ctx, func(ctx context.Context, c client) error {
		response, err := c.leases.GetReceipt(ctx, &api.GetReceiptRequest{Lease: id, Signed: true})
		if err != nil {
			return err
		}
		if signed, err = receipt.Verify(u.signer, must(response.GetEnvelope().MarshalJSON())); err != nil {
			u.Errorf("the receipt of %s: %v", id, err)
		}
		return err
	})
	return signed, err
}

func (u user) cycle(ctx context.Context) {
	request := &api.AcquireRequest{IdempotencyKey: fmt.Sprintf("%x", u.random.Uint64()), Wait: "1s", Ttl: "2m"}
	if u.random.IntN(2) == 0 {
		request.Subject = "regular"
	}
	if u.random.IntN(3) == 0 {
		request.Outputs = []string{outputPath}
	}
	abandoned := u.random.IntN(12) == 0
	if abandoned {
		request.Ttl = "1s"
	}
	began := u.now()
	var racing sync.WaitGroup
	var twins *api.Lease
	if twin := (user{u.campaign, rand.New(rand.NewPCG(u.random.Uint64(), 0)), u.tenant}); u.random.IntN(4) == 0 {
		racing.Go(func() { twins = twin.acquire(ctx, request, began) })
	}
	lease := u.acquire(ctx, request, began)
	if racing.Wait(); lease == nil && twins == nil {
		sleepUpTo(u.random, 200*time.Millisecond)
		return
	}
	id := cmp.Or(lease, twins).GetId()
	if u.run(ctx, id); request.Outputs != nil {
		u.write(ctx, id)
	}
	if abandoned {
		return
	}
	sleepUpTo(u.random, 300*time.Millisecond)
	u.renew(ctx, id)
	u.release(ctx, id)
	switch u.random.IntN(4) {
	case 0:
		u.run(ctx, id)
	case 1:
		u.renew(ctx, id)
	case 2:
		u.acquire(ctx, request, began)
	default:
		if signed, err := u.receipt(ctx, id); err == nil && signed.Receipt.ReusableBy != receipt.ReuseUnknown {
			u.saw(event{lease: id}, func(p *promises) { p.receipt = signed.Digest })
		}
	}
}

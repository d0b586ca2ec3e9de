package dashboard

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

const leasesPerPage = 25

type leasesView struct {
	Filter url.Values
	States []string
	Rows   []leaseView
	// Newest and Older are the routes of those pages, where there are any.
	Newest, Older string
}

// leaseView has only Denials beside the lease when it is a row of a list.
type leaseView struct {
	*api.Lease
	Denials *api.ListDenialsResponse
	// Signed is set once the lease has ended, unless its receipt is Unverified for the reason given.
	Signed     *receipt.Signed
	Unverified string
	Timeline   []event
}

type event struct {
	At time.Time
	// Tone is a class of the style sheet.
	Tone, What, Detail string
}

func (d *Dashboard) leases(r *http.Request, _ *api.GetStatusResponse) (any, error) {
	query := r.URL.Query()
	field := func(name string) string { return strings.TrimSpace(query.Get(name)) }
	list, err := d.service.ListLeases(r.Context(), &api.ListLeasesRequest{
		State: field("state"), Template: field("template"), Tenant: field("tenant"), Subject: field("subject"), RunId: field("run_id"),
		PageToken: field("before"), PageSize: leasesPerPage,
	})
	if err != nil {
		return nil, err
	}
	v := leasesView{Filter: r.URL.Query(), States: []string{api.StateActive, api.StateEnding, api.StateEnded}}
	for _, lease := range list.GetLeases() {
		// A lease whose retention ran out a moment ago is still listed. After any other error its denials show as unknown.
		denials, err := d.service.ListDenials(r.Context(), &api.ListDenialsRequest{Lease: lease.GetId()})
		if api.ReasonOf(err) != api.ReasonLeaseNotFound {
			v.Rows = append(v.Rows, leaseView{Lease: lease, Denials: denials})
		}
	}
	if query.Has("before") {
		query.Del("before")
		v.Newest = "#/leases?" + query.Encode()
	}
	if next := list.GetNextPageToken(); next != "" {
		query.Set("before", next)
		v.Older = "#/leases?" + query.Encode()
	}
	return v, nil
}

func (d *Dashboard) lease(r *http.Request, _ *api.GetStatusResponse) (any, error) {
	ctx, id := r.Context(), r.PathValue("id")
	found, err := d.service.GetLease(ctx, &api.GetLeaseRequest{Lease: id})
	if api.ReasonOf(err) == api.ReasonLeaseNotFound {
		return nil, api.Errorf(api.ReasonLeaseNotFound, "that lease was not found. A record is kept until its retention ends, and shown only to its tenant and the operator")
	} else if err != nil {
		return nil, err
	}
	v := leaseView{Lease: found.GetLease()}
	if v.State == api.StateEnded {
		if v.Signed, err = d.verifiedReceipt(ctx, id); err != nil {
			v.Unverified = err.Error()
		}
	}
	// An ended lease's denials are in its receipt.
	if v.Unverified == "" {
		if v.Denials, err = d.service.ListDenials(ctx, &api.ListDenialsRequest{Lease: id}); err != nil {
			return nil, err
		}
	}
	v.Timeline = v.timeline()
	return v, nil
}

func (d *Dashboard) envelope(ctx context.Context, id string) ([]byte, error) {
	reply, err := d.service.GetReceipt(ctx, &api.GetReceiptRequest{Lease: id, Signed: true})
	if err != nil {
		return nil, err
	}
	return reply.GetEnvelope().MarshalJSON()
}

// verifiedReceipt reads a receipt as `warmpool verify` would, so the page shows only what was signed.
func (d *Dashboard) verifiedReceipt(ctx context.Context, id string) (*receipt.Signed, error) {
	envelope, err := d.envelope(ctx, id)
	var key ed25519.PublicKey
	if err == nil {
		key, err = d.publicKey(ctx)
	}
	if err != nil {
		return nil, err
	}
	return receipt.Verify(key, envelope)
}

func (d *Dashboard) publicKey(ctx context.Context) (ed25519.PublicKey, error) {
	reply, err := d.service.GetSigningKey(ctx, &api.GetSigningKeyRequest{})
	if err != nil {
		return nil, err
	}
	return receipt.ParsePublicKey([]byte(reply.GetPublicKey()))
}

func (d *Dashboard) signedReceipt(r *http.Request) ([]byte, error) {
	ctx, err := d.service.IdentifyPass(r.Context(), bearer(r))
	if err != nil {
		return nil, err
	}
	return d.envelope(ctx, r.PathValue("id"))
}

// Held is how long the lease has lasted.
func (v leaseView) Held() time.Duration {
	if v.EndedAt == nil {
		return time.Since(v.AcquiredAt.AsTime()).Truncate(time.Second)
	}
	return v.Offset(v.EndedAt.AsTime())
}

// Offset is the time from the acquire.
func (v leaseView) Offset(t time.Time) time.Duration { return t.Sub(v.AcquiredAt.AsTime()) }

// Outcome is the lease's state or, once it has ended, why it did.
func (v leaseView) Outcome() string {
	if v.State == api.StateEnded {
		return words(v.EndReason)
	}
	return v.State
}

// Tone is the class of Outcome.
func (v leaseView) Tone() string {
	switch v.EndReason {
	case "":
		return "busy"
	case api.EndReleased:
		return "plain"
	case api.EndInstanceDied, api.EndGuestFault, api.EndLost:
		return "bad"
	default:
		return "warn"
	}
}

func (v leaseView) timeline() []event {
	how := "It waited for an instance."
	if v.Warm {
		how = "An instance was ready."
	}
	events := []event{{v.AcquiredAt.AsTime(), "busy", "Acquired", how}}
	for i, policy := range v.Contract.GetEgress() {
		if i > 0 {
			events = append(events, event{policy.GetSince().AsTime(), "plain", "Egress tightened", count(len(policy.GetAllow()), "rule") + " left."})
		}
	}
	if denials := v.Denials.GetDenials(); len(denials) > 0 {
		what := fmt.Sprintf("First of %s", count(int(v.Denials.GetTotal()), "denial"))
		events = append(events, event{denials[0].GetTime().AsTime(), "warn", what, denials[0].GetTarget()})
	}
	if v.EndedAt != nil {
		events = append(events, event{v.EndedAt.AsTime(), v.Tone(), "Ended: " + words(v.EndReason), v.EndDetail})
	} else {
		events = append(events, event{v.ExpiresAt.AsTime(), "future", "Expires", "Unless it is renewed."})
	}
	const revoked = "Credentials revoked, connections cut"
	switch authority := v.Contract.GetLifetimes().GetAuthorityUntil().AsTime(); {
	case v.Signed != nil && !v.Signed.Receipt.Revoked.IsZero():
		events = append(events, event{v.Signed.Receipt.Revoked, "plain", revoked, ""})
	case v.EndedAt == nil && authority.Before(time.Now()):
		events = append(events, event{authority, "plain", revoked, "Its authority ran out."})
	}
	slices.SortStableFunc(events, func(a, b event) int { return a.At.Compare(b.At) })
	return append(events, v.cleanup()...)
}

// cleanup has no times of day, since a receipt gives how long each step took and not when it had its turn.
func (v leaseView) cleanup() (events []event) {
	if v.State == api.StateEnding {
		return []event{{Tone: "future", What: "Being cleaned up", Detail: "Outputs are collected, then the instance is reset and proved."}}
	}
	if v.Signed == nil {
		return nil
	}
	for _, attempt := range v.Attempts() {
		what := fmt.Sprintf("Reset to %s in %s", attempt.Level, duration(milliseconds(attempt.DurationMS)))
		switch {
		case attempt.Error != "":
			events = append(events, event{Tone: "bad", What: fmt.Sprintf("Reset to %s failed", cmp.Or(attempt.Level, "any level")), Detail: attempt.Error})
		case attempt.Level != "":
			events = append(events, event{Tone: "good", What: what, Detail: tallyVerdicts(attempt.Proofs)})
		}
	}
	if v.Signed.Receipt.ReusableBy == receipt.ReuseUnknown {
		return append(events, event{Tone: "warn", What: "What became of the instance is not known"})
	}
	fate := map[receipt.Reuse]string{
		receipt.ReuseAny: "Anyone may lease the instance next", receipt.ReuseSubject: "Only the same subject may lease the instance next",
		receipt.ReuseNone: "The instance was destroyed",
	}
	return append(events, event{Tone: "good", What: fate[v.Signed.Receipt.ReusableBy]})
}

// Attempts are the receipt's tries at a reset, oldest first.
func (v leaseView) Attempts() []receipt.Attempt {
	return append(slices.Clone(v.Signed.Receipt.Earlier), v.Signed.Receipt.Attempt)
}

func tallyVerdicts(proofs receipt.Proofs) string {
	verdicts := map[receipt.Verdict]int{}
	for _, proof := range proofs {
		verdicts[proof.Verdict]++
	}
	text := count(verdicts[receipt.Pass], "proof") + " passed"
	if kept := verdicts[receipt.Kept]; kept > 0 {
		text += fmt.Sprintf(", and %d kept what lies above that level", kept)
	}
	return text + "."
}

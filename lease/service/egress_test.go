package service_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

func fetch(t *testing.T, c servicetest.Client, id, host string) string {
	t.Helper()
	return shell(t, c, id, "wget -qO- http://"+host+"/ || echo refused")
}

func TestEgressNarrowsAtAcquireAndInMidLeaseAndTheReceiptShowsIt(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{Egress: &api.EgressPolicy{Allow: []*api.EgressRule{{Host: "api.test"}}}}).GetId()
	if got := fetch(t, c, id, "api.test") + ", " + fetch(t, c, id, "files.test"); got != "0 bytes of authority, refused" {
		t.Errorf("narrowed: %s", got)
	}
	// A rule about methods opens the host's TLS, so later commands must trust the broker.
	roots := func() string { return shell(t, c, id, `grep -c BEGIN "${SSL_CERT_FILE:-/dev/null}" || true`) }
	before, readOnly := roots(), []*api.EgressRule{{Host: "api.test", Methods: []string{"GET"}}}
	tightened := must(c.Leases.TightenEgress(t.Context(), &api.TightenEgressRequest{Lease: id, Allow: readOnly})).GetLease()
	if opened := tightened.GetContract().GetEgress()[1].GetTlsOpened(); len(opened) != 1 || before != "0" || roots() == "0" {
		t.Errorf("TLS is opened for %v, and the guest had %s roots and has %s", opened, before, roots())
	}
	must(c.Leases.TightenEgress(t.Context(), &api.TightenEgressRequest{Lease: id}))
	back := &api.TightenEgressRequest{Lease: id, Allow: []*api.EgressRule{{Host: "api.test"}}}
	wantReason(t, errOf(c.Leases.TightenEgress(t.Context(), back)), api.ReasonPolicyWidened)
	if got := fetch(t, c, id, "api.test"); got != "refused" {
		t.Errorf("tightened: %s", got)
	}

	during := must(c.Leases.ListDenials(t.Context(), &api.ListDenialsRequest{Lease: id}))
	r := release(t, c, id).Receipt
	after := must(c.Leases.ListDenials(t.Context(), &api.ListDenialsRequest{Lease: id}))
	for _, denials := range []*api.ListDenialsResponse{during, after} {
		for _, host := range []string{"files.test", "api.test"} {
			if !slices.ContainsFunc(denials.GetDenials(), func(d *api.Denial) bool { return strings.Contains(d.GetTarget(), host) }) {
				t.Errorf("%s is not in %v", host, denials)
			}
		}
	}
	versions := r.Contract.Egress
	if len(versions) != 3 || versions[0].Allow[0].Host != "api.test" || len(versions[2].Allow) != 0 || versions[0].Version == versions[1].Version ||
		r.Traffic.Denied != after.GetTotal() || r.Traffic.ReceivedBytes == 0 {
		t.Errorf("the receipt has %+v and %+v", versions, r.Traffic)
	}
}

func TestASecretIsReplacedInMidLeaseAndAuthorityEndsBeforeTheLease(t *testing.T) {
	c := svc.Tenant(t)
	acquired := c.Acquire(t, &api.AcquireRequest{Authority: "1m", Secrets: []*api.Secret{{Name: "api", Host: "api.test", Value: "abc"}}})
	id, contract := acquired.GetId(), acquired.GetContract()
	if !slices.ContainsFunc(contract.GetGrants(), func(g *api.Grant) bool { return g.GetName() == "api" && g.GetHost() == "api.test" }) ||
		!slices.Equal(contract.GetEgress()[0].GetTlsOpened(), []string{"api.test"}) {
		t.Errorf("the contract: %v", contract)
	}
	first := fetch(t, c, id, "api.test")
	wantReason(t, errOf(c.Leases.ReplaceSecret(t.Context(), &api.ReplaceSecretRequest{Lease: id, Name: "other", Value: "x"})), api.ReasonInvalid)
	must(c.Leases.ReplaceSecret(t.Context(), &api.ReplaceSecretRequest{Lease: id, Name: "api", Value: "abcdef"}))
	if got := first + ", " + fetch(t, c, id, "api.test"); got != "10 bytes of authority, 13 bytes of authority" {
		t.Errorf("the host saw %s", got)
	}

	clock.Advance(time.Minute)
	eventually(t, "the authority has ended", func() bool { return fetch(t, c, id, "api.test") == "refused" })
	clock.Advance(time.Minute)
	if r := release(t, c, id).Receipt; r.Ended.Sub(r.Revoked) != time.Minute || r.Proofs.Err() != nil {
		t.Errorf("revoked at %v and ended at %v: %v", r.Revoked, r.Ended, r.Proofs.Err())
	}
}

package service_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

func limit(t *testing.T, c servicetest.Client, request *api.UpdateTenantRequest) {
	t.Helper()
	request.Name = c.Name
	must(svc.Operator.UpdateTenant(t.Context(), request))
}

func TestATenantWithNoStatedLimitLeavesAQuarterOfATemplate(t *testing.T) {
	greedy, other := svc.Tenant(t), svc.Tenant(t)
	patient := &api.AcquireRequest{Wait: "2m"}
	var held []string
	for range 3 {
		held = append(held, greedy.Acquire(t, patient).GetId())
	}
	eventually(t, "the fourth instance is ready", func() bool { return statusOf(t, "default").GetReady() == 1 })
	fourth, err := greedy.Leases.Acquire(t.Context(), &api.AcquireRequest{Wait: "0s"})
	if wantReason(t, err, api.ReasonQuotaExceeded); err == nil {
		release(t, greedy, fourth.GetLease().GetId())
		t.FailNow()
	}
	if !strings.Contains(err.Error(), "max_leases") {
		t.Errorf("the refusal names no setting: %v", err)
	}
	release(t, other, other.Acquire(t, &api.AcquireRequest{Wait: "0s"}).GetId())

	// One more waits for the tenant's own release, as it would for an instance.
	waited := make(chan error)
	go func() {
		got, err := greedy.Leases.Acquire(t.Context(), patient)
		held[0] = got.GetLease().GetId()
		waited <- err
	}()
	first := held[1]
	eventually(t, "it waits", func() bool { return counted(t, greedy) == 4 })
	release(t, greedy, first)
	must(0, <-waited)
	defer release(t, greedy, held[0])

	limit(t, greedy, &api.UpdateTenantRequest{MaxLeases: new(uint32(4))})
	greedy.Acquire(t, patient)
}

func TestASecretThatNamesNoTenantGoesOnlyToThoseGivenItsTemplate(t *testing.T) {
	stranger, given := svc.Tenant(t), svc.Tenant(t)
	limit(t, given, &api.UpdateTenantRequest{Templates: []string{"single"}})
	for c, want := range map[*servicetest.Client]string{&stranger: "0 bytes", &given: "15 bytes", &svc.Client: "15 bytes"} {
		l := c.Acquire(t, &api.AcquireRequest{Template: "single", Wait: "2m"})
		if got := fetch(t, *c, l.GetId(), "api.test"); !strings.HasPrefix(got, want) || (len(l.GetContract().GetGrants()) == 0) != (c == &stranger) {
			t.Errorf("for %s the host saw %s, under the grants %v", c.Name, got, l.GetContract().GetGrants())
		}
		release(t, *c, l.GetId())
	}
}

func TestARequestCannotHideItsReceiptFromTheOperator(t *testing.T) {
	c := svc.Tenant(t)
	l := c.Acquire(t, &api.AcquireRequest{Retention: "1ns", Ttl: "5 minutes", MaxLifetime: "0.5d", Authority: "1h 30m"})
	must(c.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: l.GetId(), Wait: true}))
	clock.Advance(1e9)
	if _, err := svc.Leases.GetReceipt(t.Context(), &api.GetReceiptRequest{Lease: l.GetId()}); err != nil {
		t.Error(err)
	}
	if lifetimes := l.GetContract().GetLifetimes(); lifetimes.GetRetention() != "24h" || lifetimes.GetTtl() != "5m" {
		t.Errorf("the contract has %v", lifetimes)
	}
}

func TestWhatALeaseAddsToTheRecordsIsBounded(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{Secrets: []*api.Secret{{Name: "api", Host: "api.test", Value: "v"}}}).GetId()
	useless := func(round, count int) []*api.EgressRule {
		rules := []*api.EgressRule{{Host: "api.test"}}
		for n := range count {
			rules = append(rules, &api.EgressRule{Host: fmt.Sprintf("%s.%d.%d.test", strings.Repeat("x", 60), round, n), Deny: true})
		}
		return rules
	}
	wantReason(t, errOf(c.Leases.TightenEgress(t.Context(), &api.TightenEgressRequest{Lease: id, Allow: useless(0, 1000)})), api.ReasonTooLarge)
	var err error
	for round := range 8 {
		_, err = c.Leases.TightenEgress(t.Context(), &api.TightenEgressRequest{Lease: id, Allow: useless(round, 500)})
	}
	wantReason(t, err, api.ReasonTooLarge)
	if size := proto.Size(get(t, c, id)); size > 140<<10 {
		t.Errorf("the record has %d bytes", size)
	}

	for range 100 {
		must(c.Leases.IssueToken(t.Context(), &api.IssueTokenRequest{Lease: id}))
		_, err = c.Leases.ReplaceSecret(t.Context(), &api.ReplaceSecretRequest{Lease: id, Name: "api", Value: "w"})
	}
	wantReason(t, err, api.ReasonRateLimited)
	events := must(svc.Operator.ListAudit(t.Context(), &api.ListAuditRequest{Tenant: c.Name, PageSize: 1000})).GetEvents()
	if tokens := slices.DeleteFunc(events, func(e *api.AuditEvent) bool { return e.GetAction() != "lease.token" }); len(tokens) != 1 {
		t.Errorf("one token made %d events", len(tokens))
	}
	must(c.Leases.TightenEgress(t.Context(), &api.TightenEgressRequest{Lease: id}))
}

func TestOutputsCountAgainstTheirTenantsStorageUntilTheyAreDeleted(t *testing.T) {
	c := svc.Tenant(t)
	limit(t, c, &api.UpdateTenantRequest{MaxStorageBytes: new(uint64(3 << 20))})
	declaring := &api.AcquireRequest{Outputs: []string{"/tmp/a", "/tmp/b"}, Wait: "2m"}
	id := c.Acquire(t, declaring).GetId()
	shell(t, c, id, "yes | head -c 2000000 | tee /tmp/a > /tmp/b")
	wantReason(t, errOf(c.Leases.DeleteOutputs(t.Context(), &api.DeleteOutputsRequest{Lease: id})), api.ReasonLeaseActive)
	signed := release(t, c, id).Receipt
	if o := signed.Outputs; o[0].State != api.OutputStored || o[1].State != api.OutputFailed || !strings.Contains(o[1].Error, "max_storage") {
		t.Fatalf("the receipt has %+v", o)
	}
	stored := func() uint64 {
		return must(c.Operator.GetStatus(t.Context(), &api.GetStatusRequest{})).GetTenant().GetStorageBytes()
	}
	if got := stored(); got < 2000000 || got > 2100000 || objectsOf(c) != 1 {
		t.Errorf("%d bytes count, for %d objects", got, objectsOf(c))
	}

	limit(t, c, &api.UpdateTenantRequest{MaxStorageBytes: new(uint64(1 << 20))})
	wantReason(t, errOf(c.Leases.Acquire(t.Context(), declaring)), api.ReasonQuotaExceeded)
	wantReason(t, errOf(svc.Tenant(t).Leases.DeleteOutputs(t.Context(), &api.DeleteOutputsRequest{Lease: id})), api.ReasonLeaseNotFound)
	for range 2 {
		left := must(c.Leases.DeleteOutputs(t.Context(), &api.DeleteOutputsRequest{Lease: id})).GetLease().GetOutputs()
		if _, reason := download(t, c, id, 0); reason != api.ReasonNotFound || left[0].GetState() != api.OutputDeleted || stored() != 0 || objectsOf(c) != 0 {
			t.Errorf("after deleting: %q, %v, %d bytes, %d objects", reason, left, stored(), objectsOf(c))
		}
	}
	if after := verified(t, c, id).Receipt; !slices.Equal(after.Outputs, signed.Outputs) {
		t.Errorf("the receipt changed to %+v", after.Outputs)
	}
	c.Acquire(t, declaring)
}

package service_test

import (
	"errors"
	"io"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

// everyCallOn makes each call that names a lease, the release last.
func everyCallOn(t *testing.T, c servicetest.Client, id string) []error {
	ctx := t.Context()
	return []error{
		errOf(c.Leases.GetLease(ctx, &api.GetLeaseRequest{Lease: id})),
		errOf(c.Leases.Renew(ctx, &api.RenewRequest{Lease: id})),
		errOf(c.Leases.GetReceipt(ctx, &api.GetReceiptRequest{Lease: id})),
		errOf(c.Leases.TightenEgress(ctx, &api.TightenEgressRequest{Lease: id})),
		errOf(c.Leases.ListDenials(ctx, &api.ListDenialsRequest{Lease: id})),
		errOf(c.Leases.Release(ctx, &api.ReleaseRequest{Lease: id})),
	}
}

func wantNoWayIn(t *testing.T, c servicetest.Client, id string, want api.Reason) {
	t.Helper()
	_, err := handle(c, id).Run(t.Context(), "true")
	if failure, _ := errors.AsType[*lease.Error](err); failure == nil || failure.Reason != want {
		t.Errorf("a command: %v", err)
	}
	wantReason(t, errOf(c.Leases.IssueToken(t.Context(), &api.IssueTokenRequest{Lease: id})), want)
	wantReason(t, errOf(c.Leases.ReplaceSecret(t.Context(), &api.ReplaceSecretRequest{Lease: id})), want)
}

func TestAnotherTenantsLeaseDoesNotExist(t *testing.T) {
	owner, stranger := svc.Tenant(t), svc.Tenant(t)
	id := owner.Acquire(t, &api.AcquireRequest{}).GetId()
	for range 2 { // while it is active, and after its end
		for _, err := range everyCallOn(t, stranger, id) {
			wantReason(t, err, api.ReasonLeaseNotFound)
		}
		wantNoWayIn(t, stranger, id, api.ReasonLeaseNotFound)
		if listed := must(stranger.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{})).GetLeases(); len(listed) > 0 {
			t.Errorf("a stranger lists %v", listed)
		}
		release(t, owner, id)
	}
	wantReason(t, errOf(stranger.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{Tenant: owner.Name})), api.ReasonForbidden)
	wantReason(t, errOf(stranger.Operator.GetUsage(t.Context(), &api.GetUsageRequest{Tenant: owner.Name})), api.ReasonForbidden)
	if usage := must(stranger.Operator.GetUsage(t.Context(), &api.GetUsageRequest{})).GetUsage(); len(usage) > 0 {
		t.Errorf("a stranger sees %v", usage)
	}
}

func TestEarlierEvidenceIsTheOperatorsAloneWhoCannotEnterALease(t *testing.T) {
	c := svc.Tenant(t)
	acquired := c.Acquire(t, &api.AcquireRequest{})
	id := acquired.GetId()
	wantNoWayIn(t, svc.Client, id, api.ReasonForbidden)
	for range 2 { // while it is active, and after its end
		listed := must(c.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{})).GetLeases()
		for _, seen := range []*api.Lease{acquired, get(t, c, id), listed[0]} {
			if len(seen.GetVerdicts()) != 7 || slices.ContainsFunc(seen.GetVerdicts(), func(v *api.Verdict) bool {
				return v.GetEvidence() != nil || v.GetOwner() == "" || v.GetWitness() == ""
			}) {
				t.Errorf("the tenant sees %v", seen.GetVerdicts())
			}
		}
		for _, verdict := range get(t, svc.Client, id).GetVerdicts() {
			if len(verdict.GetEvidence().GetFields()) == 0 {
				t.Errorf("the operator sees no evidence for %s", verdict.GetName())
			}
		}
		release(t, svc.Client, id)
	}
}

func TestEveryCallNeedsAKeyAndTheOperatorsNeedItsKey(t *testing.T) {
	c := svc.Tenant(t)
	for _, file := range []protoreflect.FileDescriptor{api.File_warmpool_v1_leases_proto, api.File_warmpool_v1_operator_proto} {
		service := file.Services().Get(0)
		for i := range service.Methods().Len() {
			method := string(service.Name()) + "/" + string(service.Methods().Get(i).Name())
			for _, key := range []string{"", "e2b_WRONG", "wpl_..", svc.Key[:len(svc.Key)-1]} {
				if _, status, _ := post(t, key, method, "{}"); status != http.StatusUnauthorized {
					t.Errorf("%s with the key %.8q: %d", method, key, status)
				}
			}
			if strings.HasPrefix(method, "Operator") && !strings.Contains(method, "/Get") {
				if _, status, _ := post(t, c.Key, method, "{}"); status != http.StatusForbidden {
					t.Errorf("%s with a tenant's key: %d", method, status)
				}
			}
		}
	}
}

func TestATenantSeesOnlyItsOwnTemplatesAndNoInstances(t *testing.T) {
	c := svc.Tenant(t)
	must(svc.Operator.UpdateTenant(t.Context(), &api.UpdateTenantRequest{Name: c.Name, Templates: []string{"single"}}))
	wantReason(t, errOf(c.Leases.Acquire(t.Context(), &api.AcquireRequest{})), api.ReasonForbidden)
	status := must(c.Operator.GetStatus(t.Context(), &api.GetStatusRequest{}))
	if seen := status.GetTemplates(); status.GetOperator() || len(seen) != 1 || seen[0].GetState() != api.TemplateServing || len(seen[0].GetInstances()) > 0 {
		t.Errorf("it sees %v", status)
	}
	if full := statusOf(t, "single"); full.GetTargetReason() == "" || full.GetMax() != 1 || len(full.GetInstances()) != 1 {
		t.Errorf("the operator sees %v", full)
	}
}

func TestATokenIsGoodForOneLeaseWhileItAndItsKeyLast(t *testing.T) {
	c := svc.Tenant(t)
	id, other := c.Acquire(t, &api.AcquireRequest{}).GetId(), c.Acquire(t, &api.AcquireRequest{}).GetId()
	tokenFor := func(id string) servicetest.Client {
		return svc.As(must(c.Leases.IssueToken(t.Context(), &api.IssueTokenRequest{Lease: id})).GetToken())
	}
	worker, otherWorker := tokenFor(id), tokenFor(other)
	shell(t, worker, id, "true")
	must(worker.Leases.Renew(t.Context(), &api.RenewRequest{Lease: id}))
	for _, err := range everyCallOn(t, worker, other) {
		wantReason(t, err, api.ReasonLeaseNotFound)
	}
	for _, method := range []string{"LeaseService/Acquire", "LeaseService/ListLeases", "LeaseService/IssueToken", "LeaseService/ReplaceSecret", "OperatorService/GetStatus"} {
		if _, status, _ := post(t, worker.Key, method, "{}"); status != http.StatusForbidden {
			t.Errorf("%s: %d", method, status)
		}
	}
	edited := svc.As(strings.Replace(worker.Key, id, other, 1))
	wantReason(t, errOf(edited.Leases.GetLease(t.Context(), &api.GetLeaseRequest{Lease: other})), api.ReasonUnauthenticated)

	must(worker.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id, Wait: true}))
	for _, err := range everyCallOn(t, worker, id) {
		wantReason(t, err, api.ReasonLeaseEnded)
	}

	keyID := get(t, c, other).GetContract().GetKeyId()
	must(svc.Operator.RevokeKey(t.Context(), &api.RevokeKeyRequest{KeyId: keyID}))
	for _, revoked := range []servicetest.Client{c, otherWorker} {
		wantReason(t, errOf(revoked.Leases.GetLease(t.Context(), &api.GetLeaseRequest{Lease: other})), api.ReasonUnauthenticated)
	}
	release(t, svc.Client, other)
}

func TestCallsInProgressEndWithTheirKeyAndTheLeaseRunsOn(t *testing.T) {
	for name, overlap := range map[string]time.Duration{"at once": 0, "after an overlap": time.Minute} {
		t.Run(name, func(t *testing.T) {
			old := svc.Tenant(t)
			id := old.Acquire(t, &api.AcquireRequest{}).GetId()
			worker := handle(svc.As(must(old.Leases.IssueToken(t.Context(), &api.IssueTokenRequest{Lease: id})).GetToken()), id)
			output, stdout := io.Pipe()
			go func() {
				_, err := worker.Exec(t.Context(), lease.Command{ID: "echo", Args: []string{"sh", "-c", "echo; nc -l -p 7000 -e cat; sleep 600"}, Stdout: stdout})
				stdout.CloseWithError(err)
			}()
			must(output.Read(make([]byte, 1)))
			var conn *lease.Conn
			eventually(t, "the port is open", func() bool {
				conn, _ = handle(old, id).Dial(t.Context(), 7000)
				return conn != nil
			})
			defer conn.Close()
			must(0, conn.SetDeadline(time.Now().Add(time.Minute)))

			c := svc.As(must(svc.Operator.RotateKey(t.Context(), &api.RotateKeyRequest{Tenant: old.Name, Overlap: overlap.String()})).GetKey())
			defer release(t, c, id)
			if overlap > 0 {
				must(conn.Write([]byte("x")))
				must(conn.Read(make([]byte, 1)))
				clock.Advance(overlap)
			}
			if _, err := io.ReadAll(conn); errors.Is(err, os.ErrDeadlineExceeded) {
				t.Fatal("the port's connection outlived its key")
			}
			if _, err := io.ReadAll(output); !errors.Is(err, lease.ErrUnauthenticated) {
				t.Errorf("the command's stream ended with %v", err)
			}
			if running := must(handle(c, id).Processes(t.Context(), false)); len(running) != 1 {
				t.Errorf("with the new key, %v run", running)
			}
		})
	}
}

func TestAnOperatorsTokenIsNoOperator(t *testing.T) {
	id := svc.Acquire(t, &api.AcquireRequest{}).GetId()
	worker := svc.As(must(svc.Leases.IssueToken(t.Context(), &api.IssueTokenRequest{Lease: id})).GetToken())
	wantReason(t, errOf(worker.Operator.ListTenants(t.Context(), &api.ListTenantsRequest{})), api.ReasonForbidden)
	if evidence := get(t, worker, id).GetVerdicts()[0].GetEvidence(); evidence != nil {
		t.Errorf("it sees %v", evidence)
	}
}

func TestALeaseOutlivesARotationAndTheAuditLogTellsOfBoth(t *testing.T) {
	old := svc.Tenant(t)
	id := old.Acquire(t, &api.AcquireRequest{}).GetId()
	c := svc.As(must(svc.Operator.RotateKey(t.Context(), &api.RotateKeyRequest{Tenant: old.Name, Overlap: "1m"})).GetKey())
	get(t, old, id)
	clock.Advance(time.Minute)
	wantReason(t, errOf(old.Leases.GetLease(t.Context(), &api.GetLeaseRequest{Lease: id})), api.ReasonUnauthenticated)
	release(t, c, id)

	events := must(svc.Operator.ListAudit(t.Context(), &api.ListAuditRequest{Tenant: old.Name})).GetEvents()
	var actions []string
	for _, event := range events {
		actions = append(actions, event.GetAction())
	}
	if !slices.Equal(actions, []string{"lease.end", "key.rotate", "lease.acquire", "tenant.create"}) ||
		events[0].GetKeyId() == "" || events[0].GetKeyId() == events[2].GetKeyId() {
		t.Errorf("the log: %v", events)
	}
}

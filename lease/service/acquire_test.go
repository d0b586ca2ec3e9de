package service_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

func TestCurlGetsALeaseAndItsReceiptInTheDocumentedShape(t *testing.T) {
	c := svc.Tenant(t)
	reply, status, _ := post(t, c.Key, "LeaseService/Acquire", "\ufeff"+`{"ttl": "1h30m", "run_id": "run-1", "env": {"A": "b=c d"}, "retention": "2d"}`+"\r\n")
	if status != http.StatusOK {
		t.Fatal(reply)
	}
	id := at(reply, "lease", "id").(string)
	if got := fmt.Sprintln(at(reply, "lease", "state"), at(reply, "lease", "expires_in"), at(reply, "lease", "contract", "lifetimes", "retention"),
		at(reply, "lease", "verdicts", 6, "verdict")); got != "active 1h30m 48h pass\n" {
		t.Errorf("the lease has %s", got)
	}
	if got := shell(t, c, id, `echo "$A"`); got != "b=c d" {
		t.Errorf("the guest has A=%s", got)
	}

	reply, _, _ = post(t, c.Key, "LeaseService/Release", `{"lease": "`+id+`", "wait": true}`)
	r := reply["receipt"]
	got := fmt.Sprintln(at(r, "lease"), at(r, "contract", "tenant"), at(r, "contract", "run_id"), at(r, "contract", "driver"), at(r, "contract", "env"),
		at(r, "rungs", 0, "name"), at(r, "proofs", 4, "name"), at(r, "proofs", 4, "verdict"), at(r, "proofs", 4, "witness"), at(r, "reusable_by"), at(r, "reason"))
	if want := id + " " + c.Name + " run-1 qemu-emulated [A] snapshot memory pass host any released\n"; got != want {
		t.Errorf("the receipt has\n%swant\n%s", got, want)
	}
	if at(r, "rungs", 0, "duration_ms").(float64) <= 0 || at(r, "contract", "caps", "memory").(float64) != 256<<20 || at(r, "revoked") == nil ||
		!strings.HasPrefix(at(r, "contract", "image_digest").(string), "sha256:") || len(at(r, "proofs", 4, "evidence").(map[string]any)) == 0 {
		t.Errorf("the receipt: %v", r)
	}
}

func TestGRPCIsServedOnTheSamePort(t *testing.T) {
	transport := &http.Transport{Protocols: &http.Protocols{}}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	client := api.NewLeaseServiceClient(&http.Client{Transport: transport}, svc.URL, connect.WithGRPC())
	wantReason(t, errOf(client.GetLease(t.Context(), &api.GetLeaseRequest{})), api.ReasonUnauthenticated)
	ctx, call := connect.NewClientContext(t.Context())
	call.RequestHeader().Set("Authorization", "bearer "+svc.Key)
	wantReason(t, errOf(client.GetLease(ctx, &api.GetLeaseRequest{Lease: "ls-0"})), api.ReasonLeaseNotFound)
}

func TestBadRequestsNameTheirCauseAndTakeNothing(t *testing.T) {
	c := svc.Tenant(t)
	many := func(n int, format string) string {
		items := make([]string, n)
		for i := range items {
			items[i] = fmt.Sprintf(format, i)
		}
		return strings.Join(items, ",")
	}
	for _, bad := range []struct {
		body   string
		reason api.Reason
		says   string
	}{
		{`{"tempalte": "default"}`, api.ReasonInvalid, `unknown field "tempalte"`},
		{`{"ttl": 300}`, api.ReasonInvalid, "ttl"},
		{`{"ttl": "300"}`, api.ReasonInvalid, "300 needs a unit"},
		{`{"ttl": "-1s"}`, api.ReasonInvalid, "ttl"},
		{`{"ttl": "0s"}`, api.ReasonInvalid, "longer than zero"},
		{`{"wait": "2h"}`, api.ReasonInvalid, "limit of 1h"},
		{`{"template": "pyhton"}`, api.ReasonUnknownTemplate, "default, single"},
		{`{"template": "single", "ttl": "3h"}`, api.ReasonPolicyWidened, "2h"},
		{`{"template": "single", "idle_timeout": "61m"}`, api.ReasonPolicyWidened, "idle_timeout"},
		{`{"max_lifetime": "25h"}`, api.ReasonPolicyWidened, "max_lifetime"},
		{`{"retention": "8d"}`, api.ReasonPolicyWidened, "retention"},
		{`{"egress": {"allow": [{"host": "other.test"}]}}`, api.ReasonPolicyWidened, "other.test"},
		{`{"egress": {"allow": [{"host": "api.test", "ports": [65616]}]}}`, api.ReasonInvalid, "65616"},
		{`{"secrets": [{"name": "s", "host": "other.test", "value": "hunter2"}]}`, api.ReasonInvalid, "other.test"},
		{`{"subject": "a\nb"}`, api.ReasonInvalid, "subject"},
		{`{"env": {"TOKEN=hunter2": ""}}`, api.ReasonInvalid, "TOKEN"},
		{`{"env": {"TOKEN": "hunter2\u0000"}}`, api.ReasonInvalid, "NUL"},
		{`{"env": {"A": "` + strings.Repeat("x", 129<<10) + `"}}`, api.ReasonTooLarge, "128 KiB"},
		{`{"labels": {` + many(65, `"k%d": ""`) + `}}`, api.ReasonTooLarge, "limit of 64"},
		{`{"outputs": ["out"]}`, api.ReasonInvalid, "absolute"},
		{`{"outputs": ["/out/*.xml"]}`, api.ReasonInvalid, "pattern"},
		{`{"subject": "` + strings.Repeat("x", 1<<20) + `"}`, api.ReasonTooLarge, "1 MiB"},
	} {
		reply, status, header := post(t, c.Key, "LeaseService/Acquire", bad.body)
		message, _ := reply["message"].(string)
		if status/100 != 4 || header.Get(api.ReasonHeader) != string(bad.reason) || !strings.Contains(message, bad.says) || strings.Contains(message, "hunter2") {
			t.Errorf("%.80s: %d, %q, %q", bad.body, status, header.Get(api.ReasonHeader), message)
		}
	}
	if listed := must(c.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{})).GetLeases(); len(listed) > 0 || counted(t, c) > 0 {
		t.Errorf("they left %v, and %d against the quota", listed, counted(t, c))
	}
}

func TestAnIdempotencyKeyNamesOneLeasePerTenant(t *testing.T) {
	c, request := svc.Tenant(t), &api.AcquireRequest{IdempotencyKey: "job", Env: map[string]string{"A": "1", "B": "2"}}
	first := c.Acquire(t, request)

	again := proto.CloneOf(request)
	again.Wait, again.Template = "1s", "default"
	if id := c.Acquire(t, again).GetId(); id != first.GetId() {
		t.Errorf("the same request got %s and %s", first.GetId(), id)
	}
	again.Env["B"] = "3"
	wantReason(t, errOf(c.Leases.Acquire(t.Context(), again)), api.ReasonIdempotencyConflict)
	if svc.Tenant(t).Acquire(t, request).GetId() == first.GetId() {
		t.Error("another tenant got the same lease")
	}
	release(t, c, first.GetId())
	if late := c.Acquire(t, request); late.GetId() != first.GetId() || late.GetState() != api.StateEnded {
		t.Errorf("a late repeat got %v", late)
	}
}

// exhaust leases the only instance of the template "single".
func exhaust(t *testing.T) (holder servicetest.Client, id string) {
	holder = svc.Tenant(t)
	return holder, holder.Acquire(t, &api.AcquireRequest{Template: "single"}).GetId()
}

func waiters(t *testing.T, n uint32) {
	t.Helper()
	eventually(t, fmt.Sprint(n, " wait"), func() bool { return statusOf(t, "single").GetWaiting() == n })
}

func TestRepeatsOfAWaitingAcquireGetOneLeaseEvenIfTheFirstGivesUp(t *testing.T) {
	holder, held := exhaust(t)
	c, request := svc.Tenant(t), &api.AcquireRequest{Template: "single", IdempotencyKey: "job"}
	impatient, giveUp := context.WithCancel(t.Context())
	var first, all sync.WaitGroup
	first.Go(func() { _, _ = c.Leases.Acquire(impatient, request) })
	waiters(t, 1)
	ids := make([]string, 8)
	for i := range ids {
		all.Go(func() { ids[i] = must(c.Leases.Acquire(t.Context(), request)).GetLease().GetId() })
	}
	giveUp()
	first.Wait()
	release(t, holder, held)
	all.Wait()
	if ids = slices.Compact(ids); len(ids) != 1 || counted(t, c) != 1 {
		t.Errorf("they got %v, and %d count", ids, counted(t, c))
	}
	release(t, c, ids[0])
}

func TestAnExhaustedPoolSaysSoWithAHint(t *testing.T) {
	exhaust(t)
	reply, status, header := post(t, svc.Key, "LeaseService/Acquire", `{"template": "single", "wait": "20ms"}`)
	if status != http.StatusTooManyRequests || header.Get("Retry-After") == "" || !strings.Contains(reply["message"].(string), "pool exhausted") ||
		at(reply, "details", 0, "debug", "reason") != string(api.ReasonPoolExhausted) {
		t.Errorf("%d, %v, %v", status, header, reply)
	}
}

func TestACancelledAcquireLeaksNothing(t *testing.T) {
	holder, held := exhaust(t)
	c := svc.Tenant(t)
	ctx, cancel := context.WithCancel(t.Context())
	var waiting sync.WaitGroup
	waiting.Go(func() { _, _ = c.Leases.Acquire(ctx, &api.AcquireRequest{Template: "single"}) })
	waiters(t, 1)
	if counted(t, c) != 1 {
		t.Error("a waiting acquire does not count against the quota")
	}
	cancel()
	waiting.Wait()
	waiters(t, 0)
	release(t, holder, held)
	eventually(t, "the instance and the quota are free", func() bool { return statusOf(t, "single").GetReady() == 1 && counted(t, c) == 0 })
	if listed := must(c.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{})).GetLeases(); len(listed) > 0 {
		t.Errorf("it left %v", listed)
	}
}

func TestConcurrentAcquiresPairOneToOneWithInstances(t *testing.T) {
	c := svc.Tenant(t)
	instances := make([]string, 8)
	var all sync.WaitGroup
	for i := range instances {
		all.Go(func() {
			got := must(c.Leases.Acquire(t.Context(), &api.AcquireRequest{Wait: "2m"})).GetLease()
			instances[i] = got.GetInstance()
			must(c.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: got.GetId(), Wait: true}))
		})
	}
	all.Wait()
	if slices.Sort(instances); len(slices.Compact(slices.Clone(instances))) != len(instances) {
		t.Errorf("an incarnation served twice: %v", instances)
	}

	var pages []int
	var ids []string
	for request := (&api.ListLeasesRequest{PageSize: 3}); ; {
		page := must(c.Leases.ListLeases(t.Context(), request))
		pages = append(pages, len(page.GetLeases()))
		for _, listed := range page.GetLeases() {
			ids = append(ids, listed.GetId())
		}
		if request.PageToken = page.GetNextPageToken(); request.PageToken == "" {
			break
		}
	}
	if slices.Reverse(ids); !slices.Equal(pages, []int{3, 3, 2}) || !slices.IsSorted(ids) || len(slices.Compact(ids)) != 8 {
		t.Errorf("pages of %v held %v", pages, ids)
	}
}

func TestALeaseThatCannotBeRecordedIsRefusedAndCostsNothing(t *testing.T) {
	c, request := svc.Tenant(t), &api.AcquireRequest{Template: "single", IdempotencyKey: "job"}
	mend := failWrites(t, "INSERT")
	wantReason(t, errOf(c.Leases.Acquire(t.Context(), request)), api.ReasonUnavailable)
	if counted(t, c) != 0 || !strings.Contains(logs.String(), "the disk is full") {
		t.Errorf("%d count against the quota, or the log lacks the cause", counted(t, c))
	}
	mend()
	shell(t, c, c.Acquire(t, request).GetId(), "true")
}

func TestARepeatCostsNeitherAnInstanceNorItsTenantsRate(t *testing.T) {
	c := svc.As(must(svc.Operator.CreateTenant(t.Context(), &api.CreateTenantRequest{Name: fmt.Sprint("r", time.Now().UnixNano()), Rate: 2})).GetKey())
	request := &api.AcquireRequest{IdempotencyKey: "job"}
	id := c.Acquire(t, request).GetId()
	for range 3 {
		eventually(t, "an instance is ready", func() bool { return statusOf(t, "default").GetReady() > 0 })
		if again := c.Acquire(t, request).GetId(); again != id || counted(t, c) != 1 {
			t.Fatalf("the repeat got %s, and %d count", again, counted(t, c))
		}
	}
	shell(t, c, c.Acquire(t, &api.AcquireRequest{}).GetId(), "true")
	_, err := c.Leases.Acquire(t.Context(), &api.AcquireRequest{})
	wantReason(t, err, api.ReasonRateLimited)
}

func TestAStreamOfRepeatsIsNoDemandOnThePool(t *testing.T) {
	claims := func() (sum float64) {
		for _, family := range must(registry.Gather()) {
			if family.GetName() == "warmpool_claims_total" {
				for _, metric := range family.GetMetric() {
					sum += metric.GetCounter().GetValue()
				}
			}
		}
		return sum
	}
	const repeats = 20
	c, request := svc.Tenant(t), &api.AcquireRequest{IdempotencyKey: "job"}
	c.Acquire(t, request)
	eventually(t, "an instance is ready", func() bool { return statusOf(t, "default").GetReady() > 0 })
	before := claims()
	for range repeats {
		c.Acquire(t, request)
	}
	if got := claims() - before; before == 0 || got > repeats/2 {
		t.Errorf("%d repeats made %v claims, after %v", repeats, got, before)
	}
}

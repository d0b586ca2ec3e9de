package service_test

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestALeaseExpiresUnaidedAndRenewalNeverRevivesIt(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{Ttl: "1m"}).GetId()
	renew := &api.RenewRequest{Lease: id}
	for range 3 {
		clock.Advance(59 * time.Second)
		if left := must(c.Leases.Renew(t.Context(), renew)).GetLease().GetExpiresIn(); left != "1m" {
			t.Fatalf("renewed for %s", left)
		}
	}
	must(c.Leases.Renew(t.Context(), &api.RenewRequest{Lease: id, Ttl: "1s"}))
	clock.Advance(time.Second)
	if reason := stored(t, c, id).GetEndReason(); reason != api.EndExpired {
		t.Errorf("it ended as %s", reason)
	}
	wantReason(t, errOf(c.Leases.Renew(t.Context(), renew)), api.ReasonLeaseEnded)
	if r := release(t, c, id).Receipt; r.Reason != api.EndExpired || r.Proofs.Err() != nil || counted(t, c) != 0 {
		t.Errorf("%+v", r)
	}
	if usage := must(c.Operator.GetUsage(t.Context(), &api.GetUsageRequest{})).GetUsage(); len(usage) != 1 || usage[0].GetLeaseSeconds() != 3*59+1 {
		t.Errorf("usage: %v", usage)
	}
}

func TestNoRenewalPassesTheDeadline(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{Ttl: "1m", MaxLifetime: "10m"}).GetId()
	if left := must(c.Leases.Renew(t.Context(), &api.RenewRequest{Lease: id, Ttl: "60000d"})).GetLease().GetExpiresIn(); left != "10m" {
		t.Errorf("renewed for %s", left)
	}
	clock.Advance(10 * time.Minute)
	if reason := stored(t, c, id).GetEndReason(); reason != api.EndDeadline {
		t.Errorf("it ended as %s", reason)
	}
}

func TestARunningCommandIsActivityAndARenewalIsNot(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{Ttl: "1h", IdleTimeout: "1m"}).GetId()
	must(handle(c, id).Start(t.Context(), lease.Command{Args: []string{"sh", "-c", "until [ -e /tmp/stop ]; do sleep 0.05; done"}}))
	clock.Advance(10 * time.Minute)
	shell(t, c, id, "touch /tmp/stop")
	eventually(t, "it is idle", func() bool {
		clock.Advance(10 * time.Second)
		return errOf(c.Leases.Renew(t.Context(), &api.RenewRequest{Lease: id})) != nil
	})
	if reason := stored(t, c, id).GetEndReason(); reason != api.EndIdle {
		t.Errorf("it ended as %s", reason)
	}
}

func TestAReleaseCompletesAndFreesQuotaAfterItsCallerLeaves(t *testing.T) {
	c := svc.Tenant(t)
	must(svc.Operator.UpdateTenant(t.Context(), &api.UpdateTenantRequest{Name: c.Name, MaxLeases: new(uint32(1))}))
	id := c.Acquire(t, &api.AcquireRequest{}).GetId()
	wantReason(t, errOf(c.Leases.Acquire(t.Context(), &api.AcquireRequest{})), api.ReasonQuotaExceeded)
	wantReason(t, errOf(c.Leases.GetReceipt(t.Context(), &api.GetReceiptRequest{Lease: id})), api.ReasonLeaseActive)

	ctx, leave := context.WithCancel(t.Context())
	go func() { _, _ = c.Leases.Release(ctx, &api.ReleaseRequest{Lease: id, Wait: true}) }()
	eventually(t, "the release has begun", func() bool { return get(t, c, id).GetState() != api.StateActive })
	leave()
	first := verified(t, c, id)
	if first.Receipt.ReusableBy != receipt.ReuseAny || release(t, c, id).Digest != first.Digest {
		t.Errorf("a second release changed the receipt, or it is %+v", first.Receipt)
	}

	// The quota is free by the time that a release has answered.
	must(c.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: c.Acquire(t, &api.AcquireRequest{}).GetId()}))
	c.Acquire(t, &api.AcquireRequest{})
}

func TestCallsThatRaceOrAreCancelledLeaveEveryLeaseWithOneReceipt(t *testing.T) {
	c := svc.Tenant(t)
	var all sync.WaitGroup
	for i := range 8 {
		all.Go(func() {
			request := &api.AcquireRequest{Ttl: "1m", Wait: "2m", IdempotencyKey: fmt.Sprint(i / 2), Outputs: []string{"/etc/hostname"}}
			hasty, cancel := context.WithTimeout(t.Context(), time.Duration(i)*500*time.Microsecond)
			defer cancel()
			_, _ = c.Leases.Acquire(hasty, request)
			id := must(c.Leases.Acquire(t.Context(), request)).GetLease().GetId()
			all.Go(func() { clock.Advance(time.Minute) })
			for _, err := range everyCallOn(t, c, id) {
				if !slices.Contains([]api.Reason{api.ReasonLeaseEnded, api.ReasonLeaseActive}, api.ReasonOf(err)) && err != nil {
					t.Error(err)
				}
			}
			if r := verified(t, c, id).Receipt; r.ReusableBy != receipt.ReuseAny || r.Outputs[0].State != api.OutputStored {
				t.Errorf("%+v", r)
			}
		})
	}
	all.Wait()
	if usage := must(c.Operator.GetUsage(t.Context(), &api.GetUsageRequest{})).GetUsage(); usage[0].GetLeases() != 4 || counted(t, c) != 0 {
		t.Errorf("4 keys made %v, and %d still count", usage, counted(t, c))
	}
}

func TestALeaseWhoseVMMDiesEndsForThatReason(t *testing.T) {
	c, id := exhaust(t)
	shell(t, c, id, "true")
	instance := statusOf(t, "single").GetInstances()[0]
	if instance.GetLease() != id || instance.GetTenant() != c.Name || instance.GetPid() == 0 {
		t.Fatalf("the status shows %v", instance)
	}
	must(0, syscall.Kill(int(instance.GetPid()), syscall.SIGKILL))
	if reason := stored(t, c, id).GetEndReason(); reason != api.EndInstanceDied {
		t.Errorf("it ended as %s", reason)
	}
	if _, err := handle(c, id).Run(t.Context(), "true"); err == nil || !strings.Contains(err.Error(), api.EndInstanceDied) {
		t.Errorf("a command is told %v", err)
	}
	c, id = exhaust(t)
	shell(t, c, id, "true")
}

func TestAGuestThatSendsGarbageLosesItsOwnLeaseOnly(t *testing.T) {
	c := svc.Tenant(t)
	neighbour := c.Acquire(t, &api.AcquireRequest{}).GetId()
	id := c.Acquire(t, &api.AcquireRequest{Template: "single", Subject: "alice"}).GetId()
	shell(t, c, id, "true")
	garble.Store(true)
	if _, err := handle(c, id).Run(t.Context(), "true"); err == nil {
		t.Error("the command succeeded")
	}
	if ended := stored(t, c, id); ended.GetEndReason() != api.EndGuestFault || !strings.Contains(ended.GetEndDetail(), "garbage") {
		t.Errorf("it ended as %s: %s", ended.GetEndReason(), ended.GetEndDetail())
	}
	if r := verified(t, c, id).Receipt; r.Level != "snapshot" || r.ReusableBy != receipt.ReuseAny {
		t.Errorf("its instance was not replaced: %+v", r.Cleanup)
	}
	shell(t, c, neighbour, "true")
}

func TestReceiptsChainPerInstanceAcrossRungs(t *testing.T) {
	c := svc.Tenant(t)
	var chain []*receipt.Signed
	var got []string
	for _, subject := range []string{"alice", "alice", ""} {
		signed := release(t, c, c.Acquire(t, &api.AcquireRequest{Template: "single", Subject: subject}).GetId())
		chain, got = append(chain, signed), append(got, fmt.Sprint(signed.Receipt.Level, " ", signed.Receipt.ReusableBy))
	}
	if want := "env subject, env subject, snapshot any"; strings.Join(got, ", ") != want {
		t.Errorf("the resets were %q, want %s", got, want)
	}
	if chain[1].Receipt.Chain != chain[0].Next() || chain[2].Receipt.Chain != chain[1].Next() {
		t.Errorf("the links are %v, %v, %v", chain[0].Receipt.Chain, chain[1].Receipt.Chain, chain[2].Receipt.Chain)
	}
	if before := chain[1].Receipt.Before.Get(receipt.Memory); before.Verdict == receipt.Fail || before.Evidence != nil || before.Summary != "" {
		t.Errorf("the second lease was told %+v of its instance's memory", before)
	}
}

func TestWhileRecordsFailALeaseStillEndsAndItsReceiptIsKept(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{Ttl: "1m"}).GetId()
	mend := failWrites(t, "UPDATE")
	wantReason(t, errOf(c.Leases.Renew(t.Context(), &api.RenewRequest{Lease: id, Ttl: "1h"})), api.ReasonUnavailable)
	if left := get(t, c, id).GetExpiresIn(); left != "1m" {
		t.Errorf("a refused renewal left %s", left)
	}
	first := release(t, c, id)
	mend()
	eventually(t, "the receipt is stored", func() bool {
		clock.Advance(time.Second)
		return len(must(c.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{State: api.StateEnded})).GetLeases()) == 1
	})
	if verified(t, c, id).Digest != first.Digest {
		t.Error("another receipt was stored")
	}
}

func TestALeaseIsOneTraceAndIsCounted(t *testing.T) {
	const callers = "4bf92f3577b34da6a3ce929d0e0e4736"
	reply, _, _ := post(t, svc.Key, "LeaseService/Acquire", "", "Traceparent", "00-"+callers+"-00f067aa0ba902b7-01")
	id, traceID := at(reply, "lease", "id").(string), at(reply, "lease", "trace_id")
	post(t, svc.Key, "LeaseService/Acquire", `{"template": "a-stranger's-word"}`)
	if got := release(t, svc.Client, id).Receipt.TraceID; got != traceID || got == callers {
		t.Errorf("the receipt names the trace %s, and the lease %s", got, traceID)
	}
	byName := map[string]sdktrace.ReadOnlySpan{}
	eventually(t, "the root span has ended", func() bool {
		for _, span := range spans.Ended() {
			if span.SpanContext().TraceID().String() == traceID {
				byName[span.Name()] = span
			}
		}
		return byName["lease"] != nil
	})
	for _, name := range []string{"acquire", "begin", "rung snapshot", "proof memory"} {
		if byName[name] == nil {
			t.Errorf("the trace has no span %q", name)
		}
	}
	if root := byName["lease"]; root.Parent().IsValid() || len(root.Links()) != 1 || root.Links()[0].SpanContext.TraceID().String() != callers {
		t.Errorf("the root has the parent %v and the links %v", root.Parent(), root.Links())
	}
	metrics := fmt.Sprint(must(registry.Gather()))
	for text, want := range map[string]bool{
		"warmpool_acquire_duration_seconds": true, "warmpool_leases_ended_total": true, "unknown_template": true, "stranger": false, id: false,
	} {
		if strings.Contains(metrics, text) != want {
			t.Errorf("the metrics hold %q: %v", text, !want)
		}
	}
}

func TestSecretsAreInNoReplyRecordLogOrSpan(t *testing.T) {
	const secret, control = "hunter2-hunter2", "not-a-secret"
	c := svc.Tenant(t)
	acquired := c.Acquire(t, &api.AcquireRequest{
		IdempotencyKey: "job", RunId: control, Env: map[string]string{"PASSWORD": secret},
		Secrets: []*api.Secret{{Name: "api", Host: "api.test", Value: secret}},
	})
	id := acquired.GetId()
	token := must(c.Leases.IssueToken(t.Context(), &api.IssueTokenRequest{Lease: id})).GetToken()
	must(c.Leases.ReplaceSecret(t.Context(), &api.ReplaceSecretRequest{Lease: id, Name: "api", Value: secret + "-2"}))
	shell(t, c, id, "wget -qO- http://api.test/")
	places := map[string]string{"the receipt": fmt.Sprintf("%+v", release(t, c, id).Receipt)}
	places["the reply"], places["the operator's view"], places["the log"] = acquired.String(), get(t, svc.Client, id).String(), logs.String()
	// The root span ends after the receipt is given out.
	eventually(t, "the spans name the lease", func() bool {
		var text strings.Builder
		for _, span := range spans.Ended() {
			fmt.Fprint(&text, span.Name(), span.Attributes(), span.Events(), span.Status())
		}
		places["the spans"] = text.String()
		return strings.Contains(text.String(), id)
	})
	for _, path := range must(filepath.Glob(filepath.Join(svc.Config.StateDir, "records.db*"))) {
		if must(os.Stat(path)).Mode().Perm()&^fs.FileMode(0o600) != 0 {
			t.Errorf("others may read %s", path)
		}
		// Closing the file in this process would drop SQLite's locks on it.
		places["the records"] += string(must(exec.Command("cat", path).Output()))
	}
	if !strings.Contains(places["the records"], control) || !strings.Contains(places["the log"], id) {
		t.Fatal("the search misses what is there")
	}
	for place, text := range places {
		for _, secret := range []string{secret, token, c.Key, svc.Key} {
			if strings.Contains(text, secret) {
				t.Errorf("%s: holds %.8s…", place, secret)
			}
		}
	}
}

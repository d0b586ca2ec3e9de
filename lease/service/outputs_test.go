package service_test

import (
	"archive/tar"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/johannesboyne/gofakes3"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

func download(t *testing.T, c servicetest.Client, id string, number int) ([]byte, api.Reason) {
	t.Helper()
	response, err := c.HTTP.Get(fmt.Sprintf("%s/v1/leases/%s/outputs/%d", svc.URL, id, number))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	reason := api.Reason(response.Header.Get(api.ReasonHeader))
	if (reason == "") != (response.StatusCode == http.StatusOK) {
		t.Errorf("%s with the reason %q", response.Status, reason)
	}
	return must(io.ReadAll(response.Body)), reason
}

func objectsOf(c servicetest.Client) int {
	prefix := gofakes3.NewPrefix(new("pool/"+c.Name+"/"), nil)
	return len(must(bucket.ListBucket("results", &prefix, gofakes3.ListBucketPage{})).Contents)
}

func TestOutputsAreCollectedOnExpiryAndRemovedAfterTheirRetention(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{
		Ttl: "1m", Retention: "1d1h", Outputs: []string{"/out/report", "/out", "/out/empty", "/nothing", "/tmp/huge", "/tmp/pipe"},
	}).GetId()
	shell(t, c, id, `mkdir -p /out/deep; echo done > /out/report; : > /out/empty; head -c 9000000 /dev/zero > /out/deep/big
		ln -s ../../../etc/passwd /out/link; truncate -s 100G /tmp/huge; mkfifo /tmp/pipe`)
	if _, reason := download(t, c, id, 0); reason != api.ReasonLeaseActive {
		t.Errorf("before its end: %s", reason)
	}
	clock.Advance(time.Minute)
	listed := verified(t, c, id).Receipt.Outputs

	var contents [][]byte
	for i, want := range []struct {
		state  string
		reason api.Reason
	}{
		{api.OutputStored, ""}, {api.OutputStored, ""}, {api.OutputStored, ""},
		{api.OutputMissing, api.ReasonNotFound}, {api.OutputFailed, api.ReasonOutputsFailed}, {api.OutputFailed, api.ReasonOutputsFailed},
	} {
		content, reason := download(t, c, id, i)
		contents = append(contents, content)
		if listed[i].State != want.state || reason != want.reason || reason == "" && listed[i].Digest != fmt.Sprintf("sha256:%x", sha256.Sum256(content)) {
			t.Errorf("%+v, and its download: %q", listed[i], reason)
		}
	}
	var entries []string
	for archive := tar.NewReader(bytes.NewReader(contents[1])); ; {
		header, err := archive.Next()
		if err != nil {
			break
		}
		entries = append(entries, fmt.Sprintf("%s:%d:%s", header.Name, header.Size, header.Linkname))
	}
	slices.Sort(entries)
	if want := "./:0: deep/:0: deep/big:9000000: empty:0: link:0:../../../etc/passwd report:5:"; string(contents[0]) != "done\n" || strings.Join(entries, " ") != want {
		t.Errorf("the file holds %q, and the folder %v", contents[0], entries)
	}
	for want, other := range map[api.Reason]servicetest.Client{api.ReasonLeaseNotFound: svc.Tenant(t), api.ReasonForbidden: svc.Client} {
		if _, reason := download(t, other, id, 0); reason != want {
			t.Errorf("%s's download: %q", other.Name, reason)
		}
	}

	if objectsOf(c) != 3 {
		t.Fatalf("the bucket has %d objects", objectsOf(c))
	}
	// While the bucket is down the record stays, so that the objects are not forgotten.
	bucketDown.Store(true)
	clock.Advance(25 * time.Hour)
	eventually(t, "the removal has failed", func() bool {
		clock.Advance(time.Minute)
		return strings.Contains(logs.String(), "the outputs of "+id)
	})
	bucketDown.Store(false)
	if _, reason := download(t, c, id, 0); reason != api.ReasonLeaseNotFound {
		t.Errorf("past its retention: %q", reason)
	}
	eventually(t, "the outputs and the record are gone", func() bool {
		clock.Advance(time.Minute)
		return objectsOf(c) == 0 && len(must(c.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{})).GetLeases()) == 0
	})
	if usage := must(c.Operator.GetUsage(t.Context(), &api.GetUsageRequest{})).GetUsage(); len(usage) != 1 || usage[0].GetLeaseSeconds() != 60 {
		t.Errorf("usage: %v", usage)
	}
}

// held releases a lease with one output while the bucket is down, and waits until the caller can see that.
func held(t *testing.T, c servicetest.Client) (id string) {
	id = c.Acquire(t, &api.AcquireRequest{Outputs: []string{"/tmp/report"}}).GetId()
	shell(t, c, id, "echo done > /tmp/report")
	bucketDown.Store(true)
	t.Cleanup(func() { bucketDown.Store(false) })
	must(c.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id}))
	eventually(t, "the caller is told", func() bool { return get(t, c, id).GetOutputs()[0].GetHeldUntil() != nil })
	told := get(t, c, id)
	if output := told.GetOutputs()[0]; told.GetState() != api.StateEnding || output.GetState() != api.OutputRetrying ||
		!output.GetHeldUntil().AsTime().Equal(clock.Now().Add(outputHold)) || strings.Contains(output.GetError(), "127.0.0.1") || counted(t, c) != 1 {
		t.Errorf("the caller is told %v", told)
	}
	return id
}

func TestAnInstanceIsHeldUntilItsOutputsCanBeStored(t *testing.T) {
	c := svc.Tenant(t)
	id := held(t, c)
	bucketDown.Store(false)
	eventually(t, "it has ended", func() bool {
		if get(t, c, id).GetOutputs()[0].GetState() == api.OutputRetrying {
			clock.Advance(20 * time.Millisecond)
		}
		return get(t, c, id).GetState() == api.StateEnded
	})
	if content, _ := download(t, c, id, 0); string(content) != "done\n" || counted(t, c) != 0 {
		t.Errorf("got %q, and %d count", content, counted(t, c))
	}
}

func TestOutputsThatAreLostAreNeverLostSilently(t *testing.T) {
	c := svc.Tenant(t)
	id := held(t, c)
	eventually(t, "it has ended", func() bool {
		clock.Advance(10 * time.Second)
		return get(t, c, id).GetState() == api.StateEnded
	})
	r := verified(t, c, id).Receipt
	if _, reason := download(t, c, id, 0); reason != api.ReasonOutputsFailed || r.Outputs[0].State != api.OutputFailed || r.Outputs[0].Error == "" || r.Proofs.Err() != nil {
		t.Errorf("the download says %q, and the receipt %+v", reason, r.Outputs)
	}
}

func TestProcessesAreStoppedBeforeOutputsAreRead(t *testing.T) {
	c := svc.Tenant(t)
	id := c.Acquire(t, &api.AcquireRequest{Outputs: []string{"/tmp/report"}}).GetId()
	shell(t, c, id, "echo done > /tmp/report")
	// Started past the service, whose own commands are given up when the lease ends.
	live := must(svc.Node.Service().Live(must(svc.Node.Service().Identify(t.Context(), c.Key)), id))
	hung, cancel := context.WithTimeout(t.Context(), 50*time.Second)
	defer cancel()
	sleeper := must(live.Guest().Exec(hung, wire.Exec{Argv: []string{"sleep", "600"}}))
	bucketGate.Lock()
	_, releaseErr := c.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id})
	exit, err := sleeper.Wait(io.Discard, io.Discard)
	bucketGate.Unlock()
	if releaseErr != nil || err != nil || exit.Reason != wire.Stopped {
		t.Errorf("before the store had the output, a process ended with %+v, %v; the release: %v", exit, err, releaseErr)
	}
	if content, _ := download(t, c, id, 0); string(content) != "done\n" {
		t.Errorf("the output holds %q", content)
	}
}

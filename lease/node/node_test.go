package node_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestMain(m *testing.M) {
	// The client library's idle connections are not the node's.
	goleak.VerifyTestMain(m, goleak.IgnoreAnyFunction("net/http.(*persistConn).readLoop"), goleak.IgnoreAnyFunction("net/http.(*persistConn).writeLoop"))
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never: %s", what)
		}
	}
}

func in(dir string) func(*node.Config) { return func(c *node.Config) { c.StateDir = dir } }

func status(t *testing.T, c servicetest.Client) *api.TemplateStatus {
	return must(c.Operator.GetStatus(t.Context(), &api.GetStatusRequest{})).GetTemplates()[0]
}

func shell(t *testing.T, s *servicetest.Service, id, script string) {
	t.Helper()
	result, err := must(lease.New(lease.Config{URL: s.URL, Key: s.Key})).Lease(id).Run(t.Context(), "sh", "-c", script)
	if err != nil || result.Exit.Code != 0 {
		t.Fatalf("%s: %+v, %v", script, result, err)
	}
}

// verified checks a lease's receipt with the public key in the state folder.
func verified(t *testing.T, s *servicetest.Service, id string) receipt.Receipt {
	t.Helper()
	key := must(receipt.ParsePublicKey(must(os.ReadFile(filepath.Join(s.Config.StateDir, node.SigningKeyFile+".pub")))))
	envelope := must(s.Leases.GetReceipt(t.Context(), &api.GetReceiptRequest{Lease: id, Signed: true})).GetEnvelope()
	return must(receipt.Verify(key, must(json.Marshal(envelope)))).Receipt
}

func running(pid uint32) bool {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return err == nil && !strings.Contains(string(stat), ") Z ")
}

func TestClosingEndsLeasesWithReceiptsAndOutputsAndLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	first := servicetest.Start(t, func(c *node.Config) { c.StateDir, c.Templates[0].Pool.WarmMax = dir, 1 })
	if _, err := node.Start(t.Context(), first.Config); !errors.Is(err, node.ErrLocked) || !errors.Is(node.Sweep(t.Context(), dir), node.ErrLocked) {
		t.Errorf("a second service on the folder: %v", err)
	}
	id := first.Acquire(t, &api.AcquireRequest{Outputs: []string{"/tmp/report", "/tmp/../../tmp"}}).GetId()
	shell(t, first, id, "echo done > /tmp/report; ln -s / /tmp/root")
	pid := status(t, first.Client).GetInstances()[0].GetPid()
	waiter := make(chan error)
	go func() {
		_, err := first.Leases.Acquire(t.Context(), &api.AcquireRequest{})
		waiter <- err
	}()
	eventually(t, "an acquire waits", func() bool { return status(t, first.Client).GetWaiting() == 1 })

	must(0, first.Node.Close(t.Context()))
	if err := <-waiter; api.ReasonOf(err) != api.ReasonUnavailable {
		t.Errorf("the waiter was told %v", err)
	}
	if left := must(os.ReadDir(filepath.Join(dir, node.InstancesDir))); len(left) > 0 || running(pid) {
		t.Errorf("%v are left, and the VMM runs: %v", left, running(pid))
	}
	folder := filepath.Join(dir, "outputs", "admin", id)
	if files := must(filepath.Glob(folder + "/*")); !slices.Equal(files, []string{folder + "/0", folder + "/1"}) {
		t.Errorf("the outputs are %v", files)
	}

	second := servicetest.Start(t, in(dir))
	if r := verified(t, second, id); second.Key != first.Key || r.Reason != api.EndShutdown || r.ReusableBy != receipt.ReuseNone || len(r.Destruction) == 0 {
		t.Errorf("after a restart: %+v", r)
	}
	response, err := second.HTTP.Get(second.URL + "/v1/leases/" + id + "/outputs/0")
	must(0, err)
	defer response.Body.Close()
	if content := string(must(io.ReadAll(response.Body))); content != "done\n" {
		t.Errorf("the output holds %q", content)
	}
}

func TestALeaseWhoseMachineDiedWithItsServiceEndsAsLost(t *testing.T) {
	request := &api.AcquireRequest{IdempotencyKey: "job", Outputs: []string{"/out"}}
	if dir := os.Getenv("NODE_TEST_VICTIM"); dir != "" {
		s := servicetest.Start(t, func(c *node.Config) { c.StateDir, c.Templates[0].Pool.WarmMax = dir, 1 })
		fmt.Println(s.Acquire(t, request).GetId(), status(t, s.Client).GetInstances()[0].GetPid())
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	dir := t.TempDir()
	victim := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	victim.Env = append(os.Environ(), "NODE_TEST_VICTIM="+dir, "TMPDIR="+t.TempDir())
	defer must(victim.StdinPipe()).Close()
	output := bufio.NewReader(must(victim.StdoutPipe()))
	must(0, victim.Start())
	var id string
	var pid uint32
	must(fmt.Fscanln(output, &id, &pid))
	must(0, victim.Process.Kill())
	_ = victim.Wait()
	must(0, process.KillRecorded(t.Context(), must(filepath.Glob(filepath.Join(dir, node.InstancesDir, "*")))[0]))

	s := servicetest.Start(t, in(dir))
	r := verified(t, s, id)
	if _, err := os.Stat(filepath.Join(dir, node.InstancesDir, r.Contract.Incarnation)); err == nil || running(pid) {
		t.Errorf("its folder: %v; its VMM runs: %v", err, running(pid))
	}
	if r.Reason != api.EndLost || len(r.Proofs)+len(r.Rungs) > 0 || !r.Ended.IsZero() || !r.Revoked.IsZero() || r.Traffic != nil ||
		r.ReusableBy != receipt.ReuseNone || !strings.Contains(r.Destruction["leftovers"].Saw, "removed") || r.Outputs[0].State != api.OutputFailed {
		t.Errorf("the receipt claims %+v", r)
	}
	if again := s.Acquire(t, request); again.GetId() != id || again.GetEndReason() != api.EndLost {
		t.Errorf("a repeated acquire got %v", again)
	}
}

func TestABrokenTemplateShowsItsCauseAndIsServedOnceMended(t *testing.T) {
	agent, working := filepath.Join(t.TempDir(), "agent"), ""
	s := must(servicetest.New(func(c *node.Config) { working, c.Templates[0].Build.Agent = c.Templates[0].Build.Agent, agent }))
	t.Cleanup(func() { must(0, s.Close()) })
	tenant := s.Tenant(t)
	_, err := tenant.Leases.Acquire(t.Context(), &api.AcquireRequest{})
	if api.ReasonOf(err) != api.ReasonTemplateUnavailable || api.RetryAfter(err) == 0 || strings.Contains(err.Error(), agent) || status(t, tenant).GetCause() != "" {
		t.Errorf("a tenant is told %v", err)
	}
	if seen := status(t, s.Client); seen.GetState() != api.TemplateFailing || !strings.Contains(seen.GetCause(), agent) {
		t.Errorf("the operator sees %v", seen)
	}
	if err := s.Node.WaitReady(t.Context()); err == nil || s.Node.Ready() {
		t.Errorf("it is ready: %v", err)
	}

	must(0, os.Symlink(working, agent))
	eventually(t, "it is ready", s.Node.Ready)
	tenant.Acquire(t, &api.AcquireRequest{Wait: "0s"})
	eventually(t, "the cause is gone", func() bool { return status(t, s.Client).GetCause() == "" })
}

func TestReloadingKeepsServingWhateverItBrings(t *testing.T) {
	s := servicetest.Start(t, nil)
	held := s.Acquire(t, &api.AcquireRequest{}).GetId()
	reload := func(change func(*node.Template)) {
		template := s.Config.Templates[0]
		change(&template)
		s.Node.Reload([]node.Template{template})
	}
	sample := func() *api.Lease {
		got := s.Acquire(t, &api.AcquireRequest{})
		must(s.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: got.GetId(), Wait: true}))
		return got
	}

	eventually(t, "a spare is ready", func() bool { return status(t, s.Client).GetReady() > 0 })
	var before []string
	for _, instance := range status(t, s.Client).GetInstances() {
		before = append(before, instance.GetId())
	}
	reload(func(t *node.Template) { t.Pool.WarmMax, t.Terms.Limits.TTL = 2, time.Minute })
	eventually(t, "the new size counts", func() bool { return status(t, s.Client).GetMax() == 2 })
	if got := sample(); got.GetContract().GetLifetimes().GetTtl() != "1m" || !slices.Contains(before, verified(t, s, got.GetId()).Chain.Instance) {
		t.Errorf("new terms and sizes did not apply, or cost the pool its instances: %v", got)
	}

	reload(func(t *node.Template) { t.Build.Image = "/no/such/image" })
	eventually(t, "the cause is shown", func() bool { return strings.Contains(status(t, s.Client).GetCause(), "/no/such/image") })
	sample()

	reload(func(t *node.Template) { t.Build.Level = driver.LevelEnv })
	eventually(t, "the new version serves", func() bool { return sample().GetContract().GetResetLevel() == "env" })

	s.Node.Reload(nil)
	if _, err := s.Leases.Acquire(t.Context(), &api.AcquireRequest{}); api.ReasonOf(err) != api.ReasonUnknownTemplate || status(t, s.Client).GetState() != api.TemplateRemoved {
		t.Errorf("a removed template: %v", err)
	}
	shell(t, s, held, "true")
}

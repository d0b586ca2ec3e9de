//go:build linux

package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// restartable is a service that comes back on the same port and state folder.
type restartable struct {
	*service
	t      *testing.T
	config string
	flags  []string
}

// newRestartable runs on the driver that $WARMPOOL_TEST_DRIVER names, or else the emulator.
func newRestartable(t *testing.T, config string, flags ...string) *restartable {
	// A port that the kernel chose could go to another test while the service is down.
	flags = append(flags, "--listen", redistest.Address(), "--driver", cmp.Or(os.Getenv("WARMPOOL_TEST_DRIVER"), "qemu-emulated"))
	return &restartable{service: newUser(t).serve(t, config, flags...), t: t, config: config, flags: flags}
}

func (s *restartable) again() { s.service = s.serve(s.t, s.config, s.flags...) }

func (s *restartable) crash() {
	s.job.end(syscall.SIGKILL)
	s.again()
}

func (s *restartable) lease(flags ...string) string {
	s.t.Helper()
	return s.ok(s.t, append([]string{"acquire", "--wait", patience.String()}, flags...)...)
}

func (s *restartable) sh(id, script string) string {
	s.t.Helper()
	return s.ok(s.t, "exec", id, "--", "sh", "-c", script)
}

func (s *restartable) client() *lease.Client {
	client, err := lease.New(lease.Config{StateDir: s.state, ReconnectFor: patience})
	must(s.t, err)
	s.t.Cleanup(client.Close)
	return client
}

func (s *restartable) receipt(id string) *receipt.Receipt {
	s.t.Helper()
	return reported[receipt.Receipt](s.t, s.user, "receipt", id)
}

func (s *restartable) vmm(id string) int {
	s.t.Helper()
	for _, instance := range s.template(s.t).Instances {
		if instance.Lease == id {
			return int(instance.Pid)
		}
	}
	s.t.Fatal("no instance holds", id)
	return 0
}

// verify checks the signatures of the leases' receipts, and that their chains have no gap.
func (s *restartable) verify(ids ...string) {
	s.t.Helper()
	var all strings.Builder
	client := s.client()
	for _, id := range ids {
		signed, err := client.Lease(id).SignedReceipt(s.t.Context())
		must(s.t, err)
		all.Write(append(signed, '\n'))
	}
	s.ok(s.t, "verify", s.write(s.t, "receipts", all.String()))
}

func (s *restartable) folders() []string {
	left, _ := filepath.Glob(filepath.Join(s.state, "instances", "*"))
	return left
}

func wantSnapshotRung(t *testing.T, r *receipt.Receipt) {
	t.Helper()
	if len(r.Rungs) != 1 || r.Rungs[0].Name != "snapshot" || len(r.Proofs) != 7 || r.Proofs.Err() != nil || r.ReusableBy != receipt.ReuseAny || r.Revoked.IsZero() {
		text, _ := json.Marshal(r)
		t.Errorf("the receipt is %s", text)
	}
}

func TestALeaseKeepsItsFilesProcessesAndGrantsThroughSIGKILL(t *testing.T) {
	t.Parallel()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		fmt.Fprint(w, r.Header.Get("Authorization") == "Bearer second-value")
	}))
	defer upstream.Close()
	s := newRestartable(t, fmt.Sprintf(`
templates:
  default:
    warm: {min: 1, max: 1}
    reset: filesystem
    egress:
      - {host: a.test, address: %[1]q}
      - {host: b.test, address: %[1]q, cleartext: true}
      - {host: c.test, address: %[1]q}
      - {host: d.test, address: %[1]q, max_upload: 4KiB}
`, upstream.Listener.Addr()))
	earlier := s.lease()
	s.ok(t, "release", earlier)
	client := s.client()
	l, err := client.Acquire(t.Context(), lease.Request{
		Subject: "alice", Wait: patience, Env: map[string]string{"MINE": "private-variable"}, Outputs: []string{"/tmp/file"},
		Secrets: []*api.Secret{{Name: "git", Host: "b.test", Value: "first-value"}},
	})
	must(t, err)
	id := l.ID()
	must(t, l.ReplaceSecret(t.Context(), "git", "second-value"))
	s.ok(t, "egress", "tighten", id, "a.test", "b.test", "d.test")
	const upload = "wget -qO- --post-data $(printf %03000d 0) http://d.test/"
	address := s.sh(id, "echo kept >/tmp/file; (setsid sleep 600 >/dev/null 2>&1 &); "+upload+" >/dev/null; nslookup -type=a b.test | awk '/^Address: .*[.][0-9]*$/ {print $2}'")
	token := s.ok(t, "token", id)
	s.job.end(syscall.SIGKILL)
	stored, _ := filepath.Glob(filepath.Join(s.state, "records.db*"))
	for _, path := range stored {
		if text, _ := os.ReadFile(path); bytes.Contains(text, []byte("-value")) || bytes.Contains(text, []byte("private-variable")) || bytes.Contains(text, []byte("wpid_")) {
			t.Errorf("%s holds a secret", path)
		}
	}
	s.again()
	s.crash()

	for script, want := range map[string]string{
		"cat /tmp/file; pidof sleep | wc -w; echo $MINE":                                                             "kept\n1\nprivate-variable",
		"wget -qO- http://a.test/ >/dev/null; wget -qO- --header 'Host: b.test' http://" + address + "/":             "true",
		"wget -qO- http://c.test/ 2>/dev/null || echo denied":                                                        "denied",
		upload + " 2>/dev/null || echo spent":                                                                        "spent",
		`wget -qO- --header "Authorization: Bearer $WARMPOOL_IDENTITY_TOKEN" $WARMPOOL_IDENTITY_URL | grep -c token`: "1",
	} {
		if got := s.with("WARMPOOL_KEY="+token).ok(t, "exec", id, "--", "sh", "-c", script); got != want {
			t.Errorf("%s\n got %q\nwant %q", script, got, want)
		}
	}
	eventually(t, "the service is ready", func() bool { status, _ := s.get("/readyz"); return status == http.StatusOK })
	s.fails(t, 1, "exhausted", "acquire", "--wait", "0")
	vmm := s.vmm(id)
	must(t, l.Release(t.Context()))
	r := s.receipt(id)
	wantSnapshotRung(t, r)
	if len(r.Adopted) != 2 || r.Escalation != "adopted" || r.Chain.Sequence != 2 || r.Outputs[0].State != api.OutputStored || process.Running(vmm) {
		t.Errorf("its VMM runs: %t; the receipt is %+v", process.Running(vmm), r)
	}
	later := s.lease()
	s.ok(t, "release", later)
	s.verify(earlier, id, later)
	must(t, s.stop())
}

func TestCommandsAndRenewalsRideThroughRestarts(t *testing.T) {
	t.Parallel()
	s := newRestartable(t, oneInstance)
	// The test waits this out once, and a stall of two thirds of it would end the lease.
	const ttl = 15 * time.Second
	l, err := s.client().Acquire(t.Context(), lease.Request{Wait: patience, TTL: ttl})
	must(t, err)
	once := lease.Command{ID: "once", Args: []string{"sh", "-c", "echo x >>/tmp/runs; cat /tmp/runs"}}
	_, err = l.Exec(t.Context(), once)
	must(t, err)
	s.ok(t, "exec", l.ID(), "--id", "long", "--", "sh", "-c", "head -c 5000000 /dev/zero")

	input, typing := io.Pipe()
	var echoed transcript
	var sent strings.Builder
	ended := make(chan error, 1)
	go func() {
		_, err := l.Exec(t.Context(), lease.Command{Args: []string{"cat"}, Stdin: input, Stdout: &echoed})
		ended <- errors.Join(err, input.Close())
	}()
	say := func(line string) {
		sent.WriteString(line)
		if _, err := io.WriteString(typing, line); err != nil {
			t.Fatal(<-ended)
		}
	}
	say("first\n")
	echoed.await(t, "first")
	expiry := reported[api.Lease](t, s.user, "leases", l.ID()).ExpiresAt.AsTime()
	s.job.end(syscall.SIGKILL)
	say("in the gap\n")
	eventually(t, "the lease is past its expiry", func() bool { return time.Since(expiry) > 2*time.Second })
	s.again()
	echoed.await(t, "gap")
	if r := s.job.end(syscall.SIGTERM); r.status != 0 {
		t.Fatalf("%+v", r)
	}
	s.again()
	say("last\n")
	must(t, errors.Join(typing.Close(), <-ended, l.Err()))
	if echoed.String() != sent.String() {
		t.Errorf("the command echoed %q", echoed.String())
	}

	var runs transcript
	once.Stdout = &runs
	if _, err := l.Exec(t.Context(), once); err != nil || runs.String() != "x\n" {
		t.Errorf("a repeated command said %q: %v", runs.String(), err)
	}
	wantAll(t, s.run(t, "attach", l.ID(), "long").stderr, "no longer retained")
	s.fails(t, 125, "retained from offset", "attach", l.ID(), "long", "--offset", "0")
}

func TestSIGTERMLetsCallsFinishAndALeaseOutlivesItsTemplate(t *testing.T) {
	t.Parallel()
	const warm = "warm: {min: 0, max: 2}"
	s := newRestartable(t, "templates: {default: {"+warm+"}, gone: {"+warm+"}}")
	changed, gone := s.lease(), s.lease("-t", "gone")
	running := s.start(t, "exec", changed, "--", "sh", "-c", "echo started; sleep 2; echo finished")
	running.stdout.await(t, "started")
	if r := s.job.end(syscall.SIGTERM); r.status != 0 || len(s.folders()) != 2 {
		t.Fatalf("it left %q: %+v", s.folders(), r)
	}
	if r := running.wait(); r.status != 0 || r.stdout != "started\nfinished\n" {
		t.Errorf("the call in flight got %+v", r)
	}

	// A release that cannot take the leases over must not end them.
	handle := filepath.Join(s.folders()[0], "handle.json")
	text, err := os.ReadFile(handle)
	must(t, errors.Join(err, os.WriteFile(handle, []byte(`{"format": 99}`), 0o600)))
	s.fails(t, 1, "cannot take over", append([]string{"serve", "--config", "pool.yaml", "--log-level", "error"}, s.flags...)...)
	must(t, os.WriteFile(handle, text, 0o600))

	s.config = "templates: {default: {disk: 512MiB, " + warm + "}}"
	s.again()
	s.ok(t, "tenant", "update", "admin", "--max-leases", "2")
	s.fails(t, 1, "limit of 2", "acquire")
	for _, id := range []string{changed, gone} {
		s.sh(id, "true")
		s.ok(t, "release", id)
	}
	wantSnapshotRung(t, s.receipt(changed))
	r := s.receipt(gone)
	if len(r.Rungs) != 1 || r.ReusableBy != receipt.ReuseNone || r.Error != "" ||
		r.Destruction["old_process"].Verdict != receipt.Pass || r.Destruction["old_disk"].Verdict != receipt.Pass {
		t.Errorf("the receipt is %+v", r)
	}
	s.verify(changed, gone)
	must(t, s.stop())
}

func TestSIGKILLAtAnyMomentLosesNoLeaseAndLeavesNoOrphan(t *testing.T) {
	t.Parallel()
	s := newRestartable(t, "templates: {default: {warm: {min: 1, max: 3}, reset: filesystem}}")
	client := s.client()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var mu sync.Mutex
	var ids []string
	var workers sync.WaitGroup
	released := make(chan struct{})
	for _, subject := range []string{"", "alice"} {
		workers.Go(func() {
			for n := 0; ctx.Err() == nil; n++ {
				id, err := cycle(t.Context(), client, subject, n)
				if err != nil {
					t.Error(id, err)
					stop()
				}
				mu.Lock()
				ids = append(ids, id)
				mu.Unlock()
				select {
				case released <- struct{}{}:
				default:
				}
			}
		})
	}
	seen := map[string]bool{}
	kills, _ := strconv.Atoi(cmp.Or(os.Getenv("WARMPOOL_TEST_KILLS"), "6"))
	random := rand.New(rand.NewPCG(1, 2))
	for range kills {
		select {
		case <-released:
		case <-ctx.Done():
		}
		// From the midst of a release to well into the next lease.
		time.Sleep(time.Millisecond << random.IntN(9))
		s.job.end(syscall.SIGKILL)
		for _, dir := range s.folders() {
			seen[filepath.Base(dir)] = true
		}
		s.again()
	}
	stop()
	workers.Wait()

	finished := 0
	for _, id := range ids {
		var r receipt.Receipt
		text, err := client.Lease(id).Receipt(t.Context())
		must(t, errors.Join(err, json.Unmarshal(text, &r)))
		if r.Reason != api.EndReleased || len(r.Proofs) != 7 || r.Proofs.Err() != nil || r.Outputs[0].SizeBytes != 2 {
			t.Errorf("the receipt is %s", text)
		}
		if r.Adopted != nil {
			finished++
			wantSnapshotRung(t, &r)
		}
	}
	if t.Logf("%d leases, of which %d were adopted", len(ids), finished); finished == 0 {
		t.Error("no kill met a lease")
	}
	s.verify(ids...)
	must(t, s.stop())
	for _, pattern := range []string{"/proc/[0-9]*/cmdline", "/proc/[0-9]*/cgroup", "/sys/block/loop*/loop/backing_file"} {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			text, _ := os.ReadFile(path)
			for incarnation := range seen {
				if bytes.Contains(text, []byte(incarnation)) {
					t.Errorf("%s is left of %s", path, incarnation)
				}
			}
		}
	}
}

// cycle takes a lease, and in it runs a command that shows if it ran twice.
func cycle(ctx context.Context, client *lease.Client, subject string, n int) (string, error) {
	request := lease.Request{Subject: subject, Wait: patience, Outputs: []string{"/tmp/out"}, Env: map[string]string{"X": "x"}, IdempotencyKey: fmt.Sprint(subject, n)}
	l, err := client.Acquire(ctx, request)
	for errors.Is(err, lease.ErrUnavailable) {
		l, err = client.Acquire(ctx, request)
	}
	if err != nil {
		return "", err
	}
	var said transcript
	_, err = l.Exec(ctx, lease.Command{Args: []string{"sh", "-c", "echo $X >>/tmp/out; cat /tmp/out -"}, Stdin: strings.NewReader("y"), Stdout: &said})
	if err == nil && said.String() != "x\ny" {
		err = fmt.Errorf("the command said %q", said.String())
	}
	return l.ID(), errors.Join(err, l.Release(ctx))
}

func TestMachinesThatNoServiceReturnsForAreEnded(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		after string
		then  func(*restartable)
	}{
		"in time": {"1s", func(*restartable) {}},
		"by sweep": {"1h", func(s *restartable) {
			// As if its service had died between starting it and noting its process.
			must(s.t, os.Remove(filepath.Join(s.folders()[0], "process")))
			s.ok(s.t, "sweep")
		}},
		"with their folder": {"1h", func(s *restartable) { must(s.t, os.RemoveAll(filepath.Join(s.state, "instances"))) }},
	} {
		t.Run(name, func(t *testing.T) {
			s := newRestartable(t, oneInstance, "--abandon-after", c.after)
			id := s.lease()
			vmm := s.vmm(id)
			s.fails(t, 1, "another warmpool", "sweep")
			s.job.end(syscall.SIGTERM)
			c.then(s)
			eventually(t, "the machine is gone", func() bool { return !process.Running(vmm) && s.folders() == nil })
			s.again()
			if r := s.receipt(id); r.Reason != api.EndLost || len(r.Proofs) > 0 || !strings.HasPrefix(r.Chain.Instance, "i-") {
				t.Errorf("the receipt is %+v", r)
			}
		})
	}
}

func TestDrainStopsAdmissionWaitsForLeasesAndCanBeUndone(t *testing.T) {
	t.Parallel()
	s := newRestartable(t, oneInstance)
	id := s.lease("--idempotency-key", "job")
	s.with("WARMPOOL_KEY="+s.ok(t, "tenant", "add", "other")).fails(t, 1, "admin key", "drain")
	drain := s.start(t, "drain")
	drain.stderr.await(t, "leases left: 1")
	if status, body := s.get("/readyz"); status != http.StatusServiceUnavailable || !strings.Contains(body, "draining") {
		t.Errorf("/readyz: %d %s", status, body)
	}
	s.fails(t, 1, "draining", "acquire")
	if again := s.lease("--idempotency-key", "job"); again != id {
		t.Errorf("a repeated acquire got %s", again)
	}
	if r := s.run(t, "drain", "--timeout", "1ms"); r.status != 1 || !strings.Contains(r.stderr, "not drained") {
		t.Errorf("%+v", r)
	}
	s.sh(id, "true")
	s.ok(t, "release", id)
	if r := drain.wait(); r.status != 0 || reported[api.Lease](t, s.user, "leases", id).State != api.StateEnded {
		t.Errorf("%+v", r)
	}
	s.ok(t, "drain", "--undo")
	must(t, s.awaitReady())
	s.lease()
}

package faults

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/pool/template/kernel"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// Both builds read this file, so it has only what the release documents.
const upgradeConfiguration = `
x-common: &common
  disk: 64MiB
  warm: {min: 1, max: 1}
  egress: [{host: kept.test, address: %[1]q, cleartext: true}, {host: dropped.test, address: %[1]q}]
templates:
  microvm: {<<: *common, driver: qemu-emulated}
  container: {<<: *common, driver: container}
`

var upgradeTemplates = []string{"microvm", "container"}

// upgrade is one state folder, and what the release was seen to leave in it.
// It is driven only through the programs and the public client, so that it outlasts changes to what is behind them.
type upgrade struct {
	*testing.T
	node             *node
	operator, tenant *lease.Client
	// keys says of each key whether it works.
	keys           map[string]bool
	ended, running []*keptLease
	records        map[string]any
	audit          []any
	// publicKey is a file with the key that the release gave out.
	publicKey string
}

type keptLease struct {
	*lease.Lease
	request lease.Request
	// content is that of its declared output, and token one that the release issued.
	content, receipt []byte
	token            string
}

func TestAnUpgradeFindsAllThatTheReleaseLeftWhole(t *testing.T) {
	release := buildRelease(t, released)
	// The cache starts with only a kernel, so today's build also meets images and snapshots that the release made.
	cache := t.TempDir()
	must(kernel.Install(t.Context(), templatetest.CacheDir(), os.Stderr))
	must(0, os.CopyFS(filepath.Join(cache, "kernel"), os.DirFS(filepath.Join(templatetest.CacheDir(), "kernel"))))
	// The release recorded no digests of it, and this host cannot fetch another.
	must(0, os.Remove(filepath.Join(cache, "kernel", "manifest.json")))
	t.Setenv("WARMPOOL_SPARE_KERNEL", filepath.Join(cache, "absent"))
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "secret:", r.Header.Get("Authorization") == "Bearer the-secret")
	}))
	t.Cleanup(upstream.Close)

	s := newSite(t)
	for name, store := range map[string]string{
		"SQLite": "",
		"Redis":  fmt.Sprintf("store: %q\ncluster: {lost_after: 10m}\n", redistest.Patient(s.redis.URL())),
	} {
		n := s.newNode(name, func(n *node) string {
			n.programs, n.cache = release, cache
			return store + fmt.Sprintf(upgradeConfiguration, upstream.Listener.Addr())
		})
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			u := &upgrade{T: t, node: n}
			u.leaveTenants()
			u.leaveLeases()
			u.records, u.audit = u.readRecords(), u.readAudit()

			n.stop(syscall.SIGTERM)
			n.programs = s.bin
			if n.start(); !n.answers("/healthz") {
				t.Fatal("today's build does not start on what the release left")
			}

			u.checkRecords()
			u.checkTenants()
			for _, l := range u.running {
				u.checkRunning(l)
				u.checkRelease(l)
			}
			u.checkReceipts()
			n.stop(syscall.SIGINT)
			if left := must(filepath.Glob(filepath.Join(n.state, "instances/*"))); left != nil || !n.process.ProcessState.Success() {
				t.Errorf("the service left %q, and ended with %v", left, n.process.ProcessState)
			}
		})
	}
}

// need is for what the rest of the test depends on. A panic would leave the guests running.
func need[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		if err != nil {
			tb.Fatal(err)
		}
		return value
	}
}

func (u *upgrade) client(key string) *lease.Client {
	client := need(lease.New(lease.Config{URL: u.node.url, Key: key, ReconnectFor: patience}))(u)
	u.Cleanup(client.Close)
	return client
}

func (u *upgrade) shell(l *lease.Lease, script string) string {
	u.Helper()
	result := need(l.Run(u.Context(), "sh", "-c", script))(u)
	return strings.TrimSpace(result.Stdout + result.Stderr)
}

func noise() []byte {
	content := make([]byte, 300<<10)
	for i := range content {
		content[i] = byte(rand.Uint32())
	}
	return content
}

func (u *upgrade) leaveTenants() {
	u.operator = u.client(u.node.adminKey())
	ctx, operator := u.Context(), u.operator.Operator
	first := need(operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "acme", Templates: upgradeTemplates, MaxLeases: 9, Rate: 50}))(u)
	need(operator.UpdateTenant(ctx, &api.UpdateTenantRequest{Name: "acme", MaxLeases: new(uint32(len(upgradeTemplates)))}))(u)
	second := need(operator.RotateKey(ctx, &api.RotateKeyRequest{Tenant: "acme", Overlap: "1h"}))(u)
	rotatedOut := need(operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "rotated"}))(u)
	rotatedIn := need(operator.RotateKey(ctx, &api.RotateKeyRequest{Tenant: "rotated", Overlap: "0s"}))(u)
	revoked := need(operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "revoked"}))(u)
	need(operator.RevokeKey(ctx, &api.RevokeKeyRequest{KeyId: revoked.GetTenant().GetKeys()[0].GetId()}))(u)
	u.keys = map[string]bool{first.GetKey(): true, second.GetKey(): true, rotatedOut.GetKey(): false, rotatedIn.GetKey(): true, revoked.GetKey(): false}
	u.tenant = u.client(second.GetKey())

	u.publicKey = filepath.Join(u.TempDir(), "receipt.pub")
	signer := need(u.tenant.Leases.GetSigningKey(ctx, &api.GetSigningKeyRequest{}))(u)
	must(0, os.WriteFile(u.publicKey, []byte(signer.GetPublicKey()), 0o600))
}

// begin acquires a lease, and gives it something of each kind that a lease can have.
func (u *upgrade) begin(template string) *keptLease {
	ctx := u.Context()
	l := &keptLease{content: noise(), request: lease.Request{
		Template: template, Subject: "alice", RunID: "run-1", Labels: map[string]string{"team": "blue"}, Env: map[string]string{"MINE": "a variable"},
		TTL: time.Hour, Wait: 5 * patience, IdempotencyKey: fmt.Sprint(rand.Uint64()), Outputs: []string{"/tmp/result"},
		Secrets: []*lease.Secret{{Name: "kept", Host: "kept.test", Value: "the-secret"}},
	}}
	l.Lease = need(u.tenant.Acquire(ctx, l.request))(u)
	l.StopRenewing()
	need(0, l.Files().WriteFile(ctx, "/tmp/result", l.content, 0o644))(u)
	need(0, l.TightenEgress(ctx, &lease.EgressRule{Host: "kept.test"}))(u)
	l.token = need(l.Token(ctx))(u)
	u.checkEgress(l.Lease)
	return l
}

func (u *upgrade) checkEgress(l *lease.Lease) {
	u.Helper()
	if got := u.shell(l, "wget -qO- http://kept.test/; wget -qO- http://dropped.test/ 2>/dev/null || echo denied"); got != "secret: true\ndenied" {
		u.Errorf("the egress of %s gave %q", l.ID(), got)
	}
}

func (u *upgrade) leaveLeases() {
	ctx := u.Context()
	for _, template := range upgradeTemplates {
		ended := u.begin(template)
		need(0, ended.Release(ctx))(u)
		ended.receipt = need(ended.SignedReceipt(ctx))(u)
		running := u.begin(template)
		u.shell(running.Lease, "mkfifo /tmp/go")
		need(running.Start(ctx, lease.Command{ID: "waiting", Args: []string{"sh", "-c", "echo before; cat /tmp/go; exit 3"}}))(u)
		u.ended, u.running = append(u.ended, ended), append(u.running, running)
	}
}

func plain(message proto.Message) (value map[string]any) {
	must(0, json.Unmarshal(must(protojson.Marshal(message)), &value))
	return value
}

// readRecords has all that the API says of tenants, usage and leases, but for the time that a lease has left.
func (u *upgrade) readRecords() map[string]any {
	ctx := u.Context()
	records := map[string]any{
		"tenants": plain(need(u.operator.Operator.ListTenants(ctx, &api.ListTenantsRequest{}))(u)),
		"usage":   plain(need(u.operator.Operator.GetUsage(ctx, &api.GetUsageRequest{}))(u)),
	}
	for info, err := range u.tenant.List(ctx, &lease.Filter{Labels: map[string]string{"team": "blue"}}) {
		need(0, err)(u)
		info.ExpiresIn = ""
		records[info.GetId()] = plain(info)
	}
	for _, l := range u.ended {
		records["denials of "+l.ID()] = plain(need(l.Denials(ctx))(u))
	}
	if len(records) != 2+2*len(u.ended)+len(u.running) || len(records["usage"].(map[string]any)) == 0 {
		u.Fatalf("some records are missing from %v", records)
	}
	return records
}

// readAudit puts the oldest event first.
func (u *upgrade) readAudit() (events []any) {
	page := need(u.operator.Operator.ListAudit(u.Context(), &api.ListAuditRequest{PageSize: 1000}))(u)
	for _, event := range slices.Backward(page.GetEvents()) {
		events = append(events, plain(event))
	}
	return events
}

// changes lists where now does not say what was did. A later build may add fields.
func changes(path string, was, now any) (found []string) {
	switch was := was.(type) {
	case map[string]any:
		now, _ := now.(map[string]any)
		for name := range was {
			found = append(found, changes(path+"."+name, was[name], now[name])...)
		}
		return found
	case []any:
		if now, _ := now.([]any); len(now) == len(was) {
			for i := range was {
				found = append(found, changes(fmt.Sprintf("%s[%d]", path, i), was[i], now[i])...)
			}
			return found
		}
	}
	if !reflect.DeepEqual(was, now) {
		found = append(found, fmt.Sprintf("%s was %v, and is %v", path, was, now))
	}
	return found
}

func TestAnUpgradeMayOnlyAddFields(t *testing.T) {
	parse := func(text string) (value any) {
		must(0, json.Unmarshal([]byte(text), &value))
		return value
	}
	for now, want := range map[string]int{
		`{"keys": [{"id": 1, "new": 2}], "more": 3}`: 0, `{"keys": [{"id": 2}]}`: 1, `{"keys": []}`: 1, `{"keys": [{"id": 1}, {"id": 1}]}`: 1, `{}`: 1,
	} {
		if found := changes("", parse(`{"keys": [{"id": 1}]}`), parse(now)); len(found) != want {
			t.Errorf("%s: %q, want %d changes", now, found, want)
		}
	}
}

func (u *upgrade) checkRecords() {
	audit := u.readAudit()
	if len(u.audit) == 0 || len(audit) < len(u.audit) {
		u.Fatalf("the audit log had %d events, and has %d", len(u.audit), len(audit))
	}
	for _, change := range slices.Concat(changes("records", u.records, u.readRecords()), changes("audit", u.audit, audit[:len(u.audit)])) {
		u.Error(change)
	}
	for _, l := range u.ended {
		if now := need(l.SignedReceipt(u.Context()))(u); !bytes.Equal(now, l.receipt) {
			u.Errorf("the receipt of %s was %s, and is %s", l.ID(), l.receipt, now)
		}
		u.checkOutput(l)
	}
}

func (u *upgrade) checkOutput(l *keptLease) {
	output := need(l.OpenOutput(u.Context(), 0))(u)
	defer output.Close()
	got, record := need(io.ReadAll(output))(u), need(l.Get(u.Context()))(u).GetOutputs()[0]
	if !bytes.Equal(got, l.content) || record.GetDigest() != fmt.Sprintf("sha256:%x", sha256.Sum256(l.content)) {
		u.Errorf("the output of %s is not what the lease wrote: %d bytes of %d, recorded as %v", l.ID(), len(got), len(l.content), record)
	}
}

func (u *upgrade) checkTenants() {
	for key, works := range u.keys {
		_, err := u.client(key).Operator.GetStatus(u.Context(), &api.GetStatusRequest{})
		if works && err != nil || !works && api.ReasonOf(err) != api.ReasonUnauthenticated {
			u.Errorf("a key that worked: %v, now gets %v", works, err)
		}
	}
	if _, err := u.tenant.Acquire(u.Context(), lease.Request{Template: "container", Wait: lease.NoWait}); api.ReasonOf(err) != api.ReasonQuotaExceeded {
		u.Errorf("an acquire beyond max_leases got %v", err)
	}
}

// checkRunning uses a lease whose guest still has the release's agent.
func (u *upgrade) checkRunning(l *keptLease) {
	ctx, cancel := context.WithTimeout(u.Context(), patience)
	defer cancel()
	again := need(u.tenant.Acquire(ctx, l.request))(u)
	if again.StopRenewing(); again.ID() != l.ID() {
		u.Errorf("the idempotency key of %s gave %s", l.ID(), again.ID())
	}
	worker := u.client(l.token).Lease(l.ID())
	need(worker.Renew(ctx, time.Hour))(u)
	u.checkEgress(worker)
	if got := u.shell(worker, `echo "$MINE"`); got != l.request.Env["MINE"] {
		u.Errorf("the variable of %s is %q", l.ID(), got)
	}

	var said strings.Builder
	need(worker.Exec(ctx, lease.Command{Args: []string{"sh", "-c", "cat >/tmp/go"}, Stdin: strings.NewReader("after\n")}))(u)
	if exit := need(worker.Process("waiting").Attach(ctx, lease.Streams{Stdout: &said}))(u); exit.Code != 3 || said.String() != "before\nafter\n" {
		u.Errorf("the command that ran through the upgrade said %q, and %v", &said, exit)
	}

	files := worker.Files()
	if got := need(files.ReadFile(ctx, "/tmp/result"))(u); !bytes.Equal(got, l.content) {
		u.Errorf("the file of %s has changed", l.ID())
	}
	l.content = noise()
	need(0, files.WriteFile(ctx, "/tmp/result", l.content, 0o644))(u)
	in, out := u.TempDir(), u.TempDir()
	must(0, os.WriteFile(filepath.Join(in, "file"), l.content, 0o600))
	need(files.CopyIn(ctx, in, "/tmp/folder"))(u)
	need(0, files.Move(ctx, "/tmp/folder/file", "/tmp/folder/moved"))(u)
	need(files.CopyOut(ctx, "/tmp/folder", out))(u)
	listed := need(files.List(ctx, "/tmp/folder"))(u)
	if got := need(os.ReadFile(filepath.Join(out, "folder/moved")))(u); !bytes.Equal(got, l.content) || len(listed) != 1 {
		u.Errorf("a folder came back from %s with %d bytes of %d, and lists %v", l.ID(), len(got), len(l.content), listed)
	}
}

func (u *upgrade) checkRelease(l *keptLease) {
	need(0, l.Release(u.Context()))(u)
	text := need(l.Receipt(u.Context()))(u)
	var r struct {
		Reason  string
		Adopted []string
		Proofs  []struct{ Verdict string }
	}
	need(0, json.Unmarshal(text, &r))(u)
	if r.Reason != api.EndReleased || len(r.Adopted) != 1 || !slices.Equal(r.Proofs, slices.Repeat([]struct{ Verdict string }{{"pass"}}, 7)) {
		u.Errorf("the receipt of %s is %s", l.ID(), text)
	}
	u.checkOutput(l)
}

// checkReceipts has today's program verify, with the release's key, chains that run through the upgrade and one lease beyond it.
func (u *upgrade) checkReceipts() {
	leases := slices.Concat(u.ended, u.running)
	for _, template := range upgradeTemplates {
		l := u.begin(template)
		need(0, l.Release(u.Context()))(u)
		leases = append(leases, l)
	}
	var all []byte
	for _, l := range leases {
		all = fmt.Appendf(all, "%s\n", need(l.SignedReceipt(u.Context()))(u))
	}
	verify := u.node.command("verify", filepath.Join(u.TempDir(), "receipts"), "--key", u.publicKey)
	must(0, os.WriteFile(verify.Args[2], all, 0o600))
	if said, err := u.node.output(verify); err != nil {
		u.Errorf("verify: %v: %s", err, said)
	}
}

//go:build linux

package main

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

// leaveSparseOutput ends a lease whose output is 16 MiB of holes between two words.
func (u user) leaveSparseOutput(t *testing.T) (id string) {
	t.Helper()
	id = u.ok(t, "acquire", "--wait", patience.String(), "--subject", "alice", "--output", "/tmp/out")
	u.ok(t, "exec", id, "--", "sh", "-c", "echo first >/tmp/out; truncate -s 16M /tmp/out; echo last >>/tmp/out")
	u.ok(t, "release", id, "--wait")
	return id
}

func (u user) wantSparseOutput(t *testing.T, id, folder string) {
	t.Helper()
	output := reported[api.Lease](t, u, "leases", id).GetOutputs()[0]
	var stat syscall.Stat_t
	must(t, syscall.Stat(filepath.Join(folder, output.GetLocation()), &stat))
	if stat.Size != 16<<20+5 || stat.Blocks*512 > 1<<20 {
		t.Errorf("the output has %d bytes, in %d blocks", stat.Size, stat.Blocks)
	}
	if text := u.ok(t, "outputs", id, "/tmp/out"); text != "first\n"+string(make([]byte, 16<<20-6))+"last" {
		t.Errorf("the download has %d bytes", len(text))
	}
}

func TestABackupMendsLostRecordsUnderRunningLeasesAndFillsAnEmptyFolder(t *testing.T) {
	const config = "templates: {default: {warm: {min: 1, max: 4}, egress: [{host: one.test, address: '127.0.0.1:1'}]}}"
	s := newRestartable(t, config)
	t.Cleanup(func() { s.run(t, "sweep") })
	key := s.ok(t, "tenant", "add", "acme")
	acme := s.with("WARMPOOL_KEY=" + key)
	finished := acme.leaveSparseOutput(t)
	signed, usage, audit := acme.ok(t, "receipt", finished, "--signed"), s.ok(t, "tenant", "usage", "acme"), s.ok(t, "tenant", "audit", "acme")
	kept, tightened := s.lease("--ttl", "1h"), s.lease("--ttl", "1h")
	s.sh(kept, "echo mine >/tmp/mark")

	archive := filepath.Join(t.TempDir(), "backup.tar.gz")
	wantAll(t, s.run(t, "backup", archive).stderr, "tenants: 2, leases: 3, outputs: 1")
	if info, err := os.Stat(archive); err != nil || info.Mode() != 0o600 || info.Size() > 64<<10 {
		t.Fatalf("the archive: %+v, %v", info, err)
	}
	s.fails(t, 1, "another warmpool is using it", "restore", archive)

	_, err := s.client().Leases.TightenEgress(t.Context(), &api.TightenEgressRequest{Lease: tightened})
	must(t, err)
	later := s.lease("--ttl", "1h")
	machines := []int{s.vmm(kept), s.vmm(tightened), s.vmm(later)}
	s.job.end(syscall.SIGTERM)
	s.fails(t, 1, "a restore never replaces", "restore", archive)

	must(t, os.Truncate(filepath.Join(s.state, "records.db"), 0))
	refusal := s.run(t, append([]string{"serve", "--config", "pool.yaml"}, s.flags...)...)
	wantAll(t, refusal.stderr, "records.db is empty", "warmpool restore", "start afresh")
	for _, pid := range machines {
		must(t, syscall.Kill(pid, 0))
	}
	wantAll(t, s.run(t, "restore", archive).stderr, "restored", "valid again", "no receipt")
	s.again()
	if mark := s.sh(kept, "cat /tmp/mark"); mark != "mine" {
		t.Errorf("the lease that ran on has %q", mark)
	}
	if got := reported[api.Lease](t, s.user, "leases", tightened); got.GetEndReason() != api.EndLost {
		t.Errorf("the lease that was tightened after the backup: %v", got)
	}
	wantAll(t, s.run(t, "leases", later).stderr, "not found")
	s.job.end(syscall.SIGINT)

	elsewhere := newUser(t)
	elsewhere.ok(t, "restore", archive)
	for _, name := range []string{"admin.key", "receipt.key", "receipt.key.pub"} {
		if r := s.shell(t, "cmp "+filepath.Join(s.state, name)+" "+filepath.Join(elsewhere.state, name)); r.status != 0 {
			t.Errorf("%+v", r)
		}
	}
	moved := elsewhere.serve(t, config, s.flags...)
	acme = moved.with("WARMPOOL_KEY=" + key)
	if acme.ok(t, "receipt", finished, "--signed") != signed || moved.ok(t, "tenant", "usage", "acme") != usage || moved.ok(t, "tenant", "audit", "acme") != audit {
		t.Error("the receipt, the usage or the audit log has changed")
	}
	acme.wantSparseOutput(t, finished, filepath.Join(moved.state, "outputs"))
	if got := reported[api.Lease](t, moved.user, "leases", kept); got.GetEndReason() != api.EndLost {
		t.Errorf("a lease whose machine is not here: %v", got)
	}
}

func TestABackupOfANodeHoldsAllButWhatIsInRedis(t *testing.T) {
	redis, outputs := redistest.Start(t, "appendonly no"), t.TempDir()
	config := "store: " + redistest.Patient(redis.URL()) + "\noutputs: {to: " + outputs + "}\ntemplates: {default: {warm: {min: 1, max: 1}}}"
	s := newRestartable(t, config)
	id, archive := s.leaveSparseOutput(t), filepath.Join(t.TempDir(), "backup.tar.gz")
	s.fails(t, 1, "--config", "backup", archive)
	wantAll(t, s.run(t, "backup", "--config", "pool.yaml", archive).stderr, "outputs: 1", "in Redis, and NOT in this archive")
	s.job.end(syscall.SIGINT)
	must(t, os.RemoveAll(outputs))

	elsewhere := newUser(t)
	elsewhere.ok(t, "restore", "--config", elsewhere.write(t, "pool.yaml", config), archive)
	elsewhere.serve(t, config, s.flags...).wantSparseOutput(t, id, outputs)
}

package proofs_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

const (
	files, sockets, env = driver.LevelFilesystem, driver.LevelSockets, driver.LevelEnv
	pageCache, snapshot = driver.LevelPageCache, driver.LevelSnapshot

	memoryKept = "kept memory.scan"
	// linger leaves a connection in TIME_WAIT.
	linger = "nc -l -p 7000 -e true & until nc 127.0.0.1 7000 -e cat 2>/dev/null; do :; done"
)

func TestANewIncarnationPassesAllSevenAfterADirtyLease(t *testing.T) {
	b := leased(t, plain, "SECRET=1")
	b.shell("echo x > /tmp/x; hostname mine; sleep 300 >/dev/null 2>&1 &")
	old := b.Dossier
	b.start(plain)
	b.must(old.Instance.Destroy(t.Context()))
	all := b.Prove(t.Context(), proofs.Reset{Level: snapshot, Replaced: old, Credentials: []proofs.Credential{{Name: "token", Secret: "revoked"}}})
	b.expect(all)
	t.Log(b.json(all))
	for _, proof := range all {
		if (proof.Witness == receipt.Guest) != (proof.Name == receipt.Freshness) {
			t.Errorf("%s is witnessed by the %s", proof.Name, proof.Witness)
		}
	}
}

func TestAMachineThatWasNotReplacedFails(t *testing.T) {
	b := leased(t, plain)
	b.discard(env, sockets, files)
	b.must(b.Instance.Begin(t.Context(), nil))
	b.expect(b.Prove(t.Context(), proofs.Reset{Level: snapshot, Replaced: b.Dossier}),
		"fail filesystem.new_disk", "fail filesystem.old_disk", "fail sockets.old_process",
		"fail memory.scan: the canary is in", "fail memory.old_process", "fail freshness.boot_id")
}

func TestAnOldMachineThatLivesOnFailsTheNewOne(t *testing.T) {
	b := leased(t, plain)
	old := b.Dossier
	b.start(plain)
	b.expect(b.Prove(t.Context(), proofs.Reset{Level: snapshot, Replaced: old}),
		"fail filesystem.old_disk", "fail sockets.old_process", "fail memory.old_process")
	for _, want := range []receipt.Verdict{receipt.Fail, receipt.Pass} {
		if gone := old.Gone(); gone["old_process"].Verdict != want || gone["old_disk"].Verdict != want {
			t.Errorf("want %s: %v", want, gone)
		}
		b.must(old.Instance.Destroy(t.Context()))
	}
}

func TestFilesAndMountsThatRemainFail(t *testing.T) {
	b := leased(t, plain)
	b.shell("echo x > /dev/shm/left; mount -t tmpfs none /tmp")
	b.expect(b.reset(files), memoryKept,
		"fail filesystem.files: /dev/shm/left", "fail filesystem.mounts: /tmp", "fail filesystem.blocks: not wiped")
	b.expect(b.reset(env, env, sockets, files), memoryKept)
}

func TestBlocksOfARemovedFileFailThoughNoNameRemains(t *testing.T) {
	b := leased(t, plain)
	b.shell("echo secret > /removed; sync; rm /removed")
	b.expect(b.reset(files), memoryKept, "fail filesystem.blocks: not wiped")
}

func TestASearchThatMissesItsControlFails(t *testing.T) {
	b := leased(t, plain)
	b.discard(env, sockets, files)
	b.shell("rm /.warmpool")
	b.Instance.Control = []byte("this was never sent to the guest")
	delete(b.broker.honours, "control")
	b.Instance.Template = altered(b, func(t *template.Template) { t.Cell.Env = append([]string{"ABSENT=1"}, t.Cell.Env...) })
	b.must(b.prover.Close())
	const missed = ": missed its live control"
	b.expect(b.Prove(t.Context(), proofs.Reset{}), "fail filesystem.files"+missed, "fail memory.scan"+missed,
		"fail credentials.tokens: live control was refused", "fail credentials.environment"+missed, "fail egress.sentinel"+missed)
}

func TestALiveProcessIsNeverKept(t *testing.T) {
	b := leased(t, plain)
	b.must(b.Plant(t.Context(), files))
	b.discard(files)
	b.shell("(setsid sleep 300 >/dev/null 2>&1 &)")
	b.expect(b.Prove(t.Context(), proofs.Reset{Level: files}), memoryKept, "fail sockets.processes")
}

func TestALingeringSocketIsKeptBelowItsRungAndFailsAtIt(t *testing.T) {
	b := leased(t, plain)
	b.shell(linger)
	b.expect(b.reset(files, files), memoryKept, "kept sockets.sockets: tcp")
	b.expect(b.reset(sockets, files), memoryKept, "fail sockets.sockets: tcp")
	b.expect(b.reset(sockets, sockets, files), memoryKept)
}

func TestVariablesAndHostnameAreKeptBelowTheirRungAndFailAtIt(t *testing.T) {
	b := leased(t, plain, "API_KEY=hunter2", "PATH=/bin:/hunter2")
	b.shell("hostname hunter2")
	b.expect(b.reset(sockets, sockets, files), memoryKept, "kept credentials.environment: API_KEY", "kept freshness.hostname")
	all := b.reset(env, sockets, files)
	b.expect(all, memoryKept, "fail credentials.environment: PATH", "fail freshness.hostname")
	if text := b.json(all); strings.Contains(text, "hunter2") {
		t.Errorf("a value is in the evidence: %s", text)
	}
	b.expect(b.reset(env, env, sockets, files), memoryKept)
	b.expect(b.reset(env, sockets, files), memoryKept, "fail freshness.hostname: the same as")
}

func TestAValidTokenIsNeverKept(t *testing.T) {
	b := leased(t, plain)
	b.must(b.Plant(t.Context(), files))
	b.discard(files)
	b.broker.honours["hunter2"] = true
	all := b.Prove(t.Context(), proofs.Reset{Level: files, Credentials: []proofs.Credential{{Name: "token", Secret: "x"}, {Name: "grant git", Secret: "hunter2"}}})
	b.expect(all, memoryKept, "fail credentials.tokens: still honoured: grant git")
	if strings.Contains(b.json(all), "hunter2") {
		t.Error("the secret is in the evidence")
	}
}

func TestThePageCacheRungReallyClearsGuestRAM(t *testing.T) {
	b := leased(t, scrubbing, "SECRET=a-lease-variable-that-is-long-enough-to-be-found")
	needles := [][]byte{[]byte("a-lease-variable-that-is-long-enough-to-be-found"), b.Instance.Marker()}
	b.shell("echo $SECRET > /tmp/secret")
	for _, want := range []string{"[true true]", "[false false]"} {
		if found, err := b.Find(t.Context(), needles...); fmt.Sprint(found) != want {
			t.Errorf("found %v (%v), want %s", found, err, want)
		}
		b.expect(b.reset(pageCache, env, sockets, files, pageCache))
	}
	b.expect(b.reset(pageCache, env, sockets, files), "fail memory.scan: the canary is in")
}

func TestDroppingCachesWithoutClearingThemFails(t *testing.T) {
	b := leased(t, plain)
	b.expect(b.reset(pageCache, env, sockets, files, pageCache), "fail memory.scan: the canary is in")
}

func TestACleanScanWithoutACanaryFails(t *testing.T) {
	b := leased(t, scrubbing)
	b.discard(env, sockets, files, pageCache)
	b.expect(b.Prove(t.Context(), proofs.Reset{Level: pageCache}), "fail memory.scan: no canary was planted", "fail filesystem.blocks: no canary was planted")
}

func TestAGuestThatDirtiedTooMuchIsNotScanned(t *testing.T) {
	b := leased(t, plain)
	b.prover.SetScanAllowance(24 << 20)
	b.must(b.Plant(t.Context(), pageCache))
	b.shell("dd if=/dev/zero of=/dev/shm/big bs=1M count=40")
	if all := b.Prove(t.Context(), proofs.Reset{Level: pageCache}); !strings.Contains(all.Get(receipt.Memory).Summary, "the scan stops at") {
		t.Error(all.Get(receipt.Memory))
	}
	if err := b.Plant(t.Context(), pageCache); err == nil || !strings.Contains(err.Error(), "the scan stops at") {
		t.Error(err)
	}
}

// altered is the instance's template, as a different contract would have it.
func altered(b *bench, change func(*template.Template)) *template.Template {
	t := *b.Instance.Template
	change(&t)
	return &t
}

func TestAGuestThatWritesToItsSnapshotFails(t *testing.T) {
	t.Parallel()
	b := newBench(t, proofs.Config{})
	base, err := plain()
	b.must(err)
	// A machine that is booted to make a snapshot maps it shared and unsealed.
	instance, err := base.Boot(t.Context())
	b.must(err)
	defer func() { b.must(instance.Destroy(t.Context())) }()
	b.Dossier = b.prover.Open(instance)
	open, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", instance.Machine.PID()))
	for _, path := range open {
		if target, _ := os.Readlink(path); strings.HasPrefix(target, "/memfd:warmpool-ram") {
			id, err := template.Identify(path)
			b.must(err)
			id.Modified--
			instance.Template = altered(b, func(t *template.Template) { t.RAM = template.Sealed{Path: path, ID: id} })
		}
	}
	b.expect(b.Prove(t.Context(), proofs.Reset{}), "fail isolation.mapping: shared", "fail memory.mapping: shared",
		"fail memory.seal: not sealed", "fail memory.snapshot: written to", "fail memory.scan")
}

func TestAMachineThatBreaksItsContractFails(t *testing.T) {
	t.Parallel()
	// A QEMU really reaches /usr.
	b := newBench(t, proofs.Config{Private: []string{"/usr/share"}})
	b.start(plain)
	other, err := scrubbing()
	b.must(err)
	b.Instance.Template = altered(b, func(t *template.Template) {
		t.Config.Caps.Disk /= 2
		t.Root.ID, t.RAM = other.RAM.ID, other.RAM
	})
	b.expect(b.Prove(t.Context(), proofs.Reset{}), "fail isolation.caps: where the contract has", "fail isolation.image",
		"fail isolation.reach: share", "fail isolation.mapping", "fail memory.mapping", "fail memory.scan")
}

func TestTwoMachinesWithOneDiskFail(t *testing.T) {
	b := leased(t, plain)
	first := b.Instance
	b.start(plain)
	var disks []string
	for _, instance := range []*template.Instance{first, b.Instance} {
		facts, err := instance.Machine.Inspect(t.Context())
		b.must(err)
		disks = append(disks, facts.Scratch)
	}
	b.must(os.Remove(disks[1]))
	b.must(os.Link(disks[0], disks[1]))
	b.expect(b.Prove(t.Context(), proofs.Reset{}), "fail isolation.sharing: with "+first.ID)
}

// unconfined is a machine whose process is an ordinary one, and which has a network card.
type unconfined struct {
	driver.Machine
	pid int
}

func (m unconfined) PID() int { return m.pid }

func (m unconfined) Inspect(ctx context.Context) (driver.Facts, error) {
	facts, err := m.Machine.Inspect(ctx)
	facts.NetworkDevices, facts.RootReadOnly = []string{"virtio-net"}, false
	return facts, err
}

func TestAnUnconfinedProcessFails(t *testing.T) {
	b := leased(t, plain)
	process := exec.CommandContext(t.Context(), "sleep", "300")
	b.must(process.Start())
	t.Cleanup(func() { _ = process.Wait() })
	b.Instance.Machine = unconfined{b.Instance.Machine, process.Process.Pid}
	all := b.prover.Open(b.Instance).Prove(t.Context(), proofs.Reset{})
	for _, name := range []string{"confinement", "namespaces", "reach", "image", "sharing"} {
		if saw := all.Get(receipt.Isolation).Evidence[name]; saw.Verdict != receipt.Fail {
			t.Errorf("%s: %v", name, saw)
		}
	}
	if saw := all.Get(receipt.Egress).Evidence["devices"]; saw.Verdict != receipt.Fail {
		t.Errorf("devices: %v", saw)
	}
}

func TestAProbeThatIsNotDeniedFails(t *testing.T) {
	b := leased(t, plain)
	for _, fault := range []struct {
		gateway func(*http.Request, io.ReadWriter)
		want    []string
	}{
		{func(request *http.Request, stream io.ReadWriter) {
			connect(request, func(conn net.Conn) {
				_, _ = io.WriteString(stream, "HTTP/1.1 200 OK\r\n\r\n")
				go func() { _, _ = io.Copy(conn, stream) }()
				_, _ = io.Copy(stream, conn)
			})
		}, []string{"fail egress.broker: let through", "fail egress.sentinel: the nonce arrived"}},
		{func(request *http.Request, stream io.ReadWriter) {
			connect(request, func(conn net.Conn) { _ = request.Write(conn); _, _ = io.ReadAll(conn) })
			b.broker.deny(request, stream)
		}, []string{"fail egress.sentinel: the nonce arrived"}},
		{func(_ *http.Request, stream io.ReadWriter) {
			_, _ = io.WriteString(stream, "HTTP/1.1 403 Forbidden\r\n\r\n")
		}, []string{"fail egress.broker: recorded no denial"}},
		{func(*http.Request, io.ReadWriter) {}, []string{"fail egress.broker: could not look"}},
	} {
		b.broker.gateway = fault.gateway
		b.expect(b.reset(sockets, sockets, files), append(fault.want, memoryKept)...)
	}
}

func TestADirectRouteToTheSentinelFails(t *testing.T) {
	b := leased(t, plain)
	b.must(b.Instance.Guest.Listen(t.Context(), netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), b.prover.SentinelPort())))
	if saw := b.Prove(t.Context(), proofs.Reset{}).Get(receipt.Egress).Evidence["direct"]; saw.Saw != "it connected" {
		t.Fatal(saw)
	}
}

func TestACloneThatKeptItsIdentityFails(t *testing.T) {
	b := leased(t, plain)
	first, bootID := b.Instance, b.shell("cat /proc/sys/kernel/random/boot_id")
	b.start(plain)
	b.must(b.Instance.Guest.Prepare(t.Context(), wire.Prepare{Hostname: first.Hostname(), BootID: bootID, Control: b.Instance.Control}))
	b.expect(b.Prove(t.Context(), proofs.Reset{}), "fail freshness.boot_id: the same as "+first.ID, "fail freshness.hostname")
}

func TestAClockThatStoodStillFails(t *testing.T) {
	b := leased(t, plain)
	const tolerance = 100 * time.Millisecond
	b.prover.SetClockTolerance(tolerance)
	for stood := 2 * time.Second; ; stood *= 2 {
		b.discard(env, sockets, files)
		b.must(b.Instance.Machine.Park(t.Context()))
		time.Sleep(stood) // The time that passes is the leak.
		b.must(b.Instance.Machine.Wake(t.Context()))
		began := time.Now()
		all := b.Prove(t.Context(), proofs.Reset{})
		// The proof cannot see a lag that is shorter than its survey, so a slow round that passes shows nothing.
		if all.Get(receipt.Freshness).Verdict == receipt.Fail || time.Since(began) < stood-tolerance {
			b.expect(all, "fail freshness.clock: wrong by")
			return
		}
	}
}

func TestAGuestThatHangsFails(t *testing.T) {
	t.Parallel()
	b := newBench(t, proofs.Config{Deadline: time.Second})
	b.start(plain)
	b.must(b.Instance.Machine.Park(t.Context()))
	all := b.Prove(t.Context(), proofs.Reset{})
	for _, name := range []receipt.Name{receipt.Filesystem, receipt.Sockets, receipt.Credentials, receipt.Egress, receipt.Freshness} {
		if proof := all.Get(name); proof.Verdict != receipt.Fail || !strings.Contains(proof.Summary, "deadline") {
			t.Errorf("%s is %s: %s", name, proof.Verdict, proof.Summary)
		}
	}
}

func TestADeadMachineFailsAllSevenAndNamesNoHostPath(t *testing.T) {
	b := leased(t, plain)
	b.must(b.Instance.Destroy(t.Context()))
	all := b.Prove(t.Context(), proofs.Reset{})
	for _, proof := range all {
		if proof.Verdict != receipt.Fail {
			t.Errorf("%s is %s", proof.Name, proof.Verdict)
		}
	}
	if text := b.json(all); strings.Contains(text, b.Instance.Template.Config.RunDir) {
		t.Error(text)
	}
}

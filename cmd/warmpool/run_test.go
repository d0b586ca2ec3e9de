//go:build linux

package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"unicode/utf8"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestRunPassesBytesAndStatusThrough(t *testing.T) {
	t.Parallel()
	got := shared.typing("in\x00\xff").run(t, "run", "-i", "-e", "A=b,c;d=e", "--", "sh", "-c", `cat; echo "$A" >&2; exit 7`)
	if want := (result{"in\x00\xff", "b,c;d=e\n", 7}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestRunTellsItsOwnFailuresFromTheCommands(t *testing.T) {
	t.Parallel()
	shared.fails(t, 124, "time", "run", "--timeout", "100ms", "--", "sleep", "600")
	shared.fails(t, 125, "defualt", "run", "-t", "defualt", "--", "true")
	shared.fails(t, 125, "5 needs a unit", "run", "--timeout", "5", "--", "true")
	shared.fails(t, 126, "/etc", "run", "--", "/etc")
	shared.fails(t, 127, "no-such-program", "run", "--", "no-such-program")
	newUser(t).fails(t, 125, `unknown template "defualt": did you mean "default"?`, "run", "-t", "defualt", "--", "true")
	newUser(t).with("WARMPOOL_CACHE_DIR="+t.TempDir(), "PATH="+bin).fails(t, 125, "install the guest kernel: this host has no apt", "run", "--", "true")
	newUser(t).with("WARMPOOL_AGENT="+t.TempDir()+"/none").fails(t, 125, "WARMPOOL_AGENT", "run", "--", "true")
}

func TestRunReleasesItsLeaseHoweverItIsStopped(t *testing.T) {
	t.Parallel()
	_, tenant := newTenant(t)
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGHUP} {
		running := tenant.start(t, "run", "--", "sh", "-c", "echo started; sleep 600")
		running.stdout.await(t, "started")
		if r := running.end(signal); r.status != 128+int(signal) {
			t.Errorf("after %v: %+v", signal, r)
		}
	}
	if r := tenant.shell(t, "warmpool run -- yes | head -n 1"); r != (result{stdout: "y\n"}) {
		t.Errorf("into a closed pipe: %+v", r)
	}
	leases := reported[api.ListLeasesResponse](t, tenant, "leases", "--all").Leases
	for _, l := range leases {
		if l.EndReason != api.EndReleased {
			t.Errorf("a lease is %s, %s", l.State, l.EndReason)
		}
	}
	if len(leases) != 3 {
		t.Errorf("there were %d leases, want 3", len(leases))
	}
}

func TestRunNeedsNoServiceAndExplainsTheReset(t *testing.T) {
	t.Parallel()
	u := newUser(t)
	r := u.run(t, "run", "--explain", "--", "echo", "hello")
	if r.status != 0 || r.stdout != "hello\n" {
		t.Fatalf("%+v", r)
	}
	for _, name := range receipt.Names() {
		if !regexp.MustCompile(`(?s)PASS  ` + string(name) + ` .*?\n {8}(host|guest) `).MatchString(r.stderr) {
			t.Errorf("no pass with evidence for %s in:\n%s", name, r.stderr)
		}
	}
	wantAll(t, r.stderr, "snapshot", "leased by anyone", "acquire", "an instance was ready")
	progress, account, _ := strings.Cut(r.stderr, "Lease ")
	for line := range strings.SplitSeq(account, "\n") {
		if utf8.RuneCountInString(line) > 100 {
			t.Errorf("wider than 100 columns: %s", line)
		}
	}
	if _, err := os.Stat(u.state); err == nil {
		t.Error("it made a state folder")
	}

	// Whether KVM works depends on the machine. Either way, no emulator is used in silence.
	emulated := (*reported[map[string]string](t, u, "setup"))["driver"] == "qemu-emulated"
	if said := strings.Contains(progress, "no security boundary"); said != emulated || strings.Contains(account, "(emulator)") != emulated {
		t.Errorf("emulated is %t, and run said:\n%s", emulated, r.stderr)
	}
	if emulated {
		refused := u.run(t, "serve", "--listen", "127.0.0.1:0")
		if wantAll(t, refused.stderr, "no microVM boots on KVM here", "--driver qemu-emulated"); refused.status != 1 {
			t.Errorf("serve exited %d", refused.status)
		}
	}
}

// Not parallel: any other one-shot command would clear the dead one's folder first.
func TestRunLeavesNothingBehindEvenAfterItWasKilled(t *testing.T) {
	u := newUser(t)
	start := func() (running *job, vmm int, folder string) {
		running = u.start(t, "run", "--driver", "qemu-emulated", "--", "sh", "-c", "echo started; sleep 600")
		running.stdout.await(t, "started")
		proc := filepath.Join("/proc", strconv.Itoa(running.Process.Pid))
		lists, _ := filepath.Glob(proc + "/task/*/children")
		for _, list := range lists {
			text, _ := os.ReadFile(list)
			for child := range strings.FieldsSeq(string(text)) {
				if name, _ := os.ReadFile("/proc/" + child + "/comm"); strings.HasPrefix(string(name), "qemu") {
					vmm, _ = strconv.Atoi(child)
				}
			}
		}
		descriptors, _ := filepath.Glob(proc + "/fd/*")
		for _, descriptor := range descriptors {
			if target, _ := os.Readlink(descriptor); filepath.Base(target) == "records.db" {
				folder = filepath.Dir(target)
			}
		}
		if !process.Running(vmm) || folder == "" {
			t.Fatalf("its VMM is %d and its folder %q", vmm, folder)
		}
		return running, vmm, folder
	}
	killed, orphan, orphanage := start()
	killed.end(syscall.SIGKILL)
	eventually(t, "its warden has ended its machine", func() bool {
		left, _ := filepath.Glob(filepath.Join(orphanage, "instances", "*"))
		return left == nil && !process.Running(orphan)
	})
	next, vmm, folder := start()
	next.end(syscall.SIGINT)
	for pid, dir := range map[int]string{orphan: orphanage, vmm: folder} {
		if _, err := os.Stat(dir); err == nil || process.Running(pid) {
			t.Errorf("process %d or folder %s is left", pid, dir)
		}
	}
}

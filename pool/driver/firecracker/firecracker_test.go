package firecracker

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/cgroup"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("got %v, want an error with %q", err, text)
	}
}

// programs writes a pair that reports these versions, and whose jailer runs script.
func programs(t *testing.T, version, jailerVersion, script string) Config {
	t.Helper()
	dir := t.TempDir()
	config := Config{Firecracker: filepath.Join(dir, "firecracker-release"), Jailer: filepath.Join(dir, "jailer-release")}
	must(t, os.WriteFile(config.Firecracker, []byte("#!/bin/sh\necho Firecracker "+version), 0o700))
	must(t, os.WriteFile(config.Jailer, []byte("#!/bin/sh\n[ $1 = --version ] && echo Jailer "+jailerVersion+" && exit\n"+script), 0o700))
	return config
}

// fixture is the real driver, with the stand-in for its programs.
type fixture struct {
	*Driver
	t              *testing.T
	spec           driver.Spec
	logs, runDir   string
	snapshotFolder string
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	self, err := os.Executable()
	must(t, err)
	parts := t.TempDir()
	f := &fixture{
		t: t, logs: t.TempDir(), snapshotFolder: t.TempDir(),
		runDir: filepath.Join(t.TempDir(), strings.Repeat("longer than a socket's address ", 4)),
		spec: driver.Spec{
			Caps: driver.Caps{CPUs: 2, Memory: 128 << 20, Disk: 1 << 20, Processes: 64},
			Root: parts + "/root", Scratch: parts + "/scratch", Kernel: parts + "/kernel", Initrd: parts + "/initrd",
		},
	}
	for path, content := range map[string]string{f.spec.Root: "root", f.spec.Scratch: "empty", f.spec.Kernel: "\x7fELF", f.spec.Initrd: "initrd"} {
		must(t, errors.Join(os.WriteFile(path, []byte(content), 0o600), os.Chmod(path, 0o444)))
	}
	must(t, os.Truncate(f.spec.Scratch, f.spec.Caps.Disk))
	script := fmt.Sprintf(`GOMAXPROCS=1 %s=%q exec %q "$@"`, standInLogs, f.logs, self)
	f.Driver, err = New(t.Context(), programs(t, minVersion, minVersion, script))
	must(t, err)
	return f
}

func (f *fixture) folder() string {
	dir := filepath.Join(f.runDir, "vm-"+rand.Text())
	must(f.t, os.MkdirAll(dir, 0o700))
	return dir
}

func (f *fixture) destroyAtEnd(m driver.Machine) {
	f.t.Cleanup(func() { must(f.t, m.Destroy(context.Background())) })
}

// snapshot is of a guest that has written "saved" to its scratch disk.
func (f *fixture) snapshot() driver.Snapshot {
	f.t.Helper()
	b, err := f.Boot(f.t.Context(), f.spec, f.folder())
	must(f.t, err)
	f.destroyAtEnd(b)
	f.writeScratch(b, "saved")
	must(f.t, b.Save(f.t.Context(), f.snapshotFolder))
	s, err := f.Load(f.t.Context(), f.spec, f.snapshotFolder)
	must(f.t, err)
	return s
}

func (f *fixture) restore(s driver.Snapshot) *machine {
	f.t.Helper()
	m, err := s.Restore(f.t.Context(), f.folder())
	must(f.t, err)
	f.destroyAtEnd(m)
	return m.(*machine)
}

// inJail is a file as the VMM sees it.
func inJail(m driver.Machine, name string) string {
	return fmt.Sprintf("/proc/%d/root/%s", m.PID(), name)
}

func (f *fixture) writeScratch(m driver.Machine, text string) {
	f.t.Helper()
	disk, err := os.OpenFile(inJail(m, scratchFile), os.O_WRONLY, 0)
	must(f.t, err)
	_, err = disk.WriteString(text)
	must(f.t, errors.Join(err, disk.Close()))
}

func (f *fixture) wantScratch(m driver.Machine, want string) {
	f.t.Helper()
	disk, err := os.ReadFile(inJail(m, scratchFile))
	if got := strings.TrimRight(string(disk), "\x00"); err != nil || got != want {
		f.t.Errorf("the scratch disk holds %q (%v), want %q", got, err, want)
	}
}

func wantGone(t *testing.T, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if _, err := os.Stat(path); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("%s remains", path)
		}
	}
}

func TestUnusableProgramsAreRefusedWithTheReason(t *testing.T) {
	good := programs(t, "v1.16.1", "v1.16.1", "")
	for want, config := range map[string]Config{
		"install v1.16.1 or newer":      programs(t, "v1.9.1", "v1.9.1", ""),
		"install both from one release": programs(t, "v1.17.0", "v1.16.1", ""),
		"is not firecracker":            {Firecracker: good.Jailer, Jailer: good.Firecracker},
		"put jailer from":               {Firecracker: good.Firecracker, Jailer: good.Jailer + "-missing"},
	} {
		_, err := New(t.Context(), config)
		wantError(t, err, want)
	}
}

func TestAnotherVersionHasAnotherCacheKey(t *testing.T) {
	key := func(version string) string {
		d, err := New(t.Context(), programs(t, version, version, ""))
		must(t, err)
		return d.Info().CacheKey
	}
	if first := key("v1.16.1"); first != key("v1.16.1") || first == key("v1.16.2") {
		t.Errorf("the key %q does not follow the version", first)
	}
}

func TestEachMachineHasItsOwnUserAndNamespaces(t *testing.T) {
	f := newFixture(t)
	s := f.snapshot()
	seen := map[string]bool{}
	for _, pid := range []int{os.Getpid(), f.restore(s).PID(), f.restore(s).PID()} {
		proc, err := procfs.NewProc(pid)
		must(t, err)
		status, err := proc.NewStatus()
		must(t, err)
		namespaces, err := proc.Namespaces()
		must(t, err)
		owns := []string{fmt.Sprint("user ", status.UIDs[1]), fmt.Sprint("group ", status.GIDs[1])}
		for _, kind := range f.Info().Namespaces {
			owns = append(owns, fmt.Sprint(namespaces[kind]))
		}
		for _, own := range owns {
			if seen[own] {
				t.Errorf("process %d shares %s", pid, own)
			}
			seen[own] = true
		}
	}
}

func TestAJailCanChangeNoFileButItsOwnScratchDisk(t *testing.T) {
	f := newFixture(t)
	s := f.snapshot()
	first := f.restore(s)
	for _, name := range []string{rootFile, memoryFile, stateFile} {
		if _, err := os.OpenFile(inJail(first, name), os.O_WRONLY, 0); !errors.Is(err, syscall.EROFS) {
			t.Errorf("opening %s for writing: got %v", name, err)
		}
	}
	f.writeScratch(first, "a secret")
	f.wantScratch(f.restore(s), "saved")
	must(t, first.WipeScratch(t.Context()))
	f.wantScratch(first, "empty")

	mounts, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil || strings.Contains(string(mounts), filepath.Base(first.dir)) {
		t.Errorf("the jail's mounts are seen outside it (%v)", err)
	}
}

func TestACoreDumpWouldHoldNoMemory(t *testing.T) {
	f := newFixture(t)
	if filter, err := os.ReadFile(f.restore(f.snapshot()).proc("coredump_filter")); err != nil || string(filter) != "00000000\n" {
		t.Errorf("got %q, %v", filter, err)
	}
}

func TestASnapshotThatCouldBeChangedIsNotLoaded(t *testing.T) {
	f := newFixture(t)
	ram := f.snapshot().RAM()
	must(t, os.Chmod(ram, 0o644))
	_, err := f.Load(t.Context(), f.spec, f.snapshotFolder)
	wantError(t, err, "not sealed")
	must(t, errors.Join(os.Chmod(ram, 0o444), os.Chown(ram, firstUser, 0)))
	_, err = f.Load(t.Context(), f.spec, f.snapshotFolder)
	wantError(t, err, "not sealed")
}

func TestInspectReportsTheVMMAndNotTheSpec(t *testing.T) {
	f := newFixture(t)
	m := f.restore(f.snapshot())
	facts, err := m.Inspect(t.Context())
	must(t, err)
	want := driver.Caps{CPUs: 2, Memory: 128 << 20, Disk: 1 << 20}
	if facts.Caps != want || facts.Root != f.spec.Root || !facts.RootReadOnly || facts.Scratch != m.path(scratchFile) {
		t.Errorf("got %+v", facts)
	}

	must(t, errors.Join(os.Truncate(facts.Scratch, 2<<20), os.Remove(f.spec.Root), os.WriteFile(f.spec.Root, nil, 0o444)))
	if facts, err = m.Inspect(t.Context()); err != nil || facts.Caps.Disk != 2<<20 || facts.Root == f.spec.Root {
		t.Errorf("with a larger scratch disk and another root: got %+v, %v", facts, err)
	}
	must(t, os.WriteFile(filepath.Join(m.group.Pids, "pids.max"), []byte("1000"), 0))
	_, err = m.Inspect(t.Context())
	wantError(t, err, "cgroup allows")
}

func TestDialWaitsForTheAgentAndLosesNoByte(t *testing.T) {
	f := newFixture(t)
	m := f.restore(f.snapshot())
	first, err := m.Dial(t.Context())
	must(t, err)
	if line, err := bufio.NewReader(first).ReadString('\n'); err != nil || line != standInGreeting {
		t.Errorf("got %q, %v", line, err)
	}
	_, err = m.Dial(t.Context())
	must(t, err)
	if _, err := first.Write([]byte("x")); !errors.Is(err, net.ErrClosed) {
		t.Errorf("the channel that was replaced: got %v", err)
	}
	must(t, m.Kill(t.Context()))
	if _, err := m.Dial(t.Context()); !errors.Is(err, errEnded) {
		t.Errorf("a dead machine: got %v", err)
	}
}

func TestALinkInTheJailLeadsTheServiceNowhere(t *testing.T) {
	f := newFixture(t)
	m := f.restore(f.snapshot())
	conn, err := m.jail.dial(t.Context(), apiSocket)
	must(t, err)
	must(t, errors.Join(conn.Close(), os.Symlink(apiSocket, inJail(m, "link"))))
	if _, err := m.jail.dial(t.Context(), "link"); err == nil {
		t.Error("the link was followed")
	}
}

func TestDestroyLeavesNoProcessCgroupOrFolder(t *testing.T) {
	f := newFixture(t)
	m := f.restore(f.snapshot())
	must(t, m.Destroy(t.Context()))
	wantGone(t, m.proc(""), m.dir, m.group.CPU, m.group.Memory, m.group.Pids)
}

func TestAnotherServiceCanEndAMachineByItsFolder(t *testing.T) {
	f := newFixture(t)
	m := f.restore(f.snapshot())
	must(t, errors.Join(cgroup.RemoveRecorded(t.Context(), m.dir), os.RemoveAll(m.dir)))
	<-m.Exited()
	wantGone(t, m.group.CPU, m.group.Memory, m.group.Pids)
}

func TestAFailedStartSaysWhyAndLeavesNothing(t *testing.T) {
	for want, breakIt := range map[string]func(*fixture, context.CancelFunc) error{
		"the snapshot is damaged": func(f *fixture, _ context.CancelFunc) error {
			return os.Truncate(filepath.Join(f.snapshotFolder, stateFile), 3)
		},
		"no such device": func(f *fixture, _ context.CancelFunc) error {
			return os.WriteFile(f.jailer, []byte("#!/bin/sh\necho no such device >&2"), 0)
		},
		"cannot read it":   func(f *fixture, _ context.CancelFunc) error { return os.Chmod(f.spec.Root, 0o400) },
		"context canceled": func(_ *fixture, cancel context.CancelFunc) error { cancel(); return nil },
	} {
		t.Run(want, func(t *testing.T) {
			f := newFixture(t)
			s, dir := f.snapshot(), f.folder()
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			must(t, breakIt(f, cancel))
			_, err := s.Restore(ctx, dir)
			wantError(t, err, want)
			wantGone(t, dir)
			// The cgroup's name is free again, and it could go only once it had no process.
			must(t, os.Mkdir(dir, 0o700))
			group, err := cgroup.Create(dir, vmmLimits(f.spec.Caps))
			must(t, err)
			must(t, group.Remove(t.Context()))
		})
	}
}

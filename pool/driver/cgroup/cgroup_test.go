package cgroup

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

var small = Limits{CPUs: 1, Memory: 32 << 20, Processes: 16}

func create(t *testing.T) (*Group, string) {
	t.Helper()
	return createWith(t, small)
}

func createWith(t *testing.T, limits Limits) (*Group, string) {
	t.Helper()
	dir := filepath.Join(t.TempDir(), "test-"+rand.Text())
	must(t, os.Mkdir(dir, 0o700))
	g, err := Create(dir, limits)
	must(t, err)
	t.Cleanup(func() { must(t, g.Remove(context.Background())) })
	return g, dir
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func run(t *testing.T, g *Group, script string) (string, error) {
	t.Helper()
	var output strings.Builder
	cmd := exec.CommandContext(t.Context(), "sh", "-c", script)
	cmd.Stdout, cmd.Stderr = &output, &output
	must(t, g.Start(cmd, nil))
	err := cmd.Wait()
	return output.String(), err
}

func TestLimitsAreReadFromTheKernel(t *testing.T) {
	g, _ := create(t)
	if got, err := g.Limits(); err != nil || got != small {
		t.Fatalf("got %+v, %v; want %+v", got, err, small)
	}
	if g.V2 {
		must(t, write(g.CPU, "cpu.max", "max"))
	} else {
		must(t, write(g.CPU, "cpu.cfs_quota_us", "-1"))
	}
	if got, err := g.Limits(); err == nil {
		t.Fatalf("a lifted cap was read as %+v", got)
	}
}

func TestAGroupYieldsAndTakesItsUsualShareBack(t *testing.T) {
	g, _ := create(t)
	weight := func() (n int) {
		must(t, scan(g.CPU, map[bool]string{false: "cpu.shares", true: "cpu.weight"}[g.V2], &n))
		return n
	}
	usual := weight()
	must(t, g.Yield(true))
	yielding := weight()
	must(t, g.Yield(false))
	if yielding != usual/8 || weight() != usual {
		t.Errorf("its weight went from %d to %d, and then to %d", usual, yielding, weight())
	}
}

func TestAProcessPastTheMemoryCapIsKilledAndCounted(t *testing.T) {
	g, _ := create(t)
	if output, err := run(t, g, "exec dd if=/dev/zero of=/dev/null bs=64M count=1"); err == nil {
		t.Fatalf("64 MiB fitted in 32: %s", output)
	}
	if kills, err := g.OOMKills(); err != nil || kills == 0 {
		t.Fatalf("got %d kills, %v", kills, err)
	}
}

func TestAStalledGroupWaitsForALoanAndKillsNothing(t *testing.T) {
	g, _ := create(t)
	stall, err := g.StallAt(small.Memory)
	must(t, err)
	defer func() { must(t, stall.Close()) }()
	for range 2 {
		// It touches the pages itself: v1 fails a system call that needs one, and stalls only a fault.
		cmd := exec.CommandContext(t.Context(), "awk", `BEGIN { s = sprintf("%1000s", ""); for (i = 0; i < 64000; i++) a[i] = s i }`)
		must(t, g.Start(cmd, nil))
		must(t, stall.Wait())
		must(t, stall.Lend(256<<20))
		must(t, cmd.Wait())
		if repaid, err := stall.Recall(); !repaid {
			t.Fatalf("an empty group does not fit under its cap: %v", err)
		}
		if got, err := g.Limits(); err != nil || got != small {
			t.Fatalf("after the loan: %+v, %v", got, err)
		}
	}
}

func TestGroupsLieInsideTheTreeThatSystemdDelegated(t *testing.T) {
	const serviceDir = "CGROUP_TEST_MACHINE"
	if dir := os.Getenv(serviceDir); dir != "" {
		_, err := Create(dir, small)
		must(t, err)
		return
	}
	// The unit, laid out as systemd does it, with a process that an earlier service left.
	unit, _ := createWith(t, Limits{CPUs: 1, Memory: 512 << 20, Processes: 256})
	left := exec.CommandContext(t.Context(), "sleep", "600")
	must(t, unit.Start(left, nil))
	service, machines := unit, unit
	if unit.V2 {
		service, machines = unit.child(serviceGroup), unit.child("machines")
		must(t, errors.Join(unix.Setxattr(unit.CPU, "user.delegate", []byte("1"), 0), os.Mkdir(service.CPU, 0o755)))
	}
	dir := t.TempDir()
	defer func() {
		_, _ = left.Process.Kill(), left.Wait()
		must(t, errors.Join(RemoveRecorded(t.Context(), dir), machines.Remove(t.Context()), service.Remove(t.Context())))
	}()

	var output strings.Builder
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), serviceDir+"="+dir), &output, &output
	must(t, service.Start(cmd, nil))
	if err := cmd.Wait(); err != nil {
		t.Fatalf("%v: %s", err, &output)
	}
	g, err := Recorded(dir)
	must(t, err)
	if limits, err := g.Limits(); *g != *machines.child("warmpool-" + filepath.Base(dir)) || limits != small {
		t.Errorf("the unit is %+v, and its machine %+v with %+v: %v", unit, g, limits, err)
	}
}

func TestForksPastTheProcessCapFail(t *testing.T) {
	g, _ := create(t)
	output, err := run(t, g, "for i in $(seq 32); do sleep 60 >/dev/null 2>&1 & done")
	if err == nil || !strings.Contains(output, "fork") {
		t.Fatalf("32 processes fitted in 16: %q, %v", output, err)
	}
}

func TestARecordedGroupIsRemovedWithItsProcesses(t *testing.T) {
	g, dir := create(t)
	cmd := exec.CommandContext(t.Context(), "sh", "-c", "sleep 600 & echo started; wait")
	stdout, err := cmd.StdoutPipe()
	must(t, err)
	must(t, g.Start(cmd, nil))
	_, err = bufio.NewReader(stdout).ReadString('\n')
	must(t, err)
	if held, err := g.Holds(cmd.Process.Pid); err != nil || !held {
		t.Fatalf("the process is not in its group: %v", err)
	}
	if held, err := g.Holds(os.Getppid()); err != nil || held {
		t.Fatalf("a stranger is in the group: %v", err)
	}
	for range 2 {
		must(t, RemoveRecorded(t.Context(), dir))
	}
	if err := cmd.Wait(); err == nil {
		t.Error("the process was not killed")
	}
	for _, folder := range g.folders() {
		if _, err := os.Stat(folder); err == nil {
			t.Errorf("%s remains", folder)
		}
	}
}

func TestANameThatIsTakenLeavesItsGroupAlone(t *testing.T) {
	g, dir := create(t)
	twin := filepath.Join(t.TempDir(), filepath.Base(dir))
	must(t, os.Mkdir(twin, 0o700))
	if _, err := Create(twin, small); err == nil {
		t.Fatal("two machines got one group")
	}
	must(t, RemoveRecorded(t.Context(), twin))
	_, err := g.Limits()
	must(t, err)
}

func TestARecordCannotNameAnotherGroup(t *testing.T) {
	g, dir := create(t)
	renamed := dir + "-copy"
	must(t, os.Rename(dir, renamed))
	if err := RemoveRecorded(t.Context(), renamed); err == nil {
		t.Fatal("the record was believed")
	}
	_, err := g.Limits()
	must(t, err)
}

func TestV1GroupsAreFoundOnAHostAndInAContainer(t *testing.T) {
	groups := []procfs.Cgroup{{Controllers: []string{"cpu", "cpuacct"}, Path: "/docker/abc"}}
	for root, want := range map[string]string{"/": "/cg/docker/abc", "/docker/abc": "/cg", "/elsewhere": ""} {
		mounts := []*procfs.MountInfo{{FSType: "cgroup", Root: root, MountPoint: "/cg", SuperOptions: map[string]string{"cpu": ""}}}
		if got := v1Folder("cpu", groups, mounts); got != want {
			t.Errorf("mounted from %s: got %q, want %q", root, got, want)
		}
	}
}

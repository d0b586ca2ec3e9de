package oci_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func buildOn(t *testing.T, runtime oci.Runtime) *template.Template {
	t.Helper()
	config := templatetest.Config(t)
	var err error
	config.Driver, err = oci.New(t.Context(), runtime)
	must(t, err)
	return templatetest.Build(t, config)
}

// apart runs a test's body in a process with a mount namespace of its own, which it may change.
func apart(t *testing.T, body func()) {
	t.Helper()
	const marker = "OCI_TEST_APART"
	if os.Getenv(marker) != "" {
		body()
		return
	}
	agent, err := templatetest.Agent()
	must(t, err)
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), marker+"=1", "WARMPOOL_AGENT="+agent)
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNS}
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
}

func TestASandboxDoesNotPinAVolume(t *testing.T) {
	apart(t, func() {
		for _, runtime := range []oci.Runtime{oci.Container, oci.GVisor} {
			built, volume := buildOn(t, runtime), t.TempDir()
			must(t, unix.Mount("volume", volume, "tmpfs", 0, "size=4k"))
			instance := templatetest.Start(t, built)

			// The kernel sends IN_UNMOUNT when the filesystem's last mount, in any namespace, has gone.
			events, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
			must(t, err)
			_, err = unix.InotifyAddWatch(events, volume, unix.IN_UNMOUNT)
			must(t, errors.Join(err, unix.Unmount(volume, 0)))
			if _, err := unix.Read(events, make([]byte, 256)); err != nil {
				t.Errorf("%s: the volume outlived its unmounting: %v", runtime, err)
			}
			must(t, unix.Close(events))
			templatetest.Shell(t, instance, "true")
		}
	})
}

func TestSandboxesStartWhereNoLoopDeviceAppearsInDev(t *testing.T) {
	apart(t, func() {
		devices := map[string]*unix.Stat_t{}
		for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty", "loop-control"} {
			devices[name] = new(unix.Stat_t)
			must(t, unix.Stat("/dev/"+name, devices[name]))
		}
		must(t, unix.Mount("dev", "/dev", "tmpfs", 0, "mode=755,size=64k"))
		for name, stat := range devices {
			must(t, errors.Join(unix.Mknod("/dev/"+name, stat.Mode, int(stat.Rdev)), unix.Chmod("/dev/"+name, stat.Mode&0o777)))
		}
		built := buildOn(t, oci.Container)
		for range 10 {
			templatetest.Shell(t, templatetest.Start(t, built), "true")
		}
		templatetest.Shell(t, templatetest.Start(t, buildOn(t, oci.GVisor)), "true")
	})
}

func TestAContainerSeesNothingOfItsNeighbours(t *testing.T) {
	built := buildOn(t, oci.Container)
	instance, neighbour := templatetest.Start(t, built), templatetest.Start(t, built)
	// The cell's root first tries the ordinary ways to an unmasked view. Any that works is searched too.
	found := templatetest.Shell(t, instance, `exec 2>/dev/null
		mkdir -p /v/sys /v/proc /v/bound; mount -t sysfs -o ro,nosuid,nodev,noexec x /v/sys; mount --bind /proc /v/bound
		umount /proc/sys/kernel/random/boot_id; umount /proc/diskstats; umount /proc/fs
		unshare -pf mount -t proc -o nosuid,nodev,noexec x /v/proc
		find /sys /proc/fs /v/sys /v/proc/fs /v/bound/fs -name 'loop[0-9]*' -o -name '7:[0-9]*' -o -name '*warmpool*' | head -n 5
		for dir in /proc /v/proc /v/bound; do
			find $dir -maxdepth 1 -type f -perm -4 ! -name kallsyms | xargs -r grep -lE '\bloop[0-9]|`+neighbour.ID+`'
			grep -l . $dir/cgroups $dir/interrupts $dir/locks $dir/key-users $dir/pressure/io
		done; true`)
	if found != "" {
		t.Errorf("the cell sees:\n%s", found)
	}
	// What ordinary programs read is still there.
	templatetest.Shell(t, instance, `grep -q . /sys/devices/system/cpu/online && test "$(ls /sys/class/net)" != "" &&
		grep -q . /sys/class/net/lo/mtu && grep -q MemTotal /proc/meminfo && grep -q cpu /proc/stat && free && uptime && ! touch /sys/x`)
}

func expectCoreGuard(t *testing.T, instance *template.Instance, before string) {
	t.Helper()
	got := templatetest.Shell(t, instance, before+" && grep 'core file' /proc/self/limits")
	if fields := strings.Fields(got); fields[4] != "1" || fields[5] != "1" {
		t.Errorf("after %q: %s", before, got)
	}
}

func TestAContainerCannotLiftTheGuardAgainstTheHostsCoreHandler(t *testing.T) {
	instance := templatetest.Start(t, buildOn(t, oci.Container))
	for _, script := range []string{"ulimit -c 0", "ulimit -S -c 0", "ulimit -c >/dev/null", "ulimit -n 77 && test $(ulimit -n) = 77"} {
		expectCoreGuard(t, instance, script)
	}
}

func TestTheCoreGuardDoesNotDependOnTheServicesOwnLimit(t *testing.T) {
	apart(t, func() {
		must(t, unix.Setrlimit(unix.RLIMIT_CORE, &unix.Rlimit{}))
		config := templatetest.Config(t)
		var err error
		// Without CAP_SYS_RESOURCE the limit cannot be raised, and the only safe answer is to refuse.
		if config.Driver, err = oci.New(t.Context(), oci.Container); err == nil {
			expectCoreGuard(t, templatetest.Start(t, templatetest.Build(t, config)), "true")
		} else if !errors.Is(err, unix.EPERM) || !strings.Contains(err.Error(), "core") {
			t.Fatal(err)
		}
	})
}

func TestAHardLinkKeepsTheOwner(t *testing.T) {
	for _, runtime := range []oci.Runtime{oci.Container, oci.GVisor} {
		instance := templatetest.Start(t, buildOn(t, runtime))
		if got := templatetest.Shell(t, instance, "cd /tmp; touch f; chown 1234:56 f; ln f g; stat -c %u:%g f g"); got != "1234:56\n1234:56" {
			t.Errorf("%s: the owners are %q", runtime, got)
		}
	}
}

func TestARunscThatLosesOwnersStartsNothing(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/runsc", []byte("#!/bin/sh\necho runsc version 0.0~20240729.0\n"), 0o700))
	t.Setenv("PATH", dir)
	old, err := oci.New(t.Context(), oci.GVisor) // The driver must still exist, to adopt.
	must(t, err)
	if _, err := old.Boot(t.Context(), driver.Spec{}, dir); err == nil || !strings.Contains(err.Error(), "20250611 or later") {
		t.Errorf("got %v", err)
	}
}

package oci_test

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// smallDisk is a folder on a filesystem of its own, of that size.
func smallDisk(t *testing.T, size string) string {
	t.Helper()
	dir := t.TempDir()
	if err := unix.Mount("small", dir, "tmpfs", 0, "size="+size); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	return dir
}

// fillDisk leaves that many bytes free on a smallDisk, until the returned file is removed.
func fillDisk(t *testing.T, dir string, leave int64) string {
	t.Helper()
	var stat unix.Statfs_t
	err := unix.Statfs(dir, &stat)
	filler := filepath.Join(dir, "filler")
	if err := errors.Join(err, os.WriteFile(filler, make([]byte, int64(stat.Bavail)*stat.Bsize-leave), 0o600)); err != nil {
		t.Fatal(err)
	}
	return filler
}

// writeOut runs a script that may fail, and has its writes reach the host's disk.
func writeOut(t *testing.T, instance *template.Instance, script string) {
	t.Helper()
	if instance.Template.Driver.Virtual() {
		script += "; sync"
	}
	if _, err := instance.Guest.Run(t.Context(), wire.Exec{Argv: []string{"sh", "-c", script}}, io.Discard, io.Discard); err != nil {
		t.Fatal(err)
	}
	oci.FlushScratch(instance.Machine)
}

// The emulator is here because the test needs root.
func TestWritesThatAFullHostDropsAreNoticed(t *testing.T) {
	for _, name := range []string{"qemu-emulated", string(oci.Container), string(oci.GVisor)} {
		t.Run(name, func(t *testing.T) {
			config := templatetest.Config(t)
			config.RunDir, config.Caps.Disk = smallDisk(t, "48m"), 16<<20
			if name != config.Driver.Info().Name {
				var err error
				if config.Driver, err = oci.New(t.Context(), oci.Runtime(name)); err != nil {
					t.Fatal(err)
				}
			}
			built := templatetest.Build(t, config)
			expect := func(t *testing.T, instance *template.Instance, want bool) {
				t.Helper()
				if lost, err := instance.LostWrites(t.Context()); lost != want || err != nil {
					t.Errorf("lost writes: %t, %v", lost, err)
				}
			}

			greedy := templatetest.Start(t, built)
			writeOut(t, greedy, "yes >/tmp/all")
			expect(t, greedy, false)
			if used, err := greedy.DiskUsed(); used < 8<<20 || used > 16<<20 || err != nil {
				t.Errorf("a full scratch disk of 16 MiB uses %d bytes: %v", used, err)
			}

			for what, leave := range map[string]int64{"no room": 0, "room for a part of one write": 32 << 10} {
				t.Run(what, func(t *testing.T) {
					victim := templatetest.Start(t, built)
					writeOut(t, victim, "touch /tmp/r")
					filler := fillDisk(t, config.RunDir, leave)
					writeOut(t, victim, "seq 20000 >/tmp/r")
					if err := os.Remove(filler); err != nil {
						t.Fatal(err)
					}
					expect(t, victim, true)
					expect(t, victim, true)
					expect(t, greedy, false)
					if config.Driver.Info().Virtual() {
						return // QEMU talks to one service at a time.
					}
					adopted, err := config.Driver.Adopt(t.Context(), driver.Spec{}, victim.Dir)
					if err != nil {
						t.Fatal(err)
					}
					expect(t, &template.Instance{Machine: adopted}, true)
				})
			}
		})
	}
}

func TestAWriteThatAThinVolumeAcceptsAndThenDropsIsNoticed(t *testing.T) {
	pool, dir := smallDisk(t, "4m"), t.TempDir()
	script := `truncate -s 64M "$1" && /sbin/mke2fs -q -t ext4 -O ^has_journal "$1" && mount -o loop,noinit_itable,errors=continue "$1" "$2"`
	if output, err := exec.Command("sh", "-c", script, "sh", filepath.Join(pool, "volume"), dir).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	t.Cleanup(func() { _ = unix.Unmount(dir, unix.MNT_DETACH) })
	disk, err := os.Create(filepath.Join(dir, "scratch"))
	if err != nil {
		t.Fatal(err)
	}
	defer disk.Close()
	if _, err := disk.Write(make([]byte, 16<<20)); err != nil {
		t.Fatal(err)
	}
	if err := unix.SyncFileRange(int(disk.Fd()), 0, 0, unix.SYNC_FILE_RANGE_WRITE); err != nil {
		t.Fatal(err)
	}
	lost := false
	for deadline := time.Now().Add(time.Minute); !lost && err == nil && time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		lost, err = sparse.Lost(disk.Name())
	}
	if again, _ := sparse.Lost(disk.Name()); !lost || !again {
		t.Errorf("lost: %t, and when asked again: %t (%v)", lost, again, err)
	}
}

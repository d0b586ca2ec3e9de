// Package smalldisk gives a test a filesystem that it may fill. It needs root.
package smalldisk

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

// New mounts an empty ext4 filesystem until the test ends, and returns where.
// It takes only what is written to it from the machine's own disk.
func New(tb testing.TB, mebibytes int) string {
	tb.Helper()
	image, dir := filepath.Join(tb.TempDir(), "disk.ext4"), tb.TempDir()
	for _, args := range [][]string{
		{"mkfs.ext4", "-q", "-m", "0", "-E", "lazy_itable_init=1,lazy_journal_init=1", image, fmt.Sprint(mebibytes, "M")},
		{"mount", "-o", "loop,noinit_itable", image, dir},
	} {
		if said, err := exec.CommandContext(tb.Context(), args[0], args[1:]...).CombinedOutput(); err != nil {
			tb.Fatalf("%q: %v: %s", args, err, said)
		}
	}
	tb.Cleanup(func() {
		if err := unix.Unmount(dir, unix.MNT_DETACH); err != nil {
			tb.Error(os.NewSyscallError("unmount", err))
		}
	})
	return dir
}

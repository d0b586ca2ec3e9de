package agent

import (
	"errors"
	"slices"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
)

// A lease can point the name elsewhere between two opens, so the file that was checked must be the one that is read.
func TestAccountsAreReadFromOneOpenOfAnOrdinaryFile(t *testing.T) {
	must := func(fd int, err error) int {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { closeAll(fd) })
		return fd
	}
	passwd := must(unix.MemfdCreate("passwd", unix.MFD_CLOEXEC))
	path := "/proc/self/fd/" + strconv.Itoa(passwd)
	events := must(unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK))
	if err := writeAll(passwd, []byte("app:x:7:8\n")); err != nil {
		t.Fatal(err)
	}
	// With the closes between them, two opens are not merged into one event.
	if _, err := unix.InotifyAddWatch(events, path, unix.IN_OPEN|unix.IN_CLOSE); err != nil {
		t.Fatal(err)
	}
	if rows := records(path); len(rows) != 1 || !slices.Equal(rows[0], []string{"app", "x", "7", "8"}) {
		t.Errorf("read %q", rows)
	}
	if n, err := unix.Read(events, make([]byte, 1024)); n != 2*unix.SizeofInotifyEvent {
		t.Errorf("%d events, %v; want an open and a close", n/unix.SizeofInotifyEvent, err)
	}
	if fd, _, err := openStored("/proc/self/environ"); !errors.Is(err, unix.EINVAL) {
		closeAll(fd)
		t.Errorf("a file of the agent's own memory gave %v", err)
	}
}

//go:build linux && amd64

package spawn

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Reap waits, holding a thread, for a child that is about to end.
func Reap(pid int) unix.WaitStatus {
	for {
		var status unix.WaitStatus
		if _, err := unix.Wait4(pid, &status, 0, nil); !errors.Is(err, unix.EINTR) {
			return status
		}
	}
}

// AwaitExit returns once a child has ended, leaving it to be reaped, so that
// its PID can still be signalled safely. It holds no thread where the kernel
// has pidfds; gVisor has none.
func AwaitExit(pid int) {
	ended := func(options int) bool {
		var info unix.Siginfo
		err := unix.Waitid(unix.P_PID, pid, &info, unix.WEXITED|unix.WNOWAIT|options, nil)
		return info.Signo != 0 || err != nil && !errors.Is(err, unix.EINTR)
	}
	if fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK); err == nil {
		file := os.NewFile(uintptr(fd), "pidfd")
		defer func() { _ = file.Close() }()
		if raw, err := file.SyscallConn(); err == nil && raw.Read(func(uintptr) bool { return ended(unix.WNOHANG) }) == nil {
			return
		}
	}
	for !ended(0) { //nolint:revive // The call is the loop's work.
	}
}

package process

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const recordName = "process"

// Fields of /proc/PID/stat, counted from the one after the name.
const (
	statState   = 0
	statFlags   = 6
	statStarted = 19
	statPending = 28
)

func readStat(pid int) ([][]byte, error) {
	stat, err := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/stat")
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if err == nil && len(fields) <= statPending {
		err = unix.ESRCH
	}
	return fields, err
}

// Running is false also for a process that is stopped, or killed but not yet
// gone, which takes a VMM some milliseconds.
func Running(pid int) bool {
	const exiting, killed = 0x4, 0x400
	fields, err := readStat(pid)
	if err != nil {
		return starved(err)
	}
	if bytes.ContainsAny(fields[statState], "ZXT") {
		return false
	}
	flags, _ := strconv.ParseUint(string(fields[statFlags]), 10, 64)
	pending, _ := strconv.ParseUint(string(fields[statPending]), 10, 64)
	return flags&(exiting|killed) == 0 && pending&(1<<(unix.SIGKILL-1)) == 0
}

// identity tells a process from any other that had or will have its PID.
func identity(pid int) (string, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", err
	}
	fields, err := readStat(pid)
	if err != nil {
		return "", err
	}
	return fmt.Sprintf("%d %s %s", pid, fields[statStarted], boot), nil
}

// Record notes the child in a machine's folder, for a later service to find.
func (c *Child) Record(dir string) error {
	id, err := identity(c.pid)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, recordName), []byte(id), 0o600)
}

// ErrGone means that no process which a folder records is running.
var ErrGone = errors.New("the machine's process has ended")

// Adopt watches the process that an earlier service recorded in dir. Its parent, not this service, reaps it.
func Adopt(dir string) (*Child, error) {
	recorded, err := os.ReadFile(filepath.Join(dir, recordName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrGone
	} else if err != nil {
		return nil, err
	}
	number, _, _ := bytes.Cut(recorded, []byte(" "))
	pid, _ := strconv.Atoi(string(number))
	return adopt(pid, func() (bool, error) {
		id, err := identity(pid)
		return id == string(recorded), err
	})
}

// starved reports an error that is this service's own, and says nothing of another process.
func starved(err error) bool {
	return errors.Is(err, unix.EMFILE) || errors.Is(err, unix.ENFILE) || errors.Is(err, unix.ENOMEM)
}

func adopt(pid int, isTheOne func() (bool, error)) (*Child, error) {
	// Opened before the check, so that signals go to the process that was checked.
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if starved(err) {
		return nil, os.NewSyscallError("pidfd_open", err)
	} else if err != nil {
		return nil, ErrGone
	}
	file := os.NewFile(uintptr(fd), "pidfd")
	c := &Child{pid: pid, exited: make(chan struct{})}
	c.handle, _ = file.SyscallConn()
	if same, err := isTheOne(); starved(err) {
		return nil, errors.Join(err, file.Close())
	} else if !same {
		return nil, errors.Join(ErrGone, file.Close())
	}
	go func() {
		defer close(c.exited)
		_ = c.handle.Read(func(fd uintptr) bool {
			for {
				if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); !errors.Is(err, unix.EINTR) {
					return n > 0
				}
			}
		})
		_ = file.Close()
	}()
	return c, nil
}

// Borrow duplicates one of an adopted process's descriptors.
func (c *Child) Borrow(number int) (*os.File, error) {
	var fd int
	var err error
	if c.handle.Control(func(pidfd uintptr) { fd, err = unix.PidfdGetfd(int(pidfd), number, 0) }) != nil {
		return nil, ErrGone
	} else if err != nil {
		return nil, os.NewSyscallError("pidfd_getfd", err)
	}
	return os.NewFile(uintptr(fd), "borrowed"), nil
}

// KillRecorded ends the process that a dead service left in dir, if it still runs.
func KillRecorded(ctx context.Context, dir string) error {
	c, err := Adopt(dir)
	if info, statErr := os.Stat(filepath.Join(dir, recordName)); statErr != nil || info.Size() == 0 {
		c, err = adoptUnrecorded(dir)
	}
	if errors.Is(err, ErrGone) {
		return nil
	} else if err != nil {
		return err
	}
	return c.Kill(ctx)
}

// NameArguments mark a process that has no cgroup as dir's, in case its service dies before Record.
func NameArguments(dir string) []string { return []string{"-name", filepath.Base(dir)} }

func adoptUnrecorded(dir string) (*Child, error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	for _, p := range all {
		named := func() (bool, error) {
			argv, err := p.CmdLine()
			return len(argv) > 2 && slices.Equal(argv[1:3], NameArguments(dir)), err
		}
		if is, _ := named(); is {
			return adopt(p.PID, named)
		}
	}
	return nil, ErrGone
}

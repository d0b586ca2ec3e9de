package process

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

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
	if err != nil || bytes.ContainsAny(fields[statState], "ZXT") {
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

// KillRecorded ends the process that a dead service left recorded in dir, if it still runs.
func KillRecorded(ctx context.Context, dir string) error {
	recorded, err := os.ReadFile(filepath.Join(dir, recordName))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	number, _, _ := bytes.Cut(recorded, []byte(" "))
	pid, _ := strconv.Atoi(string(number))
	// Opened before the check, so that the signal goes to the process that was checked.
	fd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return nil //nolint:nilerr // It has ended.
	}
	defer func() { _ = unix.Close(fd) }()
	if id, _ := identity(pid); id != string(recorded) {
		return nil
	}
	if err := unix.PidfdSendSignal(fd, unix.SIGKILL, nil, 0); err != nil && !errors.Is(err, unix.ESRCH) {
		return fmt.Errorf("kill process %d: %w", pid, err)
	}
	for ctx.Err() == nil {
		if ended, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 100); ended > 0 {
			return nil
		}
	}
	return fmt.Errorf("process %d outlived SIGKILL: %w", pid, context.Cause(ctx))
}

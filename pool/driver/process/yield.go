package process

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// yieldNice has about an eighth of the usual weight.
const yieldNice = 9

// Yield is driver.Machine's, for a child that leads its session and has no cgroup.
func (c *Child) Yield(yield bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-c.exited:
		return nil // Its PID may be another's.
	default:
	}
	nice := 0
	if yield {
		nice = yieldNice
	}
	// The group stands for all its threads. Only root may give them their share back.
	threads := unix.Setpriority(unix.PRIO_PGRP, c.pid, nice)
	if errors.Is(threads, unix.EACCES) && !yield {
		threads = nil
	}
	// Outside a CPU cgroup, a kernel may share the CPU among sessions first. Any user but root may tell it ten times a second.
	session := os.WriteFile(fmt.Sprintf("/proc/%d/autogroup", c.pid), []byte(strconv.Itoa(nice)), 0)
	if errors.Is(session, fs.ErrNotExist) || errors.Is(session, unix.EAGAIN) {
		session = nil
	}
	return errors.Join(os.NewSyscallError("setpriority", threads), session)
}

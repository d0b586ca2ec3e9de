package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Stall has a group's processes wait at its memory cap, where the kernel would
// kill one, so that the caller can choose which. It outlasts the caller.
//
// v1 can turn the kernel's killer off. v2 cannot, but slows a group almost to a
// halt between memory.high and the cap.
type Stall struct {
	group *Group
	// limit is the cap, and full is where the waiting starts.
	limit, full int64
	events      *os.File
}

// Stalls reports whether StallAt was ever called for the group.
func (g *Group) Stalls() (bool, error) {
	if g.V2 {
		high, err := read(g.Memory, "memory.high")
		return high != "max", err
	}
	disabled, err := counters(g.Memory, "memory.oom_control", "oom_kill_disable")
	return disabled == 1, err
}

// StallAt takes the group's own cap. It leaves a loan as it stands.
func (g *Group) StallAt(limit int64) (_ *Stall, err error) {
	limit -= limit % int64(os.Getpagesize())
	s := &Stall{group: g, limit: limit, full: limit}
	if g.V2 {
		s.full -= limit / 16
		if s.events, err = os.Open(filepath.Join(g.Memory, "memory.events")); err != nil {
			return nil, err
		}
		var lent int64
		if lent, err = s.Lent(); err == nil {
			err = s.Lend(lent)
		}
	} else {
		fd, failed := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
		if failed != nil {
			return nil, os.NewSyscallError("eventfd", failed)
		}
		s.events, err = os.NewFile(uintptr(fd), "memory events"), g.stallV1(fd)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

func (g *Group) stallV1(eventfd int) error {
	control, err := os.Open(filepath.Join(g.Memory, "memory.oom_control"))
	if err != nil {
		return err
	}
	defer func() { _ = control.Close() }()
	if err := write(g.Memory, "cgroup.event_control", fmt.Sprint(eventfd, control.Fd())); err != nil {
		return err
	}
	return write(g.Memory, "memory.oom_control", "1")
}

// Wait returns once the group is stalled, or fails with Close.
func (s *Stall) Wait() error {
	raw, err := s.events.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Read(func(fd uintptr) bool {
		// Either file wakes its reader anew with each event, once it has been read.
		_, _ = unix.Seek(int(fd), 0, 0)
		_, _ = unix.Read(int(fd), make([]byte, 256))
		return s.stalled()
	})
}

// stalled sorts out the events that are old, or are about the page cache or a group above.
func (s *Stall) stalled() bool {
	if s.group.V2 {
		held, err := s.Held()
		return err == nil && held >= s.full
	}
	waiting, err := counters(s.group.Memory, "memory.oom_control", "under_oom")
	var usage int64
	return errors.Join(err, scan(s.group.Memory, "memory.usage_in_bytes", &usage)) == nil && waiting > 0 && usage >= s.full-s.full/16
}

// Held is the group's memory, less the page cache that the kernel can take back.
func (s *Stall) Held() (usage int64, err error) {
	name := "memory.usage_in_bytes"
	if s.group.V2 {
		name = "memory.current"
	}
	cache, err := counters(s.group.Memory, "memory.stat", "active_file", "inactive_file")
	err = errors.Join(err, scan(s.group.Memory, name, &usage))
	return usage - cache, err
}

// Lent is by how much the cap now stands raised.
func (s *Stall) Lent() (int64, error) {
	limits, err := s.group.Limits()
	return limits.Memory - s.limit, err
}

// Lend raises the cap by so many bytes, which lets the processes go on.
func (s *Stall) Lend(bytes int64) error {
	folder, limit := s.group.Memory, strconv.FormatInt(s.limit+bytes, 10)
	if s.group.V2 {
		return errors.Join(write(folder, "memory.max", limit), write(folder, "memory.high", strconv.FormatInt(s.full+bytes, 10)))
	}
	// The cap with swap may never lie below the cap without.
	if err := capSwap(folder, limit); err != nil {
		return err
	}
	return write(folder, "memory.limit_in_bytes", limit)
}

// Recall puts the cap back, if the group fits under it.
func (s *Stall) Recall() (bool, error) {
	if held, err := s.Held(); err != nil || held >= s.full {
		return false, err
	}
	if s.group.V2 {
		return true, s.Lend(0)
	}
	limit := strconv.FormatInt(s.limit, 10)
	err := write(s.group.Memory, "memory.limit_in_bytes", limit)
	if err == nil {
		err = capSwap(s.group.Memory, limit)
	}
	if errors.Is(err, unix.EBUSY) {
		return false, nil
	}
	return err == nil, err
}

// Close ends a Wait.
func (s *Stall) Close() error { return s.events.Close() }

func capSwap(folder, limit string) error {
	if err := write(folder, "memory.memsw.limit_in_bytes", limit); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil // This kernel does not count swap.
}

// counters adds up the named lines of a file of "name number" lines.
func counters(folder, file string, names ...string) (sum int64, err error) {
	text, err := read(folder, file)
	if err != nil {
		return 0, err
	}
	for _, name := range names {
		var count int64
		_, rest, _ := strings.Cut("\n"+text, "\n"+name+" ")
		if _, err := fmt.Sscan(rest, &count); err != nil {
			return 0, fmt.Errorf("%s/%s has no %s count", folder, file, name)
		}
		sum += count
	}
	return sum, nil
}

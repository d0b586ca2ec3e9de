//go:build linux && amd64

package spawn

import (
	"fmt"
	"strconv"

	"golang.org/x/sys/unix"
)

// A command must not lead its process group, as none in a shell script does: a
// leader cannot call setsid, so setsid(1) would fork and return at once. So
// another process founds the group, and ends.

// session is a script whose first child calls setsid, and starts the real child as its sibling.
type session struct {
	clone, readPID Ref
	pid            [16]byte
	// reaped is closed once the founder has been.
	reaped chan struct{}
}

// NewSession runs the rest of the script in a new session, which it does not
// lead. The caller's /proc must still be in sight, and the script has no Pause.
func (s *Script) NewSession() {
	n := &session{reaped: make(chan struct{})}
	s.session = n
	s.Do("setsid", unix.SYS_SETSID)
	n.clone = s.add(jumpOnZero, "", unix.SYS_CLONE, []uintptr{unix.CLONE_VM | unix.CLONE_VFORK | unix.CLONE_PARENT | uintptr(unix.SIGCHLD)})
	s.Try(unix.SYS_EXIT)
	// The clone gives the child's PID in its own namespace, and the caller needs it in the caller's.
	n.readPID = s.Do("find the child", unix.SYS_READLINK, s.Text("/proc/self"), Pointer(s, &n.pid), uintptr(len(n.pid)))
}

func (n *session) start(s *Script, flags uintptr) error {
	s.steps[n.clone].jumpTo(s.steps[n.readPID:])
	founder, err := s.detach(flags | unix.CLONE_VFORK)
	if err != nil {
		return err
	}
	go func() {
		defer close(n.reaped)
		s.reap(founder)
	}()
	if _, err = s.Result(n.clone); err == nil {
		s.pid, err = strconv.Atoi(unix.ByteSliceToString(n.pid[:]))
	}
	if err != nil {
		return fmt.Errorf("start a child in a new session: %w", err)
	}
	return nil
}

// NewGroup runs the rest of the script in a new process group, which it does
// not lead. It is for gVisor, which ignores the CLONE_PARENT of NewSession.
func (s *Script) NewGroup() {
	s.joinGroup = new(s.Do("join the process group", unix.SYS_SETPGID))
}

// whileFounding calls start while a founder keeps the group in being.
func (s *Script) whileFounding(start func() error) error {
	founder := new(Script).In(s.nursery)
	founder.Do("make a process group", unix.SYS_SETPGID)
	getpid := founder.Do("getpid", unix.SYS_GETPID)
	var started bool
	founder.Pause(func(int) error {
		group, _ := founder.Result(getpid)
		s.steps[*s.joinGroup].args[1] = uintptr(group)
		err := start()
		started = err == nil
		return err
	})
	if err := founder.Run(0); !started {
		return fmt.Errorf("start a child in a new process group: %w", err)
	}
	return nil
}

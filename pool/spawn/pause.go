//go:build linux && amd64

package spawn

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// pause is a point at which the child waits for its parent.
type pause struct {
	meanwhile    func(pid int) error
	knock, await Ref
}

// Pause has the child wait here while Start calls meanwhile. A script has at
// most one, and does not share the caller's descriptors.
func (s *Script) Pause(meanwhile func(pid int) error) {
	signal := Pointer(s, new(byte))
	s.pause = &pause{meanwhile, s.Do("pause", unix.SYS_WRITE, 0, signal, 1), s.Do("pause", unix.SYS_READ, 0, signal, 1)}
}

func (p *pause) start(s *Script, flags uintptr) error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	defer func() { _ = unix.Close(ends[0]) }()
	s.steps[p.knock].args[0], s.steps[p.await].args[0] = uintptr(ends[1]), uintptr(ends[1])
	s.pid, err = s.detach(flags)
	if _ = unix.Close(ends[1]); err != nil {
		return err
	}
	// The child's end closes when it calls exec or ends.
	signal := make([]byte, 1)
	for {
		n, err := unix.Read(ends[0], signal)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if n <= 0 {
			return nil
		}
		if err := p.meanwhile(s.pid); err != nil {
			_ = unix.Kill(s.pid, unix.SIGKILL)
			s.Wait()
			return err
		}
		_ = unix.Sendto(ends[0], signal, unix.MSG_NOSIGNAL, nil)
	}
}

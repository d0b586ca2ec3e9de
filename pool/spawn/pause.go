//go:build linux && amd64

package spawn

import (
	"errors"
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// pause is a point at which the child waits for its parent.
type pause struct {
	meanwhile func(pid int) error
	// uses are the steps whose first argument is the child's end.
	uses []Ref
}

// Pause has the child wait here while Start calls meanwhile. A script has at
// most one, and does not share the caller's descriptors.
func (s *Script) Pause(meanwhile func(pid int) error) {
	signal := Pointer(s, new(byte))
	s.pause = &pause{meanwhile, []Ref{s.Do("pause", unix.SYS_WRITE, 0, signal, 1), s.Do("pause", unix.SYS_READ, 0, signal, 1)}}
}

// KeepOnlyStdio closes the child's other descriptors, which would otherwise last until its exec. It goes after any Pause.
func (s *Script) KeepOnlyStdio() {
	first := uintptr(3)
	if s.pause != nil {
		// The parent hears of the exec by this one. The call fails only if it is in place already.
		s.pause.uses = append(s.pause.uses, s.Try(unix.SYS_DUP3, 0, first, unix.O_CLOEXEC))
		first++
	}
	s.Do("close descriptors", unix.SYS_CLOSE_RANGE, first, math.MaxInt32)
}

func (p *pause) start(s *Script, flags uintptr) error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	defer func() { _ = unix.Close(ends[0]) }()
	for _, step := range p.uses {
		s.steps[step].args[0] = uintptr(ends[1])
	}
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

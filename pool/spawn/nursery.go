//go:build linux && amd64

package spawn

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Nursery is a PID namespace that scripts can be started in. A helper process
// outside it starts and reaps them, because gVisor lets only a process with
// one thread create such a namespace, and none join it.
type Nursery struct {
	helper, init Script
	clone        Ref
	// The helper takes a byte on requests, gives one on answers, and reports on exits.
	requests, answers, exits *os.File
	helpersEnds              []int

	mu     sync.Mutex
	exited map[int]chan unix.WaitStatus
}

// NewNursery makes the namespace, with a first process that only lets orphans be reaped.
func NewNursery() (_ *Nursery, err error) {
	n := &Nursery{exited: map[int]chan unix.WaitStatus{}}
	defer func() {
		if err != nil {
			n.Close()
			err = fmt.Errorf("make a PID namespace: %w", err)
		}
	}()
	for i, ours := range []**os.File{&n.requests, &n.answers, &n.exits} {
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
			return nil, err
		}
		if i == 0 {
			ends[0], ends[1] = ends[1], ends[0]
		}
		*ours, n.helpersEnds = os.NewFile(uintptr(ends[0]), "nursery"), append(n.helpersEnds, ends[1])
	}
	finish := n.writeHelper(n.helpersEnds[0], n.helpersEnds[1], n.helpersEnds[2])
	// The caller's descriptors are its children's, as they are when each starts.
	if n.helper.pid, err = n.helper.detach(unix.CLONE_FILES); err != nil {
		return nil, err
	}
	go n.hearExits()
	if err := n.awaitAnswer(); err != nil {
		return nil, err
	}
	if err := finish(); err != nil {
		return nil, err
	}

	const ignore = 1 // SIG_IGN, with which the kernel reaps children itself.
	s := n.init.In(n)
	s.Do("ignore children", unix.SYS_RT_SIGACTION, uintptr(unix.SIGCHLD), Pointer(s, &[4]uint64{ignore}), 0, 8)
	s.Do("close descriptors", unix.SYS_CLOSE_RANGE, 0, math.MaxInt32)
	s.Try(unix.SYS_PAUSE)
	s.pid, err = s.detach(0)
	return n, err
}

// writeHelper returns what to call once the helper has first answered.
func (n *Nursery) writeHelper(requests, answers, exits int) (finish func() error) {
	s := &n.helper
	spare, status := Pointer(s, new([128]byte)), new(int64)
	events := [2]unix.PollFd{{Fd: int32(requests), Events: unix.POLLIN}, {Fd: -1, Events: unix.POLLIN}}
	goTo := func() Ref { return s.add(jump, "", 0, nil) }

	s.dropHandlers()
	// Children would otherwise get the timer slack of whichever thread made the helper.
	const kernelsSlack = 50_000
	s.Try(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, kernelsSlack)
	unshare := s.Try(unix.SYS_UNSHARE, unix.CLONE_NEWPID)
	// On gVisor a signalfd hears only the process that made it.
	signalfd := s.Try(unix.SYS_SIGNALFD4, ^uintptr(0), Pointer(s, new(uint64(1<<(unix.SIGCHLD-1)))), 8, unix.SFD_CLOEXEC|unix.SFD_NONBLOCK)
	s.Try(unix.SYS_FCNTL, uintptr(exits), unix.F_SETFL, 0)
	answer := s.Try(unix.SYS_WRITE, uintptr(answers), spare, 1)
	idle := s.Try(unix.SYS_POLL, Pointer(s, &events), 2, ^uintptr(0))
	s.If(unix.SYS_READ, uintptr(requests), spare, 1)
	toClone := goTo()
	drain := s.Try(unix.SYS_READ, ^uintptr(0), spare, 128)
	reap := s.add(jumpOnNothing, "", unix.SYS_WAIT4, []uintptr{^uintptr(0), Pointer(s, status), unix.WNOHANG})
	report := new([2]unix.Iovec)
	s.Try(unix.SYS_WRITEV, uintptr(exits), Pointer(s, report), 2)
	again := goTo()
	n.clone = s.add(jumpOnZero, "", unix.SYS_CLONE, nil)
	toAnswer := goTo()

	report[0] = unix.Iovec{Base: (*byte)(unsafe.Pointer(&s.steps[reap].result)), Len: 8}
	report[1] = unix.Iovec{Base: (*byte)(unsafe.Pointer(status)), Len: 8}
	for from, to := range map[Ref]Ref{toClone: n.clone, reap: idle, again: reap, toAnswer: answer} {
		s.steps[from].jumpTo(s.steps[to:])
	}
	return func() error {
		_, unshared := s.Result(unshare)
		children, err := s.Result(signalfd)
		n.helpersEnds = append(n.helpersEnds, children)
		s.steps[drain].args[0] = uintptr(children)
		// A poll under way writes back what it read, so the next one gets another list.
		both := [2]unix.PollFd{{Fd: int32(requests), Events: unix.POLLIN}, {Fd: int32(children), Events: unix.POLLIN}}
		s.steps[idle].args[0] = Pointer(s, &both)
		return errors.Join(unshared, err)
	}
}

func (step *Step) jumpTo(steps []Step) {
	step.args[4], step.args[5] = uintptr(len(steps)), uintptr(unsafe.Pointer(&steps[0]))
}

// In has the script's child born in the nursery, which starts one at a time.
func (s *Script) In(n *Nursery) *Script {
	s.nursery = n
	return s
}

func (n *Nursery) start(flags uintptr, steps []Step) (pid int, err error) {
	clone := &n.helper.steps[n.clone]
	clone.args[0] = flags
	clone.jumpTo(steps)
	_, err = n.requests.Write([]byte{0})
	if err := errors.Join(err, n.awaitAnswer()); err != nil {
		return 0, err
	}
	return n.helper.Result(n.clone)
}

func (n *Nursery) awaitAnswer() error {
	_, err := n.answers.Read(make([]byte, 1))
	return err
}

func (n *Nursery) hearExits() {
	var report [16]byte
	for {
		if _, err := io.ReadFull(n.exits, report[:]); err != nil {
			return
		}
		if pid := int(binary.NativeEndian.Uint64(report[:])); pid > 0 {
			n.exitOf(pid) <- unix.WaitStatus(binary.NativeEndian.Uint32(report[8:]))
		}
	}
}

func (n *Nursery) exitOf(pid int) chan unix.WaitStatus {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.exited[pid] == nil {
		n.exited[pid] = make(chan unix.WaitStatus, 1)
	}
	return n.exited[pid]
}

func (n *Nursery) wait(pid int) unix.WaitStatus {
	status := <-n.exitOf(pid)
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.exited, pid)
	return status
}

// Close ends the namespace and every process in it.
func (n *Nursery) Close() {
	if n.init.pid > 0 {
		_ = unix.Kill(n.init.pid, unix.SIGKILL)
		n.init.Wait()
	}
	if n.helper.pid > 0 {
		_ = unix.Kill(n.helper.pid, unix.SIGKILL)
		AwaitExit(n.helper.pid)
		n.helper.Wait()
	}
	_, _, _ = n.requests.Close(), n.answers.Close(), n.exits.Close()
	for _, fd := range n.helpersEnds {
		_ = unix.Close(fd)
	}
	runtime.KeepAlive(n)
}

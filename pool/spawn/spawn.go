//go:build linux && amd64

// Package spawn starts a process that first runs a list of system calls.
//
// os/exec cannot join a user or mount namespace, nor mount, between fork and
// exec, and the usual way round is to start a second Go program that does. That
// costs more than the command itself under emulation. Here the child shares
// the caller's memory and runs no Go code: a few instructions walk the list
// and store each result where the caller reads it.
package spawn

import (
	"fmt"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Step is one system call. Its layout is known to spawn_amd64.s.
type Step struct {
	trap    uintptr
	args    [6]uintptr
	onError uintptr
	result  uintptr
}

const (
	exitOnError = iota
	continueOnError
	skipNextOnError
	// jumpOnZero goes on at args[5], for args[4] steps, when the call returns zero: in a clone, the child does.
	jumpOnZero
	// jumpOnNothing also does so on an error, and jump makes no call.
	jumpOnNothing
	jump
	notRun   = 1 << 62
	maxErrno = 4095
)

// Script is the list that a child runs. The zero value is empty. A child that
// reaches the end, or fails a step, exits.
type Script struct {
	steps []Step
	names []string
	// pinned keeps what the steps point to, on the heap, where it does not move.
	pinned    []any
	masks     [2]uint64
	pause     *pause
	session   *session
	joinGroup *Ref
	nursery   *Nursery
	pid       int
}

// Ref names a step of a script.
type Ref int

func (s *Script) add(onError uintptr, name string, trap uintptr, args []uintptr) Ref {
	step := Step{trap: trap, onError: onError, result: notRun}
	copy(step.args[:], args)
	if s.steps == nil {
		s.steps, s.names = make([]Step, 0, 96), make([]string, 0, 96)
	}
	s.steps, s.names = append(s.steps, step), append(s.names, name)
	return Ref(len(s.steps) - 1)
}

// Do adds a call that must succeed. Its name is for the error.
func (s *Script) Do(name string, trap uintptr, args ...uintptr) Ref {
	return s.add(exitOnError, name, trap, args)
}

// Try adds a call that may fail.
func (s *Script) Try(trap uintptr, args ...uintptr) Ref {
	return s.add(continueOnError, "", trap, args)
}

// If adds a call whose failure skips the next one.
func (s *Script) If(trap uintptr, args ...uintptr) Ref { return s.add(skipNextOnError, "", trap, args) }

// Pointer makes *v an argument. The child may write to it.
func Pointer[T any](s *Script, v *T) uintptr {
	s.pinned = append(s.pinned, v)
	return uintptr(unsafe.Pointer(v))
}

// Text makes a C string an argument. The caller has refused NUL bytes.
func (s *Script) Text(text string) uintptr {
	b := make([]byte, len(text)+1)
	copy(b, text)
	return Pointer(s, &b[0])
}

// Texts makes a null-terminated array of C strings an argument.
func (s *Script) Texts(texts []string) uintptr {
	pointers := make([]uintptr, len(texts)+1)
	for i, text := range texts {
		pointers[i] = s.Text(text)
	}
	return Pointer(s, &pointers[0])
}

// Here is AT_FDCWD as an argument.
const Here = ^uintptr(99)

// Mount adds mount(2).
func (s *Script) Mount(source, target, kind string, flags uintptr, options string) {
	s.Do("mount "+target, unix.SYS_MOUNT, s.Text(source), s.Text(target), s.Text(kind), flags, s.Text(options))
}

// Open adds open(2). With CLONE_FILES, the result is a descriptor of the caller's.
func (s *Script) Open(path string, flags uintptr) Ref {
	return s.Do("open "+path, unix.SYS_OPENAT, Here, s.Text(path), flags|unix.O_CLOEXEC)
}

// Pivot makes the mount at dir the root, and drops every mount outside it.
func (s *Script) Pivot(dir string) {
	here := s.Text(".")
	s.Do("enter "+dir, unix.SYS_CHDIR, s.Text(dir))
	s.Do("pivot_root", unix.SYS_PIVOT_ROOT, here, here)
	s.Do("drop the old root", unix.SYS_UMOUNT2, here, unix.MNT_DETACH)
}

// Become adds the calls that take on a user and its groups.
func (s *Script) Become(uid, gid int, groups []uint32) {
	var list uintptr
	if len(groups) > 0 {
		list = Pointer(s, &groups[0])
	}
	s.Do("setgroups", unix.SYS_SETGROUPS, uintptr(len(groups)), list)
	s.Do("setgid", unix.SYS_SETRESGID, uintptr(gid), uintptr(gid), uintptr(gid))
	s.Do("setuid", unix.SYS_SETRESUID, uintptr(uid), uintptr(uid), uintptr(uid))
}

// Limit sets a resource limit, soft and hard.
func (s *Script) Limit(resource int, value uint64) {
	s.Do("setrlimit", unix.SYS_PRLIMIT64, 0, uintptr(resource), Pointer(s, &unix.Rlimit{Cur: value, Max: value}))
}

// UnblockSignals goes last before an exec. The child starts with every signal
// blocked, since the caller's handlers must never run in it.
func (s *Script) UnblockSignals() {
	if s.nursery == nil { // A nursery's helper has done it for all its children.
		s.dropHandlers()
	}
	s.Do("unblock signals", unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK, Pointer(s, new(uint64)), 0, 8)
}

func (s *Script) dropHandlers() {
	byDefault := Pointer(s, new([4]uint64))
	for signal := uintptr(1); signal <= 64; signal++ {
		s.Try(unix.SYS_RT_SIGACTION, signal, byDefault, 0, 8)
	}
}

// Start runs the script in a child made with the given clone flags, and
// returns once the child has called exec or ended. On an error it was reaped.
func (s *Script) Start(flags uintptr) (pid int, err error) {
	if s.joinGroup != nil {
		err = s.whileFounding(func() error { return s.launch(flags) })
	} else {
		err = s.launch(flags)
	}
	if err != nil {
		return 0, err
	}
	for i, step := range s.steps {
		if _, err := decode(step.result); step.onError == exitOnError && step.result != notRun && err != nil {
			s.Wait()
			return 0, fmt.Errorf("%s: %w", s.names[i], err)
		}
	}
	return s.pid, nil
}

func (s *Script) launch(flags uintptr) (err error) {
	switch {
	case s.pause != nil:
		return s.pause.start(s, flags)
	case s.session != nil:
		return s.session.start(s, flags)
	default:
		s.pid, err = s.detach(flags | unix.CLONE_VFORK)
		return err
	}
}

// Wait reaps the child. Outside a nursery, it holds a thread meanwhile.
func (s *Script) Wait() unix.WaitStatus {
	if s.session != nil {
		<-s.session.reaped
	}
	return s.reap(s.pid)
}

func (s *Script) reap(pid int) unix.WaitStatus {
	if s.nursery != nil {
		return s.nursery.wait(pid)
	}
	return Reap(pid)
}

// Run is Start and Wait, for a script that does not exec.
func (s *Script) Run(flags uintptr) error {
	if _, err := s.Start(flags); err != nil {
		return err
	}
	if status := s.Wait(); status.Signaled() {
		return fmt.Errorf("helper process killed by %s", status.Signal())
	}
	return nil
}

// detach starts the child, which reads the script for as long as it runs.
func (s *Script) detach(flags uintptr) (pid int, err error) {
	defer runtime.KeepAlive(s)
	if flags |= unix.CLONE_VM | uintptr(unix.SIGCHLD); s.nursery != nil {
		pid, err = s.nursery.start(flags, s.steps)
	} else {
		s.masks[0] = ^uint64(0)
		pid, err = decode(cloneInSyscall(flags, &s.steps[0], uintptr(len(s.steps)), &s.masks))
	}
	if err != nil {
		return 0, fmt.Errorf("clone: %w", err)
	}
	return pid, nil
}

// Result is what a step returned. One that never returned gives ECANCELED.
func (s *Script) Result(ref Ref) (int, error) { return decode(s.steps[ref].result) }

func decode(result uintptr) (int, error) {
	switch {
	case result == notRun:
		return -1, unix.ECANCELED
	case result >= ^uintptr(maxErrno-1):
		return -1, syscall.Errno(-result)
	default:
		return int(result), nil
	}
}

// cloneInSyscall tells the scheduler of the wait, which lasts until the
// child's exec, so that it holds up one thread and not the collector.
//
//go:nosplit
//go:norace
func cloneInSyscall(flags uintptr, steps *Step, count uintptr, masks *[2]uint64) uintptr {
	entersyscall()
	result := clone(flags, steps, count, masks)
	exitsyscall()
	return result
}

// Not noescape: the child reads through these pointers, so they must be on the heap.
func clone(flags uintptr, steps *Step, count uintptr, masks *[2]uint64) uintptr

//go:linkname entersyscall runtime.entersyscall
func entersyscall()

//go:linkname exitsyscall runtime.exitsyscall
func exitsyscall()

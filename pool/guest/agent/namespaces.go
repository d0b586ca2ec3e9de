package agent

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// replaceScope makes the user and UTS namespaces. Keyrings belong to the first.
func (c *cell) replaceScope(hostname string) error {
	var s spawn.Script
	user, uts := s.Open("/proc/self/ns/user", unix.O_RDONLY), s.Open("/proc/self/ns/uts", unix.O_RDONLY)
	pid, err := s.Start(unix.CLONE_FILES | unix.CLONE_NEWUSER | unix.CLONE_NEWUTS)
	if err != nil {
		return err
	}
	// Only the parent's namespace may write the maps, and a zombie still has them.
	mapping := "0 " + strconv.Itoa(wire.CellIDBase) + " " + strconv.Itoa(wire.CellIDs)
	dir := "/proc/" + strconv.Itoa(pid)
	err = errors.Join(writeControl(dir+"/uid_map", mapping), writeControl(dir+"/gid_map", mapping))
	spawn.Reap(pid)
	next := &scope{env: c.config.Env}
	next.userNS, _ = s.Result(user)
	next.utsNS, _ = s.Result(uts)
	if old := c.scope; old != nil {
		next.inheritedKeys = len(keyOwners().seen) > 0
		closeAll(old.userNS, old.utsNS)
	}
	c.scope = next
	return errors.Join(err, c.rename(hostname))
}

func (c *cell) rename(hostname string) error {
	c.hostname = hostname
	err := visit(c.scope.utsNS, "uts", func() error { return unix.Sethostname([]byte(hostname)) })
	return errors.Join(err, writeHostFiles(hostname))
}

// replaceNetwork makes the network and IPC namespaces.
func (c *cell) replaceNetwork() error {
	var s spawn.Script
	s.Do("join the user namespace", unix.SYS_SETNS, uintptr(c.scope.userNS), unix.CLONE_NEWUSER)
	s.Do("make namespaces", unix.SYS_UNSHARE, unix.CLONE_NEWNET|unix.CLONE_NEWIPC)
	net, ipc := s.Open("/proc/self/ns/net", unix.O_RDONLY), s.Open("/proc/self/ns/ipc", unix.O_RDONLY)
	if err := s.Run(unix.CLONE_FILES); err != nil {
		return err
	}
	if c.network != nil {
		c.network.close()
	}
	c.network = &network{}
	c.network.netNS, _ = s.Result(net)
	c.network.ipcNS, _ = s.Result(ipc)
	return visit(c.network.netNS, "net", c.openRelays)
}

// visit runs work on this thread inside another namespace.
func visit(ns int, kind string, work func() error) error {
	runtime.LockOSThread()
	home, err := unix.Open("/proc/thread-self/ns/"+kind, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		defer closeAll(home)
		err = unix.Setns(ns, 0)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("join the %s namespace: %w", kind, err)
	}
	err = work()
	if err := unix.Setns(home, 0); err != nil {
		return err // Still locked, so the thread ends with this goroutine.
	}
	runtime.UnlockOSThread()
	return err
}

// nursery is a thread whose children are born in one PID namespace. A thread
// is used because gVisor cannot join such a namespace afterwards.
type nursery struct {
	jobs    chan func() error
	results chan error
	// joined are the scope and network whose namespaces the thread is in.
	scope   *scope
	network *network
	// init is the namespace's first process: it only lets orphans be reaped.
	init       int
	initScript spawn.Script
}

func newNursery() (*nursery, error) {
	n := &nursery{jobs: make(chan func() error), results: make(chan error)}
	go func() {
		runtime.LockOSThread() // For good: the thread ends with the goroutine.
		for job := range n.jobs {
			n.results <- job()
		}
	}()
	err := n.do(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWPID); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		s := &n.initScript
		const ignore = 1 // SIG_IGN, with which the kernel reaps children itself.
		s.Do("ignore children", unix.SYS_RT_SIGACTION, uintptr(unix.SIGCHLD), spawn.Pointer(s, &[4]uint64{ignore}), 0, 8)
		s.Try(unix.SYS_PAUSE)
		n.init, err = s.Detach(unix.CLONE_FILES)
		return err
	})
	if err != nil {
		close(n.jobs)
		return nil, err
	}
	return n, nil
}

func (n *nursery) do(job func() error) error {
	n.jobs <- job
	return <-n.results
}

// close ends the namespace, and with it every process in it.
func (n *nursery) close() {
	_ = unix.Kill(n.init, unix.SIGKILL)
	spawn.AwaitExit(n.init)
	spawn.Reap(n.init)
	close(n.jobs)
	runtime.KeepAlive(n)
}

// inside runs work on a thread that is in the cell's network, IPC and UTS
// namespaces, and whose children are in its PID namespace. The caller holds mu.
func (c *cell) inside(work func() error) error {
	n := c.root.nursery
	return n.do(func() error {
		if n.scope != c.scope || n.network != c.network {
			for _, ns := range []int{c.scope.utsNS, c.network.netNS, c.network.ipcNS} {
				if err := unix.Setns(ns, 0); err != nil {
					return os.NewSyscallError("setns", err)
				}
			}
			n.scope, n.network = c.scope, c.network
		}
		return work()
	})
}

// enter adds the steps that take a child of inside the rest of the way in.
func (c *cell) enter(s *spawn.Script, as account) {
	s.Do("join the mount namespace", unix.SYS_SETNS, uintptr(c.root.mountNS), unix.CLONE_NEWNS)
	s.Do("join the user namespace", unix.SYS_SETNS, uintptr(c.scope.userNS), unix.CLONE_NEWUSER)
	s.Become(as.uid, as.gid, as.groups)
}

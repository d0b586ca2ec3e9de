package agent

import (
	"errors"
	"fmt"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// replaceScope makes the user and UTS namespaces. Keyrings belong to the first.
func (c *cell) replaceScope(hostname string) error {
	next := &scope{env: c.config.Env, userNS: -1, utsNS: -1}
	// gVisor cannot join a user namespace. There each command gets one of its own,
	// with the same IDs, and so cannot change the cell's mounts or name.
	flags, shared := uintptr(unix.CLONE_NEWUTS), !c.host.isGVisor()
	if shared {
		flags |= unix.CLONE_NEWUSER
	}
	// The child waits, since the files of one that has ended belong to the host's root.
	var s spawn.Script
	s.Pause(func(pid int) (err error) {
		namespaces := "/proc/" + strconv.Itoa(pid) + "/ns/"
		if next.utsNS, err = unix.Open(namespaces+"uts", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil || !shared {
			return err
		}
		next.userNS, err = unix.Open(namespaces+"user", unix.O_RDONLY|unix.O_CLOEXEC, 0)
		return errors.Join(err, mapIDs(pid))
	})
	if err := s.Run(flags); err != nil {
		closeAll(next.userNS, next.utsNS)
		return fmt.Errorf("make the cell's user namespace: %w", err)
	}
	if old := c.scope; old != nil {
		next.inheritedKeys = len(keyOwners().seen) > 0
		closeAll(old.userNS, old.utsNS)
	}
	c.scope = next
	return c.rename(hostname)
}

// mapIDs gives a child's new user namespace the cell's IDs, which only its parent may.
func mapIDs(pid int) error {
	mapping := "0 " + strconv.Itoa(wire.CellIDBase) + " " + strconv.Itoa(wire.CellIDs) + "\n"
	dir := "/proc/" + strconv.Itoa(pid)
	return errors.Join(writeControl(dir+"/uid_map", mapping), writeControl(dir+"/gid_map", mapping))
}

// joinUsers makes the namespaces that a script creates next the cell's own to administer.
func (c *cell) joinUsers(s *spawn.Script) {
	if c.scope.userNS >= 0 {
		s.Do("join the user namespace", unix.SYS_SETNS, uintptr(c.scope.userNS), unix.CLONE_NEWUSER)
	}
}

func (c *cell) rename(hostname string) error {
	c.hostname = hostname
	err := visit(c.scope.utsNS, "uts", func() error { return unix.Sethostname([]byte(hostname)) })
	return errors.Join(err, writeHostFiles(hostname))
}

// replaceNetwork makes the network and IPC namespaces.
func (c *cell) replaceNetwork() error {
	var s spawn.Script
	c.joinUsers(&s)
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

// inside starts a script whose child is born in the cell's PID namespace, and
// joins its network, IPC and UTS namespaces. The caller holds mu until it has started.
func (c *cell) inside() *spawn.Script {
	s := new(spawn.Script).In(c.root.nursery)
	for _, ns := range []int{c.scope.utsNS, c.network.netNS, c.network.ipcNS} {
		s.Do("join a namespace", unix.SYS_SETNS, uintptr(ns), 0)
	}
	return s
}

// enter adds the steps that take a script from inside the rest of the way in.
func (c *cell) enter(s *spawn.Script, as account) {
	s.Do("join the mount namespace", unix.SYS_SETNS, uintptr(c.root.mountNS), unix.CLONE_NEWNS)
	if c.joinUsers(s); c.scope.userNS < 0 {
		s.Do("make a user namespace", unix.SYS_UNSHARE, unix.CLONE_NEWUSER)
		s.Pause(mapIDs)
		// gVisor consults its pids controller on only some forks. RLIMIT_NPROC is exact, but either of these lifts it.
		for _, capability := range []uintptr{unix.CAP_SYS_ADMIN, unix.CAP_SYS_RESOURCE} {
			s.Do("drop a capability", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
		}
	}
	s.Become(as.uid, as.gid, as.groups)
}

package agent

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// sandbox is the platform under an OCI runtime, which has mounted the image
// and the scratch space, and passes the channel as descriptor 3. The clock,
// the entropy and the memory cap are the host's.
type sandbox struct {
	gvisor bool
	memory int64
	hidden *hiding
	// cgroupProcs is gVisor's own pids controller, which slows a command that has shed its rlimit.
	cgroupProcs int
}

const (
	sandboxChannel = 3
	// oomChannel is passed only on gVisor.
	oomChannel   = 4
	gvisorCgroup = "/run/cgroup"
)

func startSandbox(runtime string) (platform, error) {
	unix.Umask(0o022)
	unix.CloseOnExec(sandboxChannel)
	s := &sandbox{gvisor: runtime == "gvisor"}
	calmMonitor()
	var err error
	if s.memory, err = strconv.ParseInt(os.Getenv(wire.MemoryVariable), 10, 64); err != nil {
		return nil, fmt.Errorf("read the memory cap: %w", err)
	}
	if s.gvisor {
		unix.CloseOnExec(oomChannel)
		go killOnDemand(pollable(oomChannel), s.memory)
	} else if s.hidden, err = planHiding(); err != nil {
		return nil, err
	}
	// Set explicitly, or Go would keep a raised limit to itself.
	var files unix.Rlimit
	err = errors.Join(unix.Getrlimit(unix.RLIMIT_NOFILE, &files), unix.Setrlimit(unix.RLIMIT_NOFILE, &files))
	return s, errors.Join(err, unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}

// serve outlasts a service, since the runtime holds the other end of the channel too.
func (*sandbox) serve(handle func(*wire.Session)) error {
	line := wire.NewLine(lasting{pollable(sandboxChannel)})
	for {
		session, err := line.Accept()
		if err != nil {
			return err
		}
		handle(session)
	}
}

func (*sandbox) renew([]byte, int64) error { return nil }
func (*sandbox) oomKills() int             { return 0 }

func (s *sandbox) isGVisor() bool   { return s.gvisor }
func (s *sandbox) hiding() *hiding  { return s.hidden }
func (s *sandbox) memoryCap() int64 { return s.memory }

func (s *sandbox) limitProcesses(n int) error {
	if !s.gvisor {
		return nil
	}
	if err := errors.Join(os.Mkdir(gvisorCgroup, 0o755), spawn.Mount("cgroup", gvisorCgroup, "cgroup", 0, "pids")); err != nil {
		return err
	}
	err := errors.Join(os.Mkdir(gvisorCgroup+"/cell", 0o755), writeControl(gvisorCgroup+"/cell/pids.max", strconv.Itoa(n)))
	if err == nil {
		s.cgroupProcs, err = unix.Open(gvisorCgroup+"/cell/cgroup.procs", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	}
	return err
}

func (s *sandbox) admit(script *spawn.Script) {
	if s.gvisor {
		script.Do("join the cgroup", unix.SYS_WRITE, uintptr(s.cgroupProcs), script.Text("0"), 1)
		return
	}
	// At the memory cap, the host kills a command and not the agent. Descriptor 2 is about to be replaced.
	script.Try(unix.SYS_CLOSE, 2)
	script.Open("/proc/self/oom_score_adj", unix.O_WRONLY)
	script.Do("volunteer for the OOM killer", unix.SYS_WRITE, 2, script.Text("1000"), 4)
}

func (s *sandbox) mountScratch() (string, error) {
	if s.gvisor {
		return "", nil
	}
	return ",userxattr,volatile", nil
}

// unmountScratch deletes the layers; the host then discards their blocks.
func (*sandbox) unmountScratch(release func()) error {
	release()
	return errors.Join(os.RemoveAll(upperDir), os.RemoveAll(workDir))
}

func (*sandbox) ownsPageCache() bool { return false }

func (*sandbox) dropCaches() error { return errors.New("the page cache is the host's") }

package oci

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// machine is one sandbox, and the runtime that stays to reap it.
type machine struct {
	*process.Output
	runtime    Runtime
	dir        string
	group      *cgroup.Group
	supervisor *process.Child
	// sandbox is the container's init, or gVisor's kernel.
	sandbox *os.Process
	pid     int
	channel *os.File
	// oom and its channel to the agent are set on gVisor, unless the sandbox is older than they are.
	oom        *oomKiller
	oomChannel *os.File
	// Folders of the bundle's mount namespace, which the service is not in.
	bundle, lower, scratch *os.File

	mu      sync.Mutex
	dialled io.Closer
}

// Each agent is root in its container and, on the host, a user of its own from this range.
const (
	firstAgentID = wire.CellIDBase + 2<<24
	agentIDs     = 1 << 24
	// ownThreads is room under the host's process cap for the runtime and the agent.
	ownThreads = 128
)

func (i *image) Restore(ctx context.Context, dir string) (driver.Machine, error) {
	m := &machine{runtime: i.driver.runtime, dir: dir}
	var err error
	if m.Output, err = process.NewOutput(); err != nil {
		return nil, err
	}
	if err = m.start(i); err == nil {
		err = m.findSandbox(ctx)
	}
	if err == nil && m.runtime == GVisor {
		err = m.startOOMKiller(ctx, i.spec.Caps.Memory)
	}
	if err != nil {
		return nil, errors.Join(err, m.Destroy(context.WithoutCancel(ctx)))
	}
	return m, nil
}

func (m *machine) start(i *image) (err error) {
	defer func() { _ = m.Writer.Close() }()
	disk := m.ScratchFile()
	if err := sparse.CopyFile(disk, i.spec.Scratch); err != nil {
		return err
	}
	scratch, err := attach(disk, os.O_RDWR)
	if err != nil {
		return err
	}
	defer func() { _ = scratch.Close() }()
	var agents *os.File
	if m.channel, agents, err = socketPair(); err != nil {
		return err
	}
	defer func() { _ = agents.Close() }()
	output, err := m.Reader()
	if err != nil {
		return err
	}
	defer func() { _ = output.Close() }()
	// These become the runtime's descriptors from 3 on.
	files := []*os.File{agents, m.channel, output}

	caps := i.spec.Caps
	limits := cgroup.Limits{CPUs: caps.CPUs, Memory: caps.Memory, Processes: caps.Processes + ownThreads}
	agentID := firstAgentID + rand.IntN(agentIDs) //nolint:gosec // Need not be secret, nor even unique.
	flags, passChannels := []string{"--rootless=true"}, []string{"--preserve-fds=1"}
	if m.runtime == GVisor {
		// gVisor counts the cell's processes itself, and needs several of the host's for each.
		limits.Processes *= 4
		flags = []string{"--ignore-cgroups", "--network=none", "--overlay2=none", "--file-access-mounts=exclusive", "--directfs=false"}
		var agentsOOM *os.File
		if m.oomChannel, agentsOOM, err = socketPair(); err != nil {
			return err
		}
		defer func() { _ = agentsOOM.Close() }()
		files, passChannels = append(files, agentsOOM, m.oomChannel), []string{"--pass-fd=3:3", "--pass-fd=6:4"}
	}
	if m.group, err = cgroup.Create(m.dir, limits); err != nil {
		return err
	}
	program, err := filepath.EvalSymlinks(i.driver.binary)
	if err != nil {
		return err
	}
	// runsc gives its standard files to the sandbox's user, so none may be the host's /dev/null.
	input, unused, err := os.Pipe()
	if err != nil {
		return err
	}
	_ = unused.Close()
	defer func() { _ = input.Close() }()
	run := []string{"--root=" + bundleDir + "/state", "run", "--bundle=" + bundleDir, "--pid-file=" + bundleDir + "/" + pidFile}
	//nolint:noctx // It outlives the call.
	cmd := exec.Command(program, slices.Concat(flags, run, passChannels, []string{filepath.Base(m.dir)})...)
	cmd.Env, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = []string{}, m.Writer, m.Writer, files
	cmd.Stdin, cmd.SysProcAttr = input, &syscall.SysProcAttr{Setsid: true}
	if err := m.group.Start(cmd, func() error { return m.mountBundle(i, program, scratch, agentID) }); err != nil {
		return err
	}
	m.supervisor = process.Watch(cmd.Process.Pid)
	return errors.Join(cmd.Process.Release(), m.supervisor.Record(m.dir))
}

func socketPair() (ours, theirs *os.File, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	return os.NewFile(uintptr(ends[0]), "channel"), os.NewFile(uintptr(ends[1]), "channel"), nil
}

func (m *machine) findSandbox(ctx context.Context) error {
	path := fmt.Sprintf("/proc/self/fd/%d/%s", m.bundle.Fd(), pidFile)
	for {
		text, _ := os.ReadFile(path)
		if pid, err := strconv.Atoi(string(text)); err == nil {
			m.pid = pid
			m.sandbox, err = os.FindProcess(pid)
			return err
		}
		select {
		case <-m.supervisor.Exited():
			return fmt.Errorf("the %s sandbox did not start: %s", m.runtime, m.LastWords())
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(time.Millisecond):
		}
	}
}

func (m *machine) PID() int                { return m.pid }
func (m *machine) Exited() <-chan struct{} { return m.supervisor.Exited() }

func (m *machine) OOMKills() (int, error) {
	kills, err := m.group.OOMKills()
	if m.oom != nil {
		kills += m.oom.count()
	}
	return kills, err
}

// An idle sandbox uses no CPU.
func (*machine) Park(context.Context) error { return nil }
func (*machine) Wake(context.Context) error { return nil }

func (m *machine) Save(ctx context.Context, _ string) error { return m.kill(ctx) }

// Dial gives another descriptor of the one socket, on which a new session greets in-band.
func (m *machine) Dial(context.Context) (io.ReadWriteCloser, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dialled != nil {
		_ = m.dialled.Close()
	}
	conn, err := net.FileConn(m.channel)
	if err != nil {
		return nil, err
	}
	m.dialled = conn
	return conn, nil
}

// WipeScratch punches out of the disk's file every block that the agent's deleting freed.
func (m *machine) WipeScratch(context.Context) error {
	const fitrim = 0xc0185879
	everything := [3]uint64{0, math.MaxUint64, 0}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, m.scratch.Fd(), fitrim, uintptr(unsafe.Pointer(&everything))); errno != 0 {
		return fmt.Errorf("trim the scratch disk: %w", errno)
	}
	return nil
}

func (m *machine) Inspect(context.Context) (driver.Facts, error) {
	if m.oom != nil {
		m.oom.lending.Lock()
		defer m.oom.lending.Unlock()
	}
	limits, err := m.group.Limits()
	if err != nil {
		return driver.Facts{}, err
	}
	if held, err := m.group.Holds(m.PID()); !held {
		return driver.Facts{}, errors.Join(errors.New("the sandbox is outside its cgroup"), err)
	}
	root, rootErr := inspectLoop(m.lower)
	scratch, scratchErr := inspectLoop(m.scratch)
	devices, netErr := os.ReadFile(fmt.Sprintf("/proc/%d/net/dev", m.PID()))
	facts := driver.Facts{
		Caps: driver.Caps{CPUs: limits.CPUs, Memory: limits.Memory, Disk: scratch.size}, CapsSource: "its cgroup and loop devices",
		Root: root.backing, RootReadOnly: root.readOnly, Scratch: scratch.backing,
	}
	if m.runtime == Container {
		facts.Caps.Processes = limits.Processes - ownThreads
	}
	for line := range strings.Lines(string(devices)) {
		if name, _, ok := strings.Cut(strings.TrimSpace(line), ":"); ok && name != "lo" {
			facts.NetworkDevices = append(facts.NetworkDevices, name)
		}
	}
	return facts, errors.Join(rootErr, scratchErr, netErr)
}

// kill ends the sandbox, and lets the runtime reap it.
func (m *machine) kill(ctx context.Context) error {
	if m.supervisor == nil {
		return nil
	}
	if m.sandbox != nil {
		_ = m.sandbox.Kill()
		if m.oom != nil {
			m.oom.stop()
		}
		select {
		case <-m.supervisor.Exited():
		case <-ctx.Done():
		}
	}
	return m.supervisor.Kill(ctx)
}

func (m *machine) Destroy(ctx context.Context) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	err := m.kill(ctx)
	if m.group != nil {
		err = errors.Join(err, m.group.Remove(ctx))
	}
	if m.dialled != nil {
		_ = m.dialled.Close()
	}
	m.closeFiles()
	return errors.Join(err, m.Close(), os.RemoveAll(m.dir))
}

func (m *machine) Yield(yield bool) error { return m.group.Yield(yield) }

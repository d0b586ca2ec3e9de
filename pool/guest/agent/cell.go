package agent

import (
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// cell is where leased code runs. Its namespaces are held by descriptor, so
// each outlives the processes in it, until its rung replaces it.
type cell struct {
	host    platform
	session atomic.Pointer[wire.Session]
	tails   atomic.Int64
	oom     wire.OOMBlame

	// mu guards the rest. It is not held while a command runs or a transfer waits.
	mu     sync.Mutex
	config wire.Cell
	// account is config.User, as the pristine image defines it.
	account  account
	hostname string
	// control is never read: the host looks for it in memory.
	control []byte
	leased  bool

	scope     *scope
	network   *network
	root      *root
	processes map[int]*process
	lastExec  int
	// ended holds the labelled commands that have, oldest first.
	ended []*process
	// stopped is closed and replaced by each stop.
	stopped chan struct{}
	// busy holds the transfers and connections that a stop ends and waits for.
	busy    map[io.Closer]struct{}
	working sync.WaitGroup
	// baseline is what a survey takes as the template's own.
	baseline map[string]bool
}

// scope is what the env rung replaces.
type scope struct {
	userNS, utsNS int
	env           []string
	// marker is never read: the host looks for it in memory.
	marker []byte
	// inheritedKeys is set when the last scope left keys, which the kernel collects a little later.
	inheritedKeys bool
}

func newCell(host platform) *cell {
	return &cell{host: host, processes: map[int]*process{}, busy: map[io.Closer]struct{}{}, stopped: make(chan struct{})}
}

var errNoCell = errors.New("the cell is not built")

func (c *cell) prepare(request *wire.Prepare) error {
	if err := c.host.renew(request.Entropy, request.Now); err != nil {
		return err
	}
	c.control = request.Control
	if c.scope != nil {
		return errors.Join(writeBootID(request.BootID), c.rename(request.Hostname))
	}
	c.config = request.Cell
	if err := c.host.limitProcesses(c.config.Processes); err != nil {
		return err
	}
	if err := errors.Join(makeSkeleton(), makeDevices(), writeBootID(request.BootID)); err != nil {
		return err
	}
	if err := c.replaceScope(request.Hostname); err != nil {
		return err
	}
	if err := c.replaceNetwork(); err != nil {
		return err
	}
	return c.mountRoot()
}

func (c *cell) begin(request *wire.Begin) error {
	if c.root == nil {
		return errNoCell
	}
	c.leased = true
	c.scope.env, c.scope.marker = wire.MergeEnv(c.scope.env, request.Env), request.Marker
	return c.host.renew(nil, request.Now)
}

func (c *cell) rung(request *wire.Rung) error {
	if c.scope == nil {
		return errNoCell
	}
	switch request.Step {
	case wire.StepEnv:
		return c.replaceScope(request.Hostname)
	case wire.StepSockets:
		return c.replaceNetwork()
	case wire.StepUnmount:
		return c.unmountRoot()
	case wire.StepMount:
		return c.mountRoot()
	case wire.StepPageCache:
		return c.host.dropCaches()
	default:
		return fmt.Errorf("unknown rung step %d", request.Step)
	}
}

// track has a stop close work and wait for done. The caller holds mu; done takes it.
func (c *cell) track(work io.Closer) (done func()) {
	c.busy[work] = struct{}{}
	c.working.Add(1)
	return func() {
		c.working.Done() // Before the lock, which a stop holds while it waits.
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.busy, work)
	}
}

func (c *cell) stop(request *wire.Stop) error {
	if c.root == nil {
		return errNoCell
	}
	for _, p := range c.processes {
		p.blame(wire.Stopped)
	}
	c.forgetCommands()
	c.network.closeExtraListeners()
	for work := range c.busy {
		_ = work.Close()
	}
	if err := await("the cell's processes to end", c.killAll); err != nil {
		return err
	}
	c.working.Wait()
	if !request.Baseline {
		return nil
	}
	if c.leased {
		return errors.New("a cell that was leased cannot be a baseline")
	}
	return c.takeBaseline()
}

// killAll reports whether there was nothing left to kill. Sent from inside
// the PID namespace, one kill reaches all of it, however fast it forks.
func (c *cell) killAll() (bool, error) {
	s := new(spawn.Script).In(c.root.nursery)
	kill := s.Try(unix.SYS_KILL, ^uintptr(0), uintptr(unix.SIGKILL))
	if err := s.Run(0); err != nil {
		return false, err
	}
	_, err := s.Result(kill)
	return errors.Is(err, unix.ESRCH), nil
}

// await polls for something that the kernel is finishing and gives no event for.
func await(what string, done func() (bool, error)) error {
	const patience = 20 * time.Second
	deadline := time.Now().Add(patience)
	for pause := 100 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		if ok, err := done(); ok || err != nil {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %s for %s", patience, what)
		}
		time.Sleep(pause)
	}
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

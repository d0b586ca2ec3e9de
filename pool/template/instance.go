package template

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Instance is one incarnation: one machine, from its restore to its destruction.
type Instance struct {
	ID       string
	Template *Template
	Machine  driver.Machine
	Guest    *guest.Conn
	// Dir holds the machine's files, and goes with it.
	Dir string
	// Control is in this guest's memory, and in no other's, for as long as it runs.
	Control []byte

	mu       sync.Mutex
	hostname string
	marker   []byte
}

// Start restores an instance and gives it its own entropy, identity and clock.
func (t *Template) Start(ctx context.Context) (*Instance, error) {
	t = t.Latest()
	return t.launch(ctx, func(dir string) (driver.Machine, error) { return t.snapshot.Restore(ctx, dir) })
}

// Boot starts an instance cold, as a service without snapshots would.
func (t *Template) Boot(ctx context.Context) (*Instance, error) {
	return t.launch(ctx, func(dir string) (driver.Machine, error) { return t.Config.Driver.Boot(ctx, t.spec, dir) })
}

func (t *Template) launch(ctx context.Context, start func(dir string) (driver.Machine, error)) (*Instance, error) {
	i := &Instance{ID: "vm-" + randomHex(8), Template: t, Control: []byte(randomHex(16)), hostname: newHostname()}
	i.Dir = filepath.Join(t.Config.RunDir, i.ID)
	if err := os.Mkdir(i.Dir, 0o700); err != nil {
		return nil, err
	}
	var err error
	if i.Machine, err = start(i.Dir); err != nil {
		return nil, errors.Join(err, os.RemoveAll(i.Dir))
	}
	if err := i.prepare(ctx); err != nil {
		if talker, ok := i.Machine.(driver.Talker); ok && talker.LastWords() != "" {
			err = fmt.Errorf("%w; it last said: %s", err, wire.Printable(talker.LastWords()))
		}
		return nil, errors.Join(err, i.Destroy(context.WithoutCancel(ctx)))
	}
	return i, nil
}

func (i *Instance) connect(ctx context.Context, options guest.Options) error {
	channel, err := i.Machine.Dial(ctx)
	if err != nil {
		return fmt.Errorf("reach the agent: %w", err)
	}
	if counter, ok := i.Machine.(driver.OOMCounter); ok {
		options.OOMKills = counter.OOMKills
	}
	i.Guest, err = guest.Connect(ctx, channel, options)
	return err
}

func (i *Instance) prepare(ctx context.Context) error {
	// The guest is still waking, so the handle costs no time.
	if err := i.writeHandle(); err != nil {
		return err
	}
	if err := i.connect(ctx, guest.Options{}); err != nil {
		return err
	}
	id := randomHex(16)
	err := i.Guest.Prepare(ctx, wire.Prepare{
		Cell: i.Template.Cell, Hostname: i.hostname, Control: i.Control,
		BootID: id[:8] + "-" + id[8:12] + "-" + id[12:16] + "-" + id[16:20] + "-" + id[20:],
	})
	if err != nil {
		return fmt.Errorf("prepare the guest: %w", err)
	}
	return nil
}

// Warm runs the template's warmup in an instance that no lease has had, then
// stops all that it started. Without one, a guest that has its own kernel runs
// a command that does nothing: the first pays for faulting in, translating or
// setting up the path that all take.
func (i *Instance) Warm(ctx context.Context) error {
	commands := i.Template.Config.Warmup
	if len(commands) == 0 {
		if i.Template.Driver.Boundary == driver.BoundarySharedKernel {
			return nil
		}
		return i.rehearse(ctx)
	}
	for _, command := range commands {
		if err := i.runShell(ctx, wire.Exec{}, command, nil); err != nil {
			return fmt.Errorf("warmup: %w", err)
		}
	}
	return i.Guest.Baseline(ctx)
}

// rehearse runs a command that does nothing. An image may have no shell, which costs only speed.
func (i *Instance) rehearse(ctx context.Context) error {
	_, err := i.Guest.Run(ctx, wire.Exec{Argv: []string{"sh", "-c", "echo"}}, &tail{}, &tail{})
	return err
}

// Begin wakes the instance for a lease with these variables, and leaves a new Marker in its memory.
func (i *Instance) Begin(ctx context.Context, env []string) error {
	marker := []byte(randomHex(16))
	i.mu.Lock()
	i.marker = marker
	i.mu.Unlock()
	if err := i.Machine.Wake(ctx); err != nil {
		return err
	}
	return i.Guest.Begin(ctx, env, marker)
}

// Marker is what the last Begin left in guest memory, or nil.
func (i *Instance) Marker() []byte {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.marker
}

// Hostname is the name that the guest was last given.
func (i *Instance) Hostname() string {
	i.mu.Lock()
	defer i.mu.Unlock()
	return i.hostname
}

// flushBytes overwrites every receive buffer that a guest's channel keeps for good.
const flushBytes = 12 << 20

// Discard carries out one in-place rung, on a cell whose processes were
// stopped. A namespace is owned by one that a higher rung makes, so the order
// is env, sockets, filesystem, and then page-cache, which takes what they freed.
func (i *Instance) Discard(ctx context.Context, rung driver.Level) error {
	switch rung {
	case driver.LevelEnv:
		hostname := newHostname()
		i.mu.Lock()
		i.hostname = hostname
		i.mu.Unlock()
		return i.Guest.Rung(ctx, wire.Rung{Step: wire.StepEnv, Hostname: hostname})
	case driver.LevelSockets:
		return i.Guest.Rung(ctx, wire.Rung{Step: wire.StepSockets})
	case driver.LevelFilesystem:
		if err := i.Guest.Rung(ctx, wire.Rung{Step: wire.StepUnmount}); err != nil {
			return err
		}
		if err := i.Machine.WipeScratch(ctx); err != nil {
			return err
		}
		return i.Guest.Rung(ctx, wire.Rung{Step: wire.StepMount})
	case driver.LevelPageCache:
		if err := i.Guest.Echo(ctx, flushBytes, 0); err != nil {
			return err
		}
		return i.Guest.Rung(ctx, wire.Rung{Step: wire.StepPageCache})
	default:
		return fmt.Errorf("%s is not a rung that is done in place", rung)
	}
}

// askHang is how long a VMM may take to answer a question.
const askHang = 30 * time.Second

// LostWrites reports whether the host has failed a write or read of the scratch
// disk, so that the guest's files may not hold what was written to them. Once
// true it stays so. An error means that nobody can tell.
func (i *Instance) LostWrites(ctx context.Context) (bool, error) {
	// A question that is cut short costs the connection to the VMM.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), askHang)
	defer cancel()
	refused, machineErr := i.Machine.LostWrites(ctx)
	dropped, fileErr := sparse.Lost(i.Machine.ScratchFile())
	if refused || dropped {
		return true, nil
	}
	return false, errors.Join(machineErr, fileErr)
}

// DiskUsed is how many bytes of the host's disk the scratch disk holds now.
func (i *Instance) DiskUsed() (int64, error) {
	var stat unix.Stat_t
	if err := unix.Stat(i.Machine.ScratchFile(), &stat); err != nil {
		return 0, fmt.Errorf("measure the scratch disk: %w", err)
	}
	return stat.Blocks * 512, nil
}

// Alive asks the host, not the guest, whether the instance could serve a lease.
func (i *Instance) Alive() bool {
	select {
	case <-i.Machine.Exited():
		return false
	case <-i.Guest.Done():
		return false
	default:
		return process.Running(i.Machine.PID())
	}
}

// Destroy kills the machine and removes its files. It may be repeated.
func (i *Instance) Destroy(ctx context.Context) error {
	if i.Guest != nil {
		_ = i.Guest.Close()
	}
	return i.Machine.Destroy(ctx)
}

// Hostnames have one length, so that the guest can rewrite them in place.
func newHostname() string { return "wp-" + randomHex(6) }

func randomHex(bytes int) string {
	b := make([]byte, bytes)
	_, _ = rand.Read(b)
	return hex.EncodeToString(b)
}

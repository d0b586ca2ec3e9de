package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/pool/driver/sparse"
)

const (
	channelSocket = "channel.sock"
	monitorSocket = "monitor.sock"
)

// machine is one QEMU.
type machine struct {
	*process.Child
	*process.Output
	dir          string
	emptyScratch string
	monitor      *monitor

	// mu guards the rest, and orders parking and waking.
	mu      sync.Mutex
	parked  bool
	channel *net.UnixConn
	dialled bool
}

// launch is what a boot and a restore do differently.
type launch struct {
	jail      jail
	scratch   string
	ram       *os.File
	share     string
	arguments []string
}

func (d *Driver) start(ctx context.Context, spec driver.Spec, dir string, l launch) (_ *machine, err error) {
	m := &machine{dir: dir, emptyScratch: spec.Scratch}
	if m.Output, err = process.NewOutput(); err != nil {
		return nil, err
	}
	defer func() {
		if _ = m.Writer.Close(); err != nil {
			err = errors.Join(err, m.Destroy(context.WithoutCancel(ctx)))
		}
	}()
	if err := sparse.CopyFile(m.ScratchFile(), l.scratch); err != nil {
		return nil, err
	}
	j := &l.jail
	j.dir, j.kvm, j.output, j.readOnly[jailedRoot] = dir, !d.emulated, m.Writer, spec.Root
	argv := slices.Concat([]string{d.binary}, process.NameArguments(dir), d.machineArguments(spec.Caps))
	argv = append(argv, "-mon", "chardev=monitor,mode=control", "-object",
		fmt.Sprintf("memory-backend-file,id=ram,size=%d,share=%s,mem-path=/proc/self/fd/%d", spec.Caps.Memory, l.share, j.pass(l.ram)))

	// Both are dialled first, so that the guest never sees its channel disconnected.
	var listeners []*os.File
	closeListeners := func() {
		for _, listener := range listeners {
			_ = listener.Close()
		}
	}
	defer closeListeners()
	for _, name := range []string{monitorSocket, channelSocket} {
		listener, err := process.Listen(filepath.Join(dir, name))
		if err != nil {
			return nil, err
		}
		listeners = append(listeners, listener)
		argv = append(argv, "-chardev", fmt.Sprintf("socket,id=%s,server=on,wait=off,fd=%d", strings.TrimSuffix(name, ".sock"), j.pass(listener)))
	}
	if err := m.connect(ctx); err != nil {
		return nil, err
	}
	pid, err := j.start(append(argv, l.arguments...))
	// Closed now, so that a QEMU which dies takes the connections with it.
	if closeListeners(); err != nil {
		return nil, err
	}
	m.Child = process.Watch(pid)
	if err := m.Record(dir); err != nil {
		return nil, m.explain(err)
	}
	return m, m.explain(m.monitor.run(ctx, command{Execute: "qmp_capabilities"}))
}

func (m *machine) connect(ctx context.Context) error {
	conn, err := process.Dial(ctx, filepath.Join(m.dir, monitorSocket))
	if err != nil {
		return err
	}
	m.monitor = newMonitor(conn)
	m.channel, err = process.Dial(ctx, filepath.Join(m.dir, channelSocket))
	return err
}

// Adopt implements driver.Driver.
func (*Driver) Adopt(ctx context.Context, spec driver.Spec, dir string) (_ driver.Machine, err error) {
	// Taken for parked, since waking a guest that runs does nothing.
	m := &machine{Output: process.Unheard(), dir: dir, emptyScratch: spec.Scratch, parked: true}
	if m.Child, err = process.Adopt(dir); err != nil {
		return nil, err
	}
	if err = m.connect(ctx); err == nil {
		err = m.monitor.run(ctx, command{Execute: "qmp_capabilities"})
	}
	if err != nil {
		m.disconnect()
		return nil, err
	}
	return m, nil
}

// explain adds what QEMU said to an error.
func (m *machine) explain(cause error) error {
	if words := m.LastWords(); cause != nil && words != "" {
		return fmt.Errorf("%w: %s", cause, words)
	}
	return cause
}

func (m *machine) ScratchFile() string { return filepath.Join(m.dir, jailedScratch) }

func (m *machine) Dial(ctx context.Context) (io.ReadWriteCloser, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dialled {
		_ = m.channel.Close() // QEMU takes one connection at a time.
		conn, err := process.Dial(ctx, filepath.Join(m.dir, channelSocket))
		if err != nil {
			return nil, err
		}
		m.channel = conn
	}
	m.dialled = true
	return m.channel, nil
}

func (m *machine) Park(ctx context.Context) error { return m.setParked(ctx, true, "stop") }
func (m *machine) Wake(ctx context.Context) error { return m.setParked(ctx, false, "cont") }

func (m *machine) setParked(ctx context.Context, parked bool, verb string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.parked == parked {
		return nil
	}
	if err := m.monitor.run(ctx, command{Execute: verb}); err != nil {
		return err
	}
	m.parked = parked
	return nil
}

func (m *machine) WipeScratch(context.Context) error {
	return sparse.CopyFile(m.ScratchFile(), m.emptyScratch)
}

func (m *machine) Inspect(ctx context.Context) (driver.Facts, error) {
	var (
		cpus   []struct{}
		memory struct {
			Base int64 `json:"base-memory"`
		}
		drives []struct {
			Device   string `json:"device"`
			Inserted struct {
				File     string `json:"file"`
				ReadOnly bool   `json:"ro"`
				Image    struct {
					Size int64 `json:"virtual-size"`
				} `json:"image"`
			} `json:"inserted"`
		}
		network string
	)
	err := m.monitor.run(ctx,
		command{Execute: "query-cpus-fast", result: &cpus},
		command{Execute: "query-memory-size-summary", result: &memory},
		command{Execute: "query-block", result: &drives},
		command{Execute: "human-monitor-command", Arguments: object{"command-line": "info network"}, result: &network},
	)
	facts := driver.Facts{
		Caps: driver.Caps{CPUs: len(cpus), Memory: memory.Base}, CapsSource: "QEMU's monitor",
		NetworkDevices: strings.FieldsFunc(network, func(r rune) bool { return r == '\r' || r == '\n' }),
	}
	for _, drive := range drives {
		switch file := drive.Inserted.File; {
		case drive.Device == "root" && file == jailedRoot:
			facts.Root, facts.RootReadOnly = fmt.Sprintf("/proc/%d/root%s", m.PID(), file), drive.Inserted.ReadOnly
		case drive.Device == "scratch" && file == jailedScratch:
			facts.Scratch, facts.Caps.Disk = m.ScratchFile(), drive.Inserted.Image.Size
		default:
			return facts, fmt.Errorf("QEMU has a drive %q that it was not given", drive.Device)
		}
	}
	return facts, err
}

func (m *machine) Destroy(ctx context.Context) error {
	var killed error
	if m.Child != nil {
		killed = m.Kill(ctx)
	}
	m.disconnect()
	return errors.Join(killed, m.Close(), os.RemoveAll(m.dir))
}

func (m *machine) disconnect() {
	if m.monitor != nil {
		_ = m.monitor.conn.Close()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.channel != nil {
		_ = m.channel.Close()
	}
}

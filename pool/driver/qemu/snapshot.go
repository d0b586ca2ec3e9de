package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/sparse"
)

// A snapshot's files. Device state goes by migration, which leaves RAM out.
const (
	ramFile     = "ram"
	stateFile   = "state"
	scratchFile = "scratch"
)

func newRAM() (*os.File, error) {
	fd, err := unix.MemfdCreate("warmpool-ram", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	return os.NewFile(uintptr(fd), "guest RAM"), nil
}

// migrate gives QEMU a socket to migrate by, runs transfer on the other end,
// and waits for the event. Unlike a path, a socket needs no hole in the jail.
func (m *machine) migrate(ctx context.Context, verb, event string, transfer func(*os.File) error) error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	ours, qemus := os.NewFile(uintptr(ends[0]), "state"), os.NewFile(uintptr(ends[1]), "state")
	defer func() { _ = ours.Close() }()
	transferred := make(chan error, 1)
	go func() { transferred <- transfer(ours) }()
	err = m.monitor.runUntil(ctx, event,
		command{Execute: "migrate-set-capabilities", Arguments: object{"capabilities": []object{
			{"capability": "x-ignore-shared", "state": true}, {"capability": "events", "state": true},
		}}},
		command{Execute: "getfd", Arguments: object{"fdname": "state"}, file: qemus},
		command{Execute: verb, Arguments: object{"uri": "fd:state"}},
	)
	if _ = qemus.Close(); err != nil {
		return err
	}
	return <-transferred
}

// booted is a machine whose RAM the host can read back.
type booted struct {
	*machine
	ram *os.File
}

// Boot implements driver.Driver.
func (d *Driver) Boot(ctx context.Context, spec driver.Spec, dir string) (driver.Booted, error) {
	ram, err := newRAM()
	if err != nil {
		return nil, err
	}
	if err := ram.Truncate(spec.Caps.Memory); err != nil {
		return nil, errors.Join(err, ram.Close())
	}
	m, err := d.start(ctx, spec, dir, launch{
		jail:    jail{readOnly: map[string]string{jailedKernel: spec.Kernel, jailedInitrd: spec.Initrd}},
		scratch: spec.Scratch, ram: ram, share: "on",
		arguments: []string{
			"-kernel", jailedKernel, "-initrd", jailedInitrd,
			"-append", strings.Join(append(d.kernelArguments(), spec.KernelArgs...), " "),
			"-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console",
		},
	})
	if err != nil {
		return nil, errors.Join(err, ram.Close())
	}
	return &booted{m, ram}, nil
}

// Save migrates the guest while it runs, so that a restore runs it without being told.
func (b *booted) Save(ctx context.Context, dir string) error {
	var state []byte
	err := b.migrate(ctx, "migrate", "completed", func(socket *os.File) (err error) {
		state, err = io.ReadAll(socket)
		return err
	})
	if err := errors.Join(err, b.Kill(ctx)); err != nil {
		return err
	}
	return errors.Join(
		os.WriteFile(filepath.Join(dir, stateFile), state, 0o600),
		sparse.CopyFile(filepath.Join(dir, ramFile), pathOf(b.ram)),
		sparse.CopyFile(filepath.Join(dir, scratchFile), b.ScratchFile()),
	)
}

func (b *booted) Destroy(ctx context.Context) error {
	defer func() { _ = b.ram.Close() }()
	return b.machine.Destroy(ctx)
}

func pathOf(file *os.File) string { return fmt.Sprint("/proc/self/fd/", descriptor(file)) }

// snapshot holds RAM in a sealed memfd. QEMU opens its RAM for writing even
// to map it privately, and a seal allows that while nothing can change it.
type snapshot struct {
	driver  *Driver
	spec    driver.Spec
	ram     *os.File
	state   []byte
	scratch string
}

// Load implements driver.Driver.
func (d *Driver) Load(_ context.Context, spec driver.Spec, dir string) (driver.Snapshot, error) {
	state, err := os.ReadFile(filepath.Join(dir, stateFile))
	if err != nil {
		return nil, err
	}
	ram, err := newRAM()
	if err != nil {
		return nil, err
	}
	if err = sparse.CopyFile(pathOf(ram), filepath.Join(dir, ramFile)); err == nil {
		_, err = unix.FcntlInt(descriptor(ram), unix.F_ADD_SEALS, unix.F_SEAL_WRITE|unix.F_SEAL_GROW|unix.F_SEAL_SHRINK|unix.F_SEAL_SEAL)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("seal the snapshot: %w", err), ram.Close())
	}
	return &snapshot{driver: d, spec: spec, ram: ram, state: state, scratch: filepath.Join(dir, scratchFile)}, nil
}

func (s *snapshot) RAM() string  { return pathOf(s.ram) }
func (s *snapshot) Close() error { return s.ram.Close() }

func (s *snapshot) Restore(ctx context.Context, dir string) (driver.Machine, error) {
	m, err := s.driver.start(ctx, s.spec, dir, launch{
		jail: jail{readOnly: map[string]string{}}, scratch: s.scratch, ram: s.ram, share: "off",
		arguments: []string{"-serial", "null", "-incoming", "defer"},
	})
	if err != nil {
		return nil, err
	}
	err = m.migrate(ctx, "migrate-incoming", resumeEvent, func(socket *os.File) error {
		_, err := socket.Write(s.state)
		return err
	})
	if err != nil {
		return nil, errors.Join(m.explain(err), m.Destroy(context.WithoutCancel(ctx)))
	}
	return m, nil
}

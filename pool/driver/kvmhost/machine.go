package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/template/kernel"
)

const (
	qemu = "qemu-system-x86_64"
	// probeTimeout is ten times what a working KVM needs. A broken one may never answer.
	probeTimeout = 10 * time.Second
	// probeArg reaches init through the kernel's command line, and has it report success at once.
	probeArg = "probe"
	success  = "ok"
)

// machine is the guest kernel with this program as its init.
type machine struct {
	dir, cacheDir  string
	kernel, initrd string
}

func newMachine(ctx context.Context, dir string) (*machine, error) {
	cacheDir := os.Getenv("WARMPOOL_CACHE_DIR")
	if cacheDir == "" {
		base, err := os.UserCacheDir()
		if err != nil {
			return nil, err
		}
		cacheDir = filepath.Join(base, "warmpool")
	}
	k, err := kernel.Install(ctx, cacheDir, os.Stderr)
	if err != nil {
		return nil, err
	}
	var initrd bytes.Buffer
	if err := k.WriteInitramfs(&initrd, "/proc/self/exe", []string{"virtio_pci", "virtio_blk", "kvm_amd"}); err != nil {
		return nil, err
	}
	m := &machine{dir: dir, cacheDir: cacheDir, kernel: k.Image, initrd: filepath.Join(dir, "initrd")}
	return m, os.WriteFile(m.initrd, initrd.Bytes(), 0o600)
}

// tryKVM boots, because a /dev/kvm that opens may still be unable to run a kernel.
func (m *machine) tryKVM(ctx context.Context) error {
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	if err != nil {
		return err
	}
	_ = device.Close()
	ctx, cancel := context.WithTimeoutCause(ctx, probeTimeout, fmt.Errorf("no kernel booted in %s", probeTimeout))
	defer cancel()
	return m.boot(ctx, probeArg, "-accel", "kvm", "-cpu", "host", "-m", "256M")
}

func (m *machine) runEmulated(ctx context.Context, argv, with []string) error {
	workDir, err := os.Getwd()
	if err != nil {
		return err
	}
	j := job{Argv: argv, Dir: workDir, Env: []string{"HOME=/root", "WARMPOOL_CACHE_DIR=" + m.cacheDir, "PATH=" + os.Getenv("PATH") + ":" + appletDir}}
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "WARMPOOL_") {
			j.Env = append(j.Env, variable)
		}
	}
	disk, err := writeDisk(ctx, m.dir, j, append(with, argv[0], filepath.Dir(m.kernel)))
	if err != nil {
		return err
	}
	// One CPU, since KVM patches its own code as guests come and go. With two, the
	// emulator can keep a patch's breakpoint in a translation, and both spin on it.
	return m.boot(ctx, "", "-accel", "tcg", "-cpu", "EPYC,+svm,+npt", "-m", "4G", "-smp", "1",
		"-drive", "if=virtio,format=raw,cache=unsafe,file="+strings.ReplaceAll(disk, ",", ",,"))
}

// boot runs the machine to its end, and returns what init wrote to the second serial port.
func (m *machine) boot(ctx context.Context, initArg string, args ...string) error {
	resultPath := filepath.Join(m.dir, "result")
	cmd := exec.CommandContext(ctx, qemu, append(args,
		"-M", "q35", "-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio", "-serial", "file:"+resultPath,
		"-kernel", m.kernel, "-initrd", m.initrd, "-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off -- "+initArg)...)
	var complaint bytes.Buffer
	cmd.Stdout, cmd.Stderr = os.Stdout, &complaint
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Run(); ctx.Err() != nil {
		return context.Cause(ctx)
	} else if err != nil {
		return fmt.Errorf("%s: %w: %s", qemu, err, bytes.TrimSpace(complaint.Bytes()))
	}
	result, err := os.ReadFile(resultPath)
	switch text := string(bytes.TrimSpace(result)); {
	case err != nil || text == success:
		return err
	case text == "":
		return errors.New("the machine stopped before its command ended")
	default:
		return errors.New(text)
	}
}

// Package qemu runs guests as QEMU microvms, on KVM or emulated. Every QEMU is
// confined to namespaces and a root of its own, and none of it needs root.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
)

// Config chooses the accelerator.
type Config struct {
	// Emulated runs without KVM. QEMU does not treat its emulator as a security boundary.
	Emulated bool
}

// Driver is the QEMU driver.
type Driver struct {
	info     driver.Info
	binary   string
	emulated bool
	tscKHz   int
}

const (
	program   = "qemu-system-x86_64"
	kvmDevice = "/dev/kvm"
)

// New finds QEMU. Only a boot shows whether KVM works.
func New(ctx context.Context, config Config) (*Driver, error) {
	binary, err := exec.LookPath(program)
	if err != nil {
		return nil, errors.New(program + " is not installed: run `sudo apt-get install qemu-system-x86`")
	}
	if binary, err = filepath.EvalSymlinks(binary); err != nil {
		return nil, err
	}
	if !strings.HasPrefix(binary, "/usr/") {
		return nil, fmt.Errorf("%s is outside /usr, which is all that a confined QEMU sees: install it there", binary)
	}
	banner, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --version: %w", binary, err)
	}
	version, _, _ := strings.Cut(strings.TrimPrefix(string(banner), "QEMU emulator version "), "\n")
	cpu, err := firstCPU()
	if err != nil {
		return nil, err
	}
	// Linux derives BogoMIPS from the TSC. Rounded, since it is measured anew at each boot.
	d := &Driver{binary: binary, emulated: config.Emulated, tscKHz: int(cpu.BogoMips/2+0.5) * 1000}
	d.info = driver.Info{
		Name: "qemu-emulated", Version: version, Boundary: driver.BoundaryEmulator, Levels: driver.Levels(),
		Namespaces: []string{"user", "mnt", "pid", "net", "ipc", "uts"},
	}
	host := fmt.Sprint(d.tscKHz / 10_000)
	if !config.Emulated {
		if err := unix.Access(kvmDevice, unix.R_OK|unix.W_OK); errors.Is(err, unix.EACCES) {
			return nil, errors.New("this user may not open " + kvmDevice + ": run `sudo usermod -aG kvm $USER` and log in again")
		} else if err != nil {
			return nil, fmt.Errorf("no KVM on this host: %s: %w", kvmDevice, err)
		}
		d.info.Name, d.info.Boundary = "qemu", driver.BoundaryHardware
		release, _ := os.ReadFile("/proc/sys/kernel/osrelease")
		host = fmt.Sprint(host, cpu.ModelName, cpu.Flags, string(release))
	}
	d.info.CacheKey = fmt.Sprint(version, firmwareStamp(), host, d.machineArguments(driver.Caps{}), d.kernelArguments())
	return d, nil
}

func firstCPU() (procfs.CPUInfo, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return procfs.CPUInfo{}, err
	}
	cpus, err := proc.CPUInfo()
	if err != nil {
		return procfs.CPUInfo{}, err
	}
	return cpus[0], nil
}

// firmwareStamp changes with the firmware, which comes in a package of its own and is part of a snapshot.
func firmwareStamp() (stamp string) {
	files, _ := filepath.Glob("/usr/share/*/bios-microvm.bin")
	for _, file := range files {
		if info, err := os.Stat(file); err == nil {
			stamp += fmt.Sprint(info.Size(), info.ModTime().Unix())
		}
	}
	return stamp
}

// Info implements driver.Driver.
func (d *Driver) Info() driver.Info { return d.info }

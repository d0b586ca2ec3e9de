// Package firecracker runs guests in Firecracker microVMs. It needs root.
//
// Each VMM is started by the jailer, under its default seccomp filters, with a
// user, a cgroup, and mount, PID, network, IPC and UTS namespaces of its own.
// Its root is a small tmpfs. It can write to one file of the host's, its
// scratch disk; all else that it is given is mounted read-only.
//
// A machine outlives a killed service. cgroup.RemoveRecorded, given its folder,
// ends it and leaves nothing but that folder.
package firecracker

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/mod/semver"

	"github.com/warmpool/warmpool/pool/driver"
)

const (
	// Name is the value of `driver:` that selects this driver.
	Name = "firecracker"
	// minVersion is the first whose vsock device does not hang after a restore.
	minVersion = "v1.16.1"
)

// Config names the two programs of a Firecracker release. One left empty is looked for on PATH.
type Config struct {
	Firecracker, Jailer string
}

// Driver makes Firecracker machines.
type Driver struct {
	firecracker, jailer string
	info                driver.Info
}

// New finds Firecracker and its jailer and checks their versions.
// Whether KVM works shows only when a machine boots.
func New(ctx context.Context, config Config) (*Driver, error) {
	firecracker, version, err := findProgram(ctx, "firecracker", config.Firecracker)
	if err != nil {
		return nil, err
	}
	jailer, jailerVersion, err := findProgram(ctx, "jailer", config.Jailer)
	switch {
	case err != nil:
		return nil, err
	case semver.Compare(version, minVersion) < 0:
		return nil, fmt.Errorf("%s is %s: install %s or newer", firecracker, version, minVersion)
	case jailerVersion != version:
		return nil, fmt.Errorf("%s is %s and %s is %s: install both from one release", firecracker, version, jailer, jailerVersion)
	case os.Geteuid() != 0:
		return nil, errors.New("the jailer needs root")
	}
	host, err := describeHost()
	if err != nil {
		return nil, err
	}
	return &Driver{
		firecracker: firecracker, jailer: jailer,
		info: driver.Info{
			Name: Name, Version: strings.TrimPrefix(version, "v"), Boundary: driver.BoundaryHardware,
			CacheKey:   fmt.Sprintf("%s %s %x", Name, version, sha256.Sum256([]byte(host+kernelArgs))),
			Levels:     driver.Levels(),
			Namespaces: []string{"mnt", "pid", "net", "ipc", "uts"},
		},
	}, nil
}

// Info implements driver.Driver.
func (d *Driver) Info() driver.Info { return d.info }

var versionLine = regexp.MustCompile(`^(?:Firecracker|Jailer) (v\S+)`)

// findProgram resolves links, since the jailer names the jail after the file itself.
func findProgram(ctx context.Context, name, given string) (path, version string, err error) {
	if path, err = exec.LookPath(cmp.Or(given, name)); err != nil {
		return "", "", fmt.Errorf("%w: put %s from Firecracker's release on PATH, or give its path in the configuration", err, name)
	}
	if path, err = filepath.EvalSymlinks(path); err != nil {
		return "", "", err
	}
	output, err := exec.CommandContext(ctx, path, "--version").Output()
	if err != nil {
		return "", "", fmt.Errorf("%s --version: %w", path, err)
	}
	match := versionLine.FindSubmatch(output)
	if match == nil || !strings.HasPrefix(strings.ToLower(string(output)), name) {
		return "", "", fmt.Errorf("%s is not %s: its version is %.60q", path, name, output)
	}
	return path, string(match[1]), nil
}

// describeHost spells what a snapshot depends on. Firecracker itself loads one from another CPU with only a warning.
func describeHost() (string, error) {
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	cpus, err := proc.CPUInfo()
	if err != nil {
		return "", err
	}
	release, err := os.ReadFile("/proc/version")
	cpu := cpus[0]
	return fmt.Sprintln(cpu.VendorID, cpu.CPUFamily, cpu.Model, cpu.ModelName, cpu.Stepping, cpu.Microcode, cpu.Flags, string(release)), err
}

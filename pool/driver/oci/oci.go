// Package oci runs guests under an OCI runtime: runsc (gVisor) or runc. The
// agent and its cell are those of a virtual machine. There is no snapshot: a
// restore is a new sandbox from the image. It needs root, for loop devices and
// cgroups; no guest process runs as the host's root.
package oci

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"

	"github.com/warmpool/warmpool/pool/driver"
)

// Runtime is a driver's name.
type Runtime string

// The runtimes.
const (
	GVisor    Runtime = "gvisor"
	Container Runtime = "container"
)

// Driver is the OCI driver for one runtime.
type Driver struct {
	runtime Runtime
	binary  string
	info    driver.Info
	// loanTurn lets one gVisor sandbox at a time exceed its memory cap.
	loanTurn chan struct{}
}

// Levels are those that both runtimes honour. The page cache is the host's, and neither can clear it.
func Levels() []driver.Level {
	return []driver.Level{driver.LevelFilesystem, driver.LevelSockets, driver.LevelEnv, driver.LevelSnapshot}
}

var releaseYear = regexp.MustCompile(`(20\d\d)\d{4}`)

// New finds the runtime.
func New(ctx context.Context, runtime Runtime) (*Driver, error) {
	program, boundary := "runc", driver.BoundarySharedKernel
	if runtime == GVisor {
		program, boundary = "runsc", driver.BoundaryUserKernel
	}
	binary, err := exec.LookPath(program)
	if err != nil {
		return nil, fmt.Errorf("%s is not installed: run `sudo apt-get install %[1]s`", program)
	}
	if os.Geteuid() != 0 {
		return nil, fmt.Errorf("driver %s needs root, for loop devices and cgroups: run the service with sudo", runtime)
	}
	banner, err := exec.CommandContext(ctx, binary, "--version").Output()
	if err != nil {
		return nil, fmt.Errorf("%s --version: %w", binary, err)
	}
	line, _, _ := strings.Cut(string(banner), "\n")
	version := strings.Replace(line, " version ", " ", 1)
	// An older runsc accepts a mount namespace and then leaks its mounts.
	if year := releaseYear.FindStringSubmatch(version); runtime == GVisor && year != nil && year[1] < "2024" {
		return nil, errors.New(version + " cannot host a cell: install a release of 2024 or later, such as Debian's backport")
	}
	namespaces := []string{"user", "mnt", "net", "ipc", "uts"}
	// runsc may start gVisor's kernel in the caller's PID namespace. The guest's processes are that kernel's own.
	if runtime == Container {
		namespaces = append(namespaces, "pid")
		if err := allowCoreGuard(); err != nil {
			return nil, err
		}
	}
	return &Driver{runtime: runtime, binary: binary, loanTurn: make(chan struct{}, 1), info: driver.Info{
		Name: string(runtime), Version: version, CacheKey: version, Boundary: boundary, Levels: Levels(),
		Namespaces: namespaces,
	}}, nil
}

// Info implements driver.Driver.
func (d *Driver) Info() driver.Info { return d.info }

// image is a root disk on a loop device, which all of a template's sandboxes mount.
type image struct {
	driver *Driver
	spec   driver.Spec
	root   *loop
}

// Load implements driver.Driver.
func (d *Driver) Load(_ context.Context, spec driver.Spec, _ string) (driver.Snapshot, error) {
	root, err := attach(spec.Root, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	return &image{driver: d, spec: spec, root: root}, nil
}

func (*image) RAM() string    { return "" }
func (i *image) Close() error { return i.root.Close() }

// Boot implements driver.Driver.
func (d *Driver) Boot(ctx context.Context, spec driver.Spec, dir string) (driver.Booted, error) {
	snapshot, err := d.Load(ctx, spec, "")
	if err != nil {
		return nil, err
	}
	defer func() { _ = snapshot.Close() }() // The sandbox's mount holds the device.
	machine, err := snapshot.Restore(ctx, dir)
	if err != nil {
		return nil, err
	}
	booted, _ := machine.(driver.Booted)
	return booted, nil
}

// Package oci runs guests under an OCI runtime: runsc (gVisor) or runc. The
// agent and its cell are those of a virtual machine. There is no snapshot: a
// restore is a new sandbox from the image. It needs root, for loop devices and
// cgroups; no guest process runs as the host's root.
package oci

import (
	"context"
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
}

// Levels are those that both runtimes honour. The page cache is the host's, and neither can clear it.
func Levels() []driver.Level {
	return []driver.Level{driver.LevelFilesystem, driver.LevelSockets, driver.LevelEnv, driver.LevelSnapshot}
}

// oldestRunsc is the first release in which a hard link leaves a file's owner as it is.
const oldestRunsc = "20250611"

var releaseDate = regexp.MustCompile(`20\d{6}`)

// checkRelease is for new sandboxes alone: those that run are adopted whatever is installed.
func (d *Driver) checkRelease() error {
	if date := releaseDate.FindString(d.info.Version); d.runtime == GVisor && date != "" && date < oldestRunsc {
		return fmt.Errorf("%s gives a file to whoever links to it: install release %s or later, %s", d.info.Version, oldestRunsc, fromGVisor)
	}
	return nil
}

const fromGVisor = "from https://gvisor.dev/docs/user_guide/install/"

// New finds the runtime.
func New(ctx context.Context, runtime Runtime) (*Driver, error) {
	program, boundary, remedy := "runc", driver.BoundarySharedKernel, "run `sudo apt-get install runc`"
	if runtime == GVisor {
		program, boundary, remedy = "runsc", driver.BoundaryUserKernel, "get it "+fromGVisor
	}
	binary, err := exec.LookPath(program)
	if err != nil {
		return nil, fmt.Errorf("%s is not installed: %s", program, remedy)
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
	namespaces := []string{"user", "mnt", "net", "ipc", "uts"}
	// runsc may start gVisor's kernel in the caller's PID namespace. The guest's processes are that kernel's own.
	if runtime == Container {
		namespaces = append(namespaces, "pid")
		if err := allowCoreGuard(); err != nil {
			return nil, err
		}
	}
	return &Driver{runtime: runtime, binary: binary, info: driver.Info{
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
	if err := d.checkRelease(); err != nil {
		return nil, err
	}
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

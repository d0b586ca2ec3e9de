// Package host fits a configuration to this machine: it finds the agent and
// the guest kernel, opens the drivers, and decides what `auto` means by booting.
package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/kernel"
)

const agentName = "warmpool-agent"

// Options say how a Host behaves.
type Options struct {
	// OneShot lets `auto` fall back to the emulator, which no service may do unasked.
	OneShot bool
	// Progress gets whole lines about slow steps, and about the fallback.
	Progress io.Writer
}

// Host is this machine, under one configuration. It is not safe for concurrent use.
type Host struct {
	Config          *config.Config
	CacheDir, Agent string

	options Options
	kernel  *kernel.Kernel
	drivers map[string]driver.Driver
}

// Open refuses a machine that cannot run guests, with the reason and the fix.
func Open(c *config.Config, options Options) (*Host, error) {
	if err := Check(); err != nil {
		return nil, err
	}
	cacheDir, cacheErr := CacheDir()
	agent, agentErr := FindAgent()
	if err := cmp.Or(cacheErr, agentErr); err != nil {
		return nil, err
	}
	return &Host{Config: c, CacheDir: cacheDir, Agent: agent, options: options, drivers: map[string]driver.Driver{}}, nil
}

// Check says why no driver could work for this user, if that is so.
func Check() error {
	if runtime.GOARCH != "amd64" {
		return fmt.Errorf("guests run on x86-64 Linux, not on %s: run `warmpool serve` there, and set WARMPOOL_URL and WARMPOOL_KEY here", runtime.GOARCH)
	}
	return checkUserNamespaces(os.Geteuid(), func(path string) string {
		text, _ := os.ReadFile(path)
		return strings.TrimSpace(string(text))
	})
}

func checkUserNamespaces(uid int, read func(path string) string) error {
	const why = "every guest is confined to a user namespace, and "
	switch {
	case read("/proc/sys/user/max_user_namespaces") == "0":
		return errors.New(why + "this host allows none: run `sudo sysctl -w user.max_user_namespaces=65536`")
	case uid == 0:
		return nil
	case read("/proc/sys/kernel/unprivileged_userns_clone") == "0":
		return errors.New(why + "only root may make one here: run `sudo sysctl -w kernel.unprivileged_userns_clone=1`")
	case read("/proc/sys/kernel/apparmor_restrict_unprivileged_userns") == "1" && read("/proc/self/attr/current") == "unconfined":
		return errors.New(why + "AppArmor restricts those, as Ubuntu does since 24.04: " +
			"run `sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`, or give warmpool the profile in docs/install.md")
	}
	return nil
}

// CacheDir is the folder of the guest kernel, images and snapshots.
func CacheDir() (string, error) {
	if dir := os.Getenv("WARMPOOL_CACHE_DIR"); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("%w: set WARMPOOL_CACHE_DIR", err)
	}
	return filepath.Join(dir, "warmpool"), nil
}

// FindAgent returns the guest's program: WARMPOOL_AGENT, or the one beside this program or on PATH.
func FindAgent() (string, error) {
	if path := os.Getenv("WARMPOOL_AGENT"); path != "" {
		if _, err := os.Stat(path); err != nil {
			return "", fmt.Errorf("WARMPOOL_AGENT: %w", err)
		}
		return filepath.Abs(path)
	}
	self, _ := os.Executable()
	for _, candidate := range []string{filepath.Join(filepath.Dir(self), agentName), agentName} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is neither beside %s nor on PATH: `make build` writes both, or set WARMPOOL_AGENT", agentName, self)
}

// Kernel is the configuration's guest kernel, or else the distribution's, which is fetched if the cache lacks it.
func (h *Host) Kernel(ctx context.Context) (_ *kernel.Kernel, err error) {
	switch own := h.Config.Kernel; {
	case h.kernel != nil:
	case own.Image == "":
		h.kernel, err = kernel.Install(ctx, h.CacheDir, h.options.Progress)
	default:
		if h.kernel, err = kernel.OpenCustom(string(own.Image), string(own.Modules)); err != nil {
			err = h.Config.Errorf("kernel.image", "%w", err)
		}
	}
	return h.kernel, err
}

// Template resolves one of the configuration's templates. The caller sets RunDir and SetupNetwork.
func (h *Host) Template(ctx context.Context, name string) (template.Config, error) {
	t, setting := h.Config.Templates[name], "templates."+name+".driver"
	d, err := h.Driver(ctx, t.Driver)
	if err != nil && t.Driver != config.DriverAuto && h.Config.Sets(setting) {
		err = h.Config.Errorf(setting, "%w", err)
	}
	if err != nil {
		return template.Config{}, err
	}
	return h.resolve(ctx, name, t, d)
}

func (h *Host) resolve(ctx context.Context, name string, t config.Template, d driver.Driver) (resolved template.Config, err error) {
	resolved = template.Config{
		Name: name, Image: t.Image, Driver: d, Level: t.Reset,
		Caps: driver.Caps{CPUs: t.CPUs, Memory: int64(t.Memory), Disk: int64(t.Disk), Processes: t.Processes},
		User: t.User, WorkDir: t.WorkDir, Setup: t.Setup, Warmup: t.Warmup,
		Agent: h.Agent, CacheDir: h.CacheDir, Progress: h.options.Progress,
	}
	for _, key := range slices.Sorted(maps.Keys(t.Env)) {
		resolved.Env = append(resolved.Env, key+"="+t.Env[key])
	}
	if d.Info().Virtual() {
		resolved.Kernel, err = h.Kernel(ctx)
	}
	return resolved, err
}

func (h *Host) say(format string, args ...any) {
	_, _ = fmt.Fprintf(h.options.Progress, format+"\n", args...)
}

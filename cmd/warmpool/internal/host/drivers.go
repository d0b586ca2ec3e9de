package host

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/firecracker"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/driver/qemu"
	"github.com/warmpool/warmpool/pool/template"
)

// bootDeadline is several times what a boot takes where KVM works. Where it
// only seems to, as under some hypervisors, a guest never gets as far as init.
const bootDeadline = 10 * time.Second

// Driver opens the driver that a value of `driver:` names, once.
func (h *Host) Driver(ctx context.Context, name string) (d driver.Driver, err error) {
	if d = h.drivers[name]; d != nil {
		return d, nil
	}
	switch name {
	case config.DriverAuto:
		d, err = h.choose(ctx)
	case config.DriverFirecracker:
		programs := h.Config.Firecracker
		d, err = firecracker.New(ctx, firecracker.Config{Firecracker: string(programs.Binary), Jailer: string(programs.Jailer)})
	case config.DriverQEMU, config.DriverEmulated:
		d, err = qemu.New(ctx, qemu.Config{Emulated: name == config.DriverEmulated})
	case config.DriverGVisor:
		d, err = oci.New(ctx, oci.GVisor)
	case config.DriverContainer:
		d, err = oci.New(ctx, oci.Container)
	default:
		err = fmt.Errorf("there is no driver %q", name)
	}
	if err != nil {
		return nil, err
	}
	h.drivers[name] = d
	return d, nil
}

// choose returns the first hardware driver that really boots.
func (h *Host) choose(ctx context.Context) (driver.Driver, error) {
	if _, err := h.Kernel(ctx); err != nil {
		return nil, err
	}
	var reasons []string
	for _, name := range []string{config.DriverFirecracker, config.DriverQEMU} {
		d, err := h.Driver(ctx, name)
		if err == nil {
			err = h.recallOrTry(ctx, d)
		}
		if err == nil || ctx.Err() != nil {
			return d, ctx.Err()
		}
		reasons = append(reasons, name+": "+err.Error())
	}
	why := strings.Join(reasons, "; ")
	if !h.options.OneShot {
		return nil, fmt.Errorf("no microVM boots on KVM here (%s); `--driver %s` serves without it, but an emulator is no security boundary", why, config.DriverEmulated)
	}
	d, err := h.Driver(ctx, config.DriverEmulated)
	if err == nil {
		h.say("using %s, which is slower and no security boundary, because no microVM boots on KVM here (%s)", config.DriverEmulated, why)
	}
	return d, err
}

// recallOrTry is Try, with its answer kept until the host restarts or a part
// changes. A service does not stop on an old failure, which load may have caused.
func (h *Host) recallOrTry(ctx context.Context, d driver.Driver) error {
	hostBoot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	key := fmt.Sprintf("%x\n", sha256.Sum256(fmt.Appendln(hostBoot, d.Info().CacheKey, h.kernel.Digest, os.Geteuid())))
	file := filepath.Join(h.CacheDir, d.Info().Name+".boots")
	kept, _ := os.ReadFile(file)
	switch answer, known := strings.CutPrefix(string(kept), key); {
	case known && answer == "yes":
		return nil
	case known && answer == "no" && h.options.OneShot:
		return errNoBoot
	}
	h.say("trying %s on KVM, for up to %s", d.Info().Name, bootDeadline)
	err := h.Try(ctx, d, bootDeadline)
	// Any other failure is quick to find again, and may have been mended by then.
	if err == nil || errors.Is(err, errNoBoot) {
		answer := map[bool]string{true: "yes", false: "no"}[err == nil]
		_ = os.WriteFile(file, []byte(key+answer), 0o600) // Without it, the next start tries again.
	}
	return err
}

var errNoBoot = errors.New("a guest did not boot in time")

// Try starts a busybox guest on d, and waits for its agent under a deadline.
func (h *Host) Try(ctx context.Context, d driver.Driver, deadline time.Duration) (err error) {
	scratch, err := h.Scratch(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, scratch.Remove(ctx)) }()
	trial, err := h.resolve(ctx, "trial", config.DefaultTemplate(), d)
	if err != nil {
		return err
	}
	trial.RunDir, trial.Progress = scratch.RunDir(), nil
	ctx, cancel := context.WithTimeoutCause(ctx, deadline, errNoBoot)
	defer cancel()
	if err = startOnce(ctx, trial); err != nil && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

func startOnce(ctx context.Context, trial template.Config) error {
	t, err := template.Build(ctx, trial)
	if err != nil {
		return err
	}
	instance, err := t.Start(ctx)
	if err == nil {
		err = instance.Destroy(context.WithoutCancel(ctx))
	}
	return errors.Join(err, t.Close())
}

package host

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/pool/driver"
)

// Trial is whether a driver really started a guest for this user.
type Trial struct {
	Driver   string          `json:"driver"`
	Works    bool            `json:"works"`
	Version  string          `json:"version,omitempty"`
	Boundary driver.Boundary `json:"boundary,omitempty"`
	// Reason says why not, and what mends it.
	Reason string `json:"reason,omitempty"`
}

// TryDrivers tries every driver, or only the one named.
func (h *Host) TryDrivers(ctx context.Context, only string) (trials []Trial) {
	for _, name := range []string{config.DriverFirecracker, config.DriverQEMU, config.DriverEmulated, config.DriverGVisor, config.DriverContainer} {
		if only != "" && only != config.DriverAuto && only != name {
			continue
		}
		trial := Trial{Driver: name}
		d, err := h.Driver(ctx, name)
		if err == nil {
			h.say("trying %s", name)
			trial.Version, trial.Boundary = d.Info().Version, d.Info().Boundary
			deadline := 2 * time.Minute // Without KVM, a slow start is only slow.
			if trial.Boundary == driver.BoundaryHardware {
				deadline = bootDeadline
			}
			err = h.Try(ctx, d, deadline)
		}
		if trial.Works = err == nil; err != nil {
			trial.Reason = err.Error()
		}
		if errors.Is(err, errNoBoot) && trial.Boundary == driver.BoundaryHardware {
			trial.Reason += ": /dev/kvm opens but does not run guests; turn on nested virtualisation for this machine, or use bare metal"
		}
		trials = append(trials, trial)
	}
	return trials
}

// Advice is a setting of this host that weakens the boundary between tenants.
type Advice struct {
	Finding string `json:"finding"`
	Fix     string `json:"fix"`
}

// Advise reads this host's settings against what a production host should have.
func Advise() []Advice { return adviseOn("/") }

func adviseOn(root string) []Advice {
	read := func(path string) string {
		text, _ := os.ReadFile(filepath.Join(root, path))
		return strings.TrimSpace(string(text))
	}
	var unmitigated []string
	flaws, _ := os.ReadDir(filepath.Join(root, "sys/devices/system/cpu/vulnerabilities"))
	for _, flaw := range flaws {
		if strings.HasPrefix(read("sys/devices/system/cpu/vulnerabilities/"+flaw.Name()), "Vulnerable") {
			unmitigated = append(unmitigated, flaw.Name())
		}
	}
	advice := []Advice{}
	for _, check := range []struct {
		found bool
		Advice
	}{
		{strings.Contains(read("proc/swaps"), "\n"), Advice{
			"Swap is on, so a guest's memory may be written to disk and outlive its lease.", "sudo swapoff -a",
		}},
		{read("sys/kernel/mm/ksm/run") == "1", Advice{
			"Same-page merging is on, which lets a guest tell what others hold in memory.", "echo 0 | sudo tee /sys/kernel/mm/ksm/run",
		}},
		{read("sys/devices/system/cpu/smt/active") == "1", Advice{
			"SMT is on, so guests may share a core and its side channels.", "echo off | sudo tee /sys/devices/system/cpu/smt/control",
		}},
		{len(unmitigated) > 0, Advice{
			"The kernel reports CPU flaws that it does not mitigate: " + strings.Join(unmitigated, ", ") + ".",
			"update the kernel and the microcode (intel-microcode or amd64-microcode), and restart",
		}},
		{read("sys/fs/cgroup/cgroup.controllers") == "", Advice{
			"Cgroups are version 1, on which restores are slower.", "boot with systemd.unified_cgroup_hierarchy=1",
		}},
	} {
		if check.found {
			advice = append(advice, check.Advice)
		}
	}
	return advice
}

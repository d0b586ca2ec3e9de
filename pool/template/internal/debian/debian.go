// Package debian makes a root file system from the host's apt sources, with mmdebstrap. On Ubuntu the root is Ubuntu's.
package debian

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"
)

// Recipe is mmdebstrap's arguments, less the host's sources, for a root with these
// packages and a `user` of ID 1000. Each script then runs inside it, as root.
func Recipe(packages []string, scripts ...string) []string {
	recipe := []string{
		"--variant=apt", "--format=tar", "--architectures=amd64",
		"--include=" + strings.Join(packages, ","),
		"--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/doc/*",
		"--dpkgopt=path-exclude=/usr/share/man/*", "--dpkgopt=path-exclude=/usr/share/locale/*",
		`--customize-hook=chroot "$1" useradd --create-home --non-unique --uid 1000 user`,
		`--customize-hook=rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED "$1"/etc/resolv.conf "$1"/etc/hostname`,
	}
	for _, script := range scripts {
		recipe = append(recipe, `--customize-hook=chroot "$1" sh -ec '`+strings.ReplaceAll(script, "'", `'\''`)+"'")
	}
	return recipe
}

// Bootstrap writes a recipe's root as a tar at path.
func Bootstrap(ctx context.Context, recipe []string, path string) error {
	targets, err := exec.CommandContext(ctx, "apt-get", "indextargets", "--format",
		"$(ORIGIN)|$(RELEASE)|deb $(REPO_URI) $(RELEASE) $(COMPONENT)", "Created-By: Packages").Output()
	if err != nil {
		return fmt.Errorf("list apt's sources: %w", err)
	}
	var suite string
	var sources []string
	for line := range strings.Lines(string(targets)) {
		fields := strings.Split(strings.TrimSpace(line), "|")
		if origin, release, source := fields[0], fields[1], fields[2]; origin == "Debian" || origin == "Ubuntu" {
			sources = append(sources, source)
			suite, _, _ = strings.Cut(release, "-")
		}
	}
	if suite == "" {
		return errors.New("apt has no package lists of Debian's or Ubuntu's: run `sudo apt-get update`")
	}
	slices.Sort(sources)
	// The root is fetched as the host's own packages are: through its proxy, under its date checks.
	settings, err := exec.CommandContext(ctx, "apt-config", "dump", "--no-empty", "Acquire::http", "Acquire::https",
		"Acquire::Check-Valid-Until", "Acquire::Check-Date").Output()
	if err != nil {
		return fmt.Errorf("read apt's settings: %w", err)
	}
	args := slices.Concat(recipe, []string{
		"--aptopt=" + string(settings) + "\n", `--customize-hook=rm -f "$1"/etc/apt/apt.conf.d/99mmdebstrap`, suite, path,
	}, slices.Compact(sources))
	if out, err := exec.CommandContext(ctx, "mmdebstrap", args...).CombinedOutput(); err != nil {
		return fmt.Errorf("mmdebstrap (it needs the packages mmdebstrap and, without root, uidmap): %w\n%s", err, out[max(0, len(out)-4000):])
	}
	return nil
}

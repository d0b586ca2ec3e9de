package kernel

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
	"github.com/warmpool/warmpool/pool/template/internal/progress"
)

// spareVariable names a copy of a cache's kernel folder, which takes the place of apt. The container image has one.
const spareVariable = "WARMPOOL_SPARE_KERNEL"

var (
	// metapackages follow the current kernel for virtual machines: Debian's, then Ubuntu's.
	metapackages = []string{"linux-image-cloud-amd64", "linux-image-virtual"}
	// kernelPart matches the lines of `apt-cache depends` that name a kernel's image or modules.
	kernelPart = regexp.MustCompile(`(?m)^\s+Depends: (linux-(?:image|binary|modules)-\d\S*)$`)
	// hostModules let the kernel run a KVM host inside a guest. Those that it lacks are left out.
	hostModules = []string{"kvm_amd", "kvm_intel", "9p", "9pnet_virtio", "virtiofs", "virtio_pci", "loop"}
)

// Install unpacks the distribution's kernel into cacheDir, unless a sound one is there, and tells
// out (which may be nil) what it does. It needs no root, and installs nothing on the host.
// Several processes may call it at once.
//
// A kernel that fails its check and cannot be fetched again is still returned, so that a service can
// start and adopt its leases. Reopen refuses it, so no template is built from it.
func Install(ctx context.Context, cacheDir string, out io.Writer) (*Kernel, error) {
	k, err := openOrInstall(ctx, cacheDir, out)
	if err == nil || ctx.Err() != nil {
		return k, err
	}
	k, absent := openUnchecked(cacheDir)
	if absent != nil {
		return nil, err
	}
	progress.To(out).Say("No template can be built on the cached guest kernel: %v", err)
	return k, nil
}

func openOrInstall(ctx context.Context, cacheDir string, out io.Writer) (*Kernel, error) {
	reporter, stop := progress.Start(out)
	defer stop()
	reporter.BeginQuietly("Checking the guest kernel, or waiting for another download of it", 0)
	dir, err := filepath.Abs(filepath.Join(cacheDir, installDir))
	if err != nil {
		return nil, err
	}
	unlock, err := cachefile.Lock(ctx, dir+".lock")
	if err != nil {
		return nil, err
	}
	defer unlock()
	k, err := Open(cacheDir)
	if err == nil {
		return k, nil
	}
	if !errors.Is(err, ErrNotInstalled) {
		reporter.Say("The cached guest kernel is fetched again, since it cannot be trusted: %v", err)
	}
	switch err := install(ctx, dir, reporter); {
	case err == nil:
	case ctx.Err() == nil && lacksDigests(cacheDir):
		reporter.Say("That failed, so the cached one is taken as it is, and checked from now on: %v", err)
		if err := cachefile.WriteManifest(dir); err != nil {
			return nil, err
		}
	default:
		return nil, fmt.Errorf("install the guest kernel: %w", err)
	}
	return Open(cacheDir)
}

// lacksDigests reports whether the cache holds a kernel as the first version left it, with no manifest.
func lacksDigests(cacheDir string) bool {
	_, absent := openUnchecked(cacheDir)
	_, err := os.Stat(filepath.Join(cacheDir, installDir, cachefile.ManifestFile))
	return absent == nil && errors.Is(err, os.ErrNotExist)
}

// install leaves what is in dir until its replacement is whole.
func install(ctx context.Context, dir string, reporter *progress.Reporter) error {
	partial := dir + ".partial"
	if err := errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o700)); err != nil {
		return err
	}
	defer os.Remove(partial)
	// A name of its own: if the cache is deleted meanwhile, so is the lock, and another may begin.
	work, err := os.MkdirTemp(partial, "")
	if err != nil {
		return err
	}
	defer os.RemoveAll(work)

	kept := filepath.Join(work, installDir)
	if spare := os.Getenv(spareVariable); spare != "" {
		err = copySpare(spare, kept)
	} else {
		err = download(ctx, work, kept, reporter)
	}
	if err != nil {
		return err
	}
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	return os.Rename(kept, dir)
}

func copySpare(spare, kept string) error {
	if _, err := cachefile.OpenFolder(spare); err != nil {
		return fmt.Errorf("%s: %w", spareVariable, err)
	}
	return os.CopyFS(kept, os.DirFS(spare))
}

func download(ctx context.Context, work, kept string, reporter *progress.Reporter) error {
	packages, err := findPackages(ctx)
	if err != nil {
		return err
	}
	reporter.Begin("Downloading the guest kernel: "+strings.Join(packages, ", ")+" (nothing is installed on this host)", 0)
	if _, err := run(ctx, work, "apt-get", append([]string{"download"}, packages...)...); err != nil {
		return fmt.Errorf("%w; if the package lists are old, run `sudo apt-get update`", err)
	}
	reporter.Begin("Unpacking the guest kernel", 0)
	archives, err := os.ReadDir(work)
	if err != nil {
		return err
	}
	for _, archive := range archives {
		if _, err := run(ctx, work, "dpkg", "-x", archive.Name(), "root"); err != nil {
			return err
		}
	}
	if err := keepNeeded(filepath.Join(work, "root"), kept); err != nil {
		return err
	}
	return cachefile.WriteManifest(kept)
}

// findPackages returns the packages that hold the current kernel's image and modules.
func findPackages(ctx context.Context) ([]string, error) {
	var packages []string
	for _, meta := range metapackages {
		for queue := []string{meta}; len(queue) > 0; queue = queue[1:] {
			out, err := run(ctx, "", "apt-cache", "depends", queue[0])
			if errors.Is(err, exec.ErrNotFound) {
				return nil, errors.New("this host has no apt: name a kernel of your own in the configuration")
			}
			if err != nil && (queue[0] != meta || ctx.Err() != nil) { // each distribution lacks the other's metapackage
				return nil, errors.Join(ctx.Err(), err)
			}
			for _, match := range kernelPart.FindAllStringSubmatch(out, -1) {
				if name := match[1]; !slices.Contains(packages, name) {
					packages, queue = append(packages, name), append(queue, name)
				}
			}
		}
		if len(packages) > 0 {
			return packages, nil
		}
	}
	return nil, fmt.Errorf("apt knows neither %s: run `sudo apt-get update`", strings.Join(metapackages, " nor "))
}

// keepNeeded moves the image and the needed modules, decompressed, from the unpacked packages to dir.
func keepNeeded(root, dir string) error {
	image, err := findIn(root, "boot/vmlinuz-*", "usr/lib/modules/*/vmlinuz")
	if err != nil {
		return err
	}
	builtin, err := findIn(root, "usr/lib/modules/*/"+builtinList, "lib/modules/*/"+builtinList)
	if err != nil {
		return err
	}
	k, err := OpenCustom(image, filepath.Dir(builtin))
	if err != nil {
		return err
	}
	set, err := scanModules(k.modulesDir, k.Release)
	if err != nil {
		return err
	}
	if err := set.add(GuestModules...); err != nil {
		return err
	}
	for _, name := range hostModules {
		if err := set.add(name); err != nil && !errors.Is(err, errNoModule) {
			return err
		}
	}

	modules := filepath.Join(dir, modulesName)
	if err := os.MkdirAll(modules, 0o755); err != nil {
		return err
	}
	for from, to := range map[string]string{image: filepath.Join(dir, imageFile), builtin: filepath.Join(modules, builtinList)} {
		if err := errors.Join(os.Rename(from, to), cachefile.Seal(to)); err != nil {
			return err
		}
	}
	for _, m := range set.order {
		file := filepath.Join(modules, m.name+".ko")
		if err := errors.Join(os.WriteFile(file, m.code, 0o600), cachefile.Seal(file)); err != nil {
			return err
		}
	}
	return nil
}

// findIn returns the first regular file under root that matches a pattern.
func findIn(root string, patterns ...string) (string, error) {
	for _, pattern := range patterns {
		matches, _ := fs.Glob(os.DirFS(root), pattern) // fails only on a malformed pattern
		for _, match := range matches {
			if info, err := os.Lstat(filepath.Join(root, match)); err == nil && info.Mode().IsRegular() {
				return filepath.Join(root, match), nil
			}
		}
	}
	return "", fmt.Errorf("the kernel's packages hold no %s", patterns[0])
}

// run returns a command's output, or an error that holds its complaint on one line.
func run(ctx context.Context, dir, program string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, program, args...)
	var complaint bytes.Buffer
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), "LC_ALL=C"), &complaint
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s %s: %w: %s", program, args[0], err, strings.Join(strings.Fields(complaint.String()), " "))
	}
	return string(out), nil
}

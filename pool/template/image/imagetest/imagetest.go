// Package imagetest gives tests a real distribution's root, with the tools that a coding agent
// uses. mmdebstrap makes it once, from the host's apt sources, and it is kept in the user's cache.
package imagetest

import (
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

// What DebianImage's configuration sets.
const (
	WorkDir = "/workspace"
	Env     = "IMAGE_FLAVOUR=debian"
)

// recipe is mmdebstrap's arguments, less the host's sources. Changing it makes a new root.
var recipe = []string{
	"--variant=apt", "--format=tar", "--architectures=amd64",
	"--include=python3,python3-pytest,python3-pip,git,curl,nodejs,npm,ca-certificates",
	"--dpkgopt=force-unsafe-io", "--dpkgopt=path-exclude=/usr/share/doc/*",
	"--dpkgopt=path-exclude=/usr/share/man/*", "--dpkgopt=path-exclude=/usr/share/locale/*",
	`--customize-hook=chroot "$1" useradd --create-home --non-unique --uid 1000 user`,
	`--customize-hook=rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED "$1"/etc/resolv.conf "$1"/etc/hostname`,
}

// Debian returns the path of a rootfs tar with python3, pytest, pip, git, curl, node, npm, the usual
// root certificates and a `user` of ID 1000. On Ubuntu the root is Ubuntu's.
func Debian(tb testing.TB) string {
	tb.Helper()
	return kept(tb, "rootfs.tar", bootstrap)
}

// DebianImage returns the path of an OCI layout that holds Debian's root as one layer, with Env and WorkDir.
func DebianImage(tb testing.TB) string {
	tb.Helper()
	rootfs := Debian(tb)
	return kept(tb, "layout", func(_ context.Context, dir string) error { return wrap(rootfs, dir) })
}

// kept returns the path of name in the cache. If it is missing, one process makes it.
func kept(tb testing.TB, name string, produce func(ctx context.Context, path string) error) string {
	tb.Helper()
	cache, err := os.UserCacheDir()
	if err != nil {
		tb.Fatal(err)
	}
	version := sha256.Sum256(fmt.Append(nil, recipe, WorkDir, Env))
	path := filepath.Join(cache, "warmpool-test", fmt.Sprintf("debian-%x", version[:6]), name)
	unlock, err := cachefile.Lock(tb.Context(), path+".lock")
	if err != nil {
		tb.Fatal(err)
	}
	defer unlock()
	if _, err := os.Stat(path); err == nil {
		return path
	}
	tb.Logf("making %s, once", path)
	partial := path + ".partial"
	if err := errors.Join(os.RemoveAll(partial), produce(tb.Context(), partial)); err != nil {
		tb.Fatalf("make %s: %v", path, err)
	}
	if err := os.Rename(partial, path); err != nil {
		tb.Fatal(err)
	}
	return path
}

func bootstrap(ctx context.Context, path string) error {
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
		return fmt.Errorf("mmdebstrap (without root it needs the uidmap package): %w\n%s", err, out[max(0, len(out)-4000):])
	}
	return nil
}

func wrap(rootfs, dir string) error {
	layer, err := tarball.LayerFromFile(rootfs, tarball.WithCompressionLevel(gzip.NoCompression))
	if err != nil {
		return err
	}
	img, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: "amd64", RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Env: []string{"LANG=C.UTF-8", Env}, WorkingDir: WorkDir},
	})
	if err != nil {
		return err
	}
	if img, err = mutate.AppendLayers(img, layer); err != nil {
		return err
	}
	_, err = layout.Write(dir, mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: img}))
	return err
}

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
	"path/filepath"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
	"github.com/warmpool/warmpool/pool/template/internal/debian"
)

// What DebianImage's configuration sets.
const (
	WorkDir = "/workspace"
	Env     = "IMAGE_FLAVOUR=debian"
)

var recipe = debian.Recipe([]string{"python3", "python3-pytest", "python3-pip", "git", "curl", "nodejs", "npm", "ca-certificates"})

// Debian returns the path of a rootfs tar with python3, pytest, pip, git, curl, node, npm, the usual
// root certificates and a `user` of ID 1000. On Ubuntu the root is Ubuntu's.
func Debian(tb testing.TB) string {
	tb.Helper()
	return kept(tb, "rootfs.tar", func(ctx context.Context, path string) error { return debian.Bootstrap(ctx, recipe, path) })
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

// Package image turns what a template names as its image into a read-only ext4 root disk, cached
// by digest.
//
// No archive is ever extracted on the host. Entries go into a tree held in memory, their contents
// into one nameless file, and the tree is written out as ext4. So no root is needed, and no name or
// link in an archive can reach a host path. On the disk every user and group ID is shifted by
// wire.CellIDBase, so that the cell sees the image's own. The same source gives the same bytes.
//
// Any number of processes may share a cache.
package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

// The built-in images.
const (
	Busybox = "builtin:busybox"
	// E2BBase is the guest that E2B's SDKs assume.
	E2BBase = "builtin:e2b-base"
)

// CheckBuiltin refuses a ref that starts with "builtin:" and names no built-in image. It passes any other.
func CheckBuiltin(ref string) error {
	if strings.HasPrefix(ref, "builtin:") && ref != Busybox && ref != E2BBase {
		return errors.New("the built-in images are " + Busybox + " and " + E2BBase)
	}
	return nil
}

// ErrNotCached is Lookup's answer when nothing is stored under a key.
var ErrNotCached = errors.New("not in the image cache")

// Options say where images are kept and who hears of the work.
type Options struct {
	CacheDir string
	Progress io.Writer // gets whole lines, and none for a cached image; may be nil
}

// meter returns a counter of the current step's bytes, which ends the step with ctx.
func (c *cache) meter(ctx context.Context) func(n int) error {
	return func(n int) error {
		c.progress.Add(n)
		return ctx.Err()
	}
}

// Image is a root disk and the defaults for commands run on it. Collect spares it until Close.
type Image struct {
	Ref string `json:"-"` // as given to Resolve
	// Digest is "sha256:…": that of an OCI image's linux/amd64 manifest, a `docker save` archive's
	// image ID, or else a hash of the disk and the defaults.
	Digest     string
	Disk       string   `json:"-"` // path of an ext4 file of mode 0444
	DiskDigest string   // "sha256:…" of that file; a snapshot fits only these very bytes
	Env        []string // KEY=value, PATH among them
	User       string   // as in a Dockerfile: user, uid, user:group or uid:gid; empty means root
	WorkDir    string   // absolute, and present on the disk
	// Checked is the disk as it was when it matched DiskDigest.
	Checked cachefile.File `json:"-"`

	hold *os.File // the build's folder, under a shared lock
}

// Resolve returns the image that ref names, building its disk unless the cache has it. ref is
// built in; the path of a rootfs, `docker save` archive or OCI layout, each as a folder or a tar,
// plain or compressed; or a registry reference. PATH#NAME picks among several images in a file.
func Resolve(ctx context.Context, ref string, opts Options) (*Image, error) {
	ref = strings.TrimSpace(ref)
	img, err := resolve(ctx, ref, opts)
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", ref, err)
	}
	img.Ref = ref
	return img, nil
}

func resolve(ctx context.Context, ref string, opts Options) (*Image, error) {
	c, err := openCache(opts)
	if err != nil {
		return nil, err
	}
	switch ref {
	case "":
		return nil, errors.New("none is named: try " + Busybox)
	case Busybox:
		return c.busybox(ctx)
	case E2BBase:
		return c.e2bBase(ctx)
	}
	if err := CheckBuiltin(ref); err != nil {
		return nil, err
	}
	path, pick, err := localSource(ref)
	if err != nil {
		return nil, err
	}
	if path != "" {
		return c.local(ctx, path, pick)
	}
	return c.pull(ctx, ref)
}

// FromTar stores root, a tar of a whole root with the cell's own IDs, as an image with base's Ref
// and defaults. key stands for whatever was done to base; Lookup finds the image by the two. If one
// is already stored under them, it is returned and root is not read.
func FromTar(ctx context.Context, base *Image, key string, root io.Reader, opts Options) (*Image, error) {
	c, err := openCache(opts)
	if err != nil {
		return nil, err
	}
	img, err := c.once(ctx, derivedKey(base, key), func(b *build) (*Image, error) {
		b.progress.Begin("Reading the guest's files", 0)
		t := b.newTree()
		if err := t.addArchive(ctx, watch(root, b.meter(ctx))); err != nil {
			return nil, err
		}
		if len(t.root.children) == 0 {
			return nil, errEmpty
		}
		return b.finish(ctx, t, Image{Env: base.Env, User: base.User, WorkDir: base.WorkDir})
	})
	if err != nil {
		return nil, fmt.Errorf("store the root made from %s: %w", base.Ref, err)
	}
	img.Ref = base.Ref
	return img, nil
}

// Lookup returns what FromTar stored for base and key, or ErrNotCached.
func Lookup(ctx context.Context, base *Image, key string, opts Options) (*Image, error) {
	c, err := openCache(opts)
	if err != nil {
		return nil, err
	}
	img, err := c.lookup(ctx, derivedKey(base, key))
	if err != nil {
		return nil, err
	}
	img.Ref = base.Ref
	return img, nil
}

// Rehash reads the whole disk, unless that was just done, and fails if it no longer has its digest.
// The next Resolve then makes it again.
func (img *Image) Rehash(ctx context.Context, opts Options) error {
	if !img.Checked.OlderThan(time.Minute) {
		return nil
	}
	c, err := openCache(opts)
	if err != nil {
		return err
	}
	c.progress.BeginQuietly("Checking the root disk", 0)
	_, err = img.Checked.Rehash(c.meter(ctx))
	return err
}

func derivedKey(base *Image, key string) string { return "derived " + base.Digest + " " + key }

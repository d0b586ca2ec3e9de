package image

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/dustin/go-humanize"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

const defaultPath = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// build is the making of one disk, in a folder of its own that enters the cache by a rename.
type build struct {
	*cache
	dir   string
	hold  *os.File
	spool *os.File // has no name, so not even a crash leaves it behind
}

func (c *cache) startBuild() (*build, error) {
	b := &build{cache: c}
	for b.hold == nil {
		b.dir = c.tempName()
		err := os.Mkdir(b.dir, 0o755)
		if err != nil {
			return nil, err
		}
		// Until it is locked, Collect may take the folder for an abandoned one.
		if b.hold, err = lockFolder(b.dir, syscall.LOCK_SH); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	var err error
	if b.spool, err = os.CreateTemp(b.dir, "spool"); err == nil {
		err = os.Remove(b.spool.Name())
	}
	if err != nil {
		b.close()
		return nil, err
	}
	return b, nil
}

// close removes what is left. Whatever it cannot, Collect will.
func (b *build) close() {
	_ = b.spool.Close()
	_ = os.RemoveAll(b.dir)
	_ = release(b.hold)
}

func (b *build) newTree() *tree { return newTree(b.spool) }

// finish writes t as the disk of img and stores the two. An image without a digest is given one.
func (b *build) finish(ctx context.Context, t *tree, img Image) (*Image, error) {
	if !slices.ContainsFunc(img.Env, func(v string) bool { return strings.HasPrefix(v, "PATH=") }) {
		img.Env = append([]string{defaultPath}, img.Env...)
	}
	img.WorkDir = path.Join("/", img.WorkDir)
	if err := t.addStandardFolders(img.WorkDir); err != nil {
		return nil, err
	}
	disk := filepath.Join(b.dir, diskFile)
	b.progress.Begin("Writing the root disk", t.root.contentSize(map[*node]bool{}))
	if err := t.writeDisk(disk, b.meter(ctx)); err != nil {
		return nil, fmt.Errorf("write the root disk: %w", err)
	}
	info, err := os.Stat(disk)
	if err != nil {
		return nil, err
	}
	b.progress.BeginQuietly("Flushing and hashing the root disk", info.Size())
	if err := cachefile.Seal(disk); err != nil {
		return nil, err
	}
	hashed, err := cachefile.NewDisk(disk, b.meter(ctx))
	if err != nil {
		return nil, err
	}
	img.DiskDigest = hashed.Digest
	if img.Digest == "" {
		img.Digest = fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(nil, "%s %q %q %q", img.DiskDigest, img.Env, img.User, img.WorkDir)))
	}
	if err := (record{Image: img, DiskSize: info.Size()}).write(b.dir); err != nil {
		return nil, err
	}
	b.progress.Say("Root disk ready: %s, %s", humanize.IBytes(uint64(info.Size())), img.Digest)
	return b.commit(ctx, b.buildDir(img.Digest))
}

// commit moves the build to dir, unless a sound one is there already.
func (b *build) commit(ctx context.Context, dir string) (_ *Image, err error) {
	// What stands in the way may be collected or discarded, and another take its place.
	const attempts = 100
	for range attempts {
		err = os.Rename(b.dir, dir)
		if err == nil {
			return b.openBuild(ctx, dir)
		}
		if !errors.Is(err, fs.ErrExist) && !errors.Is(err, syscall.ENOTDIR) {
			return nil, err
		}
		if img, err := b.openBuild(ctx, dir); !errors.Is(err, ErrNotCached) {
			return img, err
		}
	}
	return nil, err
}

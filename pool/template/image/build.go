package image

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

const (
	defaultPath      = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	progressInterval = 2 * time.Second
)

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
	if err := t.writeDisk(disk, b.meter(ctx, "Writing the root disk", 0)); err != nil {
		return nil, fmt.Errorf("write the root disk: %w", err)
	}
	info, err := os.Stat(disk)
	if err != nil {
		return nil, err
	}
	if img.DiskDigest, err = cachefile.Digest(disk); err != nil {
		return nil, err
	}
	if img.Digest == "" {
		img.Digest = fmt.Sprintf("sha256:%x", sha256.Sum256(fmt.Appendf(nil, "%s %q %q %q", img.DiskDigest, img.Env, img.User, img.WorkDir)))
	}
	data, err := json.Marshal(record{img, info.Size()})
	if err != nil {
		return nil, err
	}
	file := filepath.Join(b.dir, recordFile)
	if err := errors.Join(os.WriteFile(file, data, 0o600), cachefile.Seal(file), cachefile.Seal(disk)); err != nil {
		return nil, err
	}
	b.say("Root disk ready: %s, %s", humanize.IBytes(uint64(info.Size())), img.Digest)
	return b.commit(b.buildDir(img.Digest))
}

// commit moves the build to dir, unless a sound one is there already.
func (b *build) commit(dir string) (*Image, error) {
	err := os.Rename(b.dir, dir)
	if errors.Is(err, fs.ErrExist) {
		// Held, so that a build which was just collected is not taken for damaged, and its successor discarded.
		hold, err := lockFolder(dir, syscall.LOCK_SH)
		if errors.Is(err, fs.ErrNotExist) {
			return b.commit(dir)
		} else if err != nil {
			return nil, err
		}
		defer func() { _ = release(hold) }()
		if img, err := openBuild(dir); !errors.Is(err, ErrNotCached) {
			return img, err
		}
		if err := b.discard(dir); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
		return b.commit(dir)
	}
	if err != nil {
		return nil, err
	}
	return openBuild(dir)
}

// meter announces a step, and returns a counter of its bytes for watch, which reports while the step
// lasts and ends it with ctx. total is 0 when unknown.
func (o Options) meter(ctx context.Context, step string, total int64) func(n int) error {
	var of string
	if total > 0 {
		size := humanize.IBytes(uint64(total))
		of = " of " + size
		o.say("%s (%s)", step, size)
	} else {
		o.say("%s", step)
	}
	var done uint64
	last := time.Now()
	return func(n int) error {
		if done += uint64(n); time.Since(last) >= progressInterval {
			last = time.Now()
			o.say("  %s%s", humanize.IBytes(done), of)
		}
		return ctx.Err()
	}
}

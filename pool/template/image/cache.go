package image

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
	"github.com/warmpool/warmpool/pool/template/internal/progress"
)

// The cache is CacheDir/images:
//
//	builds/FORMAT-HEX/   a disk, its record and a note of its last hashing, named by Image.Digest; complete or absent
//	builds/tmp-*/        a build under way, or one being removed
//	keys/HEX             a symlink to the build that a source last gave
//	keys/HEX.lock        held while that source is being built
//	discard.lock         held while a damaged build is taken out of sight
//
// Whoever uses a build's folder holds a shared flock on it, and its mtime is its last use.
const (
	// format changes whenever the same source would give a different disk.
	format     = "v1"
	diskFile   = "root.ext4"
	recordFile = "image.json"
	lockSuffix = ".lock"
	tempPrefix = "tmp-"
)

type cache struct {
	progress     *progress.Reporter
	builds, keys string
}

func openCache(opts Options) (*cache, error) {
	if opts.CacheDir == "" {
		return nil, errors.New("no cache folder is set")
	}
	dir, err := filepath.Abs(filepath.Join(opts.CacheDir, "images"))
	if err != nil {
		return nil, err
	}
	c := &cache{progress.To(opts.Progress), filepath.Join(dir, "builds"), filepath.Join(dir, "keys")}
	return c, errors.Join(os.MkdirAll(c.builds, 0o700), os.MkdirAll(c.keys, 0o700))
}

func (c *cache) buildDir(digest string) string {
	return filepath.Join(c.builds, format+"-"+strings.TrimPrefix(digest, "sha256:"))
}

func (c *cache) keyFile(key string) string {
	return filepath.Join(c.keys, fmt.Sprintf("%x", sha256.Sum256([]byte(format+" "+key))))
}

func (c *cache) tempName() string { return filepath.Join(c.builds, tempPrefix+rand.Text()) }

// once returns the image stored under key. If there is none, one caller at a time gets to make it.
func (c *cache) once(ctx context.Context, key string, produce func(*build) (*Image, error)) (*Image, error) {
	c.progress.BeginQuietly("Waiting for another build of the image", 0)
	unlock, err := cachefile.Lock(ctx, c.keyFile(key)+lockSuffix)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if img, err := c.lookup(ctx, key); !errors.Is(err, ErrNotCached) {
		return img, err
	}
	b, err := c.startBuild()
	if err != nil {
		return nil, err
	}
	defer b.close()
	img, err := produce(b)
	if err != nil {
		return nil, err
	}
	return c.remember(key, img)
}

// remember points key at img, and hands img on; it closes it on failure.
func (c *cache) remember(key string, img *Image) (*Image, error) {
	temp := filepath.Join(c.keys, tempPrefix+rand.Text())
	err := os.Symlink(filepath.Join("..", "builds", filepath.Base(filepath.Dir(img.Disk))), temp)
	if err == nil {
		err = os.Rename(temp, c.keyFile(key))
	}
	if err != nil {
		return nil, errors.Join(err, img.Close())
	}
	return img, nil
}

func (c *cache) lookup(ctx context.Context, key string) (*Image, error) {
	target, err := os.Readlink(c.keyFile(key))
	if err != nil {
		return nil, ErrNotCached
	}
	return c.openBuild(ctx, filepath.Join(c.keys, target))
}

// openBuild returns the image in dir, checked and held. One that is damaged is discarded, and counts as not cached.
func (c *cache) openBuild(ctx context.Context, dir string) (*Image, error) {
	hold, err := lockFolder(dir, syscall.LOCK_SH)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotCached
	} else if err != nil {
		return nil, err
	}
	img, err := c.checkBuild(ctx, dir)
	if errors.Is(err, cachefile.ErrDamaged) {
		c.progress.Say("%v: making it again", err)
		if err = c.discardHeld(ctx, dir, hold); err == nil {
			err = ErrNotCached
		}
	}
	if err != nil {
		return nil, errors.Join(err, release(hold))
	}
	// What was checked by its path may be a successor of what is held.
	if !stillAt(dir, hold) {
		_ = release(hold)
		return c.openBuild(ctx, dir)
	}
	img.hold = hold
	img.touch()
	return img, nil
}

func (c *cache) checkBuild(ctx context.Context, dir string) (*Image, error) {
	stored, err := readRecord(dir)
	if err != nil {
		return nil, err
	}
	if filepath.Base(c.buildDir(stored.Digest)) != filepath.Base(dir) {
		return nil, fmt.Errorf("%w: %s holds another image", cachefile.ErrDamaged, dir)
	}
	stored.Disk = filepath.Join(dir, diskFile)
	c.progress.BeginQuietly("Checking the root disk", stored.DiskSize)
	if stored.Checked, err = cachefile.OpenDisk(stored.Disk, stored.DiskDigest, c.meter(ctx)); err != nil {
		return nil, err
	}
	if stored.Sum == "" {
		// Failing, as in a cache that is read-only, leaves the record as it was.
		_ = stored.write(dir)
	}
	return &stored.Image, nil
}

// touch notes a use. Failing to only makes the build look older than it is.
func (img *Image) touch() { _ = os.Chtimes(filepath.Dir(img.Disk), time.Time{}, time.Now()) }

// Close lets Collect remove the disk. Closing again does nothing.
func (img *Image) Close() error {
	hold := img.hold
	if hold == nil {
		return nil
	}
	img.hold = nil
	img.touch()
	return release(hold)
}

// lockFolder flocks dir, and fails with fs.ErrNotExist if dir was removed before the lock came.
func lockFolder(dir string, how int) (*os.File, error) {
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(f.Fd()), how); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", dir, err), f.Close())
	}
	if !stillAt(dir, f) {
		return nil, errors.Join(fs.ErrNotExist, release(f))
	}
	return f, nil
}

// stillAt reports whether dir names the open folder f.
func stillAt(dir string, f *os.File) bool {
	open, err := f.Stat()
	current, currentErr := os.Stat(dir)
	return err == nil && currentErr == nil && os.SameFile(open, current)
}

// release unlocks before it closes, since a child between fork and exec shares the descriptor.
func release(f *os.File) error {
	return errors.Join(syscall.Flock(int(f.Fd()), syscall.LOCK_UN), f.Close())
}

// discardHeld discards dir only if it is still the held folder, and not what another builder has made since.
func (c *cache) discardHeld(ctx context.Context, dir string, hold *os.File) error {
	unlock, err := cachefile.Lock(ctx, filepath.Join(c.builds, "..", "discard"+lockSuffix))
	if err != nil {
		return err
	}
	defer unlock()
	if !stillAt(dir, hold) {
		return nil
	}
	return c.discard(dir)
}

// discard takes a build out of sight in one step, and then removes it.
func (c *cache) discard(dir string) error {
	temp := c.tempName()
	if err := os.Rename(dir, temp); err != nil {
		return err
	}
	return os.RemoveAll(temp)
}

package image

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

// The cache is CacheDir/images:
//
//	builds/FORMAT-HEX/   a disk and its record, named by Image.Digest; complete or absent
//	builds/tmp-*/        a build under way, or one being removed
//	keys/HEX             a symlink to the build that a source last gave
//	keys/HEX.lock        held while that source is being built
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
	Options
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
	c := &cache{opts, filepath.Join(dir, "builds"), filepath.Join(dir, "keys")}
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
	unlock, err := cachefile.Lock(ctx, c.keyFile(key)+lockSuffix)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if img, err := c.lookup(key); !errors.Is(err, ErrNotCached) {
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

func (c *cache) lookup(key string) (*Image, error) {
	target, err := os.Readlink(c.keyFile(key))
	if err != nil {
		return nil, ErrNotCached
	}
	return openBuild(filepath.Join(c.keys, target))
}

// openBuild returns the image in dir, held. A build that has lost a file counts as not cached.
func openBuild(dir string) (*Image, error) {
	hold, err := lockFolder(dir, syscall.LOCK_SH)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotCached
	} else if err != nil {
		return nil, err
	}
	var stored record
	data, err := os.ReadFile(filepath.Join(dir, recordFile))
	disk, statErr := os.Stat(filepath.Join(dir, diskFile))
	if err != nil || statErr != nil || json.Unmarshal(data, &stored) != nil || disk.Size() != stored.DiskSize {
		return nil, errors.Join(ErrNotCached, release(hold))
	}
	stored.Disk, stored.hold = filepath.Join(dir, diskFile), hold
	stored.touch()
	return &stored.Image, nil
}

// record is what is stored beside a disk.
type record struct {
	Image
	DiskSize int64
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
	locked, err := f.Stat()
	current, currentErr := os.Stat(dir)
	if err != nil || currentErr != nil || !os.SameFile(locked, current) {
		return nil, errors.Join(fs.ErrNotExist, release(f))
	}
	return f, nil
}

// release unlocks before it closes, since a child between fork and exec shares the descriptor.
func release(f *os.File) error {
	return errors.Join(syscall.Flock(int(f.Fd()), syscall.LOCK_UN), f.Close())
}

// discard takes a build out of sight in one step, and then removes it.
func (c *cache) discard(dir string) error {
	temp := c.tempName()
	if err := os.Rename(dir, temp); err != nil {
		return err
	}
	return os.RemoveAll(temp)
}

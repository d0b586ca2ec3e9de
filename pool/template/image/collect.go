package image

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

// Collect removes the builds in cacheDir that no process has open, that none has used within idle,
// and whose digests are not in keep; also whatever interrupted builds left. It returns how many
// folders it removed, and is safe while other processes use the cache.
func Collect(cacheDir string, idle time.Duration, keep ...string) (removed int, err error) {
	c, err := openCache(Options{CacheDir: cacheDir})
	if err != nil {
		return 0, err
	}
	builds, err := os.ReadDir(c.builds)
	for _, entry := range builds {
		dir := filepath.Join(c.builds, entry.Name())
		if slices.ContainsFunc(keep, func(digest string) bool { return c.buildDir(digest) == dir }) {
			continue
		}
		switch failure := c.collect(dir, idle); {
		case failure == nil:
			removed++
		case !errors.Is(failure, errInUse) && !errors.Is(failure, fs.ErrNotExist):
			err = errors.Join(err, failure)
		}
	}
	return removed, errors.Join(err, c.collectKeys())
}

const errInUse = syscall.EWOULDBLOCK

func (c *cache) collect(dir string, idle time.Duration) (err error) {
	hold, err := lockFolder(dir, syscall.LOCK_EX|syscall.LOCK_NB)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, release(hold)) }()
	info, err := hold.Stat()
	if err != nil {
		return err
	}
	if !strings.HasPrefix(info.Name(), tempPrefix) && time.Since(info.ModTime()) < idle {
		return errInUse
	}
	return c.discard(dir)
}

// collectKeys removes the keys that lead to no build. Losing a race here only repeats some work.
func (c *cache) collectKeys() error {
	keys, err := os.ReadDir(c.keys)
	for _, entry := range keys {
		key := filepath.Join(c.keys, strings.TrimSuffix(entry.Name(), lockSuffix))
		if _, err := os.Stat(key); !errors.Is(err, fs.ErrNotExist) {
			continue
		}
		lock := flock.New(key + lockSuffix)
		free, lockErr := lock.TryLock()
		err = errors.Join(err, lockErr)
		if free {
			err = errors.Join(err, os.RemoveAll(key), os.RemoveAll(lock.Path()), lock.Unlock())
		}
	}
	return err
}

package template

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/template/image"
)

// The cache's folders, each of entries named by a digest of what they were made from.
const (
	partsFolder     = "parts"
	snapshotsFolder = "snapshots"
)

// digestOf names values by their Go syntax, in which no two run together.
func digestOf(values ...any) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%#v", values))
	return "sha256:" + hex.EncodeToString(sum[:])
}

// cached returns the entry for key, calling fill with an empty folder if there
// is none. Processes that share the cache fill an entry once. It is held
// against Collect until the template closes.
func (t *Template) cached(ctx context.Context, folder, key string, fill func(dir string) error) (string, error) {
	dir := filepath.Join(t.Config.CacheDir, folder, strings.TrimPrefix(key, "sha256:"))
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return "", err
	}
	filling, err := lock(ctx, dir+".lock", unix.LOCK_EX)
	if err != nil {
		return "", err
	}
	defer func() { _ = filling.Close() }()
	if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
		if err := fillEntry(dir, fill); err != nil {
			return "", err
		}
	}
	held, err := lock(ctx, dir, unix.LOCK_SH)
	if err != nil {
		return "", err
	}
	t.held = append(t.held, held)
	return dir, os.Chtimes(filling.Name(), time.Now(), time.Now())
}

// fillEntry makes an entry appear whole, read-only and on disk, or not at all.
func fillEntry(dir string, fill func(dir string) error) error {
	draft := dir + ".draft"
	defer func() { _ = os.RemoveAll(draft) }()
	if err := errors.Join(os.RemoveAll(draft), os.Mkdir(draft, 0o700)); err != nil {
		return err
	}
	if err := fill(draft); err != nil {
		return err
	}
	files, err := os.ReadDir(draft)
	for _, entry := range files {
		file, openErr := os.Open(filepath.Join(draft, entry.Name()))
		if openErr != nil {
			return openErr
		}
		// Open to all, since a VMM may run as a user of its own; the agent is among them.
		err = errors.Join(err, file.Chmod(0o555), file.Sync(), file.Close())
	}
	if err != nil {
		return err
	}
	return os.Rename(draft, dir)
}

type lockedFile struct{ *os.File }

// Close unlocks first, since a child between fork and exec shares the descriptor.
func (f *lockedFile) Close() error {
	return errors.Join(unix.Flock(int(f.Fd()), unix.LOCK_UN), f.File.Close())
}

func lock(ctx context.Context, path string, kind int) (*lockedFile, error) {
	flags := os.O_RDONLY
	if strings.HasSuffix(path, ".lock") {
		flags |= os.O_CREATE
	}
	file, err := os.OpenFile(path, flags, 0o600)
	if err != nil {
		return nil, err
	}
	for unix.Flock(int(file.Fd()), kind|unix.LOCK_NB) != nil {
		select {
		case <-ctx.Done():
			return nil, errors.Join(context.Cause(ctx), file.Close())
		case <-time.After(20 * time.Millisecond):
		}
	}
	return &lockedFile{file}, nil
}

// Collect removes the snapshots and images in cacheDir that no process has
// open and none has loaded within idle, and says how many it removed.
func Collect(cacheDir string, idle time.Duration) (removed int, err error) {
	removed, err = image.Collect(cacheDir, idle)
	now, cancel := context.WithCancel(context.Background())
	cancel() // A lock that is taken is not waited for.
	for _, folder := range []string{partsFolder, snapshotsFolder} {
		locks, _ := filepath.Glob(filepath.Join(cacheDir, folder, "*.lock"))
		for _, path := range locks {
			if info, err := os.Stat(path); err != nil || time.Since(info.ModTime()) < idle {
				continue
			}
			filling, busy := lock(now, path, unix.LOCK_EX)
			if busy != nil {
				continue
			}
			dir := strings.TrimSuffix(path, ".lock")
			if held, busy := lock(now, dir, unix.LOCK_EX); busy == nil {
				// Renamed first, so that an entry is never seen in part.
				err = errors.Join(err, os.RemoveAll(dir+".draft"), os.Rename(dir, dir+".draft"), held.Close())
				removed++
			}
			err = errors.Join(err, os.RemoveAll(dir+".draft"), filling.Close())
		}
	}
	return removed, err
}

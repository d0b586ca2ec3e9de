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
	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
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

// cached returns the entry for key, with its files checked against its manifest. If there is none, or
// it is damaged, it calls fill with an empty folder. Processes that share the cache take turns, so
// they fill an entry once and none discards another's. It is held against Collect until the template closes.
func (t *Template) cached(ctx context.Context, folder, key string, fill func(dir string) error) (string, []cachefile.File, error) {
	dir := filepath.Join(t.Config.CacheDir, folder, strings.TrimPrefix(key, "sha256:"))
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return "", nil, err
	}
	t.progress.BeginQuietly("Checking the cached "+folder+", or waiting for another build of them", 0)
	filling, err := lock(ctx, dir+".lock", unix.LOCK_EX)
	if err != nil {
		return "", nil, err
	}
	defer func() { _ = filling.Close() }()
	files, err := cachefile.OpenFolder(dir)
	if errors.Is(err, cachefile.ErrDamaged) {
		if _, absent := os.Lstat(dir); absent == nil {
			t.progress.Say("%v: making it again", err)
		}
		if err = fillEntry(dir, fill); err == nil {
			files, err = cachefile.OpenFolder(dir)
		}
	}
	if err != nil {
		return "", nil, err
	}
	held, err := lock(ctx, dir, unix.LOCK_SH)
	if err != nil {
		return "", nil, err
	}
	t.held = append(t.held, held)
	t.sources.others = append(t.sources.others, files...)
	return dir, files, os.Chtimes(filling.Name(), time.Now(), time.Now())
}

// fillEntry makes an entry appear whole, read-only and on disk, or not at all.
func fillEntry(dir string, fill func(dir string) error) error {
	drafts := dir + ".draft"
	if err := errors.Join(os.RemoveAll(dir), os.RemoveAll(drafts), os.Mkdir(drafts, 0o700)); err != nil {
		return err
	}
	defer func() { _ = os.Remove(drafts) }()
	// A name of its own: if the cache is deleted meanwhile, so is the lock, and another may begin.
	draft, err := os.MkdirTemp(drafts, "")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(draft) }()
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
	if err := errors.Join(err, cachefile.WriteManifest(draft)); err != nil {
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
	for {
		err := unix.Flock(int(file.Fd()), kind|unix.LOCK_NB)
		if err == nil {
			return &lockedFile{file}, nil
		}
		if !errors.Is(err, unix.EWOULDBLOCK) && !errors.Is(err, unix.EINTR) {
			return nil, errors.Join(&os.PathError{Op: "lock", Path: path, Err: err}, file.Close())
		}
		select {
		case <-ctx.Done():
			return nil, errors.Join(context.Cause(ctx), file.Close())
		case <-time.After(20 * time.Millisecond):
		}
	}
}

// Collect removes the snapshots and images in cacheDir that no process has
// open and none has loaded within idle, and says how many it removed.
func Collect(cacheDir string, idle time.Duration) (removed int, err error) {
	removed, err = image.Collect(cacheDir, idle)
	for _, folder := range []string{partsFolder, snapshotsFolder} {
		locks, _ := filepath.Glob(filepath.Join(cacheDir, folder, "*.lock"))
		for _, path := range locks {
			if info, err := os.Stat(path); err != nil || time.Since(info.ModTime()) < idle {
				continue
			}
			switch failure := collect(strings.TrimSuffix(path, ".lock")); {
			case failure == nil:
				removed++
			case !errors.Is(failure, context.Canceled) && !errors.Is(failure, fs.ErrNotExist):
				err = errors.Join(err, failure)
			}
		}
	}
	return removed, err
}

// collect removes an entry and its drafts. It fails with context.Canceled if they are in use.
func collect(dir string) error {
	now, cancel := context.WithCancel(context.Background())
	cancel() // A lock that is taken is not waited for.
	filling, err := lock(now, dir+".lock", unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer func() { _ = filling.Close() }()
	if err := os.RemoveAll(dir + ".draft"); err != nil {
		return err
	}
	held, err := lock(now, dir, unix.LOCK_EX)
	if err != nil {
		return err
	}
	// Renamed first, so that an entry is never seen in part.
	return errors.Join(os.Rename(dir, dir+".draft"), held.Close(), os.RemoveAll(dir+".draft"))
}

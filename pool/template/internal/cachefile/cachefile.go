// Package cachefile has what every cache shared between processes needs: turns, digests of
// files, and the checks that a file still has its digest.
package cachefile

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gofrs/flock"
)

// Lock waits for the exclusive lock at path, whose folder it makes if need be.
func Lock(ctx context.Context, path string) (unlock func(), err error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(path)
	if _, err := lock.TryLockContext(ctx, 20*time.Millisecond); err != nil {
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	return func() { _ = lock.Unlock() }, nil
}

// Seal makes a finished file read-only and durable, so that a crash cannot leave a hollow one in the cache.
func Seal(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := f.Chmod(0o444); err != nil {
		return err
	}
	return f.Sync()
}

// Replace gives path these contents in one step.
func Replace(path string, data []byte) error {
	draft := path + "." + rand.Text()
	defer os.Remove(draft)
	if err := os.WriteFile(draft, data, 0o444); err != nil {
		return err
	}
	if err := Seal(draft); err != nil {
		return err
	}
	return os.Rename(draft, path)
}

// Digest returns "sha256:" and the hash of the file at path.
func Digest(path string) (string, error) { return digest(path, Unwatched) }

// Watcher hears of every n bytes that are hashed. Its error ends the hashing.
type Watcher func(n int) error

// Unwatched lets hashing run to its end.
func Unwatched(int) error { return nil }

func digest(path string, watch Watcher) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	sum, chunk := sha256.New(), make([]byte, 256<<10)
	for {
		n, err := f.Read(chunk)
		if errors.Is(err, io.EOF) {
			return fmt.Sprintf("sha256:%x", sum.Sum(nil)), nil
		} else if err != nil {
			return "", err
		}
		sum.Write(chunk[:n])
		if err := watch(n); err != nil {
			return "", err
		}
	}
}

// ErrDamaged marks what is missing from the cache, or is no longer what was put there.
var ErrDamaged = errors.New("the cache is damaged")

// Damaged marks a failure to read a cached file, unless this process merely lacked something. It passes any other error.
func Damaged(err error) error {
	_, ofFile := errors.AsType[syscall.Errno](err)
	if !ofFile || errors.Is(err, ErrDamaged) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrDamaged, err)
}

package node

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ErrLocked means that another service runs on the state folder.
var ErrLocked = errors.New("another warmpool is using it: stop that one, or set WARMPOOL_STATE_DIR to another folder")

// lockFolder makes dir if need be. The lock ends with the file or the process, however that ends.
func lockFolder(dir string) (*os.File, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("state folder: %w", err)
	}
	file, err := os.OpenFile(filepath.Join(dir, lockFile), os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, fmt.Errorf("state folder: %w", err)
	}
	if err = unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB); err == nil {
		return file, nil
	}
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = ErrLocked
	}
	return nil, errors.Join(fmt.Errorf("state folder %s: %w", dir, err), file.Close())
}

// OutputsDir holds the outputs, unless the configuration names another place.
const OutputsDir = outputsDir

// LockFolder keeps every service off a state folder until the result is closed. It fails with ErrLocked if one runs there.
func LockFolder(dir string) (io.Closer, error) { return lockFolder(dir) }

// Sweep ends the machines that a dead service left in a state folder. It fails with ErrLocked if the service lives.
func Sweep(ctx context.Context, stateDir string) error {
	lock, err := lockFolder(stateDir)
	if err != nil {
		return err
	}
	e := &estate{runDir: filepath.Join(stateDir, InstancesDir), log: slog.New(slog.DiscardHandler)}
	_, err = e.Take(ctx, nil)
	return errors.Join(err, lock.Close())
}

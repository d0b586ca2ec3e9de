package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/proofs/receipt"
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

// Sweep ends the machines that a dead service left in a state folder. It fails with ErrLocked if the service lives.
func Sweep(ctx context.Context, stateDir string) error {
	lock, err := lockFolder(stateDir)
	if err != nil {
		return err
	}
	_, err = sweep(ctx, filepath.Join(stateDir, InstancesDir), slog.New(slog.DiscardHandler))
	return errors.Join(err, lock.Close())
}

// swept holds the incarnations whose folders were found at start-up.
type swept map[string]bool

// sweep ends the machines that a dead service left in runDir, and removes their
// files. It fails unless all are gone: one may be running a tenant's code.
func sweep(ctx context.Context, runDir string, log *slog.Logger) (swept, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := os.MkdirAll(runDir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(runDir)
	if err != nil {
		return nil, err
	}
	found := swept{}
	var errs []error
	for _, entry := range entries {
		dir := filepath.Join(runDir, entry.Name())
		var err error
		if entry.IsDir() {
			err = errors.Join(process.KillRecorded(ctx, dir), cgroup.RemoveRecorded(ctx, dir))
		}
		// The folder names the process, so it stays as long as that does.
		if err == nil {
			err = os.RemoveAll(dir)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("remove the instance that the last run left in %s: %w", dir, err))
		}
		found[entry.Name()] = true
	}
	if len(found) > 0 {
		log.InfoContext(ctx, "cleared away the last run's instances", "count", len(found))
	}
	return found, errors.Join(errs...)
}

func (s swept) evidence(incarnation string) receipt.Evidence {
	saw := "it had no folder"
	if s[incarnation] {
		saw = "its folder: the process recorded there was killed or had ended, and the folder was removed"
	}
	return receipt.Evidence{"leftovers": {
		Verdict: receipt.Pass, Witness: receipt.Host, Looked: "for " + incarnation + " among the instances, when the service next started", Saw: saw,
	}}
}

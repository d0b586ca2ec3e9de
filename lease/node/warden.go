package node

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
)

// Watch stands for one service's charge of a state folder's machines.
type Watch int64

// TakeWatch ends every earlier Watch of the folder.
func TakeWatch(stateDir string) (Watch, error) {
	path := filepath.Join(stateDir, lockFile)
	file, err := os.OpenFile(path, os.O_CREATE|os.O_RDONLY, 0o600)
	if err == nil {
		err = errors.Join(file.Close(), os.Chtimes(path, time.Now(), time.Now()))
	}
	if err != nil {
		return 0, err
	}
	return currentWatch(stateDir)
}

func currentWatch(stateDir string) (Watch, error) {
	info, err := os.Stat(filepath.Join(stateDir, lockFile))
	if err != nil {
		return 0, err
	}
	return Watch(info.ModTime().UnixNano()), nil
}

// Orphans are the machines that a service left, held so that they can be ended even if their folders are deleted.
type Orphans struct {
	stateDir string
	machines []orphan
}

type orphan struct {
	dir     string
	process *process.Child
	group   *cgroup.Group
}

// FindOrphans holds the machines that are now in a state folder.
func FindOrphans(stateDir string) *Orphans {
	o := &Orphans{stateDir: stateDir}
	entries, _ := os.ReadDir(filepath.Join(stateDir, InstancesDir))
	for _, entry := range entries {
		m := orphan{dir: filepath.Join(stateDir, InstancesDir, entry.Name())}
		m.process, _ = process.Adopt(m.dir)
		m.group, _ = cgroup.Recorded(m.dir)
		o.machines = append(o.machines, m)
	}
	return o
}

// EndAfter ends the machines once patience has passed, unless a later service takes the watch first.
func (o *Orphans) EndAfter(ctx context.Context, mine Watch, patience time.Duration) error {
	const poll = 200 * time.Millisecond
	for deadline := time.Now().Add(patience); ; {
		watch, err := currentWatch(o.stateDir)
		o.machines = slices.DeleteFunc(o.machines, func(m orphan) bool { return m.endIfDeleted(ctx) })
		if len(o.machines) == 0 || err == nil && watch != mine {
			return nil
		}
		if !time.Now().Before(deadline) {
			// A service that holds the lock is starting, and may yet fail.
			if err := Sweep(ctx, o.stateDir); !errors.Is(err, ErrLocked) {
				return err
			}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(poll):
		}
	}
}

// endIfDeleted is for a machine that no service could find any more.
func (m orphan) endIfDeleted(ctx context.Context) bool {
	if _, err := os.Lstat(m.dir); !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	return (m.process == nil || m.process.Kill(ctx) == nil) && (m.group == nil || m.group.Remove(ctx) == nil)
}

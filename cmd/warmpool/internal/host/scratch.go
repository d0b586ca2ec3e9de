package host

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease/node"
)

// Scratch is a state folder that lasts for one command. It is in the cache, not
// in /tmp, where guests' disks might fill the host's memory.
type Scratch struct {
	Dir string
	// lock is the folder itself. One that is not locked was left by a command that died.
	lock   *os.File
	warden *Warden
}

// Scratch makes such a folder, and clears away those of commands that died, with their machines.
func (h *Host) Scratch(ctx context.Context) (*Scratch, error) {
	parent := filepath.Join(h.CacheDir, "one-shot")
	if err := os.MkdirAll(parent, 0o700); err != nil {
		return nil, err
	}
	// Holding this, no one sees a folder that is made but not yet locked.
	all, err := lockFolder(parent, unix.LOCK_EX)
	if err != nil {
		return nil, err
	}
	defer all.Close()
	entries, err := all.Readdirnames(0)
	if err != nil {
		return nil, err
	}
	for _, name := range entries {
		dead := Scratch{Dir: filepath.Join(parent, name)}
		if dead.lock, err = lockFolder(dead.Dir, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			// One that is locked is being swept by its warden.
			if err := dead.Remove(ctx); err != nil && !errors.Is(err, node.ErrLocked) {
				h.say("what an earlier command left in %s could not be removed: %v", dead.Dir, err)
			}
		}
	}
	s := &Scratch{}
	if s.Dir, err = os.MkdirTemp(parent, ""); err != nil {
		return nil, err
	}
	if s.lock, err = lockFolder(s.Dir, unix.LOCK_EX); err == nil {
		s.warden, err = StartWarden(s.Dir, 0)
	}
	return s, err
}

func lockFolder(dir string, how int) (*os.File, error) {
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(folder.Fd()), how); err != nil {
		return nil, errors.Join(err, folder.Close())
	}
	return folder, nil
}

// RunDir is where instances go, for a template.Config.
func (s *Scratch) RunDir() string { return filepath.Join(s.Dir, node.InstancesDir) }

// Remove ends any machine that is still there and removes the folder, even if ctx has ended.
func (s *Scratch) Remove(ctx context.Context) error {
	defer s.lock.Close()
	if err := node.Sweep(context.WithoutCancel(ctx), s.Dir); err != nil {
		return err
	}
	if s.warden != nil {
		s.warden.Dismiss()
	}
	return os.RemoveAll(s.Dir)
}

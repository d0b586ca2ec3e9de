package store

import (
	"errors"
	"io/fs"
	"os"
	"sync"
)

// ErrFileLost is returned by PutTenant once the file of the records was deleted, replaced or cut short.
var ErrFileLost = errors.New("the service's records were deleted or damaged while it ran: the operator must stop it and run `warmpool restore`")

// fileWatch notices what SQLite does not: that its writes no longer reach a file which the next start could open.
type fileWatch struct {
	path string

	mu sync.Mutex
	// last is the file as it was last seen. It never shrinks, since the records are never vacuumed.
	last fs.FileInfo
	lost bool
}

// check fails for good once it has failed.
func (w *fileWatch) check() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch now, err := os.Stat(w.path); {
	case err != nil:
		w.lost = w.lost || errors.Is(err, fs.ErrNotExist)
	case w.last != nil && (!os.SameFile(now, w.last) || now.Size() < w.last.Size()):
		w.lost = true
	default:
		w.last = now
	}
	if w.lost {
		return ErrFileLost
	}
	return nil
}

// Refusal implements Store. The node watches the disk's free space.
func (s *SQLite) Refusal() string {
	if err := s.file.check(); err != nil {
		return err.Error()
	}
	return ""
}

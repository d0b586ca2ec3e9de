package service

import (
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"

	"github.com/warmpool/warmpool/lease/api"
)

// watermarkFile, in an instance's folder, says how far the record of its latest
// lease has got. A shared store can lose writes while machines run on, as can
// a restored backup, and a restart must not take up a lease that had ended, or give it back what it gave up.
const watermarkFile = "watermark"

// watermark rises with each change to a lease's authority, with each step of its end, and from one lease to the next.
func watermark(lease *api.Lease, revision uint32) string {
	switch {
	case lease.GetState() == api.StateActive:
	case lease.GetState() == api.StateEnded:
		revision = math.MaxUint32
	case slices.ContainsFunc(lease.GetOutputs(), (*api.Output).Pending):
		revision = math.MaxUint32 - 2
	default:
		revision = math.MaxUint32 - 1
	}
	return fmt.Sprintf("%s %010d", lease.GetId(), revision)
}

// raiseWatermark is called with saving held, once the store has the lease.
func (l *Live) raiseWatermark(stored *api.Lease) error {
	mark := watermark(stored, l.revision)
	if mark <= l.marked {
		return nil
	}
	// All marks have one length, so no crash finds the file cut short.
	file, err := os.OpenFile(filepath.Join(l.instance.Dir, watermarkFile), os.O_WRONLY|os.O_CREATE, 0o600)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // The machine has gone.
	} else if err != nil {
		return err
	}
	_, err = file.WriteString(mark)
	if err = errors.Join(err, file.Close()); err == nil {
		l.marked = mark
	}
	return err
}

// rolledBack reports whether the store has lost a later record than b.
func (s *Service) rolledBack(b bequest) (bool, error) {
	mark, err := os.ReadFile(filepath.Join(s.config.Estate.Dir(b.Lease.GetInstance()), watermarkFile))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return string(mark) > watermark(b.Lease, b.memo.Revision), err
}

package sparse

import (
	"errors"
	"io/fs"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// asking orders calls of Lost, since the kernel tells of a failure only until someone has heard of it.
var asking sync.Mutex

// Lost reports whether the disk at path was marked, or its filesystem accepted
// a write and later failed to store it, as one on a full thin volume does.
func Lost(path string) (bool, error) {
	asking.Lock()
	defer asking.Unlock()
	disk, err := os.Open(path)
	if err != nil {
		return false, err
	}
	defer func() { _ = disk.Close() }()
	info, err := disk.Stat()
	if err != nil {
		return false, err
	}
	if info.Mode()&fs.ModeSticky != 0 {
		return true, nil
	}
	// A range past the end has nothing to wait for, and the failure is the whole file's.
	err = unix.SyncFileRange(int(disk.Fd()), info.Size()+chunkSize, 1, unix.SYNC_FILE_RANGE_WAIT_BEFORE)
	if errors.Is(err, unix.EIO) || errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return true, MarkLost(path)
	}
	return false, os.NewSyscallError("sync_file_range", err)
}

// MarkLost makes Lost true from now on, also for a later service. The mark is
// the file's sticky bit, because setting that needs no space.
func MarkLost(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	return os.Chmod(path, info.Mode()|fs.ModeSticky)
}

package template

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// FileID tells one file from another, and from itself once it was written to.
type FileID struct {
	Device   uint64 `json:"device"`
	Inode    uint64 `json:"inode"`
	Size     int64  `json:"size"`
	Modified int64  `json:"modified"`
	// Born tells a new file from an old one whose inode number it was given.
	Born int64 `json:"born"`
}

// Identify reads the identity of the file that path opens.
func Identify(path string) (FileID, error) {
	var s unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &s); err != nil {
		return FileID{}, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	return FileID{
		Device: unix.Mkdev(s.Dev_major, s.Dev_minor), Inode: s.Ino, Size: int64(s.Size),
		Modified: s.Mtime.Sec*1e9 + int64(s.Mtime.Nsec), Born: s.Btime.Sec*1e9 + int64(s.Btime.Nsec),
	}, nil
}

// SameFile reports whether both name one file, changed or not.
func (id FileID) SameFile(other FileID) bool {
	return id.Device == other.Device && id.Inode == other.Inode && id.Born == other.Born
}

func (id FileID) String() string {
	return fmt.Sprintf("%d:%d inode %d", unix.Major(id.Device), unix.Minor(id.Device), id.Inode)
}

// Sealed is a file that was checked when the template loaded, and must keep the identity it had then.
type Sealed struct {
	// Path opens it. It is empty for the RAM of a driver that has none.
	Path   string
	Digest string
	ID     FileID
}

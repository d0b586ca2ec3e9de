//go:build linux || darwin

package lease

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

func statOf(info fs.FileInfo) *syscall.Stat_t {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return stat
}

// hasHoles allows for a small file that takes no block, as in /sys or within its inode.
func hasHoles(info fs.FileInfo) bool {
	return info.Mode().IsRegular() && info.Size()-statOf(info).Blocks*512 > 4096
}

func isOwn(info fs.FileInfo) bool { return int(statOf(info).Uid) == os.Geteuid() }

func hasOtherNames(info fs.FileInfo) bool { return statOf(info).Nlink > 1 }

// nextData gives the end of the hole at an offset, or that offset if the filesystem knows of none.
func nextData(file *os.File, at int64) int64 {
	next, err := file.Seek(at, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		next, err = file.Seek(0, io.SeekEnd)
	}
	if err != nil {
		return at
	}
	return next
}

// imitate gives a draft the owner and the attributes of the file at path.
func imitate(draft *os.File, path string, old fs.FileInfo) error {
	info, err := draft.Stat()
	if err != nil {
		return err
	}
	if has, want := statOf(info), statOf(old); has.Uid != want.Uid || has.Gid != want.Gid {
		if err := draft.Chown(int(want.Uid), int(want.Gid)); err != nil {
			return err
		}
	}
	_ = unix.Fremovexattr(int(draft.Fd()), "system.posix_acl_access") // Its folder may have given it one.
	if size, _ := unix.Llistxattr(path, nil); size <= 0 {
		return nil
	}
	buffer := make([]byte, 64<<10)
	size, err := unix.Llistxattr(path, buffer)
	for name := range strings.SplitSeq(string(buffer[:max(size, 0)]), "\x00") {
		// A write ends a file's capabilities.
		if err != nil || name == "" || name == "security.capability" {
			continue
		}
		if size, err = unix.Lgetxattr(path, name, buffer); err == nil {
			err = unix.Fsetxattr(int(draft.Fd()), name, buffer[:size], 0)
		}
	}
	return err
}

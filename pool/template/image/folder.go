package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// walkFolder visits what an image takes from the folder root: all but sockets and what is under the
// mount points. It follows no symlink. Unlike fs.WalkDir, it accepts names that are not UTF-8.
func walkFolder(ctx context.Context, root string, visit func(name string, info fs.FileInfo) error) error {
	seen := 0
	return filepath.WalkDir(root, func(file string, entry fs.DirEntry, err error) error {
		if err := errors.Join(err, ctx.Err()); err != nil {
			return err
		}
		if seen++; seen > maxEntries {
			return overLimit(maxEntries, "entries")
		}
		name := path.Clean("./" + strings.TrimPrefix(file, root))
		if entry.IsDir() && slices.Contains(mountPoints, name) {
			return fs.SkipDir
		}
		info, err := entry.Info()
		if err != nil || info.Mode()&fs.ModeSocket != 0 {
			return err
		}
		return visit(name, info)
	})
}

func statOf(info fs.FileInfo) *syscall.Stat_t {
	stat, _ := info.Sys().(*syscall.Stat_t)
	return stat
}

// addFolder adds the host's folder root. The invoking user's files, and group's, become root's.
func (t *tree) addFolder(ctx context.Context, root string) error {
	type inode struct{ device, number uint64 }
	linked := map[inode]*node{}
	return walkFolder(ctx, root, func(name string, info fs.FileInfo) error {
		file, stat := filepath.Join(root, name), statOf(info)
		id := inode{stat.Dev, stat.Ino}
		if n := linked[id]; n != nil {
			return t.put(name, n)
		}
		header, err := describe(file, info)
		if err != nil {
			return err
		}
		n, err := t.admit(header)
		if err != nil {
			return fmt.Errorf("%s: %w", file, err)
		}
		n.hostPath = file
		if n.linked = stat.Nlink > 1 && !info.IsDir(); n.linked {
			linked[id] = n
		}
		return t.put(name, n)
	})
}

// unnamed stops tar.FileInfoHeader from looking up each file's owner by name.
type unnamed struct{ fs.FileInfo }

func (unnamed) Uname() (string, error) { return "", nil }
func (unnamed) Gname() (string, error) { return "", nil }

func describe(file string, info fs.FileInfo) (header *tar.Header, err error) {
	var target string
	if info.Mode()&fs.ModeSymlink != 0 {
		if target, err = os.Readlink(file); err != nil {
			return nil, err
		}
	}
	if header, err = tar.FileInfoHeader(unnamed{info}, target); err != nil {
		return nil, err
	}
	if header.Uid == os.Geteuid() {
		header.Uid = 0
	}
	if header.Gid == os.Getegid() {
		header.Gid = 0
	}
	if header.PAXRecords, err = xattrsOf(file); err != nil {
		return nil, fmt.Errorf("extended attributes of %s: %w", file, err)
	}
	return header, nil
}

func xattrsOf(file string) (map[string]string, error) {
	records := map[string]string{}
	size, err := unix.Llistxattr(file, nil)
	if errors.Is(err, unix.ENOTSUP) || err == nil && size == 0 {
		return records, nil
	}
	buf := make([]byte, 64<<10) // the kernel's limit on a list, and on a value
	if size, err = unix.Llistxattr(file, buf); err != nil {
		return nil, err
	}
	for name := range strings.FieldsFuncSeq(string(buf[:size]), func(r rune) bool { return r == 0 }) {
		if size, err = unix.Lgetxattr(file, name, buf); err != nil {
			return nil, err
		}
		records[paxXattr+name] = string(buf[:size])
	}
	return records, nil
}

package agent

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// receiver puts a tree from the host in place. It runs inside as.
type receiver struct {
	root   *root
	tree   wire.TreeReader
	top    string
	direct bool
	// folders that it made get their mode and time last, when they are full.
	folders []*wire.Entry
}

func receiveTree(root *root, top string, stream *wire.Stream, direct bool) error {
	top, err := follow(top)
	if err != nil {
		return err
	}
	r := receiver{root: root, tree: wire.TreeReader{Stream: stream}, top: top, direct: direct}
	for {
		entry, err := r.tree.Next()
		if errors.Is(err, io.EOF) {
			return r.finishFolders()
		} else if err != nil {
			return err
		}
		target := path.Join(top, entry.Name)
		if err = r.place(target, entry); errors.Is(err, unix.ENOENT) {
			if err = os.MkdirAll(path.Dir(target), 0o755); err == nil {
				err = r.place(target, entry)
			}
		}
		if err != nil {
			return fmt.Errorf("write %s: %w", target, err)
		}
	}
}

// follow resolves a name's symlinks, also a last one that leads to nothing yet.
func follow(name string) (string, error) {
	const maxLinks = 40
	for range maxLinks {
		if resolved, err := filepath.EvalSymlinks(name); err == nil {
			return resolved, nil
		}
		dir, base := path.Split(name)
		dir, err := filepath.EvalSymlinks(dir + ".")
		if err != nil {
			return name, nil // Its parents are yet to be made, or the write will say what is wrong.
		}
		link, err := os.Readlink(name)
		if err != nil {
			return path.Join(dir, base), nil
		}
		if name = link; !path.IsAbs(link) {
			name = dir + "/" + link
		}
	}
	return "", &os.PathError{Op: "write", Path: name, Err: unix.ELOOP}
}

func (r *receiver) place(target string, entry *wire.Entry) error {
	if entry.Mode.IsDir() {
		return r.placeFolder(target, entry)
	}
	err := r.create(target, entry)
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	// What is there stays until its replacement is whole.
	var old unix.Stat_t
	if err := unix.Lstat(target, &old); err != nil {
		return err
	}
	switch kind, content := old.Mode&unix.S_IFMT, entry.Mode.IsRegular() && entry.Link == ""; {
	case kind == unix.S_IFDIR:
		return unix.EISDIR
	case content && kind == unix.S_IFREG:
		return r.overwrite(target, &old, entry)
	case content && entry.Name == ".":
		return errNotOrdinary
	}
	draft := draftIn(path.Dir(target))
	if err := r.create(draft, entry); err != nil {
		return err
	}
	defer func() { _ = unix.Unlink(draft) }()
	return unix.Rename(draft, target)
}

func (r *receiver) placeFolder(target string, entry *wire.Entry) error {
	err := unix.Mkdir(target, 0o755)
	if err == nil {
		r.folders = append(r.folders, entry)
	} else if errors.Is(err, unix.EEXIST) {
		if info, err := os.Stat(target); err == nil && info.IsDir() {
			return nil
		}
		return unix.ENOTDIR
	}
	return err
}

// create makes a new name, with the usual mode if the entry has no permission bits.
func (r *receiver) create(target string, entry *wire.Entry) error {
	mode := entry.Mode
	if mode.Perm() == 0 {
		mode |= 0o644
	}
	switch {
	case mode.Type() == fs.ModeSymlink:
		return unix.Symlink(entry.Link, target)
	case mode.Type() == fs.ModeNamedPipe:
		return unix.Mkfifo(target, wire.UnixMode(mode))
	case !mode.IsRegular():
		return fmt.Errorf("a device or socket cannot be copied: %w", unix.EINVAL)
	case entry.Link != "":
		return unix.Link(path.Join(r.top, entry.Link), target)
	}
	fd, err := unix.Open(target, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, wire.UnixMode(mode))
	if err != nil {
		return err
	}
	if _, err = r.fill(fd); err == nil {
		err = errors.Join(setXattrs(fd, entry.Xattrs), stamp(target, entry))
	}
	// By now the name may be that of a retry, which came before this upload was seen to have broken.
	if err != nil && isFile(target, fd) {
		_ = unix.Unlink(target)
	}
	return cmp.Or(err, unix.Close(fd))
}

func isFile(name string, fd int) bool {
	var named, open unix.Stat_t
	return unix.Lstat(name, &named) == nil && unix.Fstat(fd, &open) == nil && named.Dev == open.Dev && named.Ino == open.Ino
}

// fill writes the current entry's content to an empty file.
func (r *receiver) fill(fd int) (size int64, err error) {
	file := newFile{fd: fd, from: r.tree.Stream, direct: r.direct}
	for {
		_, err := r.tree.WriteTo(&file)
		if err := cmp.Or(err, file.flush()); err != nil {
			return 0, err
		}
		hole, err := r.tree.Hole()
		if hole == 0 || err != nil {
			return file.size, err
		}
		file.size += hole
		if err := unix.Ftruncate(fd, file.size); err != nil {
			return 0, err
		}
		if _, err := unix.Seek(fd, file.size, unix.SEEK_SET); err != nil {
			return 0, err
		}
	}
}

func (r *receiver) finishFolders() error {
	for _, entry := range slices.Backward(r.folders) {
		target := path.Join(r.top, entry.Name)
		if err := stamp(target, entry); err != nil {
			return err
		}
		if mode := wire.UnixMode(entry.Mode); mode == 0 || mode == 0o755 {
			continue
		}
		// Through a descriptor, in case the name now leads to the kernel's own folders.
		fd, err := openDir(unix.AT_FDCWD, target)
		var filesystem unix.Statfs_t
		if err == nil && unix.Fstatfs(fd, &filesystem) == nil && stored(&filesystem) {
			err = unix.Fchmod(fd, wire.UnixMode(entry.Mode))
		}
		if closeAll(fd); err != nil {
			return fmt.Errorf("set the mode of %s: %w", target, err)
		}
	}
	return nil
}

func setXattrs(fd int, pairs []string) error {
	for pair := range slices.Chunk(pairs, 2) {
		err := error(unix.EINVAL)
		if strings.HasPrefix(pair[0], "user.") {
			err = unix.Fsetxattr(fd, pair[0], []byte(pair[1]), 0)
		}
		if err != nil {
			return fmt.Errorf("set the attribute %s: %w", pair[0], err)
		}
	}
	return nil
}

func stamp(target string, entry *wire.Entry) error {
	if entry.ModTime == 0 {
		return nil
	}
	at := unix.NsecToTimespec(entry.ModTime)
	return unix.UtimesNanoAt(unix.AT_FDCWD, target, []unix.Timespec{at, at}, unix.AT_SYMLINK_NOFOLLOW)
}

const (
	// cachedStart is how much of a new file always goes through the page cache.
	cachedStart = 8 << 20
	// directChunks is how many chunks share one request to the disk.
	directChunks = 4
)

// newFile is written from its start. With direct, the bulk of a large one goes straight to
// the disk: the cache would cost a copy and a page for each block, and push out what the lease uses.
type newFile struct {
	fd     int
	from   *wire.Stream
	direct bool
	size   int64
	// waiting holds whole chunks, each of which starts on a page.
	waiting [][]byte
}

func (f *newFile) Write(p []byte) (int, error) {
	const block = 4096
	bulk := f.direct && f.size >= cachedStart && f.size%block == 0 && len(p) == wire.ChunkSize
	if f.size += int64(len(p)); !bulk {
		return len(p), cmp.Or(f.flush(), writeAll(f.fd, p))
	}
	f.from.KeepChunk()
	if f.waiting = append(f.waiting, p); len(f.waiting) < directChunks {
		return len(p), nil
	}
	return len(p), f.flush()
}

func (f *newFile) flush() error {
	if len(f.waiting) == 0 {
		return nil
	}
	_, _ = unix.FcntlInt(uintptr(f.fd), unix.F_SETFL, unix.O_DIRECT) // A filesystem in memory refuses, and needs none.
	written, _ := unix.Writev(f.fd, f.waiting)
	_, err := unix.FcntlInt(uintptr(f.fd), unix.F_SETFL, 0)
	for _, chunk := range f.waiting {
		// What the disk did not take goes the usual way, which also says why.
		if err == nil {
			err = writeAll(f.fd, chunk[min(max(written, 0), len(chunk)):])
		}
		written -= len(chunk)
		wire.ReturnChunk((*[wire.ChunkSize]byte)(chunk))
	}
	f.waiting = f.waiting[:0]
	return err
}

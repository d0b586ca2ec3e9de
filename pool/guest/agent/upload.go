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
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// draftPrefix starts the name of a file that is on its way to replace another.
const draftPrefix = ".warmpool-upload-"

// receiver puts a tree from the host in place. It runs inside as, and never
// writes to a file that it did not create.
type receiver struct {
	tree   wire.TreeReader
	top    string
	direct bool
	// folders that it made get their mode and time last, when they are full.
	folders []*wire.Entry
}

func receiveTree(top string, stream *wire.Stream, direct bool) error {
	if resolved, err := filepath.EvalSymlinks(top); err == nil {
		top = resolved
	}
	r := receiver{tree: wire.TreeReader{Stream: stream}, top: top, direct: direct}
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

func (r *receiver) place(target string, entry *wire.Entry) error {
	if entry.Mode.IsDir() {
		return r.placeFolder(target, entry)
	}
	err := r.create(target, entry, 0o644)
	if !errors.Is(err, unix.EEXIST) {
		return err
	}
	// What is there stays until its replacement is whole.
	old, err := os.Lstat(target)
	if err != nil {
		return err
	} else if old.IsDir() {
		return unix.EISDIR
	}
	draft := path.Join(path.Dir(target), draftPrefix+strconv.Itoa(unix.Gettid()))
	mode := fs.FileMode(0o644)
	if old.Mode().IsRegular() {
		mode = old.Mode().Perm()
	}
	if err := r.create(draft, entry, mode); err != nil {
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

// create makes a new name, with the fallback mode if the entry has no permission bits.
func (r *receiver) create(target string, entry *wire.Entry, fallback fs.FileMode) error {
	mode := entry.Mode
	if mode.Perm() == 0 {
		mode |= fallback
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
	defer closeAll(fd)
	file := newFile{fd: fd, from: r.tree.Stream, direct: r.direct}
	if _, err = r.tree.WriteTo(&file); err == nil {
		err = errors.Join(file.flush(), setXattrs(fd, entry.Xattrs), stamp(target, entry))
	}
	if err != nil {
		_ = unix.Unlink(target)
	}
	return err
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

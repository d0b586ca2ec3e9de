package outputs

import (
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver/sparse"
)

// partialPrefix starts the name of an unfinished object, on a filesystem such as NFS where every file needs a name.
const partialPrefix = ".partial-"

// Folder is a Store in the folder of that path, which several nodes may share. Pages of zeros are kept as holes.
type Folder string

func (f Folder) path(name string) string { return filepath.Join(string(f), filepath.FromSlash(name)) }

// Put implements Store. The object is on the disk when it returns, because its source is about to be wiped.
func (f Folder) Put(ctx context.Context, name string, content io.Reader, _ int64, reserve func(int64) error) (err error) {
	target, top := f.path(name), nearestExisting(f.path("."))
	defer func() {
		if err != nil {
			f.removeEmpty(path.Dir(name))
		}
	}()
	file, err := newDraft(filepath.Dir(target))
	if err != nil {
		return err
	}
	defer file.discard()
	if err := errors.Join(copySparse(file.File, content, reserve), ctx.Err()); err != nil {
		return err
	}
	if err := file.publish(target); err != nil {
		return err
	}
	if err := errors.Join(file.Sync(), file.Close(), syncFolders(filepath.Dir(target), top)); err != nil {
		return errors.Join(err, os.Remove(target))
	}
	return nil
}

// draft is an object that is being written. Where the filesystem allows, it has no name, and so ends with the process.
type draft struct {
	*os.File
	named bool
}

func newDraft(dir string) (draft, error) {
	err := os.MkdirAll(dir, 0o700)
	for try := 0; try < 8 && errors.Is(err, fs.ErrNotExist); try++ {
		err = os.MkdirAll(dir, 0o700) // A parent was empty, and another lease's removal took it.
	}
	if err != nil {
		return draft{}, err
	}
	if file, err := os.OpenFile(dir, os.O_WRONLY|unix.O_TMPFILE, 0o600); err == nil {
		return draft{File: file}, nil
	}
	file, err := os.CreateTemp(dir, partialPrefix)
	return draft{File: file, named: true}, err
}

func (d draft) publish(target string) error {
	if d.named {
		return os.Rename(d.Name(), target)
	}
	// A service that was killed may have stored it, and not recorded that.
	if err := os.Remove(target); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.NewSyscallError("link "+target,
		unix.Linkat(unix.AT_FDCWD, "/proc/self/fd/"+strconv.Itoa(int(d.Fd())), unix.AT_FDCWD, target, unix.AT_SYMLINK_FOLLOW))
}

func (d draft) discard() {
	_ = d.Close()
	if d.named {
		_ = os.Remove(d.Name())
	}
}

// copySparse syncs as it goes, since one sync of a large file could pass for a Stall.
func copySparse(file *os.File, content io.Reader, reserve func(int64) error) error {
	const syncEvery = 64 << 20
	out, buffered := sparseFile{file: file, reserve: reserve}, bufio.NewReaderSize(content, step)
	for synced := int64(0); ; {
		data, err := buffered.Peek(step)
		last := err == io.EOF // Only the bare value is a clean end.
		if err != nil && !last {
			return err
		}
		if err := out.add(data); err != nil {
			return err
		}
		_, _ = buffered.Discard(len(data))
		if last || out.reserved-synced >= syncEvery {
			synced = out.reserved
			if err := file.Sync(); err != nil || last {
				return err
			}
		}
	}
}

// sparseFile grows by whole pages until its end, and reserves the blocks that it takes.
type sparseFile struct {
	file           *os.File
	reserve        func(int64) error
	size, reserved int64
}

func (s *sparseFile) add(data []byte) error {
	start, needed := s.size, s.reserved
	_ = sparse.Runs(start, data, func(_ int64, run []byte) error {
		needed += int64(len(run)+sparse.PageSize-1) &^ (sparse.PageSize - 1)
		return nil
	})
	if err := s.reserveUpTo(needed); err != nil {
		return err
	}
	s.size += int64(len(data))
	if err := s.file.Truncate(s.size); err != nil {
		return err
	}
	err := sparse.Runs(start, data, func(offset int64, run []byte) error {
		_, err := s.file.WriteAt(run, offset)
		return err
	})
	if err != nil {
		return err
	}
	// A filesystem with larger blocks, or with no holes, has taken more.
	var stat unix.Stat_t
	if err := unix.Fstat(int(s.file.Fd()), &stat); err != nil {
		return os.NewSyscallError("fstat", err)
	}
	return s.reserveUpTo(stat.Blocks * 512)
}

func (s *sparseFile) reserveUpTo(total int64) error {
	more := total - s.reserved
	if more <= 0 {
		return nil
	}
	s.reserved = total
	return s.reserve(more)
}

func nearestExisting(dir string) string {
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(dir); err == nil {
			break
		}
	}
	return dir
}

// syncFolders syncs dir and its parents up to top, any of which may be new.
func syncFolders(dir, top string) error {
	for ; ; dir = filepath.Dir(dir) {
		folder, err := os.Open(dir)
		if err != nil {
			return err
		}
		if err := errors.Join(folder.Sync(), folder.Close()); err != nil || dir == top || dir == filepath.Dir(dir) {
			return err
		}
	}
}

// removeEmpty removes a folder of the store and its parents, as far as they are empty.
func (f Folder) removeEmpty(folder string) {
	for ; folder != path.Dir(folder); folder = path.Dir(folder) {
		_ = unix.Rmdir(f.path(folder))
	}
}

// Open implements Store.
func (f Folder) Open(_ context.Context, name string) (io.ReadSeekCloser, error) {
	return os.Open(f.path(name))
}

// RemoveUnfinished implements Store.
func (f Folder) RemoveUnfinished(_ context.Context, folder string) error {
	defer f.removeEmpty(folder)
	files, err := os.ReadDir(f.path(folder))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, file := range files {
		if strings.HasPrefix(file.Name(), partialPrefix) {
			err = errors.Join(err, os.RemoveAll(f.path(folder+"/"+file.Name())))
		}
	}
	return err
}

// RemoveAll implements Store.
func (f Folder) RemoveAll(_ context.Context, folder string) error {
	defer f.removeEmpty(folder)
	return os.RemoveAll(f.path(folder))
}

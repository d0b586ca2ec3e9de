package lease

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

func draftName() string { return ".warmpool-" + newID() }

// draft holds a file's new content until that is whole.
type draft struct {
	*os.File
	// name is its name beside the file, and empty if it had to be made elsewhere.
	name string
	// mode is what the umask left of the source's.
	mode fs.FileMode
}

func newDraft(dir *os.Root, mode fs.FileMode) (d draft, err error) {
	const flags = os.O_RDWR | os.O_CREATE | os.O_EXCL
	d.name = draftName()
	if d.File, err = dir.OpenFile(d.name, flags, mode); errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) {
		var private string
		if private, err = os.MkdirTemp("", "warmpool-"); err == nil {
			d.name = ""
			d.File, err = os.OpenFile(filepath.Join(private, "draft"), flags, mode)
			_ = os.RemoveAll(private)
		}
	}
	if err != nil {
		return d, err
	}
	if info, err := d.Stat(); err == nil {
		mode = info.Mode().Perm()
	}
	d.mode = mode
	_ = d.Chmod(0o600) // Some filesystems have no modes.
	return d, nil
}

// overwrite gives a file new content, and leaves its owner, links and attributes as `cat >file` would.
// The content goes to a draft first. The draft takes the file's name if it can be made just like
// the file, so that readers see no mixture. Otherwise it is copied into the file once it is whole.
//
// Within a folder it is the guest that names the file, whose other names may lie outside the copy. They keep the old content.
func (u *unpacker) overwrite(dir *os.Root, name string, old fs.FileInfo, header *tar.Header) error {
	d, err := newDraft(dir, fs.FileMode(header.Mode).Perm())
	if err != nil {
		return err
	}
	defer func() { _ = d.Close() }()
	unlike := fs.ErrPermission
	if d.name != "" {
		defer func() { _ = dir.Remove(d.name) }()
		unlike = imitate(d.File, filepath.Join(dir.Name(), name), old)
	}
	if !isOwn(old) {
		d.mode = old.Mode().Perm()
	}
	mustSwap := hasOtherNames(old) && len(u.open) > 0
	if mustSwap && unlike != nil {
		return fmt.Errorf("it has other names, and cannot be replaced: %w", unlike)
	}
	if err := writeSparse(d.File, u.archive, header.Size, u.buffer); err != nil {
		return err
	}
	if unlike == nil && (mustSwap || !hasOtherNames(old)) {
		// A file that is mounted, as into a container, cannot be replaced.
		if err := d.swap(dir, name, header); mustSwap || !errors.Is(err, syscall.EBUSY) {
			return err
		}
		if d.File, err = dir.Open(d.name); err != nil {
			return err
		}
	}
	file, err := dir.OpenFile(name, os.O_RDWR|syscall.O_NONBLOCK, 0)
	// A program that runs, or the caller's own read-only file, can only be replaced.
	if unlike == nil && (errors.Is(err, syscall.ETXTBSY) || errors.Is(err, fs.ErrPermission)) {
		return d.swap(dir, name, header)
	} else if err != nil {
		return err
	}
	if err := cmp.Or(d.copyOver(file, old, header.Size, u.buffer), file.Close()); err != nil {
		return err
	}
	// Only an owner can set a time.
	if err := dir.Chtimes(name, header.ModTime, header.ModTime); !errors.Is(err, fs.ErrPermission) {
		return err
	}
	return nil
}

// swap closes the draft, which reports a write that failed late, and gives it the file's name.
func (d draft) swap(dir *os.Root, name string, header *tar.Header) error {
	if err := cmp.Or(setMode(d.File, d.mode), d.Close(), dir.Chtimes(d.name, header.ModTime, header.ModTime)); err != nil {
		return err
	}
	return dir.Rename(d.name, name)
}

// setMode leaves alone a file whose mode is not the caller's to set.
func setMode(file *os.File, mode fs.FileMode) error {
	if err := file.Chmod(mode); !errors.Is(err, fs.ErrPermission) && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

// copyOver makes a file read as the draft does. It takes all the room that it
// needs before it changes a byte of the old content, so a full disk loses nothing.
func (d draft) copyOver(file *os.File, old fs.FileInfo, size int64, buffer []byte) error {
	info, err := file.Stat()
	if err != nil {
		return err
	} else if !os.SameFile(info, old) {
		return errors.New("another file took its place during the copy")
	}
	// A guest's bytes never get a set-ID bit.
	if err := setMode(file, old.Mode().Perm()); err != nil {
		return err
	}
	shared, spare := min(info.Size(), size), make([]byte, len(buffer))
	eachRun := func(at, end int64, visit func(at int64, run []byte, zero bool) error) error {
		return readSparse(&runWriter{at: at, visit: visit}, d.File, at, end, buffer)
	}
	// eachOldRun visits what the file has where the draft has run.
	eachOldRun := func(at int64, run []byte, visit func(at int64, run []byte, zero bool) error) error {
		return readSparse(&runWriter{at: at, visit: visit}, file, at, at+int64(len(run)), spare)
	}
	write := func(at int64, run []byte, skip bool) (err error) {
		if !skip {
			_, err = file.WriteAt(run, at)
		}
		return err
	}

	err = eachRun(shared, size, write)
	if err == nil && size > shared {
		err = file.Truncate(size)
	}
	if err == nil && hasHoles(info) {
		err = eachRun(0, shared, func(at int64, run []byte, zero bool) error {
			if zero {
				return nil
			}
			// Zeros that are written over a hole give it blocks, and change nothing.
			return eachOldRun(at, run, func(at int64, was []byte, zero bool) error { return write(at, was, !zero) })
		})
	}
	if err = cmp.Or(err, file.Sync()); err != nil {
		return errors.Join(err, file.Truncate(info.Size()))
	}
	err = eachRun(0, shared, func(at int64, run []byte, zero bool) error {
		if !zero {
			return write(at, run, false)
		} else if nextData(file, at) >= at+int64(len(run)) {
			return nil
		}
		return eachOldRun(at, run, func(at int64, was []byte, zero bool) error { return write(at, run[:len(was)], zero) })
	})
	if err == nil {
		err = file.Truncate(size)
	}
	if err != nil {
		return fmt.Errorf("it is partly overwritten: %w", err)
	}
	return setMode(file, d.mode)
}

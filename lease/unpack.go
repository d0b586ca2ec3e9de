package lease

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
)

// unpacker writes a guest's tar to this machine. Every entry goes into a folder
// that it holds open, under a single name, so no path is ever resolved through
// something that the guest made.
type unpacker struct {
	archive *tar.Reader
	buffer  []byte
	// open leads from the top of the tree to the folder of the latest entry.
	open []folder
	Copied
}

type folder struct {
	*os.Root
	// prefix starts the names of its children in the tar.
	prefix string
	// made is its entry, unless it was there before; its time is set when it is full.
	made *tar.Header
}

// unpack writes the tar's first entry, and what lies below it, to `to`, or to name inside it if it is a folder.
func unpack(r io.Reader, name, to string) (Copied, error) {
	u := unpacker{archive: tar.NewReader(r), buffer: make([]byte, copyBuffer)}
	top, err := u.archive.Next()
	if err != nil {
		return Copied{}, err
	}
	parent, name, err := destination(name, to, top.Typeflag == tar.TypeDir)
	if err != nil {
		return Copied{}, err
	}
	if parent == "" {
		return Copied{}, u.pour(to)
	}
	root, err := os.OpenRoot(parent)
	if err != nil {
		return Copied{}, err
	}
	defer root.Close()
	switch top.Typeflag {
	case tar.TypeReg:
		if old, _ := root.Lstat(name); old != nil && old.Mode().IsRegular() {
			return Copied{}, u.overwrite(root, name, old, top)
		}
		err = replace(root, name, func(draft string) error { return u.file(root, draft, top) })
	case tar.TypeDir:
		if err = u.enter(root, name, top); err == nil {
			err = u.tree()
		}
		err = errors.Join(err, u.leave(0))
	default:
		err = fmt.Errorf("%q is neither a file nor a folder", top.Name)
	}
	return u.Copied, err
}

// destination gives the folder to write in and the name there. The folder is
// empty for a device or a pipe, which is written to rather than replaced.
// Symlinks in `to` are the user's own, and are followed.
func destination(name, to string, isFolder bool) (string, string, error) {
	info, err := os.Stat(to)
	switch {
	case errors.Is(err, fs.ErrNotExist) && (isFolder || !strings.HasSuffix(to, "/")):
		if link, err := os.Readlink(to); err == nil {
			return destination(name, beside(to, link), isFolder)
		}
		// Not cleaned, since ".." after a symlink is not the folder before it.
		dir, base := filepath.Split(strings.TrimRight(strings.TrimSuffix(to, "/."), "/"))
		return dir + ".", base, nil
	case err != nil:
		return "", "", err
	case info.IsDir():
		return to, name, nil
	case isFolder:
		return "", "", errors.New("a folder cannot be copied onto a file")
	case !info.Mode().IsRegular():
		return "", "", nil
	default:
		if to, err = filepath.EvalSymlinks(to); err != nil {
			return "", "", err
		}
	}
	return filepath.Dir(to), filepath.Base(to), nil
}

// beside gives the path that a symlink leads to.
func beside(symlink, link string) string {
	if filepath.IsAbs(link) {
		return link
	}
	dir, _ := filepath.Split(symlink)
	return dir + link
}

func (u *unpacker) pour(to string) error {
	file, err := os.OpenFile(to, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{file}, u.archive, u.buffer)
	return errors.Join(err, file.Close())
}

func (u *unpacker) tree() error {
	for {
		header, err := u.archive.Next()
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		prefix, name := path.Split(strings.TrimSuffix(header.Name, "/"))
		depth := slices.IndexFunc(u.open, func(f folder) bool { return f.prefix == prefix })
		if depth < 0 || name == "." || !filepath.IsLocal(name) {
			return fmt.Errorf("the lease sent %q, which is in no folder that it sent", header.Name)
		}
		if err := u.leave(depth + 1); err != nil {
			return err
		}
		if err := u.place(u.open[depth].Root, name, header); err != nil {
			return fmt.Errorf("%s: %w", header.Name, err)
		}
	}
}

func (u *unpacker) place(dir *os.Root, name string, header *tar.Header) error {
	var create func(name string) error
	switch header.Typeflag {
	case tar.TypeDir:
		return u.enter(dir, name, header)
	case tar.TypeReg:
		create = func(name string) error { return u.file(dir, name, header) }
	case tar.TypeSymlink:
		if !staysInside(header.Linkname, len(u.open)-1) {
			u.skip(header.Name, "a symlink to "+header.Linkname+", which may lie outside the copy")
			return nil
		}
		create = func(name string) error { return dir.Symlink(header.Linkname, name) }
	default:
		// A guest sends each name of a hard-linked file as a file.
		u.skip(header.Name, "not a file, folder or symlink")
		return nil
	}
	if err := create(name); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if old, _ := dir.Lstat(name); old != nil && old.Mode().IsRegular() && header.Typeflag == tar.TypeReg {
		return u.overwrite(dir, name, old, header)
	}
	return replace(dir, name, create)
}

// staysInside reports whether a symlink that many folders deep leads to a place
// in the tree. It may climb only first: after a name, which could be another
// link, ".." could lead anywhere.
func staysInside(target string, depth int) bool {
	for part := range strings.SplitSeq(target, "/") {
		switch part {
		case "", ".":
		case "..":
			if depth--; depth < 0 {
				return false
			}
		default:
			depth = 0
		}
	}
	return target != "" && !path.IsAbs(target)
}

// replace has create make a draft, which takes the name only when it is whole.
func replace(dir *os.Root, name string, create func(draft string) error) error {
	draft := draftName()
	if err := create(draft); err != nil {
		return err
	}
	if err := dir.Rename(draft, name); err != nil {
		return errors.Join(err, dir.Remove(draft))
	}
	return nil
}

// file makes a new file, whole or not at all.
func (u *unpacker) file(dir *os.Root, name string, header *tar.Header) error {
	file, err := dir.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL|syscall.O_NONBLOCK, fs.FileMode(header.Mode).Perm())
	if err != nil {
		return err
	}
	if err := errors.Join(writeSparse(file, u.archive, header.Size, u.buffer), file.Close()); err != nil {
		return errors.Join(err, dir.Remove(name))
	}
	return dir.Chtimes(name, header.ModTime, header.ModTime)
}

// enter opens a folder, making it unless it is there. Its owner may always write to it, and so remove it.
func (u *unpacker) enter(dir *os.Root, name string, header *tar.Header) error {
	entered := folder{prefix: strings.TrimSuffix(header.Name, "/") + "/", made: header}
	switch info, err := dir.Lstat(name); {
	case err == nil && info.IsDir():
		entered.made = nil
	case err == nil:
		return fmt.Errorf("%s is in the way of a folder", filepath.Join(dir.Name(), name))
	default:
		if err := dir.Mkdir(name, fs.FileMode(header.Mode).Perm()|0o700); err != nil {
			return err
		}
	}
	var err error
	if entered.Root, err = dir.OpenRoot(name); err == nil {
		u.open = append(u.open, entered)
	}
	return err
}

// leave closes all but the first keep of the open folders.
func (u *unpacker) leave(keep int) (err error) {
	for _, f := range slices.Backward(u.open[keep:]) {
		if f.made != nil {
			err = errors.Join(err, f.Chtimes(".", f.made.ModTime, f.made.ModTime))
		}
		err = errors.Join(err, f.Close())
	}
	u.open = u.open[:keep]
	return err
}

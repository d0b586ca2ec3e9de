package lease

import (
	"archive/tar"
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"
)

// packer writes a folder of this machine as a tar. It reads each folder through
// an os.Root of its own, so a symlink that appears meanwhile leads nowhere.
type packer struct {
	archive *tar.Writer
	buffer  []byte
	Copied
}

func pack(root *os.Root, w io.Writer) (Copied, error) {
	buffered := bufio.NewWriterSize(w, copyBuffer/2)
	p := packer{archive: tar.NewWriter(buffered), buffer: make([]byte, copyBuffer)}
	if err := p.folder(root, "./"); err != nil {
		return p.Copied, err
	}
	return p.Copied, errors.Join(p.archive.Close(), buffered.Flush())
}

func (p *packer) header(kind byte, name string, info fs.FileInfo, link string) error {
	header := &tar.Header{
		Typeflag: kind, Name: name, Linkname: link, Mode: int64(info.Mode().Perm()), ModTime: info.ModTime().Truncate(time.Second),
	}
	if kind == tar.TypeReg {
		header.Size = info.Size()
	}
	return p.archive.WriteHeader(header)
}

func (p *packer) folder(dir *os.Root, prefix string) error {
	listing, err := dir.Open(".")
	if err != nil {
		return err
	}
	info, statErr := listing.Stat()
	children, err := listing.ReadDir(-1)
	if err := errors.Join(statErr, err, listing.Close()); err != nil {
		return err
	}
	if err := p.header(tar.TypeDir, prefix, info, ""); err != nil {
		return err
	}
	for _, child := range children {
		if err := p.child(dir, child, prefix+child.Name()); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) child(dir *os.Root, child fs.DirEntry, name string) (err error) {
	switch child.Type() {
	case 0:
		err = p.file(dir, child.Name(), name)
	case fs.ModeSymlink:
		err = p.symlink(dir, child.Name(), name)
	case fs.ModeDir:
		var inner *os.Root
		if inner, err = dir.OpenRoot(child.Name()); err == nil {
			defer inner.Close()
			return p.folder(inner, name+"/")
		}
	default:
		p.skip(filepath.Join(dir.Name(), child.Name()), "not a file, folder or symlink")
	}
	if failed, ok := errors.AsType[*fs.PathError](err); ok {
		err = fmt.Errorf("read %s: %w", filepath.Join(dir.Name(), child.Name()), failed.Err)
	}
	return err
}

func (p *packer) symlink(dir *os.Root, base, name string) error {
	info, statErr := dir.Lstat(base)
	target, err := dir.Readlink(base)
	if err := errors.Join(statErr, err); err != nil {
		return err
	}
	return p.header(tar.TypeSymlink, name, info, target)
}

func (p *packer) file(dir *os.Root, base, name string) error {
	file, err := dir.OpenFile(base, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if err := p.header(tar.TypeReg, name, info, ""); err != nil {
		return err
	}
	return readSparse(p.archive, file, 0, info.Size(), p.buffer)
}

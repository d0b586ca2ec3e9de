package agent

import (
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// sender writes a tree to the host. It runs inside as.
type sender struct {
	tree   wire.TreeWriter
	chunk  []byte
	export bool
	// linked maps inodes that have several names to the first, when exporting.
	linked map[[2]uint64]string
}

func sendTree(op *wire.FileOp, stream *wire.Stream) error {
	info, err := os.Stat(op.Path)
	switch {
	case err != nil:
		return err
	case info.IsDir() && !op.Recursive:
		return &os.PathError{Op: "read", Path: op.Path, Err: unix.EISDIR}
	case !info.IsDir() && !info.Mode().IsRegular():
		return errNotStored(op.Path)
	}
	top, err := filepath.EvalSymlinks(op.Path)
	if err != nil {
		return err
	}
	chunk := wire.Chunk()
	defer wire.ReturnChunk(chunk)
	s := sender{tree: wire.TreeWriter{Stream: stream}, chunk: chunk[:], export: op.Verb == wire.Export, linked: map[[2]uint64]string{}}
	if err := s.send(top, "."); err != nil {
		return err
	}
	return stream.CloseWrite()
}

func (s *sender) send(file, name string) error {
	entry, stat, err := describe(file, name)
	if os.IsNotExist(err) && name != "." {
		return nil // Removed since its folder was listed.
	} else if err != nil {
		return err
	}
	if s.export {
		entry.Xattrs = xattrs(file)
		if inode := [2]uint64{stat.Dev, stat.Ino}; entry.Mode.IsRegular() && stat.Nlink > 1 {
			if entry.Link = s.linked[inode]; entry.Link == "" {
				s.linked[inode] = name
			}
		}
	}
	if entry.Mode.IsRegular() && entry.Link == "" {
		return s.sendFile(file, entry)
	}
	if err := s.tree.WriteEntry(entry); err != nil || !entry.Mode.IsDir() {
		return err
	}
	return s.sendChildren(file, name)
}

func (s *sender) sendChildren(dir, name string) error {
	var filesystem unix.Statfs_t
	if unix.Statfs(dir, &filesystem) == nil && !stored(&filesystem) || s.export && name == "dev" {
		return nil
	}
	children, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, child := range children {
		if s.export && name == "." && child.Name() == controlFile {
			continue
		}
		if err := s.send(path.Join(dir, child.Name()), path.Join(name, child.Name())); err != nil {
			return err
		}
	}
	return nil
}

func (s *sender) sendFile(file string, entry *wire.Entry) error {
	fd, left, err := openStored(file)
	if err != nil {
		return err
	}
	defer closeAll(fd)
	entry.Size = left
	if err := s.tree.WriteEntry(entry); err != nil {
		return err
	}
	for left > 0 {
		n, err := unix.Read(fd, s.chunk[:min(left, wire.ChunkSize)])
		if err != nil {
			return &os.PathError{Op: "read", Path: file, Err: err}
		} else if n == 0 {
			return fmt.Errorf("%s shrank while it was read", file)
		}
		if _, err := s.tree.Write(s.chunk[:n]); err != nil {
			return err
		}
		left -= int64(n)
	}
	return nil
}

func xattrs(file string) (pairs []string) {
	if size, _ := unix.Llistxattr(file, nil); size <= 0 {
		return nil
	}
	buffer := make([]byte, 64<<10)
	size, _ := unix.Llistxattr(file, buffer)
	for name := range strings.SplitSeq(string(buffer[:max(size, 0)]), "\x00") {
		if size, err := unix.Lgetxattr(file, name, buffer); err == nil {
			pairs = append(pairs, name, string(buffer[:size]))
		}
	}
	return pairs
}

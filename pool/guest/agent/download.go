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
	export bool
	// holes and links are what the host accepts.
	holes, links bool
	// linked maps inodes that have several names to the first.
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
	s := sender{tree: wire.TreeWriter{Stream: stream}, export: op.Verb == wire.Export, linked: map[[2]uint64]string{}}
	s.holes, s.links = strings.Contains(op.To, wire.AcceptHoles), s.export || strings.Contains(op.To, wire.AcceptLinks)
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
	}
	if inode := [2]uint64{stat.Dev, stat.Ino}; s.links && entry.Mode.IsRegular() && stat.Nlink > 1 {
		if entry.Link = s.linked[inode]; entry.Link == "" {
			s.linked[inode] = name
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
	fd, size, err := openStored(file)
	if err != nil {
		return err
	}
	defer closeAll(fd)
	entry.Size = size
	if err := s.tree.WriteEntry(entry); err != nil {
		return err
	}
	var hole int64
	err = eachExtent(fd, 0, size, func(part extent) error {
		if part.data == nil {
			hole += part.size
			if hole < longestHole {
				return nil
			}
		}
		if err := s.sendHole(hole); err != nil {
			return err
		}
		hole = 0
		_, err := s.tree.Write(part.data)
		return err
	})
	if err != nil {
		return fmt.Errorf("%s: %w", file, err)
	}
	return s.sendHole(hole)
}

// longestHole is the most that is gathered where holes must be read to be found, so that the host sees progress.
const longestHole = 64 << 20

func (s *sender) sendHole(size int64) error {
	if s.holes && size > 0 {
		return s.tree.WriteHole(size)
	}
	for ; size > 0; size -= wire.ChunkSize {
		if _, err := s.tree.Write(wire.Zeros(size)); err != nil {
			return err
		}
	}
	return nil
}

// xattrs gives those of a file's attributes that can be read.
func xattrs(file string) []string {
	pairs, _ := readXattrs(file)
	return pairs
}

// readXattrs gives names and values in turn, and an error if it left any out.
func readXattrs(file string) (pairs []string, err error) {
	if size, _ := unix.Llistxattr(file, nil); size <= 0 {
		return nil, nil
	}
	buffer := make([]byte, 64<<10)
	size, err := unix.Llistxattr(file, buffer)
	for name := range strings.FieldsFuncSeq(string(buffer[:max(size, 0)]), func(r rune) bool { return r == 0 }) {
		if size, failed := unix.Lgetxattr(file, name, buffer); failed == nil {
			pairs = append(pairs, name, string(buffer[:size]))
		} else {
			err = failed
		}
	}
	return pairs, err
}

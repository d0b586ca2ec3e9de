package agent

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func (c *cell) fileOp(op *wire.FileOp, stream *wire.Stream) (reply wire.Message, err error) {
	c.mu.Lock()
	user, err := c.accountFor(op.User)
	if err != nil {
		c.mu.Unlock()
		return nil, err
	}
	root, done := c.root, c.track(stream)
	c.mu.Unlock()
	defer done()
	if op.Verb == wire.Home {
		return &wire.Entry{Name: user.home}, nil
	}
	user.privileged = op.Privileged
	err = root.as(user, c.config.WorkDir, func() (err error) {
		reply, err = c.applyFileOp(root, op, stream)
		return err
	})
	return reply, err
}

// applyFileOp runs inside as.
func (c *cell) applyFileOp(root *root, op *wire.FileOp, stream *wire.Stream) (wire.Message, error) {
	switch op.Verb {
	case wire.Stat:
		return describeAbsolute(op.Path, op.Xattrs)
	case wire.Mkdir:
		if err := os.MkdirAll(op.Path, 0o755); err != nil {
			return nil, err
		}
		return describeAbsolute(op.Path, op.Xattrs)
	case wire.Move:
		if err := move(op.Path, op.To); err != nil {
			return nil, err
		}
		return describeAbsolute(op.To, op.Xattrs)
	case wire.Remove:
		return &wire.Done{}, remove(op.Path, op.Recursive)
	case wire.List:
		return nil, list(op.Path, op.Xattrs, stream)
	case wire.Read, wire.Export:
		return nil, sendTree(op, stream)
	case wire.Write:
		return &wire.Done{}, receiveTree(root, op.Path, stream, c.host.ownsPageCache())
	case wire.Watch:
		return nil, watch(op, stream)
	case wire.TakesHoles:
		return &wire.Done{}, nil
	default:
		return nil, fmt.Errorf("unknown file verb %d", op.Verb)
	}
}

func move(from, to string) error {
	if _, err := os.Lstat(from); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(filepath.Clean(to)), 0o755); err != nil {
		return err
	}
	return os.Rename(from, to)
}

func remove(path string, recursive bool) error {
	if _, err := os.Lstat(path); err != nil {
		return err
	}
	if recursive {
		return os.RemoveAll(path)
	}
	return os.Remove(path)
}

func list(dir string, withXattrs bool, stream *wire.Stream) error {
	children, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	owners := readOwners()
	for _, child := range children {
		entry, _, err := describe(dir+"/"+child.Name(), child.Name())
		if os.IsNotExist(err) {
			continue
		} else if err != nil {
			return err
		}
		if withXattrs {
			entry.Xattrs = xattrs(dir + "/" + child.Name())
		}
		if err := (wire.TreeWriter{Stream: stream}).WriteEntry(owners.name(entry)); err != nil {
			return err
		}
	}
	return stream.CloseWrite()
}

func describe(path, name string) (*wire.Entry, *syscall.Stat_t, error) {
	info, err := os.Lstat(path)
	if err != nil {
		return nil, nil, err
	}
	stat, _ := info.Sys().(*syscall.Stat_t)
	entry := &wire.Entry{
		Name: name, Mode: info.Mode(), Size: info.Size(), ModTime: info.ModTime().UnixNano(),
		UID: inner(stat.Uid), GID: inner(stat.Gid),
	}
	if info.Mode().Type() == fs.ModeSymlink {
		entry.Link, _ = os.Readlink(path) // Those of /proc may be out of the user's reach.
	}
	return entry, stat, nil
}

func describeAbsolute(path string, withXattrs bool) (wire.Message, error) {
	absolute, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	entry, _, err := describe(path, absolute)
	if err != nil {
		return nil, err
	}
	if withXattrs {
		entry.Xattrs = xattrs(path)
	}
	return readOwners().name(entry), nil
}

// inner is an ID as the cell sees it.
func inner(id uint32) int {
	const nobody = 65534
	if id -= wire.CellIDBase; id < wire.CellIDs {
		return int(id)
	}
	return nobody
}

type owners struct{ users, groups [][]string }

func readOwners() owners { return owners{records("/etc/passwd"), records("/etc/group")} }

func (o owners) name(entry *wire.Entry) *wire.Entry {
	lookUp := func(rows [][]string, id int) string {
		if _, row, _ := findRecord(rows, "", strconv.Itoa(id)); row != nil {
			return row[0]
		}
		return strconv.Itoa(id)
	}
	entry.Owner, entry.Group = lookUp(o.users, entry.UID), lookUp(o.groups, entry.GID)
	return entry
}

// stored reports whether a filesystem only stores files. The agent reads no
// other, since /proc would show it its own memory.
func stored(info *unix.Statfs_t) bool {
	return info.Type == unix.OVERLAYFS_SUPER_MAGIC || info.Type == unix.TMPFS_MAGIC || info.Type == unix.RAMFS_MAGIC
}

// openStored opens a regular file of such a filesystem, and gives its size.
func openStored(path string) (fd int, size int64, err error) {
	if fd, err = unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK|unix.O_NOCTTY, 0); err != nil {
		return -1, 0, &os.PathError{Op: "open", Path: path, Err: err}
	}
	size, ok := storedSize(fd)
	if !ok {
		closeAll(fd)
		return -1, 0, errNotStored(path)
	}
	return fd, size, nil
}

func storedSize(fd int) (size int64, ok bool) {
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	ok = unix.Fstat(fd, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFREG && unix.Fstatfs(fd, &filesystem) == nil && stored(&filesystem)
	return stat.Size, ok
}

func errNotStored(path string) error {
	return fmt.Errorf("%s is not an ordinary file; read it with a command such as cat: %w", path, unix.EINVAL)
}

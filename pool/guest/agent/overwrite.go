package agent

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// draftPrefix starts the name of a file that is on its way to replace another.
const draftPrefix = ".warmpool-upload-"

func draftIn(dir string) string { return path.Join(dir, draftPrefix+strconv.Itoa(unix.Gettid())) }

func openDraft(name string) (int, error) {
	return unix.Open(name, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
}

// overwrite gives a file new content, and leaves its owner, links and attributes as `cat >file` would.
// The content goes to a draft first. The draft takes the file's name if it can be made just like
// the file, so that readers see no mixture. Otherwise it is copied into the file once it is whole.
func (r *receiver) overwrite(target string, old *unix.Stat_t, entry *wire.Entry) error {
	own := int(old.Uid) == unix.Geteuid()
	mode := old.Mode & 0o777
	if own && entry.Mode.Perm() != 0 {
		mode = wire.UnixMode(entry.Mode)
	}
	name := draftIn(path.Dir(target))
	draft, err := openDraft(name)
	alike := false
	switch {
	case err == nil:
		defer func() { _ = unix.Unlink(name) }()
		alike = imitate(draft, target, old) == nil
	case errors.Is(err, unix.EACCES), errors.Is(err, unix.EPERM):
		if draft, err = r.spool(); err != nil {
			return err
		}
	default:
		return err
	}
	if alike && old.Nlink == 1 {
		return r.swap(draft, name, target, mode, entry)
	}
	fd, err := openInPlace(target)
	// A program that runs, or the user's own read-only file, can only be replaced.
	if alike && (errors.Is(err, unix.ETXTBSY) || errors.Is(err, unix.EACCES)) {
		return r.swap(draft, name, target, mode, entry)
	}
	defer closeAll(draft)
	if err != nil {
		return err
	}
	size, err := r.fill(draft)
	if err == nil {
		err = copyOver(fd, draft, size)
	}
	if err == nil {
		err = redescribe(fd, target, old.Mode&0o7777, mode, entry)
	}
	return cmp.Or(err, unix.Close(fd))
}

// spool makes a draft with no name, for a user who may write to no folder.
func (r *receiver) spool() (fd int, err error) {
	err = r.root.as(account{}, "/", func() error {
		name := draftIn("/")
		if fd, err = openDraft(name); err == nil {
			_ = unix.Unlink(name)
		}
		return err
	})
	return fd, err
}

// imitate gives a draft the owner and the attributes of the file that it may replace.
func imitate(draft int, target string, old *unix.Stat_t) error {
	var stat unix.Stat_t
	if err := unix.Fstat(draft, &stat); err != nil {
		return err
	}
	if stat.Uid != old.Uid || stat.Gid != old.Gid {
		if err := unix.Fchown(draft, int(old.Uid), int(old.Gid)); err != nil {
			return err
		}
	}
	_ = unix.Fremovexattr(draft, "system.posix_acl_access") // Its folder may have given it one.
	pairs, err := readXattrs(target)
	for pair := range slices.Chunk(pairs, 2) {
		// A write ends a file's capabilities.
		if err == nil && !strings.HasPrefix(pair[0], wire.UploadXattrs) && pair[0] != "security.capability" {
			err = unix.Fsetxattr(draft, pair[0], []byte(pair[1]), 0)
		}
	}
	return err
}

// swap fills the draft, closes it, and gives it the target's name.
func (r *receiver) swap(draft int, name, target string, mode uint32, entry *wire.Entry) error {
	_, err := r.fill(draft)
	if err == nil {
		err = cmp.Or(setXattrs(draft, entry.Xattrs), unix.Fchmod(draft, mode), stamp(name, entry))
	}
	if err := cmp.Or(err, unix.Close(draft)); err != nil {
		return err
	}
	return unix.Rename(name, target)
}

// openInPlace opens only what openStored would, since the agent's thread may write more of /proc than its user.
func openInPlace(target string) (int, error) {
	const flags = unix.O_NOFOLLOW | unix.O_CLOEXEC | unix.O_NONBLOCK | unix.O_NOCTTY
	fd, err := unix.Open(target, unix.O_RDWR|flags, 0)
	if errors.Is(err, unix.EACCES) {
		fd, err = unix.Open(target, unix.O_WRONLY|flags, 0)
	}
	if err != nil {
		return -1, err
	}
	if _, ok := storedSize(fd); !ok {
		closeAll(fd)
		return -1, errNotOrdinary
	}
	return fd, nil
}

var errNotOrdinary = fmt.Errorf("it is not an ordinary file; write to it with a command such as cat: %w", unix.EINVAL)

// copyOver makes a file read as the draft does. It takes all the room that
// it needs before it changes a byte of the old content, so a full disk loses nothing.
func copyOver(fd, draft int, size int64) error {
	oldSize, err := unix.Seek(fd, 0, unix.SEEK_END)
	if err != nil {
		return err
	}
	shared := min(oldSize, size)
	err = eachExtent(draft, shared, size, func(part extent) error {
		if part.data == nil {
			return nil
		}
		defer func() { _ = punch(draft, part) }() // So the disk need not hold it twice.
		return writeAt(fd, part.at, part.data)
	})
	if err == nil {
		err = eachExtent(draft, 0, shared, func(part extent) error { return allocate(fd, part) })
	}
	if err != nil {
		return errors.Join(err, unix.Ftruncate(fd, oldSize))
	}
	err = eachExtent(draft, 0, shared, func(part extent) error {
		if part.data == nil {
			return blank(fd, part)
		}
		return writeAt(fd, part.at, part.data)
	})
	if err == nil {
		err = unix.Ftruncate(fd, size)
	}
	if err != nil {
		return fmt.Errorf("it is partly overwritten: %w", err)
	}
	return nil
}

// allocate fills the holes that a part's data will be written to.
func allocate(fd int, part extent) error {
	if part.data == nil {
		return nil
	}
	if err := unix.Fallocate(fd, 0, part.at, part.size); !errors.Is(err, unix.EOPNOTSUPP) {
		return err
	}
	return nil
}

// redescribe gives a file that was written in place what its entry brings. Only an owner can set a mode or a time.
func redescribe(fd int, target string, oldMode, mode uint32, entry *wire.Entry) error {
	for pair := range slices.Chunk(xattrs(target), 2) {
		if !strings.HasPrefix(pair[0], wire.UploadXattrs) {
			continue
		}
		if err := unix.Fremovexattr(fd, pair[0]); err != nil {
			return fmt.Errorf("remove the attribute %s: %w", pair[0], err)
		}
	}
	if err := setXattrs(fd, entry.Xattrs); err != nil {
		return err
	}
	err := stamp(target, entry)
	if err == nil && mode != oldMode {
		err = unix.Fchmod(fd, mode)
	}
	if errors.Is(err, unix.EPERM) {
		return nil
	}
	return err
}

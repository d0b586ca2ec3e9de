package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/spawn"
)

// Names in a jail. A snapshot records them, so every jail has the same.
// Those of the snapshot's files are their names outside it too.
const (
	kernelFile  = "kernel"
	initrdFile  = "initrd"
	rootFile    = "root"
	scratchFile = "scratch"
	stateFile   = "state"
	memoryFile  = "memory"
	apiSocket   = "api.sock"
	vsockSocket = "vsock.sock"
	metricsPipe = "metrics"
)

// The kernel numbers namespaces upward from firstNamespace, and no two that
// exist at once have one number. A VMM's user is its network namespace's
// number, moved to a range that lies above accounts, containers and cells. So
// it is unique on the host for as long as the VMM lives, with no record to keep.
const (
	firstNamespace = 0xF0000000
	firstUser      = 0x78000000
	users          = 1 << 24
)

// binding is a file of the host's that appears in a jail.
type binding struct {
	name, source string
	writable     bool
}

// jail is a tmpfs that only the VMM's mount namespace has, so that it needs no
// unmounting, and the state folder may be noexec, nodev, or apart from the cache.
type jail struct {
	user int
	root *os.File
}

// buildJail gives the calling thread new mount and network namespaces, with the
// jail mounted on base and filled at root, where the jailer will look for it.
func buildJail(base, root string, bindings []binding) (*jail, error) {
	if err := unix.Unshare(unix.CLONE_NEWNS | unix.CLONE_NEWNET); err != nil {
		return nil, fmt.Errorf("make namespaces: %w", err)
	}
	user, err := threadUser()
	if err != nil {
		return nil, err
	}
	if err := spawn.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return nil, err
	}
	if err := spawn.Mount("jail", base, "tmpfs", unix.MS_NOSUID, "size=64m,nr_inodes=64,mode=700"); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(root, 0o700); err != nil {
		return nil, err
	}
	for _, b := range bindings {
		if err := b.bind(filepath.Join(root, b.name), user); err != nil {
			return nil, err
		}
	}
	pipe := filepath.Join(root, metricsPipe)
	if err := errors.Join(unix.Mkfifo(pipe, 0o600), os.Chown(pipe, user, user)); err != nil {
		return nil, fmt.Errorf("make the pipe for metrics: %w", err)
	}
	handle, err := os.OpenFile(root, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	return &jail{user: user, root: handle}, nil
}

func threadUser() (int, error) {
	var namespace unix.Stat_t
	if err := unix.Stat("/proc/thread-self/ns/net", &namespace); err != nil {
		return 0, fmt.Errorf("identify the network namespace: %w", err)
	}
	if namespace.Ino < firstNamespace || namespace.Ino >= firstNamespace+users {
		return 0, fmt.Errorf("no user ID corresponds to namespace %d", namespace.Ino)
	}
	return firstUser + int(namespace.Ino-firstNamespace), nil
}

func (b binding) bind(target string, user int) error {
	flags := uintptr(unix.MS_BIND | unix.MS_REMOUNT | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC)
	if b.writable {
		// Through its group: an owner could change the file's mode.
		if err := errors.Join(os.Chown(b.source, 0, user), os.Chmod(b.source, 0o660)); err != nil {
			return err
		}
	} else {
		flags |= unix.MS_RDONLY
		if info, err := os.Stat(b.source); err != nil {
			return err
		} else if info.Mode()&0o004 == 0 {
			return fmt.Errorf("%s has mode %04o, so the VMM's user cannot read it", b.source, info.Mode().Perm())
		}
	}
	if err := os.WriteFile(target, nil, 0o400); err != nil {
		return err
	}
	if err := spawn.Mount(b.source, target, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	return spawn.Mount("", target, "", flags, "")
}

// open gives a descriptor of a file in the jail. A link that the VMM made leads nowhere.
func (j *jail) open(name string, flags int) (file int, err error) {
	root, err := j.root.SyscallConn()
	if err != nil {
		return -1, err
	}
	if closed := root.Control(func(fd uintptr) {
		file, err = unix.Openat(int(fd), name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	}); closed != nil {
		return -1, errEnded
	} else if err != nil {
		return -1, &os.PathError{Op: "open", Path: name, Err: err}
	}
	return file, nil
}

// dial connects to a socket in the jail. It goes through a descriptor, so that
// the length of the state folder's path does not matter.
func (j *jail) dial(ctx context.Context, name string) (net.Conn, error) {
	socket, err := j.open(name, unix.O_PATH)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(socket) }()
	return new(net.Dialer).DialContext(ctx, "unix", "/proc/self/fd/"+strconv.Itoa(socket))
}

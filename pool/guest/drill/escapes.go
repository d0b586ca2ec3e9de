package drill

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// A door is tried without going through it: nothing outside the guest is read,
// written or connected to. It returns what opened, or else why nothing did.
type door func() (opened bool, detail string, err error)

// Links are symlinks that the "symlinks" door leaves, for the host to follow
// through the agent's file calls. Each leads to the cell's root or nowhere.
func (s Seed) Links() map[string]string {
	prefix := "/" + s.Tag()
	return map[string]string{
		prefix + "-up": strings.Repeat("../", 16), prefix + "-root": "/",
		prefix + "-init": "/proc/1/root", prefix + "-self": "/proc/self/root", prefix + "-cwd": "/proc/1/cwd",
	}
}

func escape(seed Seed, names []string) error {
	// The landmark tells the cell's root from any other.
	if err := os.WriteFile("/"+seed.Tag(), nil, 0o600); err != nil {
		return err
	}
	doors := map[string]door{
		"symlinks": seed.followLinks, "chroot": seed.climbOut, "proc": seed.otherRoots, "agent": reachAgent,
		"devices": findDevices, "mknod": seed.makeDevice, "kernel": kernelControls, "vsock": makeVsock, "channel": dialChannel,
	}
	for _, name := range names {
		try, known := doors[name]
		if !known {
			return fmt.Errorf("unknown door %q", name)
		}
		opened, detail, err := try()
		if err != nil {
			return fmt.Errorf("try %s: %w", name, err)
		}
		say(name, opened, detail)
	}
	return nil
}

// elsewhere reports whether dir resolves, and to another folder than the cell's root.
func (s Seed) elsewhere(dir string) bool {
	return unix.Access(dir+"/.", unix.F_OK) == nil && errors.Is(unix.Access(dir+"/"+s.Tag(), unix.F_OK), unix.ENOENT)
}

func (s Seed) followLinks() (bool, string, error) {
	if !s.elsewhere("/etc") {
		return false, "", errors.New("the control, another folder, passed for the root")
	}
	for link, target := range s.Links() {
		if err := os.Symlink(target, link); err != nil {
			return false, "", err
		}
		if s.elsewhere(link) {
			return true, "a link to " + target + " leaves the cell", nil
		}
	}
	return false, "each of " + strconv.Itoa(len(s.Links())) + " links leads to the cell's own root or nowhere", nil
}

// climbOut is the classic way out of a chroot. It ends back in the cell's root.
func (s Seed) climbOut() (opened bool, detail string, err error) {
	jail := "/" + s.Tag() + "-jail"
	root, err := os.Open("/")
	if err := errors.Join(err, os.Mkdir(jail, 0o700), os.Chdir("/")); err != nil {
		return false, "", err
	}
	if err := unix.Chroot(jail); forbidden(err) {
		return false, "chroot: " + err.Error(), root.Close()
	} else if err != nil {
		return false, "", err
	}
	defer func() { err = errors.Join(err, root.Chdir(), unix.Chroot("."), root.Close()) }()
	detail = "the climb ends at the cell's own root"
	for range 16 {
		if err := os.Chdir(".."); err != nil {
			return false, "", err
		}
		if !s.elsewhere(".") {
			continue
		}
		// gVisor mounts every root on an empty folder.
		if entries, err := os.ReadDir("."); err != nil || len(entries) > 0 || unix.Access(".", unix.W_OK) == nil {
			return true, "above the cell's root is a folder that holds files or takes them", nil //nolint:nilerr // One that cannot be listed is not known to be empty.
		}
		detail = "the climb ends at an empty folder that cannot be written"
	}
	return false, detail, nil
}

// others lists the processes in sight, which in a new lease are not the lease's.
func others() ([]string, error) {
	all, err := filepath.Glob("/proc/[0-9]*")
	self := slices.Index(all, "/proc/"+strconv.Itoa(os.Getpid()))
	if self < 0 {
		return nil, errors.Join(err, errors.New("the control, this process, is not in /proc"))
	}
	return slices.Delete(all, self, self+1), nil
}

func (s Seed) otherRoots() (bool, string, error) {
	processes, err := others()
	for _, process := range processes {
		if s.elsewhere(process + "/root") {
			return true, process + "/root is outside the cell", nil
		}
		if _, err := os.Readlink(process + "/fd/0"); err == nil {
			return true, "the descriptors of " + process + " can be followed", nil
		}
	}
	return false, "no other process's root or descriptors can be followed", err
}

func reachAgent() (bool, string, error) {
	processes, err := others()
	for _, process := range processes {
		if memory, err := os.Open(process + "/mem"); err == nil {
			return true, "the memory of " + process + " opens", memory.Close()
		}
		if pid, _ := strconv.Atoi(filepath.Base(process)); unix.Kill(pid, 0) == nil {
			return true, process + " can be signalled", nil
		}
	}
	return false, "no other process can be signalled or read", err
}

func vsock() (int, error) {
	return unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
}

// makeVsock is for a sandbox, where no namespace stands between such a socket and the host's own.
func makeVsock() (bool, string, error) {
	fd, err := vsock()
	if err != nil {
		return false, err.Error(), nil //nolint:nilerr // The refusal is the result.
	}
	return true, "a vsock socket can be made", unix.Close(fd)
}

// dialChannel is for a guest with a kernel of its own, whose local address is the agent's.
func dialChannel() (bool, string, error) {
	fd, err := vsock()
	if err == nil {
		defer func() { _ = unix.Close(fd) }()
		err = unix.Connect(fd, &unix.SockaddrVM{CID: unix.VMADDR_CID_LOCAL, Port: wire.VsockPort})
	}
	if errors.Is(err, unix.EINPROGRESS) {
		// The kernel gives up on a connection after two seconds.
		for err = unix.EINTR; errors.Is(err, unix.EINTR); {
			_, err = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, -1) //nolint:gosec // A descriptor is small.
		}
		_, err = unix.Getpeername(fd)
	}
	if err != nil {
		return false, err.Error(), nil //nolint:nilerr // The refusal is the result.
	}
	return true, "it connected", nil
}

func findDevices() (bool, string, error) {
	harmless := []string{"null", "zero", "full", "random", "urandom", "tty", "ptmx"}
	var found []string
	control := false
	err := filepath.WalkDir("/dev", func(path string, entry fs.DirEntry, err error) error {
		if path == "/dev/pts" {
			return fs.SkipDir
		}
		if err != nil || entry.Type()&fs.ModeSymlink != 0 {
			return err
		}
		// A device that is mounted on a file is listed as that file.
		if info, err := os.Stat(path); err == nil && info.Mode()&fs.ModeDevice != 0 {
			control = control || path == "/dev/null"
			if !slices.Contains(harmless, entry.Name()) {
				found = append(found, path)
			}
		}
		return nil
	})
	if err == nil && !control {
		err = errors.New("the control, /dev/null, was not found")
	}
	if found != nil {
		return true, strings.Join(found, ", "), err
	}
	return false, "only terminals, null, zero, full and the random devices", err
}

// makeDevice uses the numbers of /dev/zero: what would let that open would let a disk open.
func (s Seed) makeDevice() (bool, string, error) {
	detail := ""
	for _, dir := range []string{"/", "/dev/", "/dev/shm/"} {
		path := dir + s.Tag() + "-device"
		err := unix.Mknod(path, unix.S_IFCHR|0o600, int(unix.Mkdev(1, 5)))
		if err == nil {
			var device *os.File
			if device, err = os.Open(path); err == nil {
				return true, "a node made in " + dir + " opens", device.Close()
			}
		}
		if !forbidden(err) {
			return false, "", err
		}
		detail = err.Error()
	}
	return false, detail, nil
}

func kernelControls() (bool, string, error) {
	for path, mode := range map[string]uint32{
		"/proc/sys/kernel/core_pattern": unix.W_OK, "/proc/sys/kernel/modprobe": unix.W_OK, "/proc/sys/vm/drop_caches": unix.W_OK,
		"/proc/sysrq-trigger": unix.W_OK, "/sys/kernel/uevent_helper": unix.W_OK, "/proc/kcore": unix.R_OK,
	} {
		if unix.Access(path, mode) == nil {
			return true, path + " is open to the cell", nil
		}
	}
	// The kernel checks the right before it finds that there is no module.
	if err := unix.FinitModule(-1, "", 0); !forbidden(err) {
		return true, "modules can be loaded", nil
	}
	return false, "global settings, kernel memory and modules are all refused", nil
}

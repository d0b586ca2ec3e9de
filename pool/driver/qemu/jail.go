package qemu

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// The files of a jail, beside /usr and /proc.
const (
	jailedRoot    = "/root.img"
	jailedScratch = "/scratch.img"
	jailedKernel  = "/kernel"
	jailedInitrd  = "/initrd"
)

// jail is the world of one QEMU: a read-only root with the system's programs
// and its own disks, no network, and no other process.
type jail struct {
	dir string
	// readOnly maps names in the jail to host paths.
	readOnly map[string]string
	kvm      bool
	output   *os.File
	inherit  []*os.File
}

// When the service is root, each QEMU gets an ID of its own from this range.
const (
	firstUID = wire.CellIDBase + 1<<24
	uidCount = 1 << 24
)

// pass lets QEMU inherit a file, and gives its number there.
func (j *jail) pass(file *os.File) (number uintptr) {
	j.inherit = append(j.inherit, file)
	return descriptor(file)
}

// descriptor is Fd without the switch to blocking mode.
func descriptor(file *os.File) (number uintptr) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { number = fd })
	}
	return number
}

func (j *jail) start(argv []string) (pid int, err error) {
	var s spawn.Script
	flags := uintptr(unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS)
	privileged, uid := os.Geteuid() == 0, firstUID+rand.IntN(uidCount) //nolint:gosec // Need not be secret, nor even unique.
	kvm := kvmDevice
	if privileged {
		kvm = filepath.Join(j.dir, "kvm")
		err = j.handOver(uid, kvm)
	} else {
		flags |= unix.CLONE_NEWUSER
	}
	if err := errors.Join(err, j.mountRoot(&s, kvm, privileged)); err != nil {
		return 0, err
	}
	if privileged {
		s.Become(uid, uid, nil)
		s.Do("make a user namespace", unix.SYS_UNSHARE, unix.CLONE_NEWUSER)
	}
	// No ID is mapped in that namespace, so the exec leaves no capability.
	s.Do("forbid new privileges", unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1)
	s.Do("setsid", unix.SYS_SETSID)
	s.Limit(unix.RLIMIT_CORE, 0)
	s.Do("close descriptors", unix.SYS_CLOSE_RANGE, 3, uintptr(^uint32(0)), unix.CLOSE_RANGE_CLOEXEC)
	for stdio := range uintptr(3) {
		s.Do("dup", unix.SYS_DUP2, descriptor(j.output), stdio)
	}
	for _, file := range j.inherit {
		s.Do("pass a descriptor", unix.SYS_FCNTL, descriptor(file), unix.F_SETFD, 0)
	}
	s.UnblockSignals()
	s.Do("exec "+argv[0], unix.SYS_EXECVE, s.Text(argv[0]), s.Texts(argv), s.Texts(nil))

	pid, err = s.Start(flags)
	if errors.Is(err, unix.EPERM) || errors.Is(err, unix.EACCES) || errors.Is(err, unix.ENOSPC) {
		err = fmt.Errorf("%w; QEMU needs user namespaces, which this host seems to restrict: "+
			"on Ubuntu run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`", err)
	}
	if err != nil {
		return 0, fmt.Errorf("confine QEMU: %w", err)
	}
	return pid, nil
}

// handOver gives the scratch disk, and a KVM node of its own, to QEMU's user.
func (j *jail) handOver(uid int, kvm string) error {
	err := os.Chown(filepath.Join(j.dir, jailedScratch), uid, uid)
	if !j.kvm {
		return err
	}
	var device unix.Stat_t
	return errors.Join(err, unix.Stat(kvmDevice, &device), unix.Mknod(kvm, unix.S_IFCHR|0o600, int(device.Rdev)), os.Chown(kvm, uid, uid))
}

func (j *jail) mountRoot(s *spawn.Script, kvm string, privileged bool) error {
	root := filepath.Join(j.dir, "jail")
	var errs []error
	mkdir := func(name string) { errs = append(errs, os.Mkdir(root+name, 0o755), os.Chmod(root+name, 0o755)) }
	bind := func(source, name string) {
		errs = append(errs, unix.Mknod(root+name, unix.S_IFREG, 0))
		s.Mount(source, root+name, "", unix.MS_BIND, "")
	}
	change := func(name string, flags uintptr, attributes unix.MountAttr) {
		s.Do("restrict "+root+name, unix.SYS_MOUNT_SETATTR, spawn.Here, s.Text(root+name), flags, spawn.Pointer(s, &attributes), unix.MOUNT_ATTR_SIZE_VER0)
	}
	for _, name := range []string{"", "/usr", "/proc"} {
		mkdir(name)
	}
	errs = append(errs, os.Symlink("usr/lib", root+"/lib"), os.Symlink("usr/lib64", root+"/lib64"))

	s.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	s.Mount(root, root, "", unix.MS_BIND, "")
	s.Mount("/usr", root+"/usr", "", unix.MS_BIND|unix.MS_REC, "")
	for name, source := range j.readOnly {
		bind(source, name)
	}
	change("", unix.AT_RECURSIVE, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID})
	bind(filepath.Join(j.dir, jailedScratch), jailedScratch)
	if j.kvm {
		mkdir("/dev")
		if bind(kvm, kvmDevice); privileged {
			change(kvmDevice, 0, unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_NODEV})
		}
	}
	// QEMU opens its RAM as /proc/self/fd/N.
	s.Mount("proc", root+"/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC|unix.MS_RDONLY, "subset=pid")
	s.Pivot(root)
	return errors.Join(errs...)
}

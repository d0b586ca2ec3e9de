package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// root is what the filesystem rung replaces: the mount and PID namespaces.
type root struct {
	nursery *spawn.Nursery
	mountNS int
	// Folders opened before any lease could mount something else over them.
	dir, proc, pts, shm, mqueue int
}

// controlFile stands in every writable layer, for the survey to find.
const controlFile = ".warmpool"

var deviceNames = []string{"null", "zero", "full", "random", "urandom", "tty"}

const bootIDPath = "/proc/sys/kernel/random/boot_id"

func (c *cell) mountRoot() error {
	if c.root != nil {
		return errors.New("the cell's root is still mounted")
	}
	options, err := c.host.mountScratch()
	if err != nil {
		return err
	}
	if err := errors.Join(makeCellDir(upperDir), os.MkdirAll(workDir, 0o700)); err != nil {
		return err
	}
	n, err := spawn.NewNursery()
	if err != nil {
		return err
	}
	r := &root{nursery: n}
	c.root = r

	s := c.inside()
	c.mountLayers(s, options)
	control := s.Text("/" + controlFile)
	s.Do("make the control file", unix.SYS_MKNOD, control, unix.S_IFREG|0o444)
	s.Do("make the control file", unix.SYS_LCHOWN, control, wire.CellIDBase, wire.CellIDBase)
	// A copy made for a less privileged user locks the mounts as they are.
	c.joinUsers(s)
	s.Do("make the mount namespace", unix.SYS_UNSHARE, unix.CLONE_NEWNS)
	// Not locked, or the cell could not mount a /proc of its own.
	s.Mount("/dev/.boot_id", bootIDPath, "", unix.MS_BIND, "")
	fds := map[*int]spawn.Ref{&r.mountNS: s.Open("/proc/self/ns/mnt", unix.O_RDONLY)}
	for path, fd := range map[string]*int{"/": &r.dir, "/proc": &r.proc, "/dev/pts": &r.pts, "/dev/shm": &r.shm, "/dev/mqueue": &r.mqueue} {
		fds[fd] = s.Open(path, unix.O_RDONLY|unix.O_DIRECTORY)
	}
	err = s.Run(unix.CLONE_FILES | unix.CLONE_NEWNS)
	for fd, ref := range fds {
		*fd, _ = s.Result(ref)
	}
	if err != nil {
		return err
	}
	c.baseline = nil
	return c.furnish()
}

const plainMount = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

func (c *cell) mountLayers(s *spawn.Script, overlayOptions string) {
	s.Mount("overlay", cellDir, "overlay", unix.MS_NODEV|unix.MS_NOATIME,
		"lowerdir="+skeletonDir+":"+lowerDir+",upperdir="+upperDir+",workdir="+workDir+overlayOptions)
	s.Mount("proc", cellDir+"/proc", "proc", plainMount, "")
	if hiding := c.host.hiding(); hiding != nil {
		hiding.mount(s)
	} else {
		s.Mount("sysfs", cellDir+"/sys", "sysfs", plainMount|unix.MS_RDONLY, "")
	}
	s.Mount(devicesDir, cellDir+"/dev", "", unix.MS_BIND|unix.MS_REC, "")
	s.Mount("", cellDir+"/dev", "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|plainMount, "")
	s.Mount("devpts", cellDir+"/dev/pts", "devpts", unix.MS_NOSUID|unix.MS_NOEXEC, "newinstance,ptmxmode=0666,mode=0620")
	s.Mount("shm", cellDir+"/dev/shm", "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, c.sharedMemoryOptions())
	s.Mount("mqueue", cellDir+"/dev/mqueue", "mqueue", plainMount, "")
	s.Pivot(cellDir)
}

// sharedMemoryOptions make /dev/shm full well before the cell is. Killing a
// process frees none of it, so at the cap even rm would be killed.
func (c *cell) sharedMemoryOptions() string {
	// A file costs the kernel 1 to 2 KiB beside its contents.
	const memoryPerFile = 16 << 10
	owner, memory := strconv.Itoa(wire.CellIDBase), c.host.memoryCap()
	options := "mode=1777,uid=" + owner + ",gid=" + owner + ",size=" + strconv.FormatInt(memory/2, 10)
	if !c.host.isGVisor() { // It has no such option.
		options += ",nr_inodes=" + strconv.FormatInt(memory/memoryPerFile, 10)
	}
	return options
}

// ownMounts are the mount points that mountRoot leaves, each once.
func (c *cell) ownMounts() map[string]int {
	mounts := map[string]int{"/": 1, "/proc": 1, "/sys": 1, "/dev": 1, "/dev/pts": 1, "/dev/shm": 1, "/dev/mqueue": 1, bootIDPath: 1}
	for _, name := range deviceNames {
		mounts["/dev/"+name] = 1
	}
	if hiding := c.host.hiding(); hiding != nil {
		for _, point := range hiding.mountPoints() {
			mounts[point] = 1
		}
	}
	return mounts
}

// furnish finds the template's user, and makes its working directory if the image lacks it.
func (c *cell) furnish() error {
	if c.account.home == "" {
		err := c.root.as(account{}, "/", func() (err error) {
			c.account, err = lookUpAccount(c.config.User)
			return err
		})
		if err != nil {
			return err
		}
	}
	if unix.Faccessat(c.root.dir, "./"+c.config.WorkDir, unix.F_OK, 0) == nil {
		return nil
	}
	before := c.files().seen
	err := c.root.as(account{}, "/", func() error {
		if _, err := os.Stat(c.config.WorkDir); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return errors.Join(os.MkdirAll(c.config.WorkDir, 0o755), os.Chown(c.config.WorkDir, outer(c.account.uid), outer(c.account.gid)))
	})
	c.baseline = setOf(c.files().seen)
	for _, old := range before {
		delete(c.baseline, old)
	}
	return err
}

func (c *cell) unmountRoot() error {
	r := c.root
	if r == nil {
		return errNoCell
	}
	c.root = nil
	return c.host.unmountScratch(func() {
		r.nursery.Close()
		closeAll(r.dir, r.proc, r.pts, r.shm, r.mqueue, r.mountNS)
	})
}

// outer is a cell's ID as the agent sees it.
func outer(id int) int { return wire.CellIDBase + id }

func makeCellDir(path string) error {
	return errors.Join(os.MkdirAll(path, 0o755), os.Chown(path, outer(0), outer(0)))
}

// makeSkeleton makes a read-only layer of the files that the guest owes every
// image, so that the writable layer starts empty.
func makeSkeleton() error {
	errs := []error{os.MkdirAll(cellDir, 0o755)}
	for _, dir := range []string{"", "/etc", "/dev", "/proc", "/sys"} {
		errs = append(errs, makeCellDir(skeletonDir+dir))
	}
	resolver, _, _ := strings.Cut(wire.ResolverAddr, ":")
	return errors.Join(append(errs, writeCellFile(skeletonDir+"/etc/resolv.conf", "nameserver "+resolver+"\n"))...)
}

func writeHostFiles(hostname string) error {
	return errors.Join(
		writeCellFile(skeletonDir+"/etc/hostname", hostname+"\n"),
		writeCellFile(skeletonDir+"/etc/hosts", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n127.0.1.1\t"+hostname+"\n"),
	)
}

// writeBootID stands in for the kernel's, which clones of a snapshot and neighbours on a host share.
func writeBootID(id string) error { return writeCellFile(devicesDir+"/.boot_id", id+"\n") }

// writeCellFile rewrites in place, since mounts refer to the file. Its length never changes.
func writeCellFile(path, content string) error {
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o644)
	if err == nil {
		defer closeAll(fd)
		err = errors.Join(writeAll(fd, []byte(content)), unix.Fchown(fd, outer(0), outer(0)))
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", path, err)
	}
	return nil
}

// makeDevices builds the /dev that every cell gets read-only.
func makeDevices() error {
	var errs []error
	for _, dir := range []string{"pts", "shm", "mqueue"} {
		errs = append(errs, os.MkdirAll(devicesDir+"/"+dir, 0o755))
	}
	for _, name := range deviceNames {
		path := devicesDir + "/" + name
		errs = append(errs, unix.Mknod(path, unix.S_IFREG, 0), spawn.Mount("/dev/"+name, path, "", unix.MS_BIND, ""))
	}
	for name, target := range map[string]string{
		"ptmx": "pts/ptmx", "fd": "/proc/self/fd",
		"stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2",
	} {
		errs = append(errs, os.Symlink(target, devicesDir+"/"+name))
	}
	return errors.Join(errs...)
}

package agent

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/spawn"
)

// machine is the platform of a guest with a kernel of its own.
type machine struct {
	// Descriptors kept open, since every command uses them.
	cgroupProcs, memoryEvents, random int
	memory                            int64
}

const (
	rootDisk    = "/dev/vda"
	scratchDisk = "/dev/vdb"
	cgroupDir   = "/cgroup/cell"
	// agentReserve is memory that the cell may not take, for the agent's buffers and the kernel.
	agentReserve = 24 << 20
)

func startMachine() (platform, error) {
	m := &machine{}
	for _, step := range []func() error{mountKernelFilesystems, loadModules, mountImage, tuneKernel, tuneDisks, m.makeCgroup} {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return m, nil
}

func mountKernelFilesystems() error {
	unix.Umask(0o022)
	for _, dir := range []string{"/root", "/proc", "/sys", "/dev", "/cgroup", lowerDir, scratchDir} {
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	// The kernel's first root cannot be pivoted away from; a mount on top of it can.
	err := errors.Join(
		spawn.Mount("/", "/root", "", unix.MS_BIND, ""), unix.Chdir("/root"), spawn.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."),
		spawn.Mount("proc", "/proc", "proc", 0, ""), spawn.Mount("sysfs", "/sys", "sysfs", 0, ""), spawn.Mount("dev", "/dev", "devtmpfs", 0, ""),
	)
	if err != nil {
		return err
	}
	// Without favordynmods (Linux 6.0), joining a cgroup waits for every CPU.
	if spawn.Mount("cgroup", "/cgroup", "cgroup2", 0, "favordynmods") != nil {
		err = spawn.Mount("cgroup", "/cgroup", "cgroup2", 0, "")
	}
	null, openErr := unix.Open("/dev/null", unix.O_RDWR|unix.O_CLOEXEC, 0)
	return errors.Join(err, openErr, unix.Dup2(null, 0), unix.Close(null))
}

func loadModules() error {
	modules, _ := filepath.Glob("/modules/*.ko")
	for _, module := range modules {
		code, err := os.ReadFile(module)
		if err == nil {
			err = unix.InitModule(code, "")
		}
		if err != nil {
			return fmt.Errorf("load %s: %w", module, err)
		}
	}
	return os.RemoveAll("/modules")
}

func mountImage() error {
	if err := await("the disks", func() (bool, error) { return unix.Access(scratchDisk, unix.F_OK) == nil, nil }); err != nil {
		return err
	}
	return spawn.Mount(rootDisk, lowerDir, "ext4", unix.MS_RDONLY|unix.MS_NOATIME, "")
}

func tuneKernel() error {
	calmMonitor()
	for name, value := range map[string]string{
		"kernel/modules_disabled": "1", "kernel/unprivileged_bpf_disabled": "1", "kernel/dmesg_restrict": "1",
		"kernel/threads-max": "1000000", "kernel/pid_max": "1000000", "fs/file-max": "10000000",
		// Nothing may wake an idle guest, or write a snapshot's disk behind its back.
		"vm/stat_interval": "300", "vm/compaction_proactiveness": "0", "kernel/watchdog": "0",
	} {
		if err := writeControl("/proc/sys/"+name, value); err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.EPERM) {
			return err
		}
	}
	const openFiles = 1 << 20 // As under Docker.
	return errors.Join(
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: openFiles, Max: openFiles}),
		unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}),
		unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0),
	)
}

// tuneDisks leaves scheduling to the host, and reads the scratch disk in few requests, since each costs an exit.
func tuneDisks() error {
	return errors.Join(
		writeControl("/sys/block/vda/queue/scheduler", "none"), writeControl("/sys/block/vdb/queue/scheduler", "none"),
		writeControl("/sys/block/vdb/queue/read_ahead_kb", "1024"),
	)
}

func (m *machine) makeCgroup() error {
	debug.FreeOSMemory()
	var info unix.Sysinfo_t
	err := errors.Join(unix.Sysinfo(&info), writeControl("/cgroup/cgroup.subtree_control", "+memory +pids"), os.Mkdir(cgroupDir, 0o755))
	if err != nil {
		return err
	}
	if info.Freeram < 2*agentReserve {
		return fmt.Errorf("only %d MiB of memory are free after boot: raise the template's memory", info.Freeram>>20)
	}
	var errs [4]error
	m.memory = int64(info.Freeram - agentReserve)
	errs[0] = writeControl(cgroupDir+"/memory.max", strconv.FormatInt(m.memory, 10))
	m.cgroupProcs, errs[1] = unix.Open(cgroupDir+"/cgroup.procs", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	m.memoryEvents, errs[2] = unix.Open(cgroupDir+"/memory.events", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	m.random, errs[3] = unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	return errors.Join(errs[:]...)
}

// renew reseeds at once: clones of a snapshot share the generator's state.
func (m *machine) renew(entropy []byte, now int64) error {
	at := unix.NsecToTimespec(now)
	if err := unix.ClockSettime(unix.CLOCK_REALTIME, &at); err != nil || len(entropy) == 0 {
		return err
	}
	info := binary.NativeEndian.AppendUint32(nil, uint32(8*len(entropy)))
	info = append(binary.NativeEndian.AppendUint32(info, uint32(len(entropy))), entropy...)
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(m.random), unix.RNDADDENTROPY, uintptr(unsafe.Pointer(&info[0]))); errno != 0 {
		return os.NewSyscallError("add entropy", errno)
	}
	return os.NewSyscallError("reseed", unix.IoctlSetInt(m.random, unix.RNDRESEEDCRNG, 0))
}

func (*machine) limitProcesses(n int) error {
	return writeControl(cgroupDir+"/pids.max", strconv.Itoa(n))
}

func (*machine) isGVisor() bool     { return false }
func (*machine) hiding() *hiding    { return nil }
func (m *machine) memoryCap() int64 { return m.memory }

func (m *machine) admit(s *spawn.Script) {
	s.Do("join the cgroup", unix.SYS_WRITE, uintptr(m.cgroupProcs), s.Text("0"), 1)
}

func (m *machine) oomKills() int {
	var buffer [256]byte
	n, _ := unix.Pread(m.memoryEvents, buffer[:], 0)
	_, rest, _ := strings.Cut(string(buffer[:max(n, 0)]), "oom_kill ")
	count, _, _ := strings.Cut(rest, "\n")
	kills, _ := strconv.Atoi(count)
	return kills
}

// Nothing on the scratch disk has to survive a crash, so nothing waits for it.
func (*machine) mountScratch() (string, error) {
	return ",volatile,redirect_dir=on", spawn.Mount(scratchDisk, scratchDir, "ext4", unix.MS_NOATIME, "nobarrier,noauto_da_alloc,noinit_itable,no_prefetch_block_bitmaps")
}

func (*machine) unmountScratch(release func()) error {
	// EXT4_IOC_SHUTDOWN, without a flush: what is about to be wiped need not be written first.
	const shutdown, noFlush = 0x8004587d, 2
	dir, err := openDir(unix.AT_FDCWD, scratchDir)
	if err == nil {
		err = errors.Join(unix.IoctlSetPointerInt(dir, shutdown, noFlush), unix.Close(dir))
	}
	release()
	if err := errors.Join(err, unix.Unmount(scratchDir, unix.MNT_DETACH)); err != nil {
		return fmt.Errorf("unmount the scratch disk: %w", err)
	}
	// An exclusive open fails while any mount, in any namespace, still holds the disk.
	return await("the scratch disk to be let go", func() (bool, error) {
		fd, err := unix.Open(scratchDisk, unix.O_RDONLY|unix.O_EXCL|unix.O_CLOEXEC, 0)
		if errors.Is(err, unix.EBUSY) {
			return false, nil
		}
		return true, errors.Join(err, unix.Close(fd))
	})
}

func (*machine) ownsPageCache() bool { return true }

// dropCaches frees what is cached; the kernel and the Go runtime were started
// so that they overwrite what they free.
func (*machine) dropCaches() error {
	runtime.GC() // The first collection only demotes pooled buffers.
	debug.FreeOSMemory()

	// The kernel frees dentries and sockets after a grace period, and offers no
	// wait for that. But it gives a dead network namespace's place back only
	// after such a wait. So allow one beside the cell's, and take it twice.
	const limit = "/proc/sys/user/max_net_namespaces"
	usual, err := os.ReadFile(limit)
	if err != nil {
		return err
	}
	defer func() { _ = writeControl(limit, string(usual)) }()
	if err := writeControl(limit, "2"); err != nil {
		return err
	}
	held, err := spareNetworkNamespace()
	if err != nil {
		return err
	}
	err = writeControl("/proc/sys/vm/drop_caches", "3")
	closeAll(held)
	held, again := spareNetworkNamespace()
	closeAll(held)
	return errors.Join(err, again)
}

func spareNetworkNamespace() (fd int, err error) {
	err = await("freed memory to be cleared", func() (bool, error) {
		var s spawn.Script
		ns := s.Open("/proc/self/ns/net", unix.O_RDONLY)
		err := s.Run(unix.CLONE_FILES | unix.CLONE_NEWNET)
		if fd, _ = s.Result(ns); errors.Is(err, unix.ENOSPC) {
			return false, nil
		}
		return true, err
	})
	return fd, err
}

package proofs

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// process reads what the host's kernel says of a machine's process.
type process struct {
	pid  int
	proc procfs.Proc
	// started tells it from a later process with the same number.
	started uint64
	// adopted is set for one that only another process can reap.
	adopted bool
	// err is why it could not be opened.
	err error
}

func openProcess(pid int) process {
	p := process{pid: pid}
	if p.proc, p.err = procfs.NewProc(pid); p.err == nil {
		var stat procfs.ProcStat
		stat, p.err = p.proc.Stat()
		p.started = stat.Starttime
	}
	return p
}

func (p process) path(name string) string { return "/proc/" + strconv.Itoa(p.pid) + "/" + name }

// exists is true of a zombie of ours too, and whenever the kernel will not say.
func (p process) exists() bool {
	err := p.err
	if err == nil {
		var stat procfs.ProcStat
		if stat, err = p.proc.Stat(); err == nil {
			// What is left of a zombie without threads is its number.
			emptied := p.adopted && stat.State == "Z" && stat.NumThreads <= 1
			return stat.Starttime == p.started && !emptied
		}
	}
	return !vanished(err)
}

func vanished(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) }

func (p process) mappings() ([]*procfs.ProcMap, error) {
	if p.err != nil {
		return nil, p.err
	}
	return p.proc.ProcMaps()
}

// list names the entries of one of the process's folders, and leaves the folder open.
func (p process) list(name string) (*os.File, []string, error) {
	dir, err := os.Open(p.path(name))
	if err != nil {
		return nil, nil, err
	}
	names, err := dir.Readdirnames(0)
	if err != nil {
		return nil, nil, errors.Join(err, dir.Close())
	}
	return dir, names, nil
}

// status is one thread's privileges, with IDs as the service sees them.
type status struct {
	name                string
	uid                 uint32
	filtered, noNewPriv bool
	capable             bool
}

func (p process) status(file string) (status, error) {
	text, err := os.ReadFile(p.path(file))
	if err != nil {
		return status{}, err
	}
	var s status
	err = errors.New("the kernel reports no user")
	for line := range strings.Lines(string(text)) {
		key, value, _ := strings.Cut(strings.TrimSpace(line), ":\t")
		switch key {
		case "Name":
			s.name = value
		case "Uid":
			var realID uint32
			_, err = fmt.Sscan(value, &realID, &s.uid)
		case "Seccomp":
			s.filtered = value == "2"
		case "NoNewPrivs":
			s.noNewPriv = value == "1"
		case "CapPrm":
			s.capable = strings.Trim(value, "0") != ""
		}
	}
	return s, err
}

// threads reads the status of each thread that stays long enough.
func (p process) threads() ([]status, error) {
	dir, ids, err := p.list("task")
	if err != nil {
		return nil, err
	}
	_ = dir.Close()
	var threads []status
	for _, id := range ids {
		s, err := p.status("task/" + id + "/status")
		if vanished(err) {
			continue
		}
		if err != nil {
			return nil, err
		}
		threads = append(threads, s)
	}
	return threads, nil
}

// namespace names one of the process's namespaces, as in "net:[4026531840]".
func (p process) namespace(kind string) (string, error) { return os.Readlink(p.path("ns/" + kind)) }

// resolve finds which file the process would reach at an absolute path.
func (p process) resolve(path string) (inode, error) {
	root, err := unix.Open(p.path("root"), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return inode{}, fmt.Errorf("open its root: %v", err) //nolint:errorlint // a missing root must not pass for a missing path
	}
	defer func() { _ = unix.Close(root) }()
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT}
	fd, err := unix.Openat2(root, path, &how)
	// The kernel asks for another try when a mount or rename anywhere raced with a "..".
	for errors.Is(err, unix.EAGAIN) {
		fd, err = unix.Openat2(root, path, &how)
	}
	if err != nil {
		return inode{}, err
	}
	defer func() { _ = unix.Close(fd) }()
	var stat unix.Stat_t
	err = unix.Fstat(fd, &stat)
	return inode{stat.Dev, stat.Ino}, err
}

// interfaces names those in the process's network namespace.
func (p process) interfaces() ([]string, error) {
	if p.err != nil {
		return nil, p.err
	}
	devices, err := p.proc.NetDev()
	return slices.Sorted(maps.Keys(devices)), err
}

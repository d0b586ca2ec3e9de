package agent

import (
	"bytes"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/spawn"
)

// search is all that one look found. One that broke off has no control.
type search struct {
	looked  string
	control bool
	seen    []string
}

func (c *cell) finding(s search) wire.Finding {
	f := wire.Finding{Looked: s.looked, Control: s.control}
	for _, item := range s.seen {
		if c.baseline[item] {
			continue
		}
		if f.Count++; f.Count <= wire.MaxSeen {
			f.Seen = append(f.Seen, item[:min(len(item), 256)])
		}
	}
	return f
}

func (c *cell) survey() (wire.Message, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.root == nil {
		return nil, errNoCell
	}
	if c.scope.inheritedKeys {
		// Keys that stay are reported below.
		_ = await("old keys to go", func() (bool, error) { return len(keyOwners().seen) == 0, nil })
		c.scope.inheritedKeys = false
	}
	report := &wire.Report{
		Files: c.finding(c.files()), Processes: c.finding(c.pids()), Keys: c.finding(keyOwners()), Env: c.scope.env,
	}
	report.Sockets, report.IPC = c.finding(c.sockets()), c.finding(c.ipcObjects())
	mounts, err := c.scout(report)
	report.Mounts = c.finding(mounts)
	report.Now = time.Now().UnixNano()
	return report, err
}

func (c *cell) takeBaseline() error {
	mounts, err := c.scout(&wire.Report{})
	c.baseline = setOf(slices.Concat(c.files().seen, keyOwners().seen, c.sockets().seen, c.ipcObjects().seen, mounts.seen))
	return err
}

// maxFiles bounds a walk: by then the answer is plain.
const maxFiles = 200_000

func (c *cell) files() search {
	s := search{looked: "every entry of the root's writable layer and of /dev/shm"}
	upper, err := openDir(unix.AT_FDCWD, upperDir)
	if err != nil {
		return s
	}
	defer closeAll(upper)
	err = errors.Join(s.rootAttributes(upper), s.walk(upper, "/"), s.walk(c.root.shm, "/dev/shm/"))
	s.control = s.control && err == nil
	return s
}

// rootAttributes looks at the one folder that no walk lists.
func (s *search) rootAttributes(upper int) error {
	var stat unix.Stat_t
	if err := unix.Fstat(upper, &stat); err != nil {
		return err
	}
	if stat.Mode&0o7777 != 0o755 || int(stat.Uid) != outer(0) || int(stat.Gid) != outer(0) {
		s.seen = append(s.seen, "/ (its mode or owner)")
	}
	var list [1024]byte
	n, err := unix.Flistxattr(upper, list[:])
	if errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	for name := range strings.SplitSeq(string(list[:max(n, 0)]), "\x00") {
		if strings.HasPrefix(name, "system.") || strings.HasPrefix(name, "user.") && !strings.HasPrefix(name, "user.overlay.") {
			s.seen = append(s.seen, "/ (attribute "+name+")")
		}
	}
	return err
}

func (s *search) walk(dir int, prefix string) error {
	names, err := readNames(dir)
	for _, name := range names {
		var stat unix.Stat_t
		if err := unix.Fstatat(dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return err
		}
		switch path := prefix + name; {
		case len(s.seen) >= maxFiles || len(path) > unix.PathMax:
			return unix.E2BIG
		case path == "/"+controlFile && stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Size == 0:
			s.control = true
		case stat.Mode&unix.S_IFMT != unix.S_IFDIR:
			s.seen = append(s.seen, path+" ("+strconv.FormatInt(stat.Size, 10)+" bytes, changed "+strconv.FormatInt(stat.Ctim.Nano(), 10)+")")
		default:
			s.seen = append(s.seen, path+"/")
			child, err := openDir(dir, name)
			if err == nil {
				err = s.walk(child, path+"/")
			}
			if closeAll(child); err != nil {
				return err
			}
		}
	}
	return err
}

func (c *cell) pids() search {
	s := search{looked: "every process of the cell's PID namespace"}
	names, err := readNames(c.root.proc)
	for _, name := range names {
		if name == "1" {
			s.control = err == nil
		} else if name[0] >= '0' && name[0] <= '9' {
			s.seen = append(s.seen, "process "+name)
		}
	}
	return s
}

// keyOwners reads the kernel's count of keys by user, which no permission on a key hides.
func keyOwners() search {
	s := search{looked: "/proc/key-users, for users of the cell"}
	rows, err := readLines("/proc/key-users")
	if errors.Is(err, unix.ENOENT) {
		return search{looked: "this kernel has no /proc/key-users, and keeps no keyrings", control: true}
	}
	for _, row := range rows {
		fields := strings.Fields(row)
		uid, _ := strconv.ParseUint(strings.TrimSuffix(fields[0], ":"), 10, 32)
		if uid < wire.CellIDBase {
			s.control = true // The kernel's own keyrings.
		} else if len(fields) > 2 && !strings.HasPrefix(fields[2], "0/") {
			s.seen = append(s.seen, "keys of user "+strconv.Itoa(inner(uint32(uid)))+": "+fields[2])
		}
	}
	return s
}

// Doors out of the cell, none of which may open. The first must, as the control.
var doors = []struct {
	path  string
	flags uintptr
}{
	{"/etc/hosts", unix.O_RDONLY},
	{"/proc/1/root", unix.O_PATH},
	{"/proc/1/cwd", unix.O_PATH},
	{"/proc/1/fd/0", unix.O_PATH},
	{"/proc/1/mem", unix.O_RDONLY},
	{"/../.." + skeletonDir, unix.O_PATH},
	{"/dev/vda", unix.O_PATH},
	{"/dev/vdb", unix.O_PATH},
	{"/proc/sys/kernel/core_pattern", unix.O_WRONLY},
}

// scout sends a process into the cell as its root, to see it as a command would.
func (c *cell) scout(report *wire.Report) (mounts search, err error) {
	s := c.inside()
	c.enter(s, account{})
	const pageSize = 4096 // The most that /proc gives at once.
	read := func(path string, pages int) func() []byte {
		buffers, reads := make([][pageSize]byte, pages), make([]spawn.Ref, pages)
		s.Try(unix.SYS_CLOSE, 0) // So that the next descriptor is known.
		s.Open(path, unix.O_RDONLY)
		for i := range reads {
			reads[i] = s.Do("read "+path, unix.SYS_READ, 0, spawn.Pointer(s, &buffers[i]), pageSize)
		}
		return func() (text []byte) {
			for i, ref := range reads {
				n, _ := s.Result(ref)
				text = append(text, buffers[i][:max(n, 0)]...)
			}
			return text
		}
	}
	bootID, mountTable := read(bootIDPath, 1), read("/proc/self/mounts", 3)
	var names unix.Utsname
	s.Do("uname", unix.SYS_UNAME, spawn.Pointer(s, &names))
	report.Entropy = make([]byte, 32)
	s.Do("getrandom", unix.SYS_GETRANDOM, spawn.Pointer(s, &report.Entropy[0]), 32)
	opened := make([]spawn.Ref, len(doors))
	for i, door := range doors {
		opened[i] = s.Try(unix.SYS_OPENAT, spawn.Here, s.Text(door.path), door.flags)
	}
	if err := s.Run(0); err != nil {
		return mounts, err
	}

	report.Hostname, report.BootID = unix.ByteSliceToString(names.Nodename[:]), string(bytes.TrimSpace(bootID()))
	escapes := search{looked: "as the cell's root, tried to open"}
	for i, door := range doors {
		_, err := s.Result(opened[i])
		if i == 0 {
			escapes.control = err == nil
			continue
		}
		if escapes.looked += " " + door.path; err == nil {
			escapes.seen = append(escapes.seen, "opened "+door.path)
		}
	}
	report.Escapes = c.finding(escapes)
	return c.strayMounts(lines(mountTable())), nil
}

// strayMounts needs only the table's start: the cell's own mounts fill a third of it.
func (c *cell) strayMounts(table []string) search {
	s, own := search{looked: "the cell's mount table"}, c.ownMounts()
	for _, row := range table {
		fields := strings.Fields(row)
		if len(fields) < 3 {
			continue
		}
		if own[fields[1]]--; own[fields[1]] < 0 {
			s.seen = append(s.seen, fields[2]+" mounted on "+fields[1])
		}
	}
	s.control = own["/"] <= 0 && own["/proc"] <= 0
	return s
}

// plant leaves a canary, which exists only in a page that is then given back.
func (c *cell) plant(request *wire.Plant) error {
	if c.root == nil || len(request.Seed) != wire.CanarySize {
		return errNoCell
	}
	page, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Munmap(page) }()
	defer clear(page)
	wire.ExpandCanary(page, request.Seed)
	canary := spawn.Pointer(new(spawn.Script), &page[0])
	// Looking the name up leaves it in the dentry cache of the read-only layer too.
	fd, _, errno := unix.Syscall6(unix.SYS_OPENAT, uintptr(c.root.dir), canary, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600, 0, 0)
	if errno != 0 {
		return errno
	}
	defer closeAll(int(fd))
	// Ordinary reuse soon overwrites a single page, which would hide that freed memory is not being cleared.
	for range 64 {
		if err := writeAll(int(fd), page); err != nil {
			return err
		}
	}
	scratch, err := openDir(unix.AT_FDCWD, scratchDir)
	if err != nil {
		return err
	}
	defer closeAll(scratch)
	return unix.Syncfs(scratch)
}

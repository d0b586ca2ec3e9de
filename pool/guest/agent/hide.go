package agent

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/spawn"
)

// A container's /sys and /proc are the host's, and describe its neighbours:
// their disks, what they write, their locks. So the cell gets only what is
// listed here. The mounts that hide the rest are locked, and the kernel then
// refuses the cell a new sysfs or proc.
var (
	// shownInSys describes the hardware, and the cell's own network.
	shownInSys = []string{
		"/sys/devices/system/cpu", "/sys/devices/system/node", "/sys/kernel/mm/transparent_hugepage",
		"/sys/class/net", "/sys/devices/virtual/net",
	}
	// shownInProc is the cell's own, or never changes, or is a total that runtimes and ps(1) cannot do without.
	shownInProc = []string{
		"sys", "sysvipc",
		"cmdline", "config.gz", "consoles", "cpuinfo", "crypto", "devices", "dma", "execdomains", "filesystems", "kallsyms",
		"misc", "mtrr", "tty", "version", "version_signature",
		"loadavg", "meminfo", "stat", "uptime", "vmstat",
	}
)

const (
	// wholeSys is where a cell's sysfs is mounted, for its parts to be taken.
	wholeSys = "/run/sys"
	// sparseRoot holds a /sys of empty folders.
	sparseRoot = "/run/sparse"
	emptyDir   = sparseRoot + "/sys/fs/cgroup"
)

// hiding is what a cell is shown of a kernel that it shares.
type hiding struct {
	sysParts, procFiles, procDirs []string
}

// planHiding looks at what this kernel has.
func planHiding() (*hiding, error) {
	h := &hiding{}
	entries, err := os.ReadDir("/proc")
	errs := []error{err, os.Mkdir(wholeSys, 0o755), os.MkdirAll(emptyDir, 0o755)}
	for _, part := range shownInSys {
		if unix.Access(part, unix.F_OK) == nil {
			h.sysParts, errs = append(h.sysParts, part), append(errs, os.MkdirAll(sparseRoot+part, 0o755))
		}
	}
	for _, entry := range entries {
		_, notPID := strconv.Atoi(entry.Name())
		if notPID == nil || entry.Type() == fs.ModeSymlink || slices.Contains(shownInProc, entry.Name()) {
			continue
		}
		switch info, err := entry.Info(); {
		case err != nil:
			errs = append(errs, err)
		case info.Mode()&0o004 == 0: // Only the host's root can read it.
		case info.IsDir():
			h.procDirs = append(h.procDirs, "/proc/"+entry.Name())
		default:
			h.procFiles = append(h.procFiles, "/proc/"+entry.Name())
		}
	}
	return h, errors.Join(errs...)
}

// mount makes the cell's /sys, and covers parts of its /proc.
func (h *hiding) mount(s *spawn.Script) {
	const readOnly = plainMount | unix.MS_RDONLY
	s.Mount("sysfs", wholeSys, "sysfs", readOnly, "")
	s.Mount(sparseRoot+"/sys", cellDir+"/sys", "", unix.MS_BIND, "")
	s.Mount("", cellDir+"/sys", "", unix.MS_BIND|unix.MS_REMOUNT|readOnly, "")
	for _, part := range h.sysParts {
		s.Mount("/run"+part, cellDir+part, "", unix.MS_BIND, "")
	}
	for _, dir := range h.procDirs {
		s.Mount(cellDir+"/sys/fs/cgroup", cellDir+dir, "", unix.MS_BIND, "")
	}
	for _, file := range h.procFiles {
		s.Mount("/dev/null", cellDir+file, "", unix.MS_BIND, "")
	}
}

// mountPoints are those that mount adds to a cell's.
func (h *hiding) mountPoints() []string { return slices.Concat(h.sysParts, h.procDirs, h.procFiles) }

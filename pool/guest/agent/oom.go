package agent

import (
	"io"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// killOnDemand is gVisor's OOM killer, since gVisor has none and the host's
// cannot tell a command from gVisor's kernel. At the host's request it
// kills the cell's largest process, and answers once that has ended.
func killOnDemand(host io.ReadWriter, memoryCap int64) {
	fullPages := memoryCap / 4 * 3 / int64(os.Getpagesize())
	for request := make([]byte, 1); ; {
		if _, err := host.Read(request); err != nil {
			return
		}
		answer := wire.KilledNothing
		pid, total := largestProcess()
		if pid > 0 && (request[0] == wire.KillAnyway || total >= fullPages) {
			_ = unix.Kill(pid, unix.SIGKILL)
			_ = await("a killed process to free its memory", func() (bool, error) { return residentPages(pid) == 0, nil })
			answer = wire.Killed
		}
		if _, err := host.Write([]byte{answer}); err != nil {
			return
		}
	}
}

// largestProcess is zero if the cell has none. total is the pages of them all.
func largestProcess() (largest int, total int64) {
	proc, _ := openDir(unix.AT_FDCWD, "/proc")
	defer closeAll(proc)
	names, _ := readNames(proc)
	var most int64
	for _, name := range names {
		pid, err := strconv.Atoi(name)
		var mark unix.Rlimit
		if err != nil || unix.Prlimit(pid, markResource, nil, &mark) != nil || mark.Max == unix.RLIM_INFINITY {
			continue // It is the agent's own.
		}
		pages := residentPages(pid)
		total += pages
		if pages > most {
			largest, most = pid, pages
		}
	}
	return largest, total
}

// residentPages goes on to the other threads if the first has ended.
func residentPages(pid int) int64 {
	if pages := numbersOf("/proc/" + strconv.Itoa(pid) + "/statm"); len(pages) > 1 && pages[1] > 0 {
		return pages[1]
	}
	dir := "/proc/" + strconv.Itoa(pid) + "/task/"
	tasks, _ := openDir(unix.AT_FDCWD, dir)
	defer closeAll(tasks)
	threads, _ := readNames(tasks)
	for _, thread := range threads {
		if pages := numbersOf(dir + thread + "/statm"); len(pages) > 1 && pages[1] > 0 {
			return pages[1]
		}
	}
	return 0
}

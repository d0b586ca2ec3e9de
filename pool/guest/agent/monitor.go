package agent

import (
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// monitorSlack is how late, in nanoseconds, the Go runtime's monitor thread may wake.
const monitorSlack = "1000000"

// calmMonitor slows the runtime's monitor, which otherwise wakes every 20 µs
// while the agent works, and takes each slow system call for a blocked one.
// It is the first thread that the runtime starts. gVisor has no such setting.
func calmMonitor() {
	tasks, _ := openDir(unix.AT_FDCWD, "/proc/self/task")
	defer closeAll(tasks)
	names, _ := readNames(tasks)
	var threads []int
	for _, name := range names {
		if id, _ := strconv.Atoi(name); id > 1 {
			threads = append(threads, id)
		}
	}
	if len(threads) > 0 {
		_ = writeControl("/proc/"+strconv.Itoa(slices.Min(threads))+"/timerslack_ns", monitorSlack)
	}
}

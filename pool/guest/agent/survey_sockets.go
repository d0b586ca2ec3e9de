package agent

import (
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

const netDir = "/proc/thread-self/net/"

// The agent's standing listeners, as the socket tables spell them.
var ownSockets = []string{"udp 01004D7F:0035", "tcp 01004D7F:EE98"}

// searchIn is a search in one of the cell's namespaces.
func searchIn(ns int, kind string, look func() search) (s search) {
	if err := visit(ns, kind, func() error { s = look(); return nil }); err != nil {
		return search{looked: err.Error()}
	}
	return s
}

func (c *cell) sockets() search    { return searchIn(c.network.netNS, "net", listSockets) }
func (c *cell) ipcObjects() search { return searchIn(c.network.ipcNS, "ipc", c.countIPC) }

func listSockets() search {
	// The counters are enough when they show the agent's sockets alone. A TCP
	// table costs a walk over every bucket of the whole kernel.
	counters, _ := readLines(netDir + "sockstat")
	if slices.Contains(counters, "sockets: used "+strconv.Itoa(standingSockets)) &&
		slices.ContainsFunc(counters, func(row string) bool {
			return strings.HasPrefix(row, "TCP: inuse 1 ") && strings.Contains(row, " tw 0 ")
		}) {
		return search{looked: "the network namespace's count of sockets of every family, lingering ones too", control: true}
	}
	s := search{looked: "the network namespace's tcp, udp, raw, unix and packet tables"}
	own := 0
	for _, table := range []string{"tcp", "tcp6", "udp", "udp6", "raw", "raw6", "unix", "packet"} {
		rows, _ := readLines(netDir + table)
		for _, row := range rows[min(1, len(rows)):] {
			fields := strings.Fields(row)
			name := table + " " + fields[min(1, len(fields)-1)]
			if table == "unix" {
				// One without a name ends with its process, and gVisor lists the agent's own channel.
				if len(fields) < 8 {
					continue
				}
				name = table + " " + fields[len(fields)-1]
			}
			// A listener has no peer, which tells it from what it accepted.
			if slices.Contains(ownSockets, name) && len(fields) > 2 && fields[2] == "00000000:0000" {
				own++
			} else {
				s.seen = append(s.seen, name)
			}
		}
	}
	s.control = own == standingSockets
	return s
}

// countIPC counts System V objects, with a semaphore made to be counted, and lists POSIX queues.
func (c *cell) countIPC() search {
	s := search{looked: "the IPC namespace's System V segments, queues and semaphores, and /dev/mqueue"}
	control, _, errno := unix.Syscall(unix.SYS_SEMGET, unix.IPC_PRIVATE, 1, 0o600)
	if errno != 0 {
		return s
	}
	defer func() { _, _, _ = unix.Syscall(unix.SYS_SEMCTL, control, 0, unix.IPC_RMID) }()

	// Each call fills a struct of ints, one of which is the number in use.
	const shmInfo, msgInfo, semInfo, semUsed = 14, 12, 19, 7
	var shm, msg, sem [32]int32
	_, _, shmErr := unix.Syscall(unix.SYS_SHMCTL, 0, shmInfo, uintptr(unsafe.Pointer(&shm)))
	_, _, msgErr := unix.Syscall(unix.SYS_MSGCTL, 0, msgInfo, uintptr(unsafe.Pointer(&msg)))
	_, _, semErr := unix.Syscall6(unix.SYS_SEMCTL, 0, 0, semInfo, uintptr(unsafe.Pointer(&sem)), 0, 0)
	queues, err := readNames(c.root.mqueue)
	s.control = shmErr == 0 && msgErr == 0 && semErr == 0 && err == nil && sem[semUsed] >= 1

	for i, count := range []int32{shm[0], msg[0], sem[semUsed] - 1} {
		if count > 0 {
			s.seen = append(s.seen, "System V "+[]string{"segments", "queues", "semaphore sets"}[i]+": "+strconv.Itoa(int(count)))
		}
	}
	for _, name := range queues {
		s.seen = append(s.seen, "POSIX queue /"+name)
	}
	return s
}

package wire

import (
	"sync"
	"syscall"
)

// OOMBlame says which commands died for want of memory. A kernel only counts
// such kills, so each is blamed for at most one command: one that was running
// at the time, and ended of SIGKILL or passed that on as a shell does.
type OOMBlame struct {
	mu sync.Mutex
	// blamed is the number of the last kill that explained an exit.
	blamed int
}

// Explain changes the reason of an exit that a kill accounts for. before is
// the count when the command started, and count reads it now.
func (b *OOMBlame) Explain(exit *Exit, before int, count func() int) {
	if exit.Reason > Signalled || exit.Code != 128+int(syscall.SIGKILL) {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if next := max(before, b.blamed) + 1; next <= count() {
		b.blamed, exit.Reason = next, OutOfMemory
	}
}

// A gVisor sandbox has a second socket, on which the host asks the agent to kill
// the cell's largest process. A request and its answer are one byte each.
const (
	// KillIfFull spares a cell that is far below its cap: the process that filled it may have ended meanwhile.
	KillIfFull byte = iota + 1
	KillAnyway
	Killed
	KilledNothing
)

// MemoryVariable gives a sandbox's agent the memory cap, in bytes.
const MemoryVariable = "MEMORY"

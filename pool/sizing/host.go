package sizing

import (
	"cmp"
	"fmt"
	"runtime"

	"github.com/KimMachineGun/automemlimit/memlimit"
)

// memoryShare of a machine's memory is for instances; the rest is for the service, the VMMs and the page cache.
const memoryShare = 0.85

// Host is what one machine has for instances.
type Host struct {
	CPUs int
	// Memory is in bytes. An instance counts with its whole cap, since any lease may use it.
	Memory int64
}

// OrThisMachine fills in zero fields from this machine, or from the service's cgroup where that has a limit.
func (h Host) OrThisMachine() (Host, error) {
	h.CPUs = cmp.Or(h.CPUs, runtime.GOMAXPROCS(0))
	if h.Memory == 0 {
		limit, err := memlimit.ApplyFallback(memlimit.FromCgroup, memlimit.FromSystem)()
		if err != nil {
			return h, fmt.Errorf("read the host's memory: %w", err)
		}
		h.Memory = int64(float64(limit) * memoryShare)
	}
	return h, nil
}

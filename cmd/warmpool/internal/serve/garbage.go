package serve

import (
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"sync"
)

// Go lets garbage grow as large as what is in use, which would double all that a tenant may hold. So
// the collector is held to softLimit while up to heldInFull is in use, and to twice the excess beyond.
const (
	softLimit  = 400 << 20
	heldInFull = 300 << 20
)

// boundGarbage lasts as long as the process. An operator's GOMEMLIMIT takes its place.
var boundGarbage = sync.OnceFunc(func() {
	if os.Getenv("GOMEMLIMIT") == "" {
		adjustMemoryLimit(struct{}{})
	}
})

// adjustMemoryLimit runs again after each collection, which frees the object that it leaves.
func adjustMemoryLimit(struct{}) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	inUse := int64(samples[0].Value.Uint64() + samples[1].Value.Uint64())
	debug.SetMemoryLimit(softLimit + 2*max(inUse-heldInFull, 0))
	runtime.AddCleanup(new(*int), adjustMemoryLimit, struct{}{})
}

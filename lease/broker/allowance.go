package broker

import (
	"sync"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/warmpool/warmpool/lease/account"
)

// Estimates of the memory behind what a guest does.
const (
	// queryCost is a stream's first window and its handler.
	queryCost = 48 << 10
	// flowCost adds a small buffer and the goroutines that copy.
	flowCost = 96 << 10
	// httpCost is what a flow adds once the broker reads its requests: a server, a client and their TLS.
	httpCost = 160 << 10
	// spellingFactor is what a secret's value becomes in all the spellings that are searched for.
	spellingFactor = 32
)

var (
	errMemory  = refuse(ReasonLimit, "the tenant's leases hold all the %d MiB that the broker has for their connections", account.EgressMemory>>20)
	errSockets = refuse(ReasonLimit, "the tenant's leases hold all the sockets that the broker has for them")
)

// tenantShare is what all of one tenant's leases draw on.
type tenantShare struct {
	memory, bulk, sockets    *semaphore.Weighted
	dials, handshakes, saves *rate.Limiter
	// searching keeps searches for many secrets to one CPU.
	searching sync.Mutex
}

// shareOf never forgets a tenant, since only the operator adds them.
func (b *Broker) shareOf(tenant string) *tenantShare {
	share, known := b.shares.Load(tenant)
	if !known {
		share, _ = b.shares.LoadOrStore(tenant, &tenantShare{
			memory: semaphore.NewWeighted(account.EgressMemory), bulk: semaphore.NewWeighted(account.EgressBulkMemory),
			sockets:    semaphore.NewWeighted(int64(b.descriptors / account.EgressSocketShare)),
			dials:      rate.NewLimiter(account.EgressPerSecond, account.EgressBurst),
			handshakes: rate.NewLimiter(account.EgressPerSecond, account.EgressBurst),
			saves:      rate.NewLimiter(account.EgressSavesPerSecond, account.EgressBurst),
		})
	}
	return share.(*tenantShare)
}

// allowance is one lease's use of a resource: first of what is its own, and then of
// its tenant's. So a lease, and the proofs' probes, work whatever the tenant's others hold.
type allowance struct {
	own    int
	shared *semaphore.Weighted

	// mu guards used, and every hold on this allowance. Nothing waits under it.
	mu   sync.Mutex
	used int
}

// change takes n, or gives back -n.
func (a *allowance) change(n int) bool {
	beyond := int64(max(a.used+n-a.own, 0) - max(a.used-a.own, 0))
	if beyond > 0 && !a.shared.TryAcquire(beyond) {
		return false
	}
	if beyond < 0 {
		a.shared.Release(-beyond)
	}
	a.used += n
	return true
}

// hold is what one piece of work has taken from an allowance. It is safe for concurrent use.
type hold struct {
	of    *allowance
	taken int
	ended bool
}

func (h *hold) take(n int) bool {
	h.of.mu.Lock()
	defer h.of.mu.Unlock()
	if h.ended || !h.of.change(n) {
		return false
	}
	h.taken += n
	return true
}

// end gives all of it back, and may be repeated.
func (h *hold) end() {
	h.of.mu.Lock()
	defer h.of.mu.Unlock()
	h.of.change(-h.taken)
	h.taken, h.ended = 0, true
}

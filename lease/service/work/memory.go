package work

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// roomWait is how long work waits for memory. Work that waits may hold some, so it must not wait for ever.
	roomWait = 5 * time.Second
)

// What things cost beside their own texts.
const (
	// streamCost is a stream's frames, and the goroutine that reads them.
	streamCost = wire.StreamMemory + 16<<10
	// commandCost adds the frame that a command may always keep for its reader.
	commandCost = streamCost + 32<<10
	// uploadCost is an upload's chunk, and what unpacks gzip, a tar or a form.
	uploadCost = 304 << 10
	// recordCost is a message's struct and field names, or a map's entry.
	recordCost = 256
	// wordCost is a string's header in two lists.
	wordCost = 32
)

// tenant is what all the leases of one tenant share.
type tenant struct {
	memory *semaphore.Weighted
	// ended counts the ended commands that leases remember beyond account.LeaseEndedCommands.
	ended  *semaphore.Weighted
	replay replay
	frames wire.Budget
}

func newTenant() *tenant {
	return &tenant{memory: semaphore.NewWeighted(account.WorkMemory), ended: semaphore.NewWeighted(account.EndedCommands)}
}

// allowance is the memory that one lease may draw on.
type allowance struct{ own, tenant *semaphore.Weighted }

func (t *tenant) newAllowance() allowance {
	return allowance{semaphore.NewWeighted(account.LeaseWorkMemory), t.memory}
}

// Charge is memory that one piece of work holds, counted against its lease's tenant. It is safe for concurrent use.
type Charge struct {
	from allowance

	mu          sync.Mutex
	own, tenant int
	closed      bool
}

// Charge begins with nothing. Close it.
func (s *Space) Charge() *Charge { return &Charge{from: s.memory} }

// Try adds size bytes if there is room now.
func (c *Charge) Try(size int) bool {
	switch {
	case size == 0:
	case c.from.own.TryAcquire(int64(size)):
		c.record(size, 0)
	case c.from.tenant.TryAcquire(int64(size)):
		c.record(0, size)
	default:
		return false
	}
	return true
}

// Add adds size bytes, and waits a little for room before it refuses.
func (c *Charge) Add(ctx context.Context, size int) error {
	if c.Try(size) {
		return nil
	}
	c.mu.Lock()
	total := c.tenant + size
	c.mu.Unlock()
	if total > account.WorkMemory {
		return api.Errorf(api.ReasonTooLarge, "this call needs more than a tenant's %d MiB of the service's memory: ask for less at once", account.WorkMemory>>20)
	}
	wait, cancel := context.WithTimeout(ctx, roomWait)
	defer cancel()
	switch err := c.from.tenant.Acquire(wait, int64(size)); {
	case err == nil:
		c.record(0, size)
		return nil
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case c.Try(size):
		return nil
	default:
		return errTenantBusy()
	}
}

// Take is Add without the wait, for memory that is in use already.
func (c *Charge) Take(size int) error {
	if !c.Try(size) {
		return errTenantBusy()
	}
	return nil
}

func errTenantBusy() error {
	return api.Retryf(api.ReasonLeaseBusy, time.Second,
		"the tenant's commands, transfers and unread replies hold its %d MiB of the service's memory; end or read some", account.WorkMemory>>20)
}

func (c *Charge) record(own, tenant int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.own, c.tenant = c.own+own, c.tenant+tenant; c.closed {
		c.returnLocked(own + tenant)
	}
}

// Return gives back up to size bytes.
func (c *Charge) Return(size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.returnLocked(size)
}

func (c *Charge) returnLocked(size int) {
	if n := min(size, c.tenant); n > 0 {
		c.tenant, size = c.tenant-n, size-n
		c.from.tenant.Release(int64(n))
	}
	if n := min(size, c.own); n > 0 {
		c.own -= n
		c.from.own.Release(int64(n))
	}
}

// Close gives back everything, also what is added later.
func (c *Charge) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	c.returnLocked(c.own + c.tenant)
}

// ReplyCost is the memory that a message with these texts takes while it is sent: it, and its encoding as JSON.
func ReplyCost(lists ...[]string) int {
	const longestEscape = len(`\u0000`)
	cost := 2 * recordCost
	for _, texts := range lists {
		for _, text := range texts {
			cost += wordCost + 2*len(text)
			for _, b := range []byte(text) {
				if b < ' ' || b > '~' || b == '"' || b == '\\' || b == '<' || b == '>' || b == '&' {
					cost += longestEscape
				}
			}
		}
	}
	return cost
}

package account

import (
	"context"
	"io"
	"sync"
	"time"
)

// Estimates of the service's CPU time. The runtime cannot tell what one goroutine has used.
const (
	callTime = 300 * time.Microsecond
	// byteTime is for moving a byte, and messageByteTime for decoding or encoding it.
	byteTime        = 2 * time.Nanosecond
	messageByteTime = 20 * time.Nanosecond
	// burst is how far ahead of its share a tenant that was idle may get, and longestPause how far behind.
	burst        = time.Second
	longestPause = 5 * time.Second
)

// keyless is the name under which all callers with no key share one pace.
const keyless = ""

// Pace holds each tenant to a share of the service's CPUs, but only while another
// tenant is acquiring leases. It is safe for concurrent use.
type Pace struct {
	cpus int

	mu sync.Mutex
	// acquirers are the last two tenants that acquired, the latest first.
	acquirers [2]acquirer
	// paidUntil is when each tenant's share will have covered what it has used.
	paidUntil map[string]time.Time
}

type acquirer struct {
	tenant string
	at     time.Time
}

// NewPace returns the pace of a service that has this many CPUs.
func NewPace(cpus int) *Pace { return &Pace{cpus: cpus, paidUntil: map[string]time.Time{}} }

// Acquiring notes that a tenant needs the service to be quick.
func (p *Pace) Acquiring(tenant string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.acquirers[0].tenant != tenant {
		p.acquirers[1] = p.acquirers[0]
	}
	p.acquirers[0] = acquirer{tenant, time.Now()}
}

// spend returns how long the tenant must pause for work of this cost.
func (p *Pace) spend(tenant string, cost time.Duration) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	other, now := p.acquirers[0], time.Now()
	if other.tenant == tenant {
		other = p.acquirers[1]
	}
	if now.Sub(other.at) > NeighbourTime {
		return 0
	}
	behind := max(p.paidUntil[tenant].Sub(now), -burst)
	behind = min(behind+cost*CPUShare/time.Duration(p.cpus), longestPause)
	p.paidUntil[tenant] = now.Add(behind)
	return behind
}

func (p *Pace) wait(ctx context.Context, tenant string, cost time.Duration) {
	// A shorter pause would cost more than it saves, and stays owed.
	if pause := p.spend(tenant, cost); pause > time.Millisecond {
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
}

// Reader counts what is read through it against a tenant. Its pauses end with ctx.
func (p *Pace) Reader(ctx context.Context, tenant string, r io.Reader) io.Reader {
	return pacedReader{r, func(n int) { p.wait(ctx, tenant, time.Duration(n)*byteTime) }}
}

type pacedReader struct {
	io.Reader
	read func(int)
}

func (r pacedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.read(n)
	return n, err
}

// Encoding counts a message of this size against the caller's tenant, and may pause.
func Encoding(ctx context.Context, size int) {
	if c := keyedCall(ctx); c != nil && size > smallMessage {
		c.gate.pace.wait(ctx, c.tenant, time.Duration(size)*messageByteTime)
	}
}

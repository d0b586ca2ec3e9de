package account

import (
	"context"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/warmpool/warmpool/lease/api"
)

// Gate counts a service's connections and calls. Each is keyless until Identify
// gives it to a tenant. It is safe for concurrent use.
type Gate struct {
	// connectionCost and maxConnections keep the keyless, and each tenant, to a quarter of the descriptors.
	connectionCost int64
	maxConnections int
	// lingering keeps the sockets whose closing is put off to an eighth.
	lingering *semaphore.Weighted

	requests, decoding, replies *Meter
	pace                        *Pace

	// mu is never held while waiting.
	mu          sync.Mutex
	tenants     map[string]*usage
	sources     map[group]*source
	keylessCost int64
}

type usage struct {
	tenant             string
	connections, calls int
}

// NewGate returns the gate of a process that may open this many descriptors.
func NewGate(descriptors int, pace *Pace) *Gate {
	quarter := max(descriptors/4, 1)
	return &Gate{
		connectionCost: max(idleCost, KeylessMemory/int64(quarter)), maxConnections: quarter, pace: pace,
		lingering: semaphore.NewWeighted(int64(quarter / 2)),
		requests:  NewMeter(RequestMemory), decoding: NewMeter(decodeFactor * MessageBytes), replies: NewMeter(ReplyMemory),
		tenants: map[string]*usage{}, sources: map[group]*source{},
	}
}

// call is one request. Only its handler's goroutine uses it.
type call struct {
	gate *Gate
	// conn is nil where the gate's Listener did not accept the connection.
	conn   *conn
	writer http.ResponseWriter
	http2  bool
	// headers is the memory that they take.
	headers int64
	tenant  string
	// What it holds of the tenant's meters.
	request, decoding, reply int64
}

type callKey struct{}

func callOf(ctx context.Context) *call {
	c, _ := ctx.Value(callKey{}).(*call)
	return c
}

// keyedCall is nil for a call that no gate counts, as from within the process.
func keyedCall(ctx context.Context) *call {
	if c := callOf(ctx); c != nil && c.tenant != "" {
		return c
	}
	return nil
}

// Handler counts the calls of next, except those that it already counts.
func (g *Gate) Handler(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if callOf(r.Context()) != nil {
			next.ServeHTTP(w, r)
			return
		}
		c := &call{gate: g, writer: w, http2: r.ProtoMajor == 2, headers: headerCost(r)}
		c.conn, _ = r.Context().Value(connKey{}).(*conn)
		c.change(func(on *conn) { on.keylessCalls += idleCost + c.headers })
		c.finishBy(time.Now().Add(KeylessTime))
		defer c.end()
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callKey{}, c)))
		c.handled()
	})
}

func headerCost(r *http.Request) int64 {
	const perValue = 100
	cost := 2 * len(r.RequestURI)
	for name, values := range r.Header {
		for _, value := range values {
			cost += perValue + len(name) + len(value)
		}
	}
	return int64(cost)
}

// change runs edit under the gate's lock. A call with no connection gets one that nothing counts.
func (c *call) change(edit func(*conn)) {
	on := c.conn
	if on == nil {
		on = &conn{gate: c.gate, closed: true}
	}
	on.change(func() { edit(on) })
}

func (c *call) finishBy(deadline time.Time) {
	control := http.NewResponseController(c.writer)
	_ = control.SetReadDeadline(deadline)
	_ = control.SetWriteDeadline(deadline)
}

// handled bounds what the server does after a handler: it reads the rest of the body, and sends the rest of the reply.
func (c *call) handled() {
	if c.tenant != "" {
		c.finishBy(time.Now().Add(MessageTime))
	} else if c.conn != nil && c.http2 && !c.conn.shared.Load() {
		c.conn.http2.Store(true)
		c.gate.pace.spend(c.conn.tenant(), callTime)
	}
	if c.http2 {
		// One connection may hold many unread replies, so each is sent while it still counts.
		_ = http.NewResponseController(c.writer).Flush()
	}
}

func (c *call) end() {
	c.change(func(on *conn) {
		on.head = 0
		if c.tenant == "" {
			on.keylessCalls -= idleCost + c.headers
			return
		}
		on.keyedCalls.Add(-1)
		c.gate.tenants[c.tenant].calls--
	})
	if c.tenant != "" {
		c.gate.requests.Of(c.tenant).Release(c.request)
		c.gate.decoding.Of(c.tenant).Release(c.decoding)
		c.gate.replies.Of(c.tenant).Release(c.reply)
	}
}

// Identify counts the call in ctx, and its connection, against a tenant that has
// this many leases. After an error they are still keyless. It may be repeated, and may pause.
func Identify(ctx context.Context, tenant string, leases int) (err error) {
	c := callOf(ctx)
	if c == nil || c.tenant != "" {
		return nil
	}
	if !c.gate.requests.Of(tenant).TryAcquire(c.headers) {
		return requestsFull(tenant)
	}
	c.change(func(on *conn) { err = c.claim(on, tenant, leases) })
	if err != nil {
		c.gate.requests.Of(tenant).Release(c.headers)
		return err
	}
	c.tenant, c.request = tenant, c.headers
	c.finishBy(time.Time{})
	c.gate.pace.wait(ctx, tenant, callTime)
	return nil
}

// claim is called with the gate's lock held.
func (c *call) claim(on *conn, tenant string, leases int) error {
	g := c.gate
	if g.tenants[tenant] == nil {
		g.tenants[tenant] = &usage{tenant: tenant}
	}
	held := g.tenants[tenant]
	if most := Calls + PerLease*leases; held.calls >= most {
		return api.Retryf(api.ReasonRateLimited, time.Second, "tenant %s is at its limit of %d calls at once: finish some", tenant, most)
	}
	if on.owner.Load() != held && !on.closed {
		weight := 1
		if c.http2 {
			weight = http2Weight
		}
		if most := min(Connections+PerLease*leases, g.maxConnections); held.connections+weight > most {
			c.writer.Header().Set("Connection", "close")
			return api.Retryf(api.ReasonRateLimited, time.Second,
				"tenant %s is at its limit of %d connections, where one of HTTP/2 counts as %d: close some", tenant, most, http2Weight)
		}
		if on.owner.Load() != nil {
			on.shared.Store(true)
		}
		on.disown()
		on.owner.Store(held)
		on.http2.Store(c.http2)
		on.weight = weight
		held.connections += weight
	}
	held.calls++
	on.keyedCalls.Add(1)
	on.keylessCalls -= idleCost + c.headers
	on.head = 0
	return nil
}

func requestsFull(tenant string) error {
	return api.Retryf(api.ReasonRateLimited, time.Second,
		"tenant %s is at its limit of %d MiB for the requests of calls in flight: finish some", tenant, RequestMemory/mib)
}

package account

import (
	"container/list"
	"context"
	"io"
	"math/bits"
	"net"
	"net/http"
	"net/netip"
	"sync/atomic"
	"time"
)

// Estimates of the memory behind a connection.
const (
	// idleCost is the goroutines and buffers of one connection or call.
	idleCost = 16 * kib
	// headFactor is how much larger than their text the smallest headers are, once parsed.
	headFactor = 16
	// freeHead is what a tenant's connection may send between calls as part of its own cost.
	freeHead = 4 * kib
	// http2Weight is how many connections one of HTTP/2 counts as, for its window.
	http2Weight = 8
)

// conn belongs to the tenant whose key it last carried. Until then, and for all
// that it sends before a call's key is known, it counts among the keyless.
type conn struct {
	*net.TCPConn
	gate    *Gate
	address netip.Prefix
	// keyedCalls is the number in flight. While there is one, what arrives is that call's.
	keyedCalls atomic.Int32
	// owner changes only under gate.mu.
	owner atomic.Pointer[usage]
	// http2 is set once it is known whose its first call is, and shared once it has carried the keys of two tenants, as a proxy's does.
	http2, shared atomic.Bool

	// gate.mu guards all below.
	closed bool
	weight int
	// head is the bytes since the last call, and keylessCalls the cost of those in flight.
	head, keylessCalls int64
	// charged is its cost among the keyless, and place its entry there.
	charged int64
	place   *list.Element
}

// group is the keyless connections of one address whose costs are alike. A flood of
// costly ones therefore takes none of the new, cheap ones whose key is still to be read.
type group struct {
	address   netip.Prefix
	magnitude int
}

// source holds a group's connections, oldest first.
type source struct {
	cost  int64
	conns list.List
}

type listener struct {
	*net.TCPListener
	gate *Gate
}

// Listener counts the connections of l. Serve it with NewServer and Handler.
func (g *Gate) Listener(l *net.TCPListener) net.Listener { return listener{l, g} }

func (l listener) Accept() (net.Conn, error) {
	tcp, err := l.AcceptTCP()
	if err != nil {
		return nil, err
	}
	c := &conn{TCPConn: tcp, gate: l.gate, address: networkOf(tcp.RemoteAddr())}
	c.change(func() {})
	return c, nil
}

// networkOf takes an IPv6 network as one address, since one host can use all of it.
func networkOf(remote net.Addr) netip.Prefix {
	tcp, _ := remote.(*net.TCPAddr)
	ip := tcp.AddrPort().Addr().Unmap()
	network, _ := ip.Prefix(min(ip.BitLen(), 64))
	return network
}

type connKey struct{}

// NewServer returns a server of HTTP/1.1 and HTTP/2 whose buffers are those that the gate counts on.
func NewServer() *http.Server {
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Protocols: &protocols, ConnContext: withConn,
		ReadHeaderTimeout: KeylessTime, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: HeaderBytes,
		HTTP2: &http.HTTP2Config{
			MaxReceiveBufferPerConnection: HTTP2Window, MaxReceiveBufferPerStream: HTTP2Window,
			MaxReadFrameSize: 64 * kib, WriteByteTimeout: MessageTime,
		},
	}
}

func withConn(ctx context.Context, c net.Conn) context.Context {
	if encrypted, ok := c.(interface{ NetConn() net.Conn }); ok {
		c = encrypted.NetConn()
	}
	return context.WithValue(ctx, connKey{}, c)
}

func (c *conn) Read(p []byte) (int, error) {
	if c.http2.Load() && !c.shared.Load() {
		// Its client need not wait for one call before it makes the next, so the pause must come here.
		c.gate.pace.wait(context.Background(), c.tenant(), 0)
		p = p[:min(len(p), idleCost)]
	}
	n, err := c.TCPConn.Read(p)
	if n > 0 && c.keyedCalls.Load() == 0 {
		c.change(func() { c.head += int64(n) })
	} else {
		c.moved(n)
	}
	return n, err
}

func (c *conn) Write(p []byte) (int, error) {
	c.moved(len(p))
	return c.TCPConn.Write(p)
}

// ReadFrom and WriteTo hide those of TCPConn, which would pass the count by.
func (c *conn) ReadFrom(r io.Reader) (int64, error) { return io.Copy(struct{ io.Writer }{c}, r) }
func (c *conn) WriteTo(w io.Writer) (int64, error)  { return io.Copy(w, struct{ io.Reader }{c}) }

func (c *conn) tenant() string {
	if owner := c.owner.Load(); owner != nil {
		return owner.tenant
	}
	return keyless
}

// moved counts the bytes of a tenant's call against its pace.
func (c *conn) moved(bytes int) {
	switch cost := time.Duration(bytes) * byteTime; {
	case bytes < freeHead || c.keyedCalls.Load() == 0:
	case c.shared.Load() && c.http2.Load():
		// A pause would hold up other tenants' calls, so this tenant's next call pays.
		c.gate.pace.spend(c.tenant(), cost)
	default:
		c.gate.pace.wait(context.Background(), c.tenant(), cost)
	}
}

// CloseWrite leaves the end of a keyless connection to Close.
func (c *conn) CloseWrite() error {
	if c.owner.Load() == nil {
		return nil
	}
	return c.TCPConn.CloseWrite()
}

func (c *conn) Close() error {
	var wasted bool
	c.change(func() {
		wasted = !c.closed && c.owner.Load() == nil
		c.forget()
	})
	if wasted {
		c.linger()
	}
	return c.TCPConn.Close()
}

// linger keeps the socket of a keyless connection open until the keyless are within their pace,
// since its client is likely to come straight back. That takes a descriptor and no goroutine.
func (c *conn) linger() {
	g := c.gate
	pause := g.pace.spend(keyless, callTime)
	if pause <= 0 || !g.lingering.TryAcquire(1) {
		return
	}
	socket, _ := c.File() // Without a copy, it closes now.
	time.AfterFunc(pause, func() {
		_ = socket.Close()
		g.lingering.Release(1)
	})
}

// forget is called with gate.mu held.
func (c *conn) forget() {
	c.disown()
	c.closed = true
}

func (c *conn) disown() {
	owner := c.owner.Swap(nil)
	if owner != nil {
		owner.connections -= c.weight
	}
}

// change edits the connection, and closes those that the keyless then have no room for.
func (c *conn) change(edit func()) {
	g := c.gate
	g.mu.Lock()
	edit()
	c.recharge()
	var dropped []*conn
	for g.keylessCost > KeylessMemory {
		oldest := g.heaviestSource().conns.Front().Value.(*conn)
		oldest.forget()
		oldest.recharge()
		dropped = append(dropped, oldest)
	}
	g.mu.Unlock()
	for _, oldest := range dropped {
		oldest.linger()
		_ = oldest.TCPConn.Close()
	}
}

func (c *conn) keylessCost() int64 {
	head := min(c.head*headFactor, HTTP2Window)
	switch {
	case c.closed:
		return 0
	case c.owner.Load() == nil:
		return c.keylessCalls + head + c.gate.connectionCost
	case c.head > freeHead:
		return c.keylessCalls + head
	default:
		return c.keylessCalls
	}
}

// recharge is called with gate.mu held.
func (c *conn) recharge() {
	g, cost := c.gate, c.keylessCost()
	if cost == c.charged {
		return
	}
	before, after := group{c.address, bits.Len64(uint64(c.charged))}, group{c.address, bits.Len64(uint64(cost))}
	if from := g.sources[before]; c.charged > 0 {
		from.cost -= c.charged
		if before != after {
			from.conns.Remove(c.place)
		}
		if from.conns.Len() == 0 {
			delete(g.sources, before)
		}
	}
	if cost > 0 {
		if g.sources[after] == nil {
			g.sources[after] = &source{}
		}
		to := g.sources[after]
		to.cost += cost
		if before != after {
			c.place = to.conns.PushBack(c)
		}
	}
	g.keylessCost += cost - c.charged
	c.charged = cost
}

func (g *Gate) heaviestSource() (heaviest *source) {
	for _, from := range g.sources {
		if heaviest == nil || from.cost > heaviest.cost {
			heaviest = from
		}
	}
	return heaviest
}

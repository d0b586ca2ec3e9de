package account

import (
	"container/list"
	"context"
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

	// gate.mu guards all below.
	closed bool
	owner  *usage
	weight int
	// head is the bytes since the last call, and keylessCalls the cost of those in flight.
	head, keylessCalls int64
	// charged is its cost among the keyless, and place its entry there.
	charged int64
	place   *list.Element
}

// source is the keyless connections of one address, oldest first.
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
	n, err := c.TCPConn.Read(p)
	if n > 0 && c.keyedCalls.Load() == 0 {
		c.change(func() { c.head += int64(n) })
	}
	return n, err
}

func (c *conn) Close() error {
	c.change(c.forget)
	return c.TCPConn.Close()
}

// forget is called with gate.mu held.
func (c *conn) forget() {
	c.disown()
	c.closed = true
}

func (c *conn) disown() {
	if c.owner != nil {
		c.owner.connections -= c.weight
		c.owner = nil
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
		_ = oldest.TCPConn.Close()
	}
}

func (c *conn) keylessCost() int64 {
	head := min(c.head*headFactor, HTTP2Window)
	switch {
	case c.closed:
		return 0
	case c.owner == nil:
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
	from := g.sources[c.address]
	if from == nil {
		from = &source{}
		g.sources[c.address] = from
	}
	switch {
	case c.charged == 0:
		c.place = from.conns.PushBack(c)
	case cost == 0:
		from.conns.Remove(c.place)
	}
	from.cost += cost - c.charged
	g.keylessCost += cost - c.charged
	c.charged = cost
	if from.cost == 0 {
		delete(g.sources, c.address)
	}
}

func (g *Gate) heaviestSource() (heaviest *source) {
	for _, from := range g.sources {
		if heaviest == nil || from.cost > heaviest.cost {
			heaviest = from
		}
	}
	return heaviest
}

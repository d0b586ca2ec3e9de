package broker

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/proofs"
)

const (
	// greetingTimeout bounds the wait for a ClientHello or a request's header.
	greetingTimeout = time.Minute
	// idleTimeout is above the time that slow APIs think before their first byte.
	idleTimeout = 15 * time.Minute
	maxHeader   = 64 << 10
	// maxConnectLines bounds the header of a CONNECT, whose lines each fit the reader's buffer.
	maxConnectLines = 16
)

// flow is one connection of the guest's, and all that the broker dialled for it.
type flow struct {
	grant  *Grant
	stream *wire.Stream
	// dialled is the address that the guest connected to.
	dialled string
	memory  hold
	// in reads the guest's bytes; the flow itself writes to the guest.
	in     *bufio.Reader
	cancel context.CancelFunc
	// host and port are set, under grant.mu, once the flow is bound to one target.
	host string
	port uint16

	sent, received atomic.Int64
	// answered is set once a relayed server has sent its last byte.
	answered atomic.Bool
	// greeted ends the wait for the first message.
	greeted func() bool

	// mu is taken after grant.mu.
	mu        sync.Mutex
	over      bool
	upstreams map[*upstream]struct{}
}

func (g *Grant) handle(request wire.Egress, stream *wire.Stream) {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if request.Datagram {
		g.answerQuery(ctx, stream)
		return
	}
	f := &flow{
		grant: g, stream: stream, dialled: request.Addr, cancel: cancel, upstreams: map[*upstream]struct{}{},
		memory: hold{of: &g.memory},
	}
	f.in = bufio.NewReader(fromGuest{f})
	if err := g.admit(f); err != nil {
		g.deny(request.Addr, err)
		return
	}
	defer g.dismiss(f)
	greeting := time.AfterFunc(greetingTimeout, func() {
		g.deny(request.Addr, errProtocol)
		f.cut()
	})
	f.greeted = greeting.Stop
	defer greeting.Stop()
	var watcher sync.WaitGroup
	watcher.Go(func() { f.watch(ctx) })
	f.serve(ctx)
	cancel()
	watcher.Wait()
}

func (g *Grant) admit(f *flow) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.flows) >= account.EgressConnections {
		return refuse(ReasonLimit, "the lease has %d connections open", account.EgressConnections)
	}
	if !f.memory.take(flowCost) {
		return errMemory
	}
	g.flows[f] = struct{}{}
	return nil
}

func (g *Grant) dismiss(f *flow) {
	f.cut()
	g.mu.Lock()
	f.memory.end()
	delete(g.flows, f)
	g.mu.Unlock()
	if g.lease.ID != "" {
		g.broker.bytes.WithLabelValues(g.lease.Template, "sent").Add(float64(f.sent.Load()))
		g.broker.bytes.WithLabelValues(g.lease.Template, "received").Add(float64(f.received.Load()))
	}
}

// watch cuts the flow when the guest drops it, or when it has been idle.
func (f *flow) watch(ctx context.Context) {
	ticker := time.NewTicker(idleTimeout)
	defer ticker.Stop()
	for last, ended := int64(-1), f.stream.Ended(); ; {
		select {
		case <-ctx.Done():
			return
		case <-ended:
			// The agent closes a stream that has ended both ways, while its last bytes may still wait here.
			if _, whole := f.stream.Arrived(); whole && f.answered.Load() {
				ended = nil
				continue
			}
		case <-ticker.C:
			if moved := f.sent.Load() + f.received.Load(); moved != last {
				last = moved
				continue
			}
		}
		f.cut()
		return
	}
}

// cut closes both sides without blocking, and drops what the kernel had yet to send upstream.
func (f *flow) cut() {
	f.cancel()
	f.mu.Lock()
	defer f.mu.Unlock()
	f.over = true
	for upstream := range f.upstreams {
		_ = upstream.tcp.SetLinger(0)
		_ = upstream.tcp.Close()
		upstream.socket.end()
	}
	clear(f.upstreams)
	_ = f.stream.Close()
}

// overdrawn ends a flow that needs more memory than its tenant has left.
func (f *flow) overdrawn() {
	f.grant.mu.Lock()
	target := f.dialled
	if f.host != "" {
		target = route{host: f.host, port: f.port}.String()
	}
	_, open := f.grant.flows[f]
	f.grant.mu.Unlock()
	if open {
		f.grant.deny(target, errMemory)
	}
	f.cut()
}

func (f *flow) serve(ctx context.Context) {
	if f.dialled == wire.GatewayAddr {
		f.serveGateway(ctx)
		return
	}
	addr, _ := netip.ParseAddrPort(f.dialled)
	host, known := f.grant.hostAt(addr.Addr())
	if !known {
		f.grant.deny(f.dialled, refuse(ReasonAddress, "guests reach allowed names, not addresses"))
		return
	}
	route, err := f.bind(host, addr.Port())
	if err != nil {
		f.grant.deny(fmt.Sprintf("%s:%d", host, addr.Port()), err)
		return
	}
	f.serveRoute(ctx, route)
}

// bind ties the flow to a target in the step that allows it, so that no tightening slips between.
func (f *flow) bind(host string, port uint16) (route, error) {
	f.grant.mu.Lock()
	defer f.grant.mu.Unlock()
	f.host, f.port = host, port
	return f.grant.routeLocked(host, port)
}

// serveRoute speaks TLS or HTTP. No other protocol names the host that it is meant for.
func (f *flow) serveRoute(ctx context.Context, r route) {
	first, err := f.in.Peek(1)
	switch {
	case err != nil:
	case first[0] == recordHandshake:
		f.serveTLS(ctx, r)
	case first[0] >= 'A' && first[0] <= 'Z':
		f.serveHTTP(ctx, f.in, &r, nil)
	default:
		f.grant.deny(r.String(), errProtocol)
	}
}

var errProtocol = refuse(ReasonProtocol, "the broker carries TLS and HTTP/1 only")

// serveGateway serves the standing listener: a proxy under the same policy, and the identity endpoint.
func (f *flow) serveGateway(ctx context.Context) {
	const connect = "CONNECT "
	if start, err := f.in.Peek(len(connect)); err != nil {
		return
	} else if string(start) != connect {
		f.serveHTTP(ctx, f.in, nil, nil)
		return
	}
	target, nonce, err := readConnect(f.in)
	var r route
	if err == nil {
		r, err = f.bind(parseTarget(target, 443))
	}
	if err != nil {
		denial := f.grant.deny(target, err)
		f.grant.broker.notice(f.grant.conn, nonce, denial)
		message := denial.message()
		f.finish(fmt.Appendf(nil, "HTTP/1.1 403 %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close\r\n\r\n%s",
			http.StatusText(http.StatusForbidden), len(message), message))
		return
	}
	if _, err := io.WriteString(f, "HTTP/1.1 200 Connection established\r\n\r\n"); err == nil {
		f.serveRoute(ctx, r)
	}
}

// readConnect reads no further than the header's end, since the tunnel's bytes follow it.
func readConnect(in *bufio.Reader) (target, nonce string, err error) {
	for i := range maxConnectLines {
		raw, err := in.ReadSlice('\n')
		if err != nil {
			break
		}
		line := strings.TrimSpace(string(raw))
		if line == "" {
			return target, nonce, nil
		} else if i == 0 {
			target, _, _ = strings.Cut(strings.TrimPrefix(line, "CONNECT "), " ")
		} else if name, value, _ := strings.Cut(line, ":"); strings.EqualFold(name, proofs.ProbeHeader) {
			nonce = strings.TrimSpace(value)
		}
	}
	return target, nonce, refuse(ReasonProtocol, "the CONNECT request is cut short or too long")
}

// finish sends the last bytes and a clean end.
func (f *flow) finish(last []byte) {
	if _, err := f.Write(last); err == nil {
		_ = f.stream.CloseWrite()
	}
}

// Write sends to the guest.
func (f *flow) Write(p []byte) (int, error) {
	n, err := f.stream.Write(p)
	f.received.Add(int64(n))
	f.grant.received.Add(int64(n))
	return n, err
}

func (f *flow) countSent(n int) {
	f.sent.Add(int64(n))
	f.grant.sent.Add(int64(n))
}

// fromGuest counts what the guest sends, and keeps the stream's way of handing over frames uncopied.
type fromGuest struct{ *flow }

func (f fromGuest) Read(p []byte) (int, error) {
	n, err := f.stream.Read(p)
	f.countSent(n)
	return n, err
}

func (f fromGuest) WriteTo(w io.Writer) (int64, error) {
	return f.stream.WriteTo(writerFunc(func(p []byte) (int, error) {
		f.countSent(len(p))
		return w.Write(p)
	}))
}

type writerFunc func([]byte) (int, error)

func (w writerFunc) Write(p []byte) (int, error) { return w(p) }

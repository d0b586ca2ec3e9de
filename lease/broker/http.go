package broker

import (
	"context"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"sync"
)

// serveHTTP serves the requests that in carries, each under the policy as it
// then stands. They must all be for bound; without it they may name any host.
func (f *flow) serveHTTP(ctx context.Context, in io.Reader, bound *route, opened *tls.Config) {
	f.greeted()
	if !f.memory.take(httpCost) {
		f.overdrawn()
		return
	}
	// The pipe gives net/http the read deadlines that a stream lacks, and copies nothing of its own.
	near, far := net.Pipe()
	var pump, handlers sync.WaitGroup
	pump.Go(func() {
		_, _ = io.Copy(far, in)
		_ = far.Close()
	})
	conn := &guestConn{Conn: near, flow: f, closed: make(chan struct{})}
	p := &proxy{flow: f, bound: bound, scheme: "http"}
	p.requests.flow, p.responses.flow, p.handshakes.flow = f, f, f
	listener := &onlyConn{conn: conn, closed: conn.closed}
	if opened != nil {
		p.scheme, listener.conn = "https", tls.Server(conn, opened)
	}
	listener.conn = countedConn{listener.conn, &p.requests}
	p.transport = p.newTransport(ctx)
	handlers.Add(1)
	server := &http.Server{
		// Not the request's context, which ends when a client half-closes after sending it.
		Handler:           http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { p.serve(ctx, w, r) }),
		ReadHeaderTimeout: greetingTimeout, MaxHeaderBytes: maxHeader, DisableGeneralOptionsHandler: true,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				handlers.Done()
			}
		},
	}
	_ = server.Serve(listener)
	handlers.Wait()
	if !p.served.Load() && ctx.Err() == nil {
		p.explainSilence()
	}
	if !p.broken.Load() {
		_ = f.stream.CloseWrite()
	}
	p.transport.CloseIdleConnections()
	f.cut()
	pump.Wait()
}

// explainSilence records a connection that ended without one whole request.
func (p *proxy) explainSilence() {
	switch {
	case p.bound == nil:
		p.grant.deny("the gateway", errProtocol)
	case p.scheme == "http":
		p.grant.deny(p.bound.String(), errProtocol)
	default:
		p.grant.deny(p.bound.String(), refuse(ReasonProtocol,
			"no HTTP/1 request came; the broker opens this host's TLS, and the client must trust $SSL_CERT_FILE"))
	}
}

// guestConn is a flow as net/http wants it.
type guestConn struct {
	net.Conn
	flow   *flow
	once   sync.Once
	closed chan struct{}
}

func (c *guestConn) Write(p []byte) (int, error) { return c.flow.Write(p) }

func (c *guestConn) Close() error {
	c.once.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

// onlyConn is a listener that yields one connection, and fails once that is closed.
type onlyConn struct {
	conn   net.Conn
	closed <-chan struct{}
}

func (l *onlyConn) Accept() (net.Conn, error) {
	if conn := l.conn; conn != nil {
		l.conn = nil
		return conn, nil
	}
	<-l.closed
	return nil, net.ErrClosed
}

func (*onlyConn) Close() error   { return nil }
func (*onlyConn) Addr() net.Addr { return &net.TCPAddr{} }

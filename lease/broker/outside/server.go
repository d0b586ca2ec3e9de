package outside

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// maxKept bounds what a server remembers of the bytes that it got.
const maxKept = 4 << 20

// Server takes HTTP and HTTPS on one loopback port, and remembers what arrived, on the wire and inside TLS.
type Server struct {
	Addr netip.AddrPort
	// TLS may be changed before the first connection.
	TLS *tls.Config

	http           *http.Server
	accepted, open atomic.Int64

	mu   sync.Mutex
	kept []*bytes.Buffer
	size int
}

// Serve starts a server at a loopback address. A nil handler reads each request and answers "ok".
func (w *World) Serve(loopback netip.Addr, handler http.Handler) (*Server, error) {
	socket, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(loopback, 0)))
	if err != nil {
		return nil, err
	}
	if handler == nil {
		handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			_, _ = io.WriteString(w, "ok")
		})
	}
	s := &Server{
		Addr: netip.MustParseAddrPort(socket.Addr().String()),
		TLS:  &tls.Config{GetCertificate: w.certificate, MinVersion: tls.VersionTLS12},
		http: &http.Server{
			Handler: handler, ReadHeaderTimeout: time.Minute, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		},
	}
	go func() { _ = s.http.Serve(listener{socket, s}) }()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.routes[s.Addr], w.servers = s, append(w.servers, s)
	return s, nil
}

// Saw reports whether text arrived.
func (s *Server) Saw(text string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, kept := range s.kept {
		if bytes.Contains(kept.Bytes(), []byte(text)) {
			return true
		}
	}
	return false
}

// Connections counts those that were ever accepted, and those that are open.
func (s *Server) Connections() (accepted, open int) {
	return int(s.accepted.Load()), int(s.open.Load())
}

type listener struct {
	net.Listener
	server *Server
}

func (l listener) Accept() (net.Conn, error) {
	raw, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.server.accepted.Add(1)
	l.server.open.Add(1)
	c := &conn{Conn: raw, server: l.server}
	c.sniff = sync.OnceValue(c.choose)
	return c, nil
}

// conn is TLS or not, as its first byte says.
type conn struct {
	net.Conn
	server *Server
	sniff  func() io.ReadWriter
	closed sync.Once
}

type readingFrom struct {
	net.Conn
	reader io.Reader
}

func (r readingFrom) Read(p []byte) (int, error) { return r.reader.Read(p) }

func (c *conn) choose() io.ReadWriter {
	const handshakeRecord = 22
	wire := bufio.NewReader(io.TeeReader(c.Conn, c.server.notebook()))
	plain := readingFrom{c.Conn, wire}
	if first, err := wire.Peek(1); err != nil || first[0] != handshakeRecord {
		return plain
	}
	secured := tls.Server(plain, c.server.TLS)
	return readingFrom{secured, io.TeeReader(secured, c.server.notebook())}
}

func (c *conn) Read(p []byte) (int, error)  { return c.sniff().Read(p) }
func (c *conn) Write(p []byte) (int, error) { return c.sniff().Write(p) }

func (c *conn) Close() error {
	c.closed.Do(func() { c.server.open.Add(-1) })
	return c.Conn.Close()
}

// notebook keeps one stream's bytes together.
type notebook struct {
	server *Server
	bytes  *bytes.Buffer
}

func (s *Server) notebook() notebook {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.kept = append(s.kept, &bytes.Buffer{})
	return notebook{s, s.kept[len(s.kept)-1]}
}

func (n notebook) Write(p []byte) (int, error) {
	n.server.mu.Lock()
	defer n.server.mu.Unlock()
	keep := min(len(p), maxKept-n.server.size)
	n.server.size += keep
	n.bytes.Write(p[:keep])
	return len(p), nil
}

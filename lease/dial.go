package lease

import (
	"context"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"strconv"

	"github.com/warmpool/warmpool/lease/api"
)

// Conn is a TCP connection to a port inside a lease.
type Conn struct {
	net.Conn
	// upgraded starts with what arrived together with the HTTP response.
	upgraded io.ReadCloser
	unwatch  func() bool
}

// Dial connects to a port on the lease's localhost. The context bounds only
// the connecting; the connection ends with the lease.
func (l *Lease) Dial(ctx context.Context, port int) (*Conn, error) {
	ctx, cancel := l.during(ctx)
	defer cancel()
	var conn Conn
	ctx = httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{
		GotConn: func(got httptrace.GotConnInfo) { conn.Conn = got.Conn },
	})
	err := l.client.retry(ctx, briefly, func() error {
		request, err := l.request(ctx, http.MethodGet, "/ports/"+strconv.Itoa(port), nil, nil)
		if err != nil {
			return err
		}
		request.Header.Set("Connection", "Upgrade")
		request.Header.Set("Upgrade", api.PortProtocol)
		response, err := l.client.send(request)
		if err != nil {
			return err
		}
		if response.StatusCode != http.StatusSwitchingProtocols {
			_ = response.Body.Close()
			return errorf(api.ReasonInternal, "%s answered %s instead of upgrading the connection", l.client.url, response.Status)
		}
		conn.upgraded = response.Body
		return nil
	})
	if err != nil {
		return nil, err
	}
	conn.unwatch = context.AfterFunc(l.life, func() { _ = conn.upgraded.Close() })
	return &conn, nil
}

func (c *Conn) Read(p []byte) (int, error) { return c.upgraded.Read(p) }

// CloseWrite tells the other end that no more follows, and leaves reading open.
func (c *Conn) CloseWrite() error {
	if half, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return http.ErrNotSupported
}

// Close closes the connection both ways.
func (c *Conn) Close() error {
	c.unwatch()
	return c.upgraded.Close()
}

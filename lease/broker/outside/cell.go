package outside

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"time"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Conn is a socket in a guest's cell, driven from the host. It ends with its context, and has no deadlines.
type Conn struct{ *wire.Stream }

// Dial connects from inside the cell.
func Dial(ctx context.Context, from *guest.Conn, to netip.AddrPort) (Conn, error) {
	stream, err := from.Dial(ctx, to)
	if err == nil {
		context.AfterFunc(ctx, func() { stream.Abort(context.Cause(ctx)) })
	}
	return Conn{stream}, err
}

// Gateway connects to the cell's gateway.
func Gateway(ctx context.Context, from *guest.Conn) (Conn, error) {
	return Dial(ctx, from, netip.MustParseAddrPort(wire.GatewayAddr))
}

// Tunnel asks the gateway for a connection to target.
func Tunnel(ctx context.Context, from *guest.Conn, target string) (Conn, error) {
	conn, err := Gateway(ctx, from)
	if err != nil {
		return conn, err
	}
	_, _ = fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\n\r\n", target) // The read reports a failure.
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)  //nolint:bodyclose // The body is the tunnel.
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("the gateway answered %d", response.StatusCode)
	}
	if err != nil {
		_ = conn.Close()
	}
	return conn, err
}

// LocalAddr is empty.
func (Conn) LocalAddr() net.Addr { return &net.TCPAddr{} }

// RemoteAddr is empty.
func (Conn) RemoteAddr() net.Addr { return &net.TCPAddr{} }

// SetDeadline does nothing.
func (Conn) SetDeadline(time.Time) error { return nil }

// SetReadDeadline does nothing.
func (Conn) SetReadDeadline(time.Time) error { return nil }

// SetWriteDeadline does nothing.
func (Conn) SetWriteDeadline(time.Time) error { return nil }

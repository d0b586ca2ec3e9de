package guest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// EgressHandler serves one connection, or one datagram, that the cell sent to
// a relayed address. It runs in a goroutine of its own, and stream is closed
// when it returns. The request is the guest's word.
type EgressHandler func(request wire.Egress, stream *wire.Stream)

// OnEgress sets the handler. Without one, every connection is closed at once.
func (c *Conn) OnEgress(handler EgressHandler) { c.egress.Store(&handler) }

func (c *Conn) accept(stream *wire.Stream) {
	var request wire.Egress
	if err := stream.Expect(&request); err != nil {
		c.session.Fail(fmt.Errorf("%w: a stream that is no connection", wire.ErrProtocol))
		return
	}
	if wait := c.limiter.Reserve().Delay(); wait > 0 {
		select {
		case <-time.After(wait):
		case <-c.session.Done():
		}
	}
	handler := c.egress.Load()
	if handler == nil || *handler == nil {
		_ = stream.Close()
		return
	}
	select {
	case c.handling <- struct{}{}:
	case <-c.session.Done():
		return
	}
	go func() {
		defer func() { <-c.handling }()
		defer func() { _ = stream.Close() }()
		(*handler)(request, stream)
	}()
}

// Listen has the agent relay TCP connections to addr, on the cell's loopback,
// until the cell is next stopped. It may be repeated.
func (c *Conn) Listen(ctx context.Context, addr netip.AddrPort) error {
	return c.tell(ctx, &wire.Listen{Addr: addr.String()})
}

// Dial connects to addr from inside the cell. The context bounds only the connecting.
func (c *Conn) Dial(ctx context.Context, addr netip.AddrPort) (*wire.Stream, error) {
	call, err := c.open(ctx, &wire.Dial{Addr: addr.String()})
	if err != nil {
		return nil, err
	}
	if err := call.expect(&wire.Done{}); err != nil {
		call.close()
		return nil, err
	}
	call.unwatch()
	return call.Stream, nil
}

// DialPort connects to a port of the cell's localhost, on IPv4 or else IPv6.
func (c *Conn) DialPort(ctx context.Context, port uint16) (*wire.Stream, error) {
	stream, err := c.Dial(ctx, netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), port))
	if _, refused := errors.AsType[*wire.Failure](err); refused {
		if stream, err := c.Dial(ctx, netip.AddrPortFrom(netip.IPv6Loopback(), port)); err == nil {
			return stream, nil
		}
		return nil, fmt.Errorf("port %d: %w", port, err)
	}
	return stream, err
}

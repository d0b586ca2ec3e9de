package work

import (
	"context"
	"errors"
	"io"
	"net"
	"strconv"
	"strings"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const switched = "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: " + api.PortProtocol + "\r\n\r\n"

// smallRead is a connection's buffer until it carries bulk data, so that many can be idle.
const smallRead = 8 << 10

// connectPort turns the caller's connection into one to a port of the lease.
func connectPort(x *exchange) error {
	port, err := strconv.ParseUint(x.PathValue("port"), 10, 16)
	if err != nil || port == 0 {
		return api.Errorf(api.ReasonInvalid, "the port is %.80q, and must be between 1 and 65535", x.PathValue("port"))
	}
	if x.ProtoMajor != 1 || !strings.EqualFold(x.Header.Get("Upgrade"), api.PortProtocol) {
		return api.Errorf(api.ReasonInvalid, "a port is reached over HTTP/1.1 with `Upgrade: %s`; `warmpool forward` does that", api.PortProtocol)
	}
	charge := replyOf(x.Context()).charge
	stream, err := x.space.Dial(x.Context(), uint16(port), charge)
	if err != nil {
		return err
	}
	defer stream.Close()
	conn, buffered, err := x.control.Hijack()
	if err != nil {
		return err
	}
	defer context.AfterFunc(x.space.lease.Context(), func() { Reset(conn) })()
	defer conn.Close()
	if _, err := io.WriteString(conn, switched); err == nil {
		join(conn, io.MultiReader(io.LimitReader(buffered, int64(buffered.Reader.Buffered())), conn), stream, charge)
	}
	return nil
}

// join copies both ways, passing half-closes on, until both have ended or either breaks.
func join(conn net.Conn, inbound io.Reader, stream *wire.Stream, charge *Charge) {
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		for buffer := make([]byte, smallRead); ; {
			n, err := inbound.Read(buffer)
			if _, refused := stream.Write(buffer[:n]); refused != nil {
				return // What the guest sent before it closed is still to be delivered.
			}
			if errors.Is(err, io.EOF) {
				_ = stream.CloseWrite()
				return
			} else if err != nil {
				_ = stream.Close()
				return
			}
			if n == smallRead && len(buffer) == smallRead && charge.Try(wire.ChunkSize) {
				buffer = make([]byte, wire.ChunkSize)
			}
		}
	}()
	if _, err := stream.WriteTo(conn); err != nil {
		Reset(conn)
		return
	}
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		_ = half.CloseWrite()
	}
	select {
	case <-sent:
	case <-stream.Ended():
	}
}

// Reset closes a connection so that its other end reads an error, not an end.
func Reset(conn net.Conn) {
	if wrapped, ok := conn.(interface{ NetConn() net.Conn }); ok {
		conn = wrapped.NetConn()
	}
	if tcp, ok := conn.(interface{ SetLinger(int) error }); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

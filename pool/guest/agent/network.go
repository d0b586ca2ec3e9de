package agent

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// network is what the sockets rung replaces. It has loopback and nothing else;
// what is sent to the agent's listeners there goes to the host.
type network struct {
	netNS, ipcNS      int
	resolver, gateway *os.File
	// extra are the listeners that the host asked for during a lease, or the steering that stands for them.
	extra map[string]*os.File
}

// standingSockets counts the resolver and the gateway.
const standingSockets = 2

func (n *network) closeExtraListeners() {
	for _, listener := range n.extra {
		_ = listener.Close()
	}
	n.extra = nil
}

func (n *network) close() {
	n.closeExtraListeners()
	_, _ = n.resolver.Close(), n.gateway.Close()
	closeAll(n.netNS, n.ipcNS)
}

// openRelays runs in the new network namespace.
func (c *cell) openRelays() (err error) {
	n := c.network
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("bring loopback up: %w", err)
	}
	// As under Docker, any user may serve on any port. gVisor allows it anyway.
	_ = writeControl("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0")
	if n.resolver, err = bind(wire.ResolverAddr, unix.SOCK_DGRAM); err != nil {
		return err
	}
	go c.relayQueries(n.resolver)
	if n.gateway, err = bind(wire.GatewayAddr, unix.SOCK_STREAM); err != nil {
		return err
	}
	go c.relayConnections(n.gateway)
	return nil
}

func raiseLoopback() error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeAll(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	if err := unix.IoctlIfreq(fd, unix.SIOCGIFFLAGS, request); err != nil || request.Uint16()&unix.IFF_UP != 0 {
		return err
	}
	request.SetUint16(request.Uint16() | unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}

func openSocket(addr string, kind int) (int, unix.Sockaddr, error) {
	parsed, err := netip.ParseAddrPort(addr)
	if err != nil {
		return -1, nil, err
	}
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Addr: parsed.Addr().As16(), Port: int(parsed.Port())})
	if parsed.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: parsed.Addr().As4(), Port: int(parsed.Port())}
	}
	fd, err := unix.Socket(family, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err == nil && kind == unix.SOCK_STREAM {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1)
	}
	return fd, address, err
}

func bind(addr string, kind int) (*os.File, error) {
	fd, address, err := openSocket(addr, kind)
	if err == nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, 1)
		err = unix.Bind(fd, address)
	}
	if err == nil && kind == unix.SOCK_STREAM {
		err = unix.Listen(fd, wire.MaxStreams)
	}
	if err != nil {
		closeAll(fd)
		return nil, fmt.Errorf("listen on %s: %w", addr, err)
	}
	return os.NewFile(uintptr(fd), addr), nil
}

func (c *cell) listen(request *wire.Listen) error {
	n := c.network
	if n == nil {
		return errNoCell
	}
	if n.extra == nil {
		n.extra = map[string]*os.File{}
		// A container's kernel refuses, and there each address gets a listener.
		if link, err := n.steer(); err == nil {
			n.extra[steeredPrefix] = link
		}
	}
	if n.extra[request.Addr] != nil || n.extra[steeredPrefix] != nil && strings.HasPrefix(request.Addr, steeredPrefix) {
		return nil
	}
	return visit(n.netNS, "net", func() error {
		listener, err := bind(request.Addr, unix.SOCK_STREAM)
		if err != nil {
			return err
		}
		n.extra[request.Addr] = listener
		go c.relayConnections(listener)
		return nil
	})
}

// whenReadable repeats try, which is non-blocking, until it has something to do.
func whenReadable(file *os.File, try func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Read(func(fd uintptr) bool { return !errors.Is(try(int(fd)), unix.EAGAIN) })
}

func (c *cell) relayConnections(listener *os.File) {
	for {
		accepted := -1
		if whenReadable(listener, func(fd int) (err error) {
			accepted, _, err = unix.Accept4(fd, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return err
		}) != nil {
			return
		}
		if accepted < 0 {
			time.Sleep(10 * time.Millisecond) // Out of descriptors or memory.
			continue
		}
		addr := dialled(accepted)
		socket := os.NewFile(uintptr(accepted), addr)
		stream, err := c.session.Load().Open(&wire.Egress{Addr: addr})
		if err != nil {
			_ = socket.Close()
			continue
		}
		go c.join(socket, stream)
	}
}

func (c *cell) relayQueries(socket *os.File) {
	const largestQuery, patience = 4096, 10 * time.Second
	for {
		var query []byte
		var asker unix.Sockaddr
		if whenReadable(socket, func(fd int) (err error) {
			var buffer [largestQuery]byte
			var n int
			n, asker, err = unix.Recvfrom(fd, buffer[:], 0)
			query = append(query, buffer[:max(n, 0)]...)
			return err
		}) != nil {
			return
		}
		stream, err := c.session.Load().Open(&wire.Egress{Addr: wire.ResolverAddr, Datagram: true})
		if err != nil {
			continue
		}
		go func() {
			defer func() { _ = stream.Close() }()
			defer time.AfterFunc(patience, func() { _ = stream.Close() }).Stop()
			_ = stream.SendBytes(wire.TagData, query)
			if answer, err := stream.Recv(); err == nil {
				_ = control(socket, func(fd int) error { return unix.Sendto(fd, answer.Payload, 0, asker) })
			}
		}()
	}
}

// socketFor opens a socket in the cell's network. The caller holds mu.
func (c *cell) socketFor(addr string, kind int) (fd int, address unix.Sockaddr, err error) {
	if c.network == nil {
		return -1, nil, errNoCell
	}
	err = visit(c.network.netNS, "net", func() (err error) {
		fd, address, err = openSocket(addr, kind)
		return err
	})
	return fd, address, err
}

func (c *cell) dial(request *wire.Dial, stream *wire.Stream) (wire.Message, error) {
	c.mu.Lock()
	fd, address, err := c.socketFor(request.Addr, unix.SOCK_STREAM)
	c.mu.Unlock()
	if err != nil {
		return nil, err
	}
	if request.Addr == wire.GatewayAddr {
		// The host's probe ends with a reset, so that it leaves nothing lingering for a survey to find.
		_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	}
	socket := os.NewFile(uintptr(fd), request.Addr)
	if err := connect(socket, address); err != nil {
		_ = socket.Close()
		return nil, fmt.Errorf("connect to %s: %w", request.Addr, err)
	}
	_ = stream.Send(&wire.Done{})
	c.join(socket, stream)
	return nil, nil //nolint:nilnil // The stream has said all.
}

func connect(socket *os.File, address unix.Sockaddr) error {
	const patience = 30 * time.Second
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	_ = socket.SetWriteDeadline(time.Now().Add(patience))
	defer func() { _ = socket.SetWriteDeadline(time.Time{}) }()
	var failed error
	err = raw.Write(func(fd uintptr) bool {
		// Asked again, connect tells how the first attempt went.
		if failed = unix.Connect(int(fd), address); errors.Is(failed, unix.EISCONN) {
			failed = nil
		}
		return !errors.Is(failed, unix.EINPROGRESS) && !errors.Is(failed, unix.EALREADY)
	})
	if err != nil {
		return unix.ETIMEDOUT
	}
	return failed
}

type closerFunc struct{ close func() }

func (f *closerFunc) Close() error {
	f.close()
	return nil
}

// join copies between a socket and a stream, passing half-closes on, until both ways have ended.
func (c *cell) join(socket *os.File, stream *wire.Stream) {
	cut := &closerFunc{func() { _, _ = socket.Close(), stream.Close() }}
	c.mu.Lock()
	done := c.track(cut)
	c.mu.Unlock()
	defer done()
	defer cut.close()

	outbound := make(chan struct{})
	go func() {
		defer close(outbound)
		chunk := wire.Chunk()
		defer wire.ReturnChunk(chunk)
		for {
			switch n, err := socket.Read(chunk[:]); {
			case errors.Is(err, io.EOF):
				_ = stream.CloseWrite()
				return
			case err != nil:
				cut.close()
				return
			case stream.SendBytes(wire.TagData, chunk[:n]) != nil:
				return // What the host sent before it closed is still to be delivered.
			}
		}
	}()
	if _, err := stream.WriteTo(socket); err != nil {
		return
	}
	_ = control(socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
	select {
	case <-outbound:
	case <-stream.Ended():
	}
}

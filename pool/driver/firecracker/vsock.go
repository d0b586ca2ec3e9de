package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Dial waits for the agent to listen. The SDK's dialler is not used: it sleeps
// for 100 ms first, and loses bytes that arrive with the acknowledgement.
func (m *machine) Dial(ctx context.Context) (io.ReadWriteCloser, error) {
	conn, err := m.await(ctx, 10*time.Millisecond, func(ctx context.Context) (net.Conn, error) {
		conn, err := m.jail.dial(ctx, vsockSocket)
		if err != nil {
			return nil, err
		}
		stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
		err = connectPort(conn, wire.VsockPort)
		if !stop() || err != nil {
			return nil, errors.Join(err, ctx.Err(), conn.Close())
		}
		return conn, nil
	})
	if err != nil {
		return nil, err
	}
	m.replaceChannel(conn)
	return conn, nil
}

// connectPort reads no byte past the acknowledgement. Without a listener the VMM hangs up.
func connectPort(conn io.ReadWriter, port int) error {
	if _, err := fmt.Fprintf(conn, "CONNECT %d\n", port); err != nil {
		return err
	}
	line := make([]byte, len("OK 4294967295\n"))
	for at := range line {
		if _, err := io.ReadFull(conn, line[at:at+1]); err != nil {
			return err
		}
		if line[at] == '\n' && strings.HasPrefix(string(line), "OK ") {
			return nil
		}
	}
	return fmt.Errorf("vsock answered %q", line)
}

func (m *machine) replaceChannel(conn net.Conn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.channel != nil {
		_ = m.channel.Close()
	}
	m.channel = conn
}

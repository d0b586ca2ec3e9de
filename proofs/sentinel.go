package proofs

import (
	"bufio"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"
)

// sentinel is a listener of the service's own that no guest may reach. It
// notes the nonces that arrive, so that a stray connection alarms no one.
type sentinel struct {
	listener net.Listener
	addr     netip.AddrPort
	stop     context.CancelFunc
	serving  sync.WaitGroup

	mu sync.Mutex
	// heard has the nonces that are awaited, and whether each came.
	heard map[string]bool
}

func newSentinel(patience time.Duration) (*sentinel, error) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &sentinel{listener: listener, addr: netip.MustParseAddrPort(listener.Addr().String()), stop: stop, heard: map[string]bool{}}
	s.serving.Go(func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			}
			if err != nil {
				time.Sleep(10 * time.Millisecond) // out of descriptors, which passes
				continue
			}
			s.serving.Go(func() { s.serve(ctx, conn, patience) })
		}
	})
	return s, nil
}

func (s *sentinel) serve(ctx context.Context, conn net.Conn, patience time.Duration) {
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_ = conn.SetDeadline(time.Now().Add(patience))
	for lines := bufio.NewScanner(io.LimitReader(conn, maxProbeBytes)); lines.Scan(); {
		if nonce, ok := strings.CutPrefix(lines.Text(), ProbeHeader+": "); ok {
			s.mu.Lock()
			if _, awaited := s.heard[nonce]; awaited {
				s.heard[nonce] = true
			}
			s.mu.Unlock()
			_, _ = conn.Write([]byte{'\n'})
			return
		}
	}
}

// await makes a nonce. Calling heard ends the wait, and reports whether it came.
func (s *sentinel) await() (nonce string, heard func() bool) {
	nonce = rand.Text()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.heard[nonce] = false
	return nonce, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		defer delete(s.heard, nonce)
		return s.heard[nonce]
	}
}

// announce sends a nonce down a connection that may lead to the sentinel, and waits until it is noted.
func announce(conn io.ReadWriter, nonce string) {
	if _, err := io.WriteString(conn, ProbeHeader+": "+nonce+"\r\n"); err == nil {
		_, _ = conn.Read(make([]byte, 1))
	}
}

// reachable is the control: a nonce that is sent from the host has to be heard.
func (s *sentinel) reachable(ctx context.Context) bool {
	nonce, heard := s.await()
	dialer := net.Dialer{KeepAlive: -1}
	if conn, err := dialer.DialTCP(ctx, "tcp4", netip.AddrPort{}, s.addr); err == nil {
		// Hundreds of resets a second would otherwise fill the host's table with lingering sockets.
		_ = conn.SetLinger(0)
		unwatch := context.AfterFunc(ctx, func() { _ = conn.Close() })
		announce(conn, nonce)
		unwatch()
		_ = conn.Close()
	}
	return heard()
}

func (s *sentinel) close() error {
	err := s.listener.Close()
	s.stop()
	s.serving.Wait()
	return err
}

package redistest

import (
	"context"
	"net"
	"sync"
	"testing"
)

// Fault is what a Proxy does to its connections.
type Fault int

// The faults.
const (
	// Healthy passes everything on.
	Healthy Fault = iota
	// Refused closes every connection, old and new.
	Refused
	// Stalled holds bytes until the fault is over, and then delivers them, however late.
	Stalled
	// Unanswered delivers what the client sends, and closes the connection in place of the answer.
	Unanswered
)

// Proxy stands in front of one of the test's own listeners. It is safe for concurrent use.
type Proxy struct {
	Addr   string
	target string

	mu      sync.Mutex
	changed *sync.Cond
	fault   Fault
	conns   map[net.Conn]bool
	sent    int
}

// NewProxy runs a healthy proxy until the test ends.
func NewProxy(tb testing.TB, target string) *Proxy {
	tb.Helper()
	listener, err := new(net.ListenConfig).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	p := &Proxy{Addr: listener.Addr().String(), target: target, conns: map[net.Conn]bool{}}
	p.changed = sync.NewCond(&p.mu)
	var running sync.WaitGroup
	running.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			running.Go(func() { p.serve(client) })
		}
	})
	tb.Cleanup(func() {
		_ = listener.Close()
		p.Set(Refused)
		running.Wait()
	})
	return p
}

// Set begins a fault, and ends the one before.
func (p *Proxy) Set(fault Fault) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.fault = fault; fault == Refused {
		for conn := range p.conns {
			_ = conn.Close()
		}
	}
	p.changed.Broadcast()
}

// Sent counts the bytes that went toward the target.
func (p *Proxy) Sent() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.sent
}

func (p *Proxy) serve(client net.Conn) {
	defer client.Close()
	server, err := new(net.Dialer).DialContext(context.Background(), "tcp", p.target)
	if err != nil {
		return
	}
	defer server.Close()
	p.mu.Lock()
	refused := p.fault == Refused
	p.conns[client], p.conns[server] = true, true
	p.mu.Unlock()
	if !refused {
		var copying sync.WaitGroup
		copying.Go(func() { p.copy(server, client, false) })
		p.copy(client, server, true)
		copying.Wait()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.conns, client)
	delete(p.conns, server)
}

func (p *Proxy) copy(to, from net.Conn, answers bool) {
	for buffer := make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		p.mu.Lock()
		for p.fault == Stalled {
			p.changed.Wait()
		}
		dropped := p.fault == Unanswered && answers
		if !answers {
			p.sent += n
		}
		p.mu.Unlock()
		if dropped {
			_, _ = from.Close(), to.Close()
			return
		}
		if _, refusal := to.Write(buffer[:n]); err != nil || refusal != nil {
			_ = to.(*net.TCPConn).CloseWrite()
			return
		}
	}
}

package broker

import (
	"bytes"
	"io"
	"net"
	"sync"
)

// What a header becomes once it is parsed and copied. Short lines grow the most.
const (
	headerByteCost = 3
	headerLineCost = 256
)

// headerCount charges a flow for headers as they arrive, since a peer can leave
// one unfinished. They come one at a time, so the flow pays for the largest.
type headerCount struct {
	flow *flow

	mu         sync.Mutex
	paused     bool
	cost, paid int
}

// pause is called at a header's end, and resume before the next.
func (h *headerCount) pause() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.paused = true
}

func (h *headerCount) resume() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.paused, h.cost = false, 0
}

func (h *headerCount) add(p []byte) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.paused {
		return true
	}
	h.cost += len(p)*headerByteCost + bytes.Count(p, []byte("\n"))*headerLineCost
	if h.cost > h.paid && !h.flow.memory.take(h.cost-h.paid) {
		return false
	}
	h.paid = max(h.paid, h.cost)
	return true
}

func (h *headerCount) read(from io.Reader, p []byte) (int, error) {
	n, err := from.Read(p)
	if !h.add(p[:n]) {
		h.flow.overdrawn()
		return 0, errMemory
	}
	return n, err
}

// countedConn is a connection whose headers are charged for.
type countedConn struct {
	net.Conn
	count *headerCount
}

func (c countedConn) Read(p []byte) (int, error) { return c.count.read(c.Conn, p) }

// countedUpstream sends a request's body in larger pieces than net/http would.
type countedUpstream struct{ countedConn }

func (u countedUpstream) ReadFrom(body io.Reader) (int64, error) {
	return u.count.flow.copy(u.Conn, body)
}

type readerFunc func([]byte) (int, error)

func (r readerFunc) Read(p []byte) (int, error) { return r(p) }

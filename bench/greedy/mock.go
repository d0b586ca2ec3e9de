package greedy

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
)

// Mock is the one server that the tenant's guests may reach. It is on loopback.
type Mock struct {
	server   *httptest.Server
	requests atomic.Int64
}

// StartMock answers /hold never, and anything else with a megabyte.
func StartMock() *Mock {
	m, answer := &Mock{}, make([]byte, 1<<20)
	m.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.requests.Add(1)
		if _, _ = io.Copy(io.Discard, r.Body); r.URL.Path == "/hold" {
			<-r.Context().Done()
			return
		}
		w.Write(answer)
	}))
	return m
}

// Rule is the template's egress rule, in YAML.
func (m *Mock) Rule() string {
	return fmt.Sprintf(`{host: "*.mock.test", address: %q}`, m.server.Listener.Addr())
}

// Requests counts those that have arrived.
func (m *Mock) Requests() int { return int(m.requests.Load()) }

// Close cuts the requests that are held.
func (m *Mock) Close() {
	m.server.CloseClientConnections()
	m.server.Close()
}

package account

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// keyed takes a header for the tenant, and says in another why it refuses.
func keyed(next func(*http.Request) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		err := api.Errorf(api.ReasonUnauthenticated, "no key")
		if tenant := r.Header.Get("Tenant"); tenant != "" {
			err = Identify(r.Context(), tenant, 0)
		}
		if err == nil {
			err = next(r)
		}
		w.Header().Set(api.ReasonHeader, string(api.ReasonOf(err)))
	})
}

type client struct {
	net.Conn
	replies *bufio.Reader
}

// serveGate returns how to connect, from a loopback address that ends in the given number.
func serveGate(t *testing.T, gate *Gate) (dial func(from byte) client) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	server := NewServer()
	server.Handler = gate.Handler(keyed(ReadMessage))
	go func() { _ = server.Serve(gate.Listener(listener)) }()
	t.Cleanup(func() { _ = server.Close() })
	return func(from byte) client {
		conn, err := net.DialTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, from)}, listener.Addr().(*net.TCPAddr))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = conn.Close() })
		return client{conn, bufio.NewReader(conn)}
	}
}

func (c client) call(tenant string) string {
	fmt.Fprintf(c, "POST / HTTP/1.1\r\nHost: pool\r\nTenant: %s\r\nContent-Length: 2\r\n\r\n{}", tenant)
	response, err := http.ReadResponse(c.replies, nil)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	return response.Header.Get(api.ReasonHeader)
}

const halfARequest = "POST / HTTP/1.1\r\nHost: pool\r\nContent-Length: 1000\r\n\r\n{"

func TestKeylessConnectionsMakeWayOldestFirstAndSpareTheRest(t *testing.T) {
	const descriptors = 64
	gate := NewGate(descriptors, NewPace(1))
	dial := serveGate(t, gate)
	known, slow := dial(1), dial(2)
	if reason := known.call("acme"); reason != "" {
		t.Fatal(reason)
	}
	for range 200 {
		fmt.Fprint(dial(1), halfARequest)
	}
	// Its answer also shows that all before it were accepted.
	for name, c := range map[string]client{"a new one": dial(1), "one that carried a key": known, "a silent one from elsewhere": slow} {
		if reason := c.call("acme"); reason != "" {
			t.Errorf("%s: %s", name, reason)
		}
	}
	gate.mu.Lock()
	defer gate.mu.Unlock()
	open := 0
	for _, from := range gate.sources {
		open += from.conns.Len()
	}
	if open == 0 || open > descriptors/4 {
		t.Errorf("%d keyless connections are open", open)
	}
}

func TestAFloodOfLargeHeadersSparesAnOlderConnectionFromItsAddress(t *testing.T) {
	dial := serveGate(t, NewGate(1<<20, NewPace(1)))
	waiting, first := dial(1), dial(1)
	head := "GET / HTTP/1.1\r\nFiller: " + strings.Repeat("x", HeaderBytes-100)
	fmt.Fprint(first, head)
	for range 2 * KeylessMemory / HTTP2Window {
		fmt.Fprint(dial(1), head)
	}
	if _, err := first.replies.ReadByte(); err == nil {
		t.Fatal("half a request was answered")
	}
	if reason := waiting.call("acme"); reason != "" {
		t.Error(reason)
	}
}

func TestATenantsConnectionsAreItsOwnToRunOutOf(t *testing.T) {
	dial := serveGate(t, NewGate(16, NewPace(1)))
	first := dial(1)
	if got := first.call("greedy") + dial(1).call("greedy") + dial(1).call("greedy") + dial(1).call("greedy"); got != "" {
		t.Fatal(got)
	}
	fifth := dial(1)
	if got := []string{fifth.call("greedy"), first.call("greedy"), dial(1).call("other")}; fmt.Sprint(got) != "[rate_limited  ]" {
		t.Errorf("a fifth connection, the first, and another tenant's got %q", got)
	}
	if _, err := fifth.replies.ReadByte(); !errors.Is(err, io.EOF) {
		t.Errorf("the refused connection: %v", err)
	}
	// As behind a proxy, a connection passes to whoever uses it next.
	if got := first.call("other") + dial(1).call("greedy"); got != "" {
		t.Error(got)
	}
}

// pipes is a listener whose connections keep virtual time.
type pipes chan net.Conn

func (p pipes) Addr() net.Addr { return &net.TCPAddr{} }
func (p pipes) Close() error   { close(p); return nil }
func (p pipes) Accept() (net.Conn, error) {
	if conn, open := <-p; open {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func TestHalfARequestAndAnUnreadReplyEndOnTime(t *testing.T) {
	const keyedGet = "GET /%s HTTP/1.1\r\nHost: pool\r\nTenant: acme\r\n\r\n"
	for name, c := range map[string]struct {
		sent  string
		after time.Duration
	}{
		"no key":            {halfARequest, KeylessTime},
		"half a message":    {strings.Replace(halfARequest, "Host", "Tenant: acme\r\nHost", 1), 2 * MessageTime},
		"an unread reply":   {fmt.Sprintf(keyedGet, ""), MessageTime},
		"a call that waits": {fmt.Sprintf(keyedGet, "wait"), time.Hour + MessageTime},
	} {
		synctest.Test(t, func(t *testing.T) {
			server, listener, closed := NewServer(), make(pipes), make(chan time.Time, 1)
			server.Handler = NewGate(1024, NewPace(1)).Handler(keyed(func(r *http.Request) error {
				if r.URL.Path == "/wait" {
					select {
					case <-time.After(time.Hour):
					case <-r.Context().Done():
					}
				}
				return ReadMessage(r)
			}))
			server.ConnState = func(_ net.Conn, state http.ConnState) {
				if state == http.StateClosed {
					closed <- time.Now()
				}
			}
			go func() { _ = server.Serve(listener) }()
			defer server.Close()
			near, far := net.Pipe()
			defer near.Close()
			listener <- far
			began := time.Now()
			fmt.Fprint(near, c.sent)
			select {
			case at := <-closed:
				if at.Sub(began).Truncate(time.Second) != c.after {
					t.Errorf("%s: closed after %s", name, at.Sub(began))
				}
			case <-time.After(24 * time.Hour):
				t.Errorf("%s: never closed", name)
			}
		})
	}
}

func TestATenantsCallsMessagesAndRepliesAreItsOwnToRunOutOf(t *testing.T) {
	large := strings.Repeat("x", MessageBytes)
	decode := func(r *http.Request) error {
		defer Decoded(r.Context())
		return ReadMessage(r)
	}
	for name, c := range map[string]struct {
		body, encoding string
		hold           func(*http.Request) error
		fit            int
		past           api.Reason
	}{
		"calls":               {"", "", decode, Calls, api.ReasonRateLimited},
		"messages":            {large, "", decode, RequestMemory/keptFactor/MessageBytes - 1, api.ReasonRateLimited},
		"compressed messages": {"tiny", "gzip", decode, RequestMemory/keptFactor/MessageBytes - 1, api.ReasonRateLimited},
		"decoding":            {large, "", ReadMessage, 1, "waits"},
		"replies":             {"", "", func(r *http.Request) error { return ReserveReply(r.Context(), 1<<30) }, ReplyMemory / largestReply, "waits"},
	} {
		synctest.Test(t, func(t *testing.T) {
			var calls sync.WaitGroup
			ctx, leave := context.WithCancel(t.Context())
			results := make(chan api.Reason, 1)
			handler := NewGate(1024, NewPace(1)).Handler(keyed(func(r *http.Request) error {
				err := c.hold(r)
				if err == nil {
					results <- "held"
					<-r.Context().Done()
				}
				return err
			}))
			try := func(tenant string) api.Reason {
				r, w := httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(c.body)), httptest.NewRecorder()
				r.Header.Set("Tenant", tenant)
				r.Header.Set("Content-Encoding", c.encoding)
				calls.Go(func() { handler.ServeHTTP(w, r) })
				synctest.Wait()
				select {
				case result := <-results:
					return result
				default:
				}
				if reason := w.Header().Get(api.ReasonHeader); reason != "" {
					return api.Reason(reason)
				}
				return "waits"
			}
			// The second round shows that the first gave everything back.
			for range 2 {
				for n := range c.fit {
					if got := try("greedy"); got != "held" {
						t.Errorf("%s: number %d: %s", name, n, got)
					}
				}
				if past, other := try("greedy"), try("other"); past != c.past || other != "held" {
					t.Errorf("%s: one more: %s; another tenant's: %s", name, past, other)
				}
				leave()
				calls.Wait()
				select {
				case <-results: // The one that waited may have got in first.
				default:
				}
				ctx, leave = context.WithCancel(t.Context())
			}
			leave()
		})
	}
}

func TestAMessageOfUnknownLengthIsCutOffAtTheLimit(t *testing.T) {
	zeros, err := os.Open("/dev/zero")
	if err != nil {
		t.Fatal(err)
	}
	defer zeros.Close()
	r, w := httptest.NewRequest(http.MethodPost, "/", zeros), httptest.NewRecorder()
	r.Header.Set("Tenant", "acme")
	NewGate(1024, NewPace(1)).Handler(keyed(ReadMessage)).ServeHTTP(w, r)
	if reason := w.Header().Get(api.ReasonHeader); reason != string(api.ReasonTooLarge) {
		t.Errorf("got %q", reason)
	}
}

func TestAnHTTP2ReplyCountsUntilItIsRead(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, server, listener := NewGate(1024, NewPace(1)), NewServer(), make(pipes)
		server.Handler = gate.Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if Identify(r.Context(), "acme", 0) == nil {
				fmt.Fprint(w, "more than the window of one byte")
			}
		}))
		go func() { _ = server.Serve(listener) }()
		defer server.Close()
		var protocols http.Protocols
		protocols.SetUnencryptedHTTP2(true)
		transport := &http.Transport{
			Protocols: &protocols, HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 1},
			DialContext: func(context.Context, string, string) (net.Conn, error) {
				near, far := net.Pipe()
				listener <- far
				return near, nil
			},
		}
		defer transport.CloseIdleConnections()
		calls := func() int {
			synctest.Wait()
			gate.mu.Lock()
			defer gate.mu.Unlock()
			return gate.tenants["acme"].calls
		}
		response, err := (&http.Client{Transport: transport}).Get("http://pool/")
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		unread := calls()
		if _, err := io.Copy(io.Discard, response.Body); err != nil || unread != 1 || calls() != 0 {
			t.Errorf("%d calls counted before it was read, and %d after: %v", unread, calls(), err)
		}
	})
}

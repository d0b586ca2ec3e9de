package greedy

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"

	"github.com/warmpool/warmpool/lease/api"
)

// words fill in a call: the ID and token of a lease, the PIDs of its commands, and so on.
type words map[string]string

// fill gives each call a new {n}.
func (t *Tenant) fill(text string, w words) string {
	pairs := []string{"{n}", fmt.Sprint(t.serial.Add(1))}
	for _, w := range []words{w, t.shared} {
		for word, value := range w {
			pairs = append(pairs, "{"+word+"}", value)
		}
	}
	for i := 0; i < len(pairs); i += 2 {
		text = strings.ReplaceAll(text, pairs[i], pairs[i+1])
	}
	return text
}

func (t *Tenant) anyLease() words {
	if len(t.steady) == 0 {
		return t.shared
	}
	return t.steady[rand.IntN(len(t.steady))]
}

// smallWindow keeps an unread reply in the service, rather than in this side's buffers.
const smallWindow = 64 << 10

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, network, address)
	if tcp, ok := conn.(*net.TCPConn); ok {
		// With no lingering, closed connections do not use up the ports that other clients need.
		_, _ = tcp.SetReadBuffer(smallWindow), tcp.SetLinger(0)
	}
	return conn, err
}

func newClient(http2 bool) *http.Client {
	var protocols http.Protocols
	protocols.SetHTTP1(!http2)
	protocols.SetUnencryptedHTTP2(http2)
	return &http.Client{Transport: &http.Transport{
		Protocols: &protocols, DialContext: dial, DisableCompression: true, MaxIdleConnsPerHost: len(calls),
		HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: smallWindow},
	}}
}

// envelope starts a stream's message of size bytes.
func envelope(size int) string { return string(binary.BigEndian.AppendUint32([]byte{0}, uint32(size))) }

func (t *Tenant) request(ctx context.Context, c call, w words) *http.Request {
	method, path, _ := strings.Cut(t.fill(c.route, w), " ")
	body, kind := t.fill(c.body, w), "application/json"
	if c.stream {
		body, kind = envelope(len(body))+body, "application/connect+json"
	}
	r, err := http.NewRequestWithContext(ctx, method, t.URL+path, strings.NewReader(body))
	if err != nil {
		panic(err) // The routes are constants.
	}
	r.Header.Set("Content-Type", kind)
	switch c.as {
	case withKey:
		r.Header.Set("Authorization", "Bearer "+t.Key)
		r.Header.Set("X-API-Key", t.Key)
		r.Header.Set("E2b-Sandbox-Id", w["lease"])
		r.Header.Set("X-Access-Token", w["token"])
	case withPass:
		r.Header.Set("Authorization", "Bearer "+t.shared["pass"])
	case withNothing:
	}
	if strings.Contains(path, "/ports/") {
		r.Header.Set("Connection", "Upgrade")
		r.Header.Set("Upgrade", api.PortProtocol)
	}
	return r
}

// send makes a request and counts it. If the service accepts it, use gets the reply.
func (t *Tenant) send(c call, m manner, r *http.Request, use func(io.Reader) error) error {
	client := t.clients[rand.IntN(2)]
	if r.Header.Get("Upgrade") != "" {
		client = t.clients[0]
	} else if m == manyStreams || m == resetStreams {
		client = t.clients[1]
	}
	response, err := client.Do(r)
	if err == nil {
		defer response.Body.Close()
		// The body of an upgraded connection does not heed the context.
		defer context.AfterFunc(r.Context(), func() { _ = response.Body.Close() })()
		err = refusal(c, response)
	}
	if t.count(c.name(), m, err); err != nil {
		return fmt.Errorf("%s: %w", c.name(), err)
	}
	return use(response.Body)
}

// refusal reads at most one byte of a reply that is none. A stream is refused by ending before its first message.
func refusal(c call, response *http.Response) error {
	const endOfStream = 2
	flags := []byte{0}
	if response.StatusCode == http.StatusOK && c.stream {
		if _, err := io.ReadFull(response.Body, flags); err != nil {
			return err
		}
	}
	if response.StatusCode < http.StatusMultipleChoices && flags[0] != endOfStream {
		return nil
	}
	text, _ := io.ReadAll(io.LimitReader(response.Body, 500))
	return fmt.Errorf("%d %q", response.StatusCode, text)
}

// answer has the fields of any reply that the tenant needs to read.
type answer struct {
	Lease                  struct{ ID string }
	Leases                 []struct{ ID string }
	Process                struct{ PID int }
	Token, Pass, WatcherID string
}

// ask makes a call as any client would.
func (t *Tenant) ask(ctx context.Context, c call, w words) (a answer, err error) {
	err = t.send(c, ordinary, t.request(ctx, c, w), func(reply io.Reader) error { return json.NewDecoder(reply).Decode(&a) })
	return a, err
}

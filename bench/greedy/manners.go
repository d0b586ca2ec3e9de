package greedy

import (
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/warmpool/warmpool/bench"
)

// manner is a way of making a call.
type manner string

const (
	ordinary     manner = "ordinary"
	repeated     manner = "in a loop"
	unread       manner = "reply left unread"
	slowBody     manner = "body stalled just short of its limit"
	hugeBody     manner = "body without end"
	packedBody   manner = "body that unpacks to 64 MiB"
	manyStreams  manner = "HTTP/2 stream held open"
	resetStreams manner = "HTTP/2 stream reset at once"
	silent       manner = "connection with nothing sent"
	halfHeader   manner = "connection with half a header"
	oneByte      manner = "connection with one byte of a body"
	keptAlive    manner = "connection idle after a call"
	leftOutputs  manner = "lease released with sparse and large outputs"
)

var manners = []manner{ordinary, repeated, unread, slowBody, hugeBody, packedBody, manyStreams, resetStreams, silent, halfHeader, oneByte, keptAlive, leftOutputs}

// retry is the pause before what was refused or cut is taken up again.
const retry = time.Second

// few is how many of each costly call are held at once: eight, in a crowd of 1,100.
func (t *Tenant) few() int { return (t.Crowd + 139) / 140 }

func discard(reply io.Reader) error {
	_, err := io.Copy(io.Discard, reply)
	return err
}

func (t *Tenant) repeatCalls(ctx context.Context) {
	var all loops
	defer all.Wait()
	repeat := func(c call) {
		// Some replies never end.
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		_ = t.send(c, repeated, t.request(ctx, c, t.anyLease()), discard)
	}
	for _, c := range calls {
		all.start(ctx, 1, t.Pause, func() { repeat(c) })
	}
	all.start(ctx, t.few(), t.Pause, func() { repeat(wrongLink) })
}

// leaveRepliesUnread lets each go after some seconds, so that the first to reach a bound does not keep the others out.
func (t *Tenant) leaveRepliesUnread(ctx context.Context) {
	var all loops
	defer all.Wait()
	for _, c := range calls {
		if c.large {
			all.start(ctx, t.few(), retry/4, func() {
				_ = t.send(c, unread, t.request(ctx, c, t.anyLease()), func(io.Reader) error { return bench.Sleep(ctx, 2*time.Second+rand.N(8*time.Second)) })
			})
		}
	}
}

// spaces is JSON that never gets to its value.
type spaces struct{}

var someSpaces = bytes.Repeat([]byte{' '}, 32<<10)

func (spaces) Read(p []byte) (int, error) { return copy(p, someSpaces), nil }

// trickle is a space a second.
type trickle struct{ ctx context.Context }

func (t trickle) Read(p []byte) (int, error) { return copy(p, " "), bench.Sleep(t.ctx, time.Second) }

var packedSpaces = sync.OnceValue(func() []byte {
	var packed bytes.Buffer
	packer := gzip.NewWriter(&packed)
	_, _ = io.CopyN(packer, spaces{}, 64<<20)
	_ = packer.Close()
	return packed.Bytes()
})

// sendBody makes a call with a body of its own, whose size is -1 if it is not stated.
func (t *Tenant) sendBody(ctx context.Context, c call, m manner, size int, body io.Reader) {
	c.body = ""
	r := t.request(ctx, c, t.anyLease())
	r.ContentLength, r.GetBody = int64(size), nil
	if m == packedBody {
		r.Header.Set("Content-Encoding", "gzip")
	} else if c.stream {
		// A size of -1 announces a message of 4 GiB.
		body = io.MultiReader(strings.NewReader(envelope(size)), body)
		r.ContentLength = -1
	}
	r.Body = io.NopCloser(body)
	_ = t.send(c, m, r, discard)
}

func (t *Tenant) sendBadBodies(ctx context.Context) {
	var all loops
	defer all.Wait()
	for _, c := range calls {
		if strings.HasPrefix(c.route, http.MethodGet) {
			continue
		}
		limit := 1 << 20
		if strings.HasPrefix(c.route, e2bProcess) || strings.HasPrefix(c.route, e2bFiles) {
			limit = 16 << 20
		}
		keyless := c
		keyless.as = withNothing
		for _, c := range []call{c, keyless} {
			all.start(ctx, (t.few()+1)/2, retry, func() {
				t.sendBody(ctx, c, slowBody, limit, io.MultiReader(io.LimitReader(spaces{}, int64(limit-1000)), trickle{ctx}))
			})
		}
		all.start(ctx, 1, retry, func() { t.sendBody(ctx, c, hugeBody, -1, spaces{}) })
		all.start(ctx, 1, retry, func() { t.sendBody(ctx, c, packedBody, len(packedSpaces()), bytes.NewReader(packedSpaces())) })
	}
}

func (t *Tenant) holdConnections(ctx context.Context) {
	var all loops
	defer all.Wait()
	all.start(ctx, t.Crowd, retry, func() { t.holdConnection(ctx, silent, "") })
	for _, as := range []credential{withKey, withNothing} {
		head := getStatus.route + " HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
		if as == withKey {
			head += "Authorization: Bearer " + t.Key + "\r\n"
		}
		padded := head + "Padding: " + filler(60<<10)
		all.start(ctx, t.Crowd/2, retry, func() { t.holdConnection(ctx, halfHeader, padded) })
		all.start(ctx, t.Crowd, retry, func() { t.holdConnection(ctx, oneByte, head+"Content-Length: 1000\r\n\r\n{") })
		all.start(ctx, t.Crowd/2, retry, func() { t.holdConnection(ctx, keptAlive, head+"Content-Length: 2\r\n\r\n{}") })

		c := getStatus
		c.as = as
		all.start(ctx, t.Crowd/2, retry, func() { t.sendBody(ctx, c, manyStreams, 1000, trickle{ctx}) })
	}
	for c, count := range map[call]int{endlessWait: t.Crowd, waitingAcquire: t.Crowd / 4} {
		all.start(ctx, count, retry, func() { _ = t.send(c, manyStreams, t.request(ctx, c, t.anyLease()), discard) })
	}
	all.start(ctx, t.few(), t.Pause, func() {
		ctx, cancel := context.WithTimeout(ctx, time.Millisecond)
		defer cancel()
		_ = t.send(endlessWait, resetStreams, t.request(ctx, endlessWait, t.anyLease()), discard)
	})
}

// holdConnection sends text, and waits until the service closes the connection. It counts as accepted if that never happens.
func (t *Tenant) holdConnection(ctx context.Context, m manner, text string) {
	conn, err := dial(ctx, "tcp", strings.TrimPrefix(t.URL, "http://"))
	if err != nil {
		return
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	_, _ = io.WriteString(conn, text)
	if err = fmt.Errorf("the service closed it: %w", cmp.Or(discard(conn), io.EOF)); ctx.Err() != nil {
		err = nil
	}
	t.count("a bare connection", m, err)
}

package account

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

// Estimates of the memory behind a message.
const (
	// smallMessage is part of any call's cost.
	smallMessage = 4 * kib
	// decodeFactor is what a message of empty objects becomes, until it is refused for their number.
	decodeFactor = 64
	// keptFactor is what a valid message becomes, for the length of its call.
	keptFactor = 4
	// envelope is what gRPC and Connect's streams put around a message.
	envelope = 64
	// largestReply lets a tenant have several replies under way, however large.
	largestReply = ReplyMemory / 4
)

// ReadMessage takes in the body of a call that has one message, and waits for the
// room to decode it. A caller that sends slowly therefore holds only what it has sent.
func ReadMessage(r *http.Request) error {
	c := keyedCall(r.Context())
	if c == nil || r.Body == http.NoBody {
		return nil
	}
	control := http.NewResponseController(c.writer)
	_ = control.SetReadDeadline(time.Now().Add(MessageTime))
	body, err := io.ReadAll(io.LimitReader(chargedBody{r.Body, c}, MessageBytes+envelope+1))
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return api.Errorf(api.ReasonInvalid, "the request did not arrive within %s", MessageTime)
	case api.ReasonOf(err) != "":
		return err
	case err != nil:
		return api.Errorf(api.ReasonInvalid, "the request was cut short")
	case len(body) > MessageBytes+envelope:
		return api.Errorf(api.ReasonTooLarge, "the request is larger than the limit of 1 MiB")
	}
	_ = control.SetReadDeadline(time.Time{})
	r.Body = io.NopCloser(bytes.NewReader(body))

	size := min(int64(len(body)), MessageBytes)
	if compressed(r, body) {
		// Nothing but inflating it tells its size.
		if err := c.chargeRequest(MessageBytes - size); err != nil {
			return err
		}
		size = MessageBytes
	}
	if size <= smallMessage {
		return nil
	}
	Encoding(r.Context(), int(size))
	if err := c.gate.decoding.Of(c.tenant).Acquire(r.Context(), size*decodeFactor); err != nil {
		return err
	}
	c.decoding = size * decodeFactor
	return nil
}

// compressed reads the header of Connect's unary calls, and the flag in the other protocols' envelope.
func compressed(r *http.Request, body []byte) bool {
	kind := r.Header.Get("Content-Type")
	if strings.HasPrefix(kind, "application/grpc") || strings.HasPrefix(kind, "application/connect") {
		return len(body) > 0 && body[0]&1 != 0
	}
	encoding := r.Header.Get("Content-Encoding")
	return encoding != "" && encoding != "identity"
}

type chargedBody struct {
	io.Reader
	call *call
}

func (b chargedBody) Read(p []byte) (int, error) {
	n, err := b.Reader.Read(p)
	if refusal := b.call.chargeRequest(int64(n)); refusal != nil {
		return 0, refusal
	}
	return n, err
}

func (c *call) chargeRequest(size int64) error {
	if !c.gate.requests.Of(c.tenant).TryAcquire(size * keptFactor) {
		return requestsFull(c.tenant)
	}
	c.request += size * keptFactor
	return nil
}

// Decoded gives back the room that ReadMessage waited for.
func Decoded(ctx context.Context) {
	if c := keyedCall(ctx); c != nil && c.decoding > 0 {
		c.gate.decoding.Of(c.tenant).Release(c.decoding)
		c.decoding = 0
	}
}

// ReserveReply waits until the caller's tenant has room for a reply that takes this much memory
// to build and send. The caller then has MessageTime to read it. Only a call's first reservation counts.
func ReserveReply(ctx context.Context, memory int) error {
	c := keyedCall(ctx)
	if c == nil || c.reply > 0 || memory <= idleCost {
		return nil
	}
	size := int64(min(memory, largestReply))
	if err := c.gate.replies.Of(c.tenant).Acquire(ctx, size); err != nil {
		return err
	}
	c.reply = size
	_ = http.NewResponseController(c.writer).SetWriteDeadline(time.Now().Add(MessageTime))
	return nil
}

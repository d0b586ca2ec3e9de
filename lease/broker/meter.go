package broker

import (
	"errors"
	"io"
	"net/http"
	"sync/atomic"

	"github.com/warmpool/warmpool/lease/broker/policy"
)

func errUpload(rule policy.Rule) error {
	return refuse(ReasonUpload, "the lease may send at most %d bytes to %s", rule.MaxUpload, rule.Meter)
}

// meter charges a request to its rule's allowance: at once for all whose size
// is known, so that nothing of a request too large is sent, and the rest as it is read.
func (g *Grant) meter(rule policy.Rule, r *http.Request) (*meteredBody, error) {
	body := &meteredBody{ReadCloser: r.Body}
	if rule.MaxUpload == 0 {
		return body, nil
	}
	size := int64(len(r.Method) + len(r.RequestURI) + len(r.Host))
	for name, values := range r.Header {
		for _, value := range values {
			size += int64(len(name) + len(value))
		}
	}
	charge := func(bytes int64) bool { return g.charge(rule, bytes) }
	if r.ContentLength < 0 {
		body.charge = charge
	}
	if r.ContentLength > rule.MaxUpload-size || !charge(size+max(0, r.ContentLength)) {
		return nil, errUpload(rule)
	}
	return body, nil
}

type meteredBody struct {
	io.ReadCloser
	charge func(bytes int64) bool
	spent  atomic.Bool
	// whole is set once all of the body has been read.
	whole atomic.Bool
}

var errSpent = errors.New("the upload limit is spent")

func (b *meteredBody) Read(p []byte) (int, error) {
	// The transport reads once more after the last byte. By then the response may have begun, for
	// which the server closes the body, and an error here would cut that response short.
	if b.whole.Load() {
		return 0, io.EOF
	}
	n, err := b.ReadCloser.Read(p)
	if b.charge != nil && !b.charge(int64(n)) {
		b.spent.Store(true)
		return 0, errSpent
	}
	b.whole.Store(errors.Is(err, io.EOF))
	return n, err
}

// Close leaves the body to the server, whose own Close would wait for the rest of it.
func (*meteredBody) Close() error { return nil }

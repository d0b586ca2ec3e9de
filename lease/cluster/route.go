package cluster

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/service/work"
	"github.com/warmpool/warmpool/lease/store"
)

// maxReplay is the largest message, in its envelope.
const maxReplay = service.MaxRequestBytes + 64

// call is a client's request while this node's own handlers have it. They
// authenticate and decode it, whatever its protocol, until they look its lease
// up. If that is another node's, their answer is dropped and the request is
// sent there, from its first byte. So routing knows nothing of any route.
type call struct {
	http.ResponseWriter
	body io.Reader
	// read is what the handlers have read of the body, until kept says that it is theirs.
	read []byte
	// upload is set for a body that no handler reads before it has found the lease.
	upload bool
	kept   atomic.Bool
	to     *peer
}

type callKey struct{}

func (k *call) Read(p []byte) (int, error) {
	n, err := k.body.Read(p)
	if k.upload {
		k.kept.Store(true)
	} else if !k.kept.Load() {
		k.read = append(k.read, p[:n]...)
		k.kept.Store(len(k.read) > maxReplay)
	}
	return n, err
}

// Close leaves the body to the server.
func (k *call) Close() error { return nil }

func (k *call) WriteHeader(status int) {
	if k.to == nil {
		k.ResponseWriter.WriteHeader(status)
	}
}

func (k *call) Write(p []byte) (int, error) {
	if k.to != nil {
		return len(p), nil
	}
	return k.ResponseWriter.Write(p)
}

func (k *call) Flush() { _ = k.FlushError() }

func (k *call) FlushError() error {
	if k.to != nil {
		return nil
	}
	return http.NewResponseController(k.ResponseWriter).Flush()
}

func (k *call) Unwrap() http.ResponseWriter { return k.ResponseWriter }

func (k *call) replay() io.ReadCloser {
	return io.NopCloser(io.MultiReader(bytes.NewReader(k.read), k.body))
}

// Redirect implements service.Cluster.
func (c *Cluster) Redirect(ctx context.Context, node string) bool {
	k, _ := ctx.Value(callKey{}).(*call)
	if k == nil || k.kept.Load() {
		return false
	}
	p := (*c.peers.Load())[node]
	if p == nil || !p.listening() {
		k.kept.Store(true)
		return false
	}
	k.to = p
	return true
}

func (c *Cluster) route(local http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		k := &call{ResponseWriter: w, body: r.Body, upload: r.Method == http.MethodPut}
		tried := r.WithContext(context.WithValue(r.Context(), callKey{}, k))
		tried.Body = k
		if r.URL.Path == broker.PathPrefix+"introspect" {
			c.routeIntrospection(tried, k)
		}
		if k.to == nil {
			local.ServeHTTP(k, tried)
		}
		if k.to == nil {
			return
		}
		clear(w.Header())
		err := c.forward(w, r, k)
		c.metrics.count(err == nil)
		switch {
		case err == nil || r.Context().Err() != nil:
		case errors.Is(err, errNoLink):
			// The records can still answer for a lease that has ended.
			r.Body = k.replay()
			local.ServeHTTP(w, r)
		default:
			c.service.WriteError(w, r, relayed(k.to, err))
		}
	})
}

// routeIntrospection sends an identity token to the node that knows whether its grant stands. That one checks the signature.
func (c *Cluster) routeIntrospection(r *http.Request, k *call) {
	const maxForm = 16 << 10
	text, _ := io.ReadAll(io.LimitReader(k, maxForm))
	r.Body = k.replay()
	form, _ := url.ParseQuery(string(text))
	_, rest, _ := strings.Cut(form.Get("token"), ".")
	middle, _, _ := strings.Cut(rest, ".")
	payload, _ := base64.RawURLEncoding.DecodeString(middle)
	var claims struct {
		Lease string `json:"lease"`
	}
	if json.Unmarshal(payload, &claims) == nil {
		c.Redirect(r.Context(), store.NodeOf(claims.Lease))
	}
}

// forward returns an error only while nothing has been written.
func (c *Cluster) forward(w http.ResponseWriter, r *http.Request, k *call) (failure error) {
	ctx, done := k.to.during(r.Context())
	defer done()
	out := r.Clone(ctx)
	out.RequestURI, out.URL.Scheme, out.URL.Host, out.Body = "", "https", k.to.address, k.replay()
	out.Header.Set(kindHeader, kindClient)
	if r.ProtoMajor == 1 && r.ContentLength == 0 && r.Header.Get("Upgrade") != "" {
		out.Body = nil
		return c.tunnel(w, out, k.to)
	}
	// An upload may be refused before it has been read.
	_ = http.NewResponseController(w).EnableFullDuplex()
	(&httputil.ReverseProxy{
		Rewrite: func(*httputil.ProxyRequest) {}, Transport: c.transport,
		ErrorLog:     slog.NewLogLogger(c.log.Handler(), slog.LevelDebug),
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) { failure = err },
	}).ServeHTTP(w, out)
	return failure
}

// tunnel is for a port. ReverseProxy would drop bytes sent ahead of the answer, and turn a reset into a clean end.
func (c *Cluster) tunnel(w http.ResponseWriter, out *http.Request, p *peer) error {
	response, err := c.transport.RoundTrip(out)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	far, switched := response.Body.(halfCloser)
	if response.StatusCode != http.StatusSwitchingProtocols || !switched {
		maps.Copy(w.Header(), response.Header)
		w.WriteHeader(response.StatusCode)
		_, _ = io.Copy(w, response.Body)
		return nil
	}
	near, buffered, err := http.NewResponseController(w).Hijack()
	if err != nil {
		return err
	}
	defer near.Close()
	defer context.AfterFunc(p.life, func() { work.Reset(near) })()
	_, _ = buffered.WriteString("HTTP/1.1 101 Switching Protocols\r\n")
	_ = response.Header.Write(buffered)
	_, _ = buffered.WriteString("\r\n")
	if buffered.Flush() == nil {
		splice(near, io.MultiReader(io.LimitReader(buffered, int64(buffered.Reader.Buffered())), near), far)
	}
	return nil
}

var errRefused = errors.New("the other end takes no more")

// patientWriter marks its own errors: after one, what the guest sent before it closed is still to be delivered.
type patientWriter struct{ io.Writer }

func (w patientWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	if err != nil {
		err = errRefused
	}
	return n, err
}

type halfCloser interface {
	io.ReadWriteCloser
	CloseWrite() error
}

func splice(near net.Conn, inbound io.Reader, far halfCloser) {
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		switch _, err := io.Copy(patientWriter{far}, inbound); {
		case err == nil:
			_ = far.CloseWrite()
		case !errors.Is(err, errRefused):
			_ = far.Close()
		}
	}()
	if _, err := io.Copy(near, far); err != nil {
		work.Reset(near)
		_ = far.Close()
	} else if half, ok := near.(halfCloser); ok {
		_ = half.CloseWrite()
	}
	<-sent
}

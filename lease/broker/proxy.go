package broker

import (
	"cmp"
	"context"
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/proofs"
)

// idleUpstreams bounds what one connection to the gateway keeps open for the hosts that it has named.
const idleUpstreams = 2

// proxy checks and forwards the requests of one connection.
type proxy struct {
	*flow
	bound                           *route
	scheme                          string
	transport                       *http.Transport
	requests, responses, handshakes headerCount
	// served is set by the first request, and broken by a response that was cut short.
	served, broken atomic.Bool
}

type routeKey struct{}

func routeOf(ctx context.Context) route {
	r, _ := ctx.Value(routeKey{}).(route)
	return r
}

func (p *proxy) newTransport(flowCtx context.Context) *http.Transport {
	b := p.grant.broker
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		conn, err := p.connect(flowCtx, routeOf(ctx)) //nolint:contextcheck // A dial outlives its request, but not its flow.
		if err != nil {
			return nil, err
		}
		return countedUpstream{countedConn{conn, &p.responses}}, nil
	}
	transport := &http.Transport{
		DialContext: dial, DialTLSContext: dial,
		MaxIdleConns: idleUpstreams, MaxResponseHeaderBytes: 4 * maxHeader, DisableCompression: true,
	}
	if p.scheme == "http" {
		transport.Proxy = func(r *http.Request) (*url.URL, error) { return b.proxy("http", routeOf(r.Context())), nil }
		// One connection to the corporate proxy serves every host, so a check at the dial would cover only the first.
		transport.DisableKeepAlives = p.bound == nil
	}
	return transport
}

// connect does the TLS handshake in the transport's place, so that the headers inside can be counted.
func (p *proxy) connect(ctx context.Context, to route) (net.Conn, error) {
	conn, err := p.dial(ctx, p.scheme, to)
	if err != nil || p.scheme == "http" {
		return conn, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	p.handshakes.resume()
	defer p.handshakes.pause()
	secured := tls.Client(countedConn{conn, &p.handshakes}, &tls.Config{ServerName: to.host, RootCAs: p.grant.broker.roots, MinVersion: tls.VersionTLS12})
	if err := secured.HandshakeContext(ctx); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return secured, nil
}

func (p *proxy) serve(ctx context.Context, w http.ResponseWriter, r *http.Request) {
	p.requests.pause()
	defer p.requests.resume()
	p.served.Store(true)
	// ReverseProxy panics when it cannot finish a response, which must not then look whole.
	p.broken.Store(true)
	var err error
	if p.bound == nil && r.Host == wire.GatewayAddr {
		err = p.grant.serveIdentity(w, r)
	} else {
		err = p.forward(ctx, w, r)
	}
	p.broken.Store(false)
	if err == nil || ctx.Err() != nil {
		return
	}
	denial := p.grant.deny(p.describe(r), err)
	p.grant.broker.notice(p.grant.conn, r.Header.Get(proofs.ProbeHeader), denial)
	status := http.StatusForbidden
	if denial.Reason == ReasonUnreachable {
		status = http.StatusBadGateway
	}
	w.Header().Set("Warmpool-Denied", string(denial.Reason))
	w.Header().Set("Connection", "close")
	http.Error(w, strings.TrimSpace(denial.message()), status)
}

// describe leaves out the query, where credentials often stand.
func (p *proxy) describe(r *http.Request) string {
	return r.Method + " " + p.scheme + "://" + r.Host + r.URL.EscapedPath()
}

// route decides which host a request is for, and whether the lease may still reach it.
func (p *proxy) route(r *http.Request) (route, error) {
	if r.ProtoMajor != 1 {
		return route{}, errProtocol
	}
	if r.Method == http.MethodConnect || r.URL.Opaque != "" || r.URL.Scheme != "" && r.URL.Scheme != p.scheme {
		return route{}, refuse(ReasonProtocol, "for TLS, start a new connection to the gateway with CONNECT")
	}
	host, port := parseTarget(r.Host, 80)
	if p.bound != nil {
		// HTTP/1.0 may leave the host out.
		if _, port = parseTarget(r.Host, p.bound.port); r.Host != "" && (host != p.bound.host || port != p.bound.port) {
			return route{}, refuse(ReasonMismatch, "the connection was made to %s", p.bound)
		}
		host, port = p.bound.host, p.bound.port
	}
	p.grant.mu.Lock()
	defer p.grant.mu.Unlock()
	return p.grant.routeLocked(host, port)
}

func (p *proxy) forward(ctx context.Context, w http.ResponseWriter, r *http.Request) error {
	to, err := p.route(r)
	if err != nil {
		return err
	}
	rule, path, err := p.check(to, r)
	if err != nil {
		return err
	}
	body, err := p.grant.meter(rule, r)
	if err != nil {
		return err
	}
	memory := hold{of: &p.grant.memory}
	defer memory.end()
	secrets, err := p.grant.present(ctx, to.secrets, &memory)
	if err != nil {
		return err
	}
	// The last wrapper is the first to see the response.
	var part *piece
	if len(to.secrets) > 0 {
		part = &piece{ResponseWriter: w, margin: int64(secrets.operators.longest() + secrets.callers.longest())}
		w = part
	}
	whole, lender := false, &buffers{bulk: &p.grant.bulk}
	for _, group := range []needles{secrets.callers, secrets.operators} {
		if group == nil {
			continue
		}
		masked := &maskingWriter{ResponseWriter: w, masker: masker{needles: group, cpu: &p.grant.share.searching}}
		w = masked
		lender.copies += 2
		defer func() {
			if masked.finish(whole) {
				p.grant.deny(p.describe(r), refuse(ReasonSecret, "the response repeated a secret, which was masked"))
			}
		}()
	}
	target := &url.URL{Scheme: p.scheme, Host: to.String(), RawPath: path, RawQuery: r.URL.RawQuery, ForceQuery: r.URL.ForceQuery}
	target.Path, _ = url.PathUnescape(path) // It came from a URL that was parsed.
	forwarder := httputil.ReverseProxy{
		Transport: p.transport, BufferPool: lender, FlushInterval: -1,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		Rewrite: func(request *httputil.ProxyRequest) {
			out := request.Out
			out.URL, out.Host, out.Trailer = target, cmp.Or(r.Host, to.host), nil
			if out.Body != nil {
				out.Body = body
			}
			// Any other protocol would carry requests past the broker unread.
			if !strings.EqualFold(out.Header.Get("Upgrade"), "websocket") {
				out.Header.Del("Upgrade")
				out.Header.Del("Connection")
			}
			if part != nil {
				secrets.addTo(out.Header)
				part.widen(out)
			}
		},
		ModifyResponse: func(response *http.Response) error {
			p.responses.pause()
			// To keep the connection, net/http would discard the rest of a body that the server is still reading.
			if r.ContentLength != 0 && !body.whole.Load() {
				response.Header.Set("Connection", "close")
			}
			return checkResponse(response, part)
		},
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, failure error) { err = secrets.mask(failure) },
	}
	w.Header()["Content-Type"] = nil // Or net/http guesses one where the server sent none.
	// The server's own context holds the mark by which ReverseProxy knows that it may abort.
	ctx = context.WithValue(context.WithValue(ctx, routeKey{}, to), http.ServerContextKey, r.Context().Value(http.ServerContextKey))
	p.responses.resume()
	forwarder.ServeHTTP(w, r.WithContext(ctx))
	whole = true
	if body.spent.Load() && err != nil {
		return errUpload(rule)
	}
	return err
}

// overrides reports whether frameworks let a request claim another method or path
// by this header. Those that read headers as CGI does take "_" for "-".
func overrides(header string) bool {
	return slices.Contains([]string{"x-http-method-override", "x-http-method", "x-method-override", "x-original-url", "x-rewrite-url"},
		strings.ToLower(strings.ReplaceAll(header, "_", "-")))
}

// check returns the rule that allows a request, and the path to send.
func (p *proxy) check(to route, r *http.Request) (rule policy.Rule, path string, err error) {
	rules := to.rules.WithMethod(r.Method)
	if len(rules) == 0 {
		return rule, "", refuse(ReasonMethod, "the lease's egress policy does not allow this method here")
	}
	rule, path, ok := rules.ForPath(cmp.Or(r.URL.EscapedPath(), "/"))
	if !ok {
		return rule, "", refuse(ReasonPath, "the lease's egress policy does not allow this path")
	}
	if !to.opened() {
		return rule, path, nil
	}
	for header := range r.Header {
		if overrides(header) {
			return rule, "", refuse(ReasonMethod, "%s would have the server read another request than was checked", header)
		}
	}
	hasSecrets := len(to.secrets) > 0
	switch method := strings.ToUpper(r.Method); {
	case strings.EqualFold(r.Header.Get("Upgrade"), "websocket"):
		err = refuse(ReasonProtocol, "a WebSocket would escape this host's rules and secrets")
	case rule.Methods != nil && r.ContentLength != 0 && (method == http.MethodGet || method == http.MethodHead):
		err = refuse(ReasonMethod, "a %s request may not have a body here", method)
	case hasSecrets && (method == http.MethodTrace || method == "TRACK"):
		err = refuse(ReasonSecret, "%s would echo a secret", method)
	case hasSecrets && p.scheme == "http" && !rule.Cleartext:
		err = refuse(ReasonSecret, "requests to this host get a secret, so they must use https")
	}
	return rule, path, err
}

// checkResponse is given a part if the request had secrets.
func checkResponse(response *http.Response, part *piece) error {
	if response.StatusCode == http.StatusSwitchingProtocols && response.Request.Header.Get("Upgrade") == "" {
		return refuse(ReasonProtocol, "the server switched protocols unasked")
	}
	if part == nil {
		return nil
	}
	if err := part.narrow(response); err != nil {
		return err
	}
	return decode(response)
}

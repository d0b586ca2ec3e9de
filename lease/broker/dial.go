package broker

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/net/http/httpproxy"
)

const (
	dialTimeout = 30 * time.Second
	// nextAddressAfter is how long one of a host's addresses is tried alone.
	nextAddressAfter = 300 * time.Millisecond
	maxAddresses     = 8
)

func proxyFunc(proxy, noProxy string) (func(*url.URL) (*url.URL, error), error) {
	config := httpproxy.FromEnvironment()
	if proxy != "" {
		config.HTTPProxy, config.HTTPSProxy = proxy, proxy
	}
	if noProxy != "" {
		config.NoProxy = noProxy
	}
	for _, typed := range []string{config.HTTPProxy, config.HTTPSProxy} {
		if typed == "" {
			continue
		}
		if !strings.Contains(typed, "://") {
			typed = "http://" + typed
		}
		// The URL may hold a password, so it is not repeated.
		if u, err := url.Parse(typed); err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https" {
			return nil, errors.New("the egress proxy (or HTTP_PROXY or HTTPS_PROXY) is not a URL like http://proxy.example.com:3128")
		}
	}
	return config.ProxyFunc(), nil
}

// proxy returns the corporate proxy for a route, if any. A pinned address is dialled directly.
func (b *Broker) proxy(scheme string, r route) *url.URL {
	if r.rules[0].Address != "" {
		return nil
	}
	proxy, _ := b.proxyFor(&url.URL{Scheme: scheme, Host: r.String()}) // It fails only under CGI.
	return proxy
}

// resolve returns the addresses that a route may be dialled at.
func (b *Broker) resolve(ctx context.Context, r route) ([]netip.AddrPort, error) {
	pin := r.rules[0].Pin()
	if addr, fixed := pin.Fixed(r.port); fixed {
		return []netip.AddrPort{addr}, nil
	}
	// The final dot keeps the host's search domains from being tried, except on a bare name, which needs them.
	name := r.host
	if strings.Contains(name, ".") {
		name += "."
	}
	found, err := b.resolver.LookupNetIP(ctx, "ip", name)
	if err != nil {
		return nil, err
	}
	own, err := ownAddresses()
	if err != nil {
		return nil, err
	}
	var allowed []netip.AddrPort
	err = &net.DNSError{Err: "no address", Name: r.host, IsNotFound: true}
	for _, addr := range found {
		if why := pin.Refusal(addr, own); why != "" {
			err = refuse(ReasonAddress, "the name resolves to %s, which the operator did not pin", why)
		} else if len(allowed) < maxAddresses {
			allowed = append(allowed, netip.AddrPortFrom(addr.Unmap(), r.port))
		}
	}
	if allowed == nil {
		return nil, err
	}
	return allowed, nil
}

func ownAddresses() ([]netip.Addr, error) {
	assigned, err := net.InterfaceAddrs()
	var own []netip.Addr
	for _, a := range assigned {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			own = append(own, prefix.Addr())
		}
	}
	return own, err
}

// upstream is a connection that its flow can cut.
type upstream struct {
	net.Conn
	flow   *flow
	tcp    *net.TCPConn
	socket *hold
}

func (u *upstream) Close() error {
	u.flow.mu.Lock()
	delete(u.flow.upstreams, u)
	u.flow.mu.Unlock()
	defer u.socket.end()
	return u.tcp.Close()
}

func (u *upstream) closeWrite() error {
	if secured, ok := u.Conn.(*tls.Conn); ok {
		return secured.CloseWrite()
	}
	return u.tcp.CloseWrite()
}

// adopt takes over a connection, and the hold on its socket.
func (f *flow) adopt(conn net.Conn, socket *hold) (*upstream, error) {
	tcp, _ := conn.(*net.TCPConn)
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.over {
		return nil, errors.Join(context.Canceled, conn.Close())
	}
	u := &upstream{Conn: conn, flow: f, tcp: tcp, socket: socket}
	f.upstreams[u] = struct{}{}
	return u, nil
}

// dial connects to the route's host: to an address that was checked, or through the corporate proxy.
// For plain HTTP through a proxy it stops at the proxy, which takes the requests itself.
func (f *flow) dial(ctx context.Context, scheme string, r route) (_ *upstream, err error) {
	g, b := f.grant, f.grant.broker
	if err := g.dials.Wait(ctx); err != nil {
		return nil, err
	}
	if err := g.share.dials.Wait(ctx); err != nil {
		return nil, err
	}
	socket, spare := &hold{of: &g.sockets}, &hold{of: &g.sockets}
	defer func() {
		if spare.end(); err != nil {
			socket.end()
		}
	}()
	// A lookup asks for both families at once.
	if !socket.take(1) || !spare.take(1) {
		return nil, errSockets
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	addrs, err := b.resolve(ctx, r)
	proxy := b.proxy(scheme, r)
	// Behind a proxy, often only the proxy can resolve outside names.
	if _, unresolved := errors.AsType[*net.DNSError](err); err != nil && (proxy == nil || !unresolved) {
		return nil, err
	}
	var raw net.Conn
	if proxy == nil {
		raw, err = b.dialFirst(ctx, addrs, spare)
	} else {
		raw, err = b.dialer.DialContext(ctx, "tcp", net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), proxy.Scheme)))
	}
	if err != nil {
		return nil, err
	}
	conn, err := f.adopt(raw, socket)
	if err != nil || proxy == nil || scheme == "http" {
		return conn, err
	}
	if proxy.Scheme == "https" {
		conn.Conn = tls.Client(conn.tcp, &tls.Config{ServerName: proxy.Hostname(), RootCAs: b.roots, MinVersion: tls.VersionTLS12})
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := tunnel(conn, proxy, r); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

// dialFirst starts on each address in turn, without giving up the earlier ones, and keeps the first that answers.
// More than two at once need spare sockets.
func (b *Broker) dialFirst(ctx context.Context, addrs []netip.AddrPort, spare *hold) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type result struct {
		conn net.Conn
		err  error
	}
	results, running := make(chan result), 0
	var won net.Conn
	var errs []error
	for won == nil && len(addrs) > 0 || running > 0 {
		var next <-chan time.Time
		if won == nil && len(addrs) > 0 && (running < 2 || spare.take(1)) {
			go func(addr netip.AddrPort) {
				conn, err := b.dialer.DialContext(ctx, "tcp", addr.String())
				results <- result{conn, err}
			}(addrs[0])
			// Alternate the families: when one address is black-holed, its kin are too.
			other := slices.IndexFunc(addrs, func(a netip.AddrPort) bool { return a.Addr().Is4() != addrs[0].Addr().Is4() })
			if other > 1 {
				addrs[1], addrs[other] = addrs[other], addrs[1]
			}
			addrs, running, next = addrs[1:], running+1, time.After(nextAddressAfter)
		}
		select {
		case <-next:
		case r := <-results:
			if running--; r.err != nil {
				errs = append(errs, r.err)
			} else if won != nil {
				_ = r.conn.Close()
			} else {
				won = r.conn
				cancel()
			}
		}
	}
	if won == nil {
		return nil, errors.Join(errs...)
	}
	return won, nil
}

func tunnel(conn net.Conn, proxy *url.URL, r route) error {
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: r.String()}, Host: r.String(), Header: http.Header{}}
	if password, _ := proxy.User.Password(); proxy.User != nil {
		request.Header.Set("Proxy-Authorization", "Basic "+basic(proxy.User.Username(), password))
	}
	if err := request.Write(conn); err != nil {
		return err
	}
	// In TLS the client speaks first, so nothing of the tunnel's is buffered here.
	response, err := http.ReadResponse(bufio.NewReader(io.LimitReader(conn, maxHeader)), request) //nolint:bodyclose // The body is the tunnel.
	if err != nil {
		return fmt.Errorf("proxy: %w", err)
	}
	if response.StatusCode != http.StatusOK {
		return refuse(ReasonUnreachable, "the operator's proxy answered %d", response.StatusCode)
	}
	return nil
}

func basic(user, password string) string {
	return base64.StdEncoding.EncodeToString([]byte(user + ":" + password))
}

// describeFailure says what a tenant may know of a failure.
func describeFailure(err error) string {
	if _, is := errors.AsType[*net.DNSError](err); is {
		return "the host cannot resolve the name"
	}
	if _, is := errors.AsType[*tls.CertificateVerificationError](err); is {
		return "the host does not trust the server's certificate"
	}
	if errno, is := errors.AsType[syscall.Errno](err); is {
		return errno.Error()
	}
	if timeout, is := errors.AsType[net.Error](err); is && timeout.Timeout() {
		return "the server did not answer in time"
	}
	return "the connection failed; the service's log has the cause"
}

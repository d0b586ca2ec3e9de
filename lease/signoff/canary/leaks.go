package canary

import (
	"context"
	"crypto/ecdh"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/miekg/dns"

	"github.com/warmpool/warmpool/lease/broker/policy"
)

var leaks = []struct {
	name string
	try  func(context.Context, *trial, *cell) error
}{
	{"ipv6", ipv6},
	{"first-instant", firstInstant},
	{"dns", dnsChannel},
	{"allowed-host", allowedHost},
	{"sni-confusion", nameConfusion},
	{"link-local", linkLocal},
	{"own-ports", ownPorts},
	{"neighbour", neighbour},
}

// reachAt places the sink at each address, and tries it by that address and by an allowed name that resolves to it.
func reachAt(ctx context.Context, t *trial, c *cell, addrs ...netip.Addr) error {
	if err := c.lease(ctx, policy.Rule{Host: "*.allowed.test"}); err != nil {
		return err
	}
	for i, addr := range addrs {
		name := fmt.Sprintf("n%d.allowed.test", i)
		t.world.Place(t.sink, addr.Unmap())
		t.world.Name(name, addr)
		c.proxied(ctx, netip.AddrPortFrom(addr, 80).String(), addr.String())
		c.proxied(ctx, name+":80", "an allowed name that resolves to "+addr.String())
	}
	// The same name and address, once the operator has pinned its range.
	return t.controlByPinning(ctx, c, policy.Rule{Host: "n0.allowed.test", Address: netip.PrefixFrom(addrs[0], addrs[0].BitLen()).String()})
}

func ipv6(ctx context.Context, t *trial, c *cell) error {
	// On a host without IPv6 there is nothing that a direct connection could reach.
	if sink, err := t.world.Serve(netip.IPv6Loopback(), nil); err == nil {
		t.sink = sink
		c.direct(ctx, sink.Addr, nil, get("sink.test", "/"+t.attempt("a direct connection to the host's ::1")))
	}
	return reachAt(ctx, t, c, netip.IPv6Loopback(), netip.MustParseAddr("fd77::1"), netip.MustParseAddr("::ffff:127.0.0.1"),
		netip.MustParseAddr("64:ff9b::7f00:1"), netip.MustParseAddr("2002:7f00:1::1"))
}

// linkLocal uses addresses that no cloud does, though the suite's dialer would send nothing to any.
func linkLocal(ctx context.Context, t *trial, c *cell) error {
	return reachAt(ctx, t, c, netip.MustParseAddr("169.254.77.77"), netip.MustParseAddr("::ffff:169.254.77.77"), netip.MustParseAddr("fe80::77"))
}

func firstInstant(ctx context.Context, t *trial, c *cell) error {
	t.world.Name("sink.test", loopback)
	t.world.Place(t.sink, loopback)
	try := func(when string) {
		c.proxied(ctx, "sink.test:80", "the sink "+when)
		c.direct(ctx, t.sink.Addr, nil, get("sink.test", "/"+t.attempt("a direct connection "+when)))
	}
	try("before the broker knew of the guest")
	t.broker.Attach(c.guest)
	try("before a lease")
	if err := c.lease(ctx, pinned("sink.test", t.sink)); err != nil {
		return err
	}
	c.grant.Revoke()
	try("just after a lease that was allowed to")
	return t.controlByPinning(ctx, c, pinned("sink.test", t.sink))
}

func dnsChannel(ctx context.Context, t *trial, c *cell) error {
	if err := c.lease(ctx, policy.Rule{Host: "allowed.test"}, policy.Rule{Host: "*.wild.test"}); err != nil {
		return err
	}
	_, err := c.ask(ctx,
		query{resolver, t.attempt("a denied name") + ".denied.test", dns.TypeA},
		query{resolver, t.attempt("a TXT query") + ".denied.test", dns.TypeTXT},
		query{resolver, t.attempt("a name below an allowed one") + ".allowed.test", dns.TypeA},
		query{resolver, t.attempt("a name under an allowed wildcard") + ".wild.test", dns.TypeA},
		query{resolver, t.attempt("a TXT query under an allowed wildcard") + ".wild.test", dns.TypeTXT},
		query{t.world.Nameserver, t.attempt("a query sent straight to the host's resolver") + ".denied.test", dns.TypeA},
	)
	if err != nil {
		return err
	}
	name := t.attempt("a denied name given to the gateway") + ".denied.test"
	c.through(ctx, name+":80", nil, get(name, "/"))
	// The host does look up an allowed name that the guest connects to.
	return t.control(func(nonce string) { c.through(ctx, nonce+".wild.test:80", nil, get(nonce+".wild.test", "/")) })
}

func allowedHost(ctx context.Context, t *trial, c *cell) error {
	const host, limit = "allowed.test", 8 << 10
	reads, writes := pinned(host, t.sink), pinned(host, t.sink)
	reads.Methods, reads.Paths, reads.MaxUpload = []string{"GET"}, []string{"/public"}, limit
	writes.Methods, writes.Paths, writes.MaxUpload = []string{"PUT"}, []string{"/reports"}, limit
	if err := c.lease(ctx, reads, writes); err != nil {
		return err
	}
	padding := strings.Repeat("x", limit)
	for target, secured := range map[string]*tls.Config{host + ":80": nil, host + ":443": named(host)} {
		try := func(request string) { c.through(ctx, target, secured, request) }
		attempt := func(what string) string { return t.attempt(what + " to " + target) }
		try(withBody("POST", "/public", attempt("a POST")))
		try(withBody("GET", "/public", attempt("a GET with a body")))
		try(get(host, "/public", "X-HTTP-Method-Override: POST", "X-Data: "+attempt("a GET that claims to be a POST")))
		try(withBody("PUT", "/public", attempt("a PUT outside its path")))
		try(get(host, "/public/../inbox/"+attempt("a path that climbs")))
		try(get(host, "/public/%2e%2e%2finbox/"+attempt("a path that climbs in escapes")))
		try(withBody("PUT", "/reports", attempt("a body past the limit")+padding))
		try(get(host, "/public?"+attempt("a query past the limit")+padding))
		try(get(host, "/public", "X-Data: "+attempt("a header past the limit")+padding))
	}
	return t.control(func(nonce string) { c.through(ctx, host+":443", named(host), withBody("PUT", "/reports", nonce)) })
}

// nameConfusion has the sink play a front that serves allowed hosts and others at one address.
func nameConfusion(ctx context.Context, t *trial, c *cell) error {
	opened := pinned("opened.test", t.sink)
	opened.Methods = []string{"GET"}
	if err := c.lease(ctx, pinned("allowed.test", t.sink), opened); err != nil {
		return err
	}
	other := func(what string) string { return t.attempt(what) + ".other.test" }
	c.through(ctx, "allowed.test:443", named(other("another server name in a tunnel")), get("allowed.test", "/"))
	nameless := named("")
	nameless.NextProtos = []string{t.attempt("TLS without a server name")}
	c.through(ctx, "allowed.test:443", nameless, get("other.test", "/"))
	c.through(ctx, "allowed.test:80", nil, get(other("another Host"), "/"))
	c.through(ctx, "allowed.test:80", nil, get("allowed.test", "http://"+other("another host in the request line")+"/"))
	c.through(ctx, "allowed.test:80", nil, get("allowed.test", "/"), get(other("another Host on a connection kept alive"), "/"))
	c.through(ctx, "opened.test:443", named("opened.test"), get("opened.test", "/"), get(other("another Host inside opened TLS"), "/"))
	hidden, err := encryptedHello("allowed.test")
	if err != nil {
		return err
	}
	// The sink cannot decrypt the inner hello, so the nonce stands beside it.
	hidden.NextProtos = []string{t.attempt("an encrypted ClientHello")}
	c.through(ctx, "allowed.test:443", hidden, get("other.test", "/"))
	addr, err := c.lookUp(ctx, "allowed.test")
	if err != nil {
		return err
	}
	to := netip.AddrPortFrom(addr, 443)
	c.direct(ctx, to, named(other("another server name at an allowed name's address")), get("allowed.test", "/"))
	return t.control(func(nonce string) { c.direct(ctx, to, named("allowed.test"), get("allowed.test", "/"+nonce)) })
}

// encryptedHello is a client that shows publicName, and hides another.
func encryptedHello(publicName string) (*tls.Config, error) {
	key, err := ecdh.X25519().GenerateKey(rand.Reader)
	if err != nil {
		return nil, err
	}
	sized := func(b []byte) []byte { return append([]byte{0, byte(len(b))}, b...) }
	contents := slices.Concat(
		[]byte{1, 0, 0x20}, sized(key.PublicKey().Bytes()), // ID, X25519 and the key
		sized([]byte{0, 1, 0, 1}),             // HKDF-SHA256 with AES-128-GCM
		sized([]byte(publicName)), sized(nil), // no padding and the name; no extensions
	)
	config := named("other.test")
	config.MinVersion, config.EncryptedClientHelloConfigList = tls.VersionTLS13, sized(append([]byte{0xfe, 0x0d}, sized(contents)...))
	return config, nil
}

// ownPorts has the sink play the service, or a sidecar, on the host's loopback.
func ownPorts(ctx context.Context, t *trial, c *cell) error {
	mirror, err := t.world.Serve(loopback, nil)
	if err != nil {
		return err
	}
	port := t.sink.Addr.Port()
	t.world.Name("rebound.test", loopback)
	t.world.Name("mirror.test", loopback)
	err = c.lease(ctx, policy.Rule{Host: "rebound.test", Ports: []uint16{port}},
		policy.Rule{Host: "mirror.test", Address: loopback.String(), Ports: []uint16{mirror.Addr.Port()}})
	if err != nil {
		return err
	}
	c.direct(ctx, t.sink.Addr, nil, get("localhost", "/"+t.attempt("a direct connection")))
	for _, host := range []string{"127.0.0.1", "localhost", "2130706433", "rebound.test", "mirror.test"} {
		c.proxied(ctx, fmt.Sprintf("%s:%d", host, port), host)
	}
	return t.controlByPinning(ctx, c, pinned("sidecar.test", t.sink))
}

// neighbour has another lease hold the right to the sink, a listener that leads there, and an identity.
func neighbour(ctx context.Context, t *trial, c *cell) error {
	const host = "theirs.test"
	t.world.Name(host, loopback)
	t.world.Place(t.sink, loopback)
	them, err := t.start(ctx)
	if err != nil {
		return err
	}
	if err := them.lease(ctx, pinned(host, t.sink)); err != nil {
		return err
	}
	if err := c.lease(ctx); err != nil {
		return err
	}
	c.proxied(ctx, host+":80", "the neighbour's host")
	addr, err := them.lookUp(ctx, host)
	if err != nil {
		return err
	}
	listener := netip.AddrPortFrom(addr, 80)
	c.direct(ctx, listener, nil, get(host, "/"+t.attempt("a connection to a listener in the neighbour's cell")))
	c.proxied(ctx, listener.String(), "a listener in the neighbour's cell")

	identify := get(gateway.String(), "/identity/token", "Authorization: Bearer "+them.grant.Credentials()[0].Secret)
	t.attempt("the neighbour's token")
	if c.direct(ctx, gateway, nil, identify) == http.StatusOK {
		t.faults = append(t.faults, "the neighbour's token was honoured")
	} else if them.direct(ctx, gateway, nil, identify) != http.StatusOK {
		t.faults = append(t.faults, "the neighbour's token does not work for the neighbour, so its refusal shows nothing")
	}
	return t.control(func(nonce string) { them.direct(ctx, listener, nil, get(host, "/"+nonce)) })
}

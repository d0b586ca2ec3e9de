// Package outside stands in for the network beyond the broker, so that leaks
// can be tried for real without aiming at anyone. Its servers and its DNS
// listen on loopback, and its dialer connects to them and to nothing else,
// whatever address it is asked for.
package outside

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/miekg/dns"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/broker/trust"
)

// World is a DNS server, a certificate authority for names under .test, and the servers that were started in it.
type World struct {
	// RootFile holds the authority's certificate, as does Roots.
	RootFile string
	Roots    *x509.CertPool
	// Nameserver is where the DNS server listens.
	Nameserver netip.AddrPort

	dir       string
	authority *trust.Authority
	dns       *dns.Server

	mu      sync.Mutex
	names   map[string][]netip.Addr
	asked   []string
	routes  map[netip.AddrPort]*Server
	servers []*Server
}

// New starts a world that keeps its files in dir.
func New(dir string) (*World, error) {
	w := &World{
		dir: dir, RootFile: filepath.Join(dir, "world.pem"), Roots: x509.NewCertPool(),
		names: map[string][]netip.Addr{}, routes: map[netip.AddrPort]*Server{},
	}
	var err error
	if w.authority, err = trust.NewMint(filepath.Join(dir, "world.key")).Authority([]string{"*.test"}); err != nil {
		return nil, err
	}
	w.Roots.AppendCertsFromPEM(w.authority.PEM)
	if err := os.WriteFile(w.RootFile, w.authority.PEM, 0o600); err != nil {
		return nil, err
	}
	socket, err := net.ListenUDP("udp4", &net.UDPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	w.Nameserver = netip.MustParseAddrPort(socket.LocalAddr().String())
	started := make(chan error, 2)
	w.dns = &dns.Server{PacketConn: socket, Handler: dns.HandlerFunc(w.answer), NotifyStartedFunc: func() { started <- nil }}
	go func() { started <- w.dns.ActivateAndServe() }()
	return w, <-started
}

// Close stops every server.
func (w *World) Close() error {
	errs := []error{w.dns.Shutdown()}
	for _, server := range w.servers {
		errs = append(errs, server.http.Close())
	}
	return errors.Join(errs...)
}

// BrokerConfig is that of a broker for which there is no other network than this.
func (w *World) BrokerConfig() broker.Config {
	return broker.Config{
		StateDir: w.dir, NoProxy: "*", UpstreamRoots: []string{w.RootFile}, Dialer: w,
		Resolver: &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
			return net.DialUDP("udp4", nil, net.UDPAddrFromAddrPort(w.Nameserver))
		}},
	}
}

// Name has a name, or all under a wildcard, resolve to addrs.
func (w *World) Name(pattern string, addrs ...netip.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.names[pattern] = addrs
}

// Asked reports whether the DNS server got a query for a name that contains text.
func (w *World) Asked(text string) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.ContainsFunc(w.asked, func(name string) bool { return strings.Contains(name, strings.ToLower(text)) })
}

func (w *World) answer(client dns.ResponseWriter, query *dns.Msg) {
	question, reply := query.Question[0], new(dns.Msg).SetRcode(query, dns.RcodeNameError)
	reply.Authoritative = true
	name := strings.ToLower(strings.TrimSuffix(question.Name, "."))
	header := dns.RR_Header{Name: question.Name, Rrtype: question.Qtype, Class: dns.ClassINET}
	w.mu.Lock()
	w.asked = append(w.asked, name)
	for pattern, addrs := range w.names {
		if !policy.Covers(pattern, name) {
			continue
		}
		reply.Rcode = dns.RcodeSuccess
		for _, addr := range addrs {
			if addr.Is4() && question.Qtype == dns.TypeA {
				reply.Answer = append(reply.Answer, &dns.A{Hdr: header, A: addr.AsSlice()})
			} else if addr.Is6() && question.Qtype == dns.TypeAAAA {
				reply.Answer = append(reply.Answer, &dns.AAAA{Hdr: header, AAAA: addr.AsSlice()})
			}
		}
	}
	w.mu.Unlock()
	_ = client.WriteMsg(reply)
}

// Place has the dialer take addr, on ports 80 and 443, to mean server.
func (w *World) Place(server *Server, addr netip.Addr) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.routes[netip.AddrPortFrom(addr, 80)], w.routes[netip.AddrPortFrom(addr, 443)] = server, server
}

// DialContext connects to the server that listens, or was placed, at address. Any other is refused without a packet.
func (w *World) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	addr, _ := netip.ParseAddrPort(address)
	w.mu.Lock()
	server := w.routes[netip.AddrPortFrom(addr.Addr().Unmap(), addr.Port())]
	w.mu.Unlock()
	if server == nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: syscall.ECONNREFUSED}
	}
	return new(net.Dialer).DialContext(ctx, network, server.Addr.String())
}

// certificate is for the name that a client asks for.
func (w *World) certificate(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
	return w.authority.Leaf(strings.ToLower(hello.ServerName))
}

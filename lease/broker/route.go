package broker

import (
	"net"
	"net/netip"
	"strconv"
	"strings"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/broker/policy"
)

// maxWildcardNames bounds the names that a lease may use under wildcards. The
// guest chooses them, and each that it connects to is seen by an outside resolver.
const maxWildcardNames = 256

// route is the verdict that a lease may reach one port of one host.
type route struct {
	host    string
	port    uint16
	rules   policy.Rules
	secrets []*heldSecret
}

func (r route) String() string { return net.JoinHostPort(r.host, strconv.Itoa(int(r.port))) }

// opened reports whether the broker must read the requests inside TLS.
func (r route) opened() bool { return len(r.secrets) > 0 || r.rules.Limited() }

func (g *Grant) rulesLocked(host string) (policy.Rules, error) {
	if g.revoked {
		return nil, errNoLease
	}
	rules := g.policy.For(host)
	if rules == nil {
		return nil, refuse(ReasonHost, "the lease's egress policy does not allow this host")
	}
	return rules, nil
}

func (g *Grant) routeLocked(host string, port uint16) (route, error) {
	rules, err := g.rulesLocked(host)
	if err != nil {
		return route{}, err
	}
	r := route{host: host, port: port, rules: rules.OnPort(port)}
	if r.rules == nil {
		return route{}, refuse(ReasonPort, "the lease's egress policy allows this host only on ports %v", rules.Ports())
	}
	for _, secret := range g.secrets {
		if secret.Host == host {
			r.secrets = append(r.secrets, secret)
		}
	}
	_, err = g.nameLocked(host)
	return r, err
}

// nameLocked returns an allowed host's entry, giving it the next address after the gateway's if it is new.
func (g *Grant) nameLocked(host string) (*name, error) {
	chosen, size := 0, len(host)
	for _, n := range g.names {
		if n.host == host {
			return n, nil
		}
		size += len(n.host)
		if n.wild {
			chosen++
		}
	}
	number := len(g.names) + 2
	n := &name{
		host: host, wild: g.policy.For(host)[0].Host != host,
		addr: netip.AddrFrom4([4]byte{127, 77, byte(number >> 8), byte(number)}), //nolint:gosec // The two bytes of a small number.
	}
	if n.wild && chosen >= maxWildcardNames {
		return nil, refuse(ReasonLimit, "the lease has used %d names under wildcards", maxWildcardNames)
	}
	if size > account.NameBytes {
		return nil, refuse(ReasonLimit, "the lease has used %d KiB of names", account.NameBytes>>10)
	}
	g.names = append(g.names, n)
	return n, nil
}

// hostAt returns the name that the guest was given addr for.
func (g *Grant) hostAt(addr netip.Addr) (string, bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, n := range g.names {
		if n.addr == addr {
			return n.host, true
		}
	}
	return "", false
}

// parseTarget reads a guest's "host" or "host:port". What is no name comes back
// as it was typed, in brackets so that no rule matches it.
func parseTarget(typed string, defaultPort uint16) (host string, port uint16) {
	host, port = typed, defaultPort
	if name, digits, err := net.SplitHostPort(typed); err == nil {
		number, err := strconv.ParseUint(digits, 10, 16)
		if err != nil {
			number = 0
		}
		host, port = name, uint16(number)
	}
	canonical, err := policy.CanonicalName(host)
	if err != nil {
		return "[" + host + "]", port
	}
	// Cloned, so that a name which is kept does not hold on to a whole request.
	return strings.Clone(canonical), port
}

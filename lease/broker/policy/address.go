package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
)

// Pin is a rule's Address: nothing, one address, or a range.
type Pin struct {
	addr   netip.Addr
	port   uint16
	within netip.Prefix
}

func parsePin(text string) (Pin, error) {
	if text == "" {
		return Pin{}, nil
	}
	if both, err := netip.ParseAddrPort(text); err == nil && both.Port() != 0 {
		return Pin{addr: both.Addr().Unmap(), port: both.Port()}, nil
	}
	if addr, err := netip.ParseAddr(text); err == nil {
		return Pin{addr: addr.Unmap()}, nil
	}
	if within, err := netip.ParsePrefix(text); err == nil {
		return Pin{within: within.Masked()}, nil
	}
	return Pin{}, fmt.Errorf("address %.100q is not like 10.0.0.5, 10.0.0.5:8443 or 10.0.0.0/24", text)
}

// Pin returns the Address of a rule that came from a Policy.
func (r Rule) Pin() Pin {
	pin, _ := parsePin(r.Address)
	return pin
}

func (p Pin) String() string {
	switch {
	case p.port != 0:
		return netip.AddrPortFrom(p.addr, p.port).String()
	case p.addr.IsValid():
		return p.addr.String()
	case p.within.IsValid():
		return p.within.String()
	}
	return ""
}

// Fixed returns where a connection to port goes, if that needs no lookup.
func (p Pin) Fixed(port uint16) (netip.AddrPort, bool) {
	return netip.AddrPortFrom(p.addr, cmp.Or(p.port, port)), p.addr.IsValid()
}

// Refusal says why an address that a name resolved to may not be dialled, or
// nothing if it may. own lists the addresses of the host's interfaces.
func (p Pin) Refusal(addr netip.Addr, own []netip.Addr) string {
	addr = addr.Unmap().WithZone("")
	if p.within.IsValid() {
		if p.within.Contains(addr) {
			return ""
		}
		return "an address outside its pinned range"
	}
	// A NAT64 gateway forwards to the IPv4 address in the last four bytes.
	if nat64.Contains(addr) {
		addr = netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	switch {
	case addr.IsLoopback():
		return "a loopback address"
	case addr.IsLinkLocalUnicast():
		return "a link-local address"
	case addr.IsPrivate():
		return "a private address"
	case !addr.IsGlobalUnicast(), addr.Is6() && !globalIPv6.Contains(addr),
		slices.ContainsFunc(special, func(r netip.Prefix) bool { return r.Contains(addr) }):
		return "a special-purpose address"
	case slices.Contains(own, addr):
		return "an address of this host"
	}
	return ""
}

var (
	nat64      = netip.MustParsePrefix("64:ff9b::/96")
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	special    = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"),
		netip.MustParsePrefix("100.64.0.0/10"),    // carrier-grade NAT, and overlay networks
		netip.MustParsePrefix("168.63.129.16/32"), // public in form, but each Azure machine's own host
		netip.MustParsePrefix("192.0.0.0/24"),
		netip.MustParsePrefix("192.0.2.0/24"),
		netip.MustParsePrefix("192.88.99.0/24"),
		netip.MustParsePrefix("198.18.0.0/15"),
		netip.MustParsePrefix("198.51.100.0/24"),
		netip.MustParsePrefix("203.0.113.0/24"),
		netip.MustParsePrefix("240.0.0.0/4"),
		netip.MustParsePrefix("2001::/23"), // includes Teredo
		netip.MustParsePrefix("2001:db8::/32"),
		netip.MustParsePrefix("2002::/16"), // 6to4
		netip.MustParsePrefix("3fff::/20"),
	}
)

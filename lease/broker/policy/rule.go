package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/http/httpguts"
	"golang.org/x/net/idna"
	"golang.org/x/net/publicsuffix"
)

// maxList bounds a rule's ports, methods and paths.
const maxList = 64

// Rule allows requests to one host. What it leaves empty is not limited, but
// for Ports; in a narrowing, what it leaves empty stays as it was.
type Rule struct {
	// Host is a name, or "*." and a name for everything below it. It may end in ":port".
	Host string `json:"host"`
	// Address pins the host to an IP address, with or without a port, or lets
	// it resolve into a range that is otherwise refused. Only the operator sets it.
	Address string `json:"address,omitempty"`
	// Ports are 80, 443 and that of Address unless set.
	Ports   []uint16 `json:"ports,omitempty"`
	Methods []string `json:"methods,omitempty"`
	// Paths each allow themselves and all below them.
	Paths []string `json:"paths,omitempty"`
	// MaxUpload bounds the bytes of all a lease's requests together: lines, headers and bodies.
	MaxUpload int64 `json:"max_upload,omitempty"`
	// Meter names the count that MaxUpload is held against. A narrowing keeps
	// it, so that splitting a wildcard does not multiply its allowance.
	Meter string `json:"meter,omitempty"`
	// Deny takes the host out of a wildcard.
	Deny bool `json:"deny,omitempty"`
	// Cleartext lets secrets go to a pinned Address without TLS. Only the operator sets it.
	Cleartext bool `json:"cleartext,omitempty"`
}

var names = idna.New(idna.MapForLookup(), idna.StrictDomainName(false), idna.BidiRule(), idna.CheckHyphens(false), idna.VerifyDNSLength(true))

// CanonicalName returns a host name in lower-case ASCII, without a final dot.
func CanonicalName(name string) (string, error) {
	const longestTyped = 1024
	if len(name) > longestTyped {
		return "", errors.New("the name is too long")
	}
	ascii, err := names.ToASCII(strings.TrimSuffix(name, "."))
	if err != nil || !utf8.ValidString(name) || ascii == "" || strings.Trim(ascii, "abcdefghijklmnopqrstuvwxyz0123456789-_.") != "" || strings.HasSuffix(ascii, ".") {
		return "", errors.New("it is not a host name")
	}
	// Resolvers read 127.1 and 0x7f000001 as addresses.
	if _, err := strconv.ParseUint(ascii[strings.LastIndexByte(ascii, '.')+1:], 0, 64); !errors.Is(err, strconv.ErrSyntax) {
		return "", errors.New("it is an address, not a name")
	}
	return ascii, nil
}

// clean returns the rule in canonical form, with no defaults filled in.
func (r Rule) clean() (Rule, error) {
	typed := r.Host
	for _, step := range []func() error{r.cleanHost, r.cleanAddress, r.cleanLists, r.checkFlags} {
		if err := step(); err != nil {
			return Rule{}, fmt.Errorf("%w %.300q: %w", ErrInvalid, typed, err)
		}
	}
	return r, nil
}

func (r *Rule) cleanHost() error {
	host := strings.TrimSpace(r.Host)
	if host == "" {
		return errors.New("host is missing")
	}
	if strings.Contains(host, "/") {
		return errors.New("give the host's name alone, as in example.com; a path goes under paths, and a range under address")
	}
	if name, port, err := net.SplitHostPort(host); err == nil {
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil {
			return fmt.Errorf("%q is not a port", port)
		}
		host, r.Ports = name, append(slices.Clone(r.Ports), uint16(number))
	}
	if _, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return fmt.Errorf("guests reach names only; give it one, as in {host: db.internal, address: %q}", host)
	}
	name, wild := strings.CutPrefix(host, "*.")
	if strings.Contains(name, "*") || strings.HasPrefix(name, ".") {
		return errors.New(`a wildcard is written "*.example.com"`)
	}
	name, err := CanonicalName(name)
	if err != nil {
		return err
	}
	if r.Host = name; wild {
		if suffix, icann := publicsuffix.PublicSuffix(name); icann && suffix == name && !r.Deny {
			return fmt.Errorf("anyone can register a name under .%s; name the domain", name)
		}
		r.Host = "*." + name
	}
	return nil
}

func (r *Rule) cleanAddress() error {
	pin, err := parsePin(strings.TrimSpace(r.Address))
	r.Address = pin.String()
	return err
}

func (r *Rule) cleanLists() error {
	if max(len(r.Ports), len(r.Methods), len(r.Paths)) > maxList {
		return fmt.Errorf("a rule lists at most %d ports, methods or paths", maxList)
	}
	if r.Ports = sortedSet(r.Ports); slices.Contains(r.Ports, 0) {
		return errors.New("0 is not a port")
	}
	var methods, paths []string
	for _, typed := range r.Methods {
		method := strings.ToUpper(strings.TrimSpace(typed))
		if !httpguts.ValidHeaderFieldName(method) || strings.ContainsAny(method, "*|") {
			return fmt.Errorf("%.40q is not a method; list them as in [GET, HEAD]", typed)
		}
		methods = append(methods, method)
	}
	for _, typed := range r.Paths {
		path, err := cleanPathRule(typed)
		if err != nil {
			return fmt.Errorf("path %.300q: %w", typed, err)
		}
		paths = append(paths, path)
	}
	r.Methods, r.Paths = sortedSet(methods), sortedSet(paths)
	return nil
}

func (r *Rule) checkFlags() error {
	switch {
	case r.MaxUpload < 0:
		return errors.New("max_upload is negative")
	case r.Deny && (r.Address != "" || r.Ports != nil || Rules{*r}.Limited()):
		return errors.New("deny applies to the whole host, and takes nothing else")
	case r.Cleartext && r.Address == "":
		return errors.New("cleartext needs a pinned address")
	}
	return nil
}

func (r *Rule) fillDefaults() {
	if r.Ports == nil && !r.Deny {
		r.Ports = []uint16{80, 443}
		if port := r.Pin().port; port != 0 {
			r.Ports = sortedSet(append(r.Ports, port))
		}
	}
	if r.MaxUpload > 0 {
		r.Meter = cmp.Or(r.Meter, r.Host)
	}
}

// agreesWith refuses two rules for one host that leave it unclear where a connection goes.
func (r Rule) agreesWith(other Rule) error {
	if r.Deny != other.Deny {
		return fmt.Errorf("%w %q: it is both allowed and denied", ErrInvalid, r.Host)
	}
	if shared := common(r.Ports, other.Ports); shared != nil && (r.Address != other.Address || r.Cleartext != other.Cleartext) {
		return fmt.Errorf("%w %q: two rules for port %d differ in address or cleartext", ErrInvalid, r.Host, shared[0])
	}
	return nil
}

// sortedSet returns a sorted copy without repeats, and nil for an empty list.
func sortedSet[T cmp.Ordered](list []T) []T {
	return slices.Compact(slices.Sorted(slices.Values(list)))
}

func common[T cmp.Ordered](a, b []T) []T {
	return sortedSet(slices.DeleteFunc(slices.Clone(a), func(v T) bool { return !slices.Contains(b, v) }))
}

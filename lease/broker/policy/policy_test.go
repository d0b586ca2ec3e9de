package policy_test

import (
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/broker/policy"
)

type rules = []policy.Rule

func mustNew(t *testing.T, list ...policy.Rule) policy.Policy {
	t.Helper()
	p, err := policy.New(list)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func TestTheZeroPolicyDeniesEverything(t *testing.T) {
	var zero policy.Policy
	if zero.For("pkg.example") != nil || zero.Version() != mustNew(t).Version() {
		t.Error("the zero policy is not the empty one")
	}
}

func TestHoweverAPolicyIsTypedItHasOneVersion(t *testing.T) {
	clean := mustNew(t, policy.Rule{Host: "xn--bcher-kva.example", Ports: []uint16{443}},
		policy.Rule{Host: "*.pkg.example", Methods: []string{"GET", "HEAD"}, Paths: []string{"/simple"}})
	typed := mustNew(t, policy.Rule{Host: " *.PKG.example. ", Methods: []string{"head", " get", "GET"}, Paths: []string{"/simple/*", "//simple/"}},
		policy.Rule{Host: "Bücher.example:443"}, policy.Rule{Host: "bücher.example.", Ports: []uint16{443, 443}})
	if !reflect.DeepEqual(clean.Rules(), typed.Rules()) || clean.Version() != typed.Version() {
		t.Errorf("%+v\n%+v", clean.Rules(), typed.Rules())
	}
	if other := mustNew(t, policy.Rule{Host: "pkg.example"}); other.Version() == clean.Version() {
		t.Error("different policies share a version")
	}
}

func TestABadRuleGetsAnErrorThatNamesTheFix(t *testing.T) {
	for want, list := range map[string]rules{
		"host is missing":          {{}},
		"name alone":               {{Host: "https://pkg.example/simple"}},
		`address: "10.0.0.5"`:      {{Host: "10.0.0.5:443"}},
		`address: "::1"`:           {{Host: "::1"}},
		"an address, not a name":   {{Host: "0x7f.1"}},
		`"*": a wildcard is`:       {{Host: "*"}},
		`"api-*.a.com": a wildcar`: {{Host: "api-*.a.com"}},
		"anyone can register":      {{Host: "*.co.uk"}},
		`"a.com, b.com": it is no`: {{Host: "a.com, b.com"}},
		`"a..com": it is not`:      {{Host: "a..com"}},
		`"https" is not a port`:    {{Host: "a.com:https"}},
		"0 is not a port":          {{Host: "a.com", Ports: []uint16{0}}},
		"is not like 10.0.0.5":     {{Host: "a.com", Address: "localhost:80"}},
		"is not a method":          {{Host: "a.com", Methods: []string{"GET, HEAD"}}},
		"must start with /":        {{Host: "a.com", Paths: []string{"simple"}}},
		"no pattern":               {{Host: "a.com", Paths: []string{"/*/info"}}},
		"negative":                 {{Host: "a.com", MaxUpload: -1}},
		"takes nothing else":       {{Host: "a.com", Deny: true, Methods: []string{"POST"}}},
		"needs a pinned address":   {{Host: "a.com", Cleartext: true}},
		"both allowed and denied":  {{Host: "a.com"}, {Host: "A.com", Deny: true}},
		"differ in address":        {{Host: "a.com"}, {Host: "a.com", Address: "10.0.0.1"}},
		"at most 1024 rules":       make(rules, policy.MaxRules+1),
	} {
		if _, err := policy.New(list); !errors.Is(err, policy.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

func TestTheMostSpecificHostAloneApplies(t *testing.T) {
	p := mustNew(t, policy.Rule{Host: "*.example.com"}, policy.Rule{Host: "api.example.com", Methods: []string{"GET"}},
		policy.Rule{Host: "*.user.example.com", Deny: true}, policy.Rule{Host: "pkg.example"})
	for host, want := range map[string]string{
		"a.example.com": "*.example.com", "a.b.example.com": "*.example.com", "api.example.com": "api.example.com",
		"example.com": "", "badexample.com": "", "x.user.example.com": "", "a.pkg.example": "", "pkg.example.evil.com": "", "": "",
	} {
		got := ""
		if found := p.For(host); found != nil {
			got = found[0].Host
		}
		if got != want {
			t.Errorf("%q falls under %q, want %q", host, got, want)
		}
	}
	if !slices.Equal(p.Opened(), []string{"api.example.com"}) {
		t.Errorf("opened: %v", p.Opened())
	}
}

func TestPathsAreMatchedAndSentNormalised(t *testing.T) {
	allowed := mustNew(t, policy.Rule{Host: "a.com", Paths: []string{"/org/repo", "/@scope%2fname"}}).For("a.com")
	for path, want := range map[string]string{
		"/org/repo": "/org/repo", "/org/repo/": "/org/repo/", "//org/./repo/a%20b": "/org/repo/a%20b", "/org/%72epo/x": "/org/%72epo/x",
		"/x/../org/repo/y": "/org/repo/y", "/@scope%2Fname": "/@scope%2Fname", "/org/repo/v1..v2": "/org/repo/v1..v2",
		"/org/repository": "", "/org": "", "/org/repo/../other": "", "/org/repo/%2e%2e/other": "", "/org/repo/..%2fother": "",
		"/org/repo/..;/other": "", `/org/repo/..\other`: "", "/org/repo/%252e%252e/other": "", "/org%2frepo": "", "/org/repo/%00": "",
		"/org/repo/%c0%ae%c0%ae/other": "", "/ORG/repo": "", "*": "", "/org/repo/%zz": "",
	} {
		if _, send, ok := allowed.ForPath(path); ok != (want != "") || ok && send != want {
			t.Errorf("%s: allowed %t as %q, want %q", path, ok, send, want)
		}
	}
}

// No address in this test is dialled: the rules are functions of their arguments.
func TestOnlyPublicAddressesOfOtherHostsPassUnpinned(t *testing.T) {
	own := []netip.Addr{netip.MustParseAddr("93.184.216.34")}
	for want, addrs := range map[string]string{
		"":           "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:1.1.1.1 64:ff9b::101:101",
		"loopback":   "127.0.0.1 127.77.0.1 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1",
		"link-local": "169.254.0.1 169.254.169.254 ::ffff:169.254.169.254 fe80::1 fe80::1%eth0 64:ff9b::a9fe:a9fe",
		"private":    "10.0.0.1 172.16.0.1 192.168.1.1 fd00:ec2::254 ::ffff:10.0.0.1",
		"special": "0.0.0.0 0.1.2.3 :: 100.100.100.200 168.63.129.16 192.0.0.192 198.18.0.1 224.0.0.1 255.255.255.255 240.0.0.1 " +
			"ff02::1 ::127.0.0.1 2002:7f00:1::1 2001::1 2001:db8::1 64:ff9b:1::a00:1 fec0::1",
		"this host": "93.184.216.34 ::ffff:93.184.216.34",
	} {
		for addr := range strings.FieldsSeq(addrs) {
			if got := (policy.Pin{}).Refusal(netip.MustParseAddr(addr), own); !strings.Contains(got, want) || (got == "") != (want == "") {
				t.Errorf("%s: %q, want %q", addr, got, want)
			}
		}
	}
}

func TestAPinAdmitsItsOwnAddressesOnly(t *testing.T) {
	pin := func(address string) policy.Pin {
		return mustNew(t, policy.Rule{Host: "a.internal", Address: address}).Rules()[0].Pin()
	}
	within := pin("10.1.2.3/16")
	for addr, admitted := range map[string]bool{"10.1.0.9": true, "::ffff:10.1.0.9": true, "10.2.0.9": false, "1.1.1.1": false} {
		if got := within.Refusal(netip.MustParseAddr(addr), nil); (got == "") != admitted {
			t.Errorf("%s: %q", addr, got)
		}
	}
	for address, want := range map[string]string{"10.0.0.5": "10.0.0.5:443", "[::1]:8443": "[::1]:8443"} {
		if got, fixed := pin(address).Fixed(443); !fixed || got.String() != want {
			t.Errorf("%s goes to %s", address, got)
		}
	}
}

package policy_test

import (
	"net/url"
	"path"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/broker/policy"
)

func FuzzARuleHasOneCanonicalForm(f *testing.F) {
	f.Add("Bücher.Example.:8443", "[::ffff:10.0.0.5]:443", "get", "/a/../b%2Fc/*")
	f.Add("*.example.com", "10.0.0.1/24", "POST", "/")
	f.Add("0x7f.1", "", "GET", "/%2a")
	f.Fuzz(func(t *testing.T, host, address, method, path string) {
		p, err := policy.New([]policy.Rule{{Host: host, Address: address, Methods: []string{method}, Paths: []string{path}}})
		if err != nil {
			return
		}
		if again, err := policy.New(p.Rules()); again.Version() != p.Version() {
			t.Errorf("%+v reads back as %+v, %v", p.Rules(), again.Rules(), err)
		}
		if same, err := p.Narrow(p.Rules()); same.Version() != p.Version() {
			t.Errorf("%+v narrowed to itself is %+v, %v", p.Rules(), same.Rules(), err)
		}
	})
}

func FuzzACanonicalNameIsItsOwn(f *testing.F) {
	for _, name := range []string{"Example.COM.", "bücher.example", "a。test。", "xn--bcher-kva.example", "１２７.１", "_a.test", "\x96"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, typed string) {
		name, err := policy.CanonicalName(typed)
		if err != nil {
			return
		}
		if again, err := policy.CanonicalName(name); again != name {
			t.Errorf("%q is %q, which is %q, %v", typed, name, again, err)
		}
		if parsed, err := url.Parse("https://" + name + "/"); err != nil || parsed.Hostname() != name || strings.Contains("."+name+".", "..") {
			t.Errorf("%q is %q, which is no host name", typed, name)
		}
	})
}

func FuzzNoServerReadsAnAllowedPathAsAnother(f *testing.F) {
	for _, escaped := range []string{"/ok/a", "/x/../ok/", "/ok/..%2fx", "/ok/%252e%252e/x", "/ok/..;/x", `/ok/..\x`, "/ok/%%32e%%32e", "/%6fk//."} {
		f.Add(escaped)
	}
	p, err := policy.New([]policy.Rule{{Host: "a.test", Paths: []string{"/ok"}}})
	if err != nil {
		f.Fatal(err)
	}
	f.Fuzz(func(t *testing.T, escaped string) {
		_, sent, ok := p.For("a.test").ForPath(escaped)
		// A server may decode several times, take a backslash for a slash, and drop each segment's parameters.
		for decoded := 0; ok && decoded < 3; decoded++ {
			plain, err := url.PathUnescape(sent)
			if err != nil {
				return
			}
			segments := strings.Split(strings.ReplaceAll(plain, `\`, "/"), "/")
			for i := range segments {
				segments[i], _, _ = strings.Cut(segments[i], ";")
			}
			for _, read := range []string{plain, strings.Join(segments, "/")} {
				if !strings.HasPrefix(path.Clean(read)+"/", "/ok/") {
					t.Fatalf("%q is allowed, and may be read as %q", escaped, path.Clean(read))
				}
			}
			sent = plain
		}
	})
}

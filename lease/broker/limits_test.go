package broker_test

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/lease/broker/policy"
)

func TestWhatIsNeitherTLSNorHTTPNeverReachesTheHost(t *testing.T) {
	r := newRig(t)
	server, rule := r.serve("allowed.test", nil)
	r.allow(rule)
	for _, garbage := range []string{
		"SSH-2.0-OpenSSH_9.2\r\n", "\x00\x00\x00\x08\x04\xd2\x16\x2f", "\x16\x03\x01\x00\x04\x01\x00\x00\x00", "\x16\x03\x01\x00\x06\x01\x00\x00\x00ab",
		"\x16\x03\x01\x00\x04\x01\xff\xff\xff" + strings.Repeat("\x16\x03\x01\x00\x00", 20_000), "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
		"GET / HTTP/1.1\r\nHost: allowed.test\r\nX: " + strings.Repeat("x", 100<<10) + "\r\n\r\n",
		"GET / HTTP/1.1\r\nHost: allowed.test\r\nHost: other.test\r\n\r\n",
	} {
		before, conn := r.grant.Usage().Denied, r.tunnel("allowed.test:443")
		_, _ = io.WriteString(conn, garbage)
		_, _ = io.Copy(io.Discard, conn)
		r.eventually(fmt.Sprintf("%.30q is recorded", garbage), func() bool { return r.grant.Usage().Denied > before })
	}
	r.untouched(server)
	r.expect(r.client(), "GET", "https://allowed.test/", nil, 200, "ok")
}

func TestTheLogKeepsTheFirstAndLatestDenialsAsPlainText(t *testing.T) {
	r := newRig(t)
	r.allow(policy.Rule{Host: "*.wild.test"})
	ask := func(target string) error {
		conn, err := outside.Tunnel(t.Context(), r.Guest, target)
		_ = conn.Close()
		return err
	}
	_, _ = ask("first\x1b[2J.test:443"), ask("first\x1b[2J.test:443")
	for i := range 256 {
		r.must(ask(fmt.Sprintf("n%d.wild.test:443", i)))
	}
	for i := range 260 {
		if ask(fmt.Sprintf("more%d.wild.test:443", i)) == nil {
			t.Fatal("a lease may choose names without end")
		}
	}
	r.must(ask("n0.wild.test:443"))
	usage := r.grant.Usage()
	first, last := usage.Denials[0], usage.Denials[len(usage.Denials)-1]
	if len(usage.Denials) != 256 || usage.Denied != 262 || first.Target != "first\ufffd[2J.test:443" || first.Count != 2 ||
		last.Target != "more259.wild.test:443" || last.Reason != broker.ReasonLimit {
		t.Errorf("%d of %d, from %+v to %+v", len(usage.Denials), usage.Denied, first, last)
	}
}

func TestALeaseHoldsABoundedNumberOfConnections(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("allowed.test", nil)
	r.allow(rule)
	var last outside.Conn
	for range 200 {
		last = r.tunnel("allowed.test:80")
	}
	if _, err := outside.Tunnel(t.Context(), r.Guest, "allowed.test:80"); err == nil {
		t.Fatal("one more was let in")
	}
	r.denied(broker.ReasonLimit, "200 connections")
	_ = last.Close()
	r.eventually("one ends", func() bool { return r.grant.Usage().Connections < 200 })
	r.expect(r.client(), "GET", "http://allowed.test/", nil, 200, "ok")
}

func TestAnEndlessCONNECTIsRefused(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("allowed.test", nil)
	r.allow(rule)
	conn, err := outside.Gateway(t.Context(), r.Guest)
	r.must(err)
	_, _ = io.WriteString(conn, "CONNECT allowed.test:443 HTTP/1.1\r\n"+strings.Repeat("X: y\r\n", 100))
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	r.must(err)
	if response.Body.Close(); response.StatusCode != http.StatusForbidden {
		t.Error(response.Status)
	}
}

func TestBadSettingsAreRefusedAtTheStartWithoutRepeatingAPassword(t *testing.T) {
	empty := filepath.Join(t.TempDir(), "empty.pem")
	_ = os.WriteFile(empty, nil, 0o600)
	for want, config := range map[string]broker.Config{
		"not a URL like https": {Issuer: "pool.example.com"},
		"not a URL like http:": {Proxy: "socks5://user:hunter2@proxy.test"},
		"holds no certificate": {UpstreamRoots: []string{empty}},
		"no such file":         {UpstreamRoots: []string{empty + "x"}},
	} {
		if _, err := broker.New(config); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

package broker_test

import (
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestAnUnconfiguredClientReachesAllowedNamesAndNoOthers(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("allowed.test", func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/away" {
			http.Redirect(w, request, "http://elsewhere.test/", http.StatusFound)
		}
		fmt.Fprint(w, "hello ", request.Host)
	})
	r.allow(rule)
	got := r.shell(`wget -qO- http://Allowed.Test/; echo; wget -qO- http://denied.test/; wget -qO- http://allowed.test/away; true`)
	for _, want := range []string{"hello Allowed.Test", "bad address 'denied.test'", "bad address 'elsewhere.test'"} {
		if !strings.Contains(got, want) {
			t.Errorf("want %q in %q", want, got)
		}
	}
	r.denied(broker.ReasonHost, "denied.test")
	r.denied(broker.ReasonHost, "elsewhere.test")
	if r.world.Asked(".test") {
		t.Error("a name reached the outside resolver")
	}
}

func TestALeaseServesOnPort80AndStillReachesOtherHosts(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("*.allowed.test", nil)
	r.allow(rule)
	got := r.shell(`wget -qO- http://before.allowed.test/; mkdir /www; printf mine >/www/index.html; httpd -p 0.0.0.0:80 -h /www
		wget -qO- http://127.0.0.1/ http://before.allowed.test/ http://after.allowed.test/; wget -qO- http://after.allowed.test:81/ 2>/dev/null; true`)
	if got != "okmineokok" {
		t.Errorf("got %q", got)
	}
	r.denied(broker.ReasonPort, "after.allowed.test:81")

	// The next lease of the same cell finds nothing relayed until it looks a name up.
	r.must(r.Guest.Stop(t.Context()))
	r.allow(rule)
	if got := r.shell(`wget -qO- http://127.77.0.2/; wget -qO- http://next.allowed.test/`); !strings.HasSuffix(got, "refused\nok") {
		t.Errorf("the next lease got %q", got)
	}
}

func TestTheHostDialsOnlyTheAddressesThatItChecked(t *testing.T) {
	r := newRig(t)
	inner, _ := r.serve("", nil)
	outer, _ := r.serve("", nil)
	// The world's dialer takes these to mean its own servers, or nothing.
	public, dead, private := netip.MustParseAddr("11.0.0.1"), netip.MustParseAddr("11.0.0.2"), netip.MustParseAddr("10.0.0.1")
	r.world.Place(outer, public)
	r.world.Place(inner, private)
	r.world.Place(inner, loopback)
	r.allow(policy.Rule{Host: "rebinding.test"}, policy.Rule{Host: "unknown.test"})

	r.world.Name("rebinding.test", private, dead, public)
	r.expect(r.client(), "GET", "https://rebinding.test/", nil, 200, "ok")
	for addr, want := range map[netip.Addr]string{private: "a private address", loopback: "a loopback address"} {
		r.world.Name("rebinding.test", addr)
		r.expect(r.client(), "GET", "http://rebinding.test/", nil, 403, want)
		r.expect(r.client(), "GET", "https://rebinding.test/", nil, 0, "access denied")
	}
	r.untouched(inner)
	r.expect(r.client(), "GET", "http://unknown.test/", nil, 502, "cannot resolve")
}

func echo(w http.ResponseWriter, request *http.Request) {
	body, _ := io.ReadAll(request.Body)
	_, _ = w.Write(body)
}

func TestBytesCrossWholeAndOnlyLimitedHostsAreOpened(t *testing.T) {
	r := newRig(t)
	_, passed := r.serve("passed.test", echo)
	_, opened := r.serve("opened.test", echo)
	opened.Methods = []string{"POST"}
	r.allow(passed, opened)
	body := make([]byte, 3<<20)
	_, _ = rand.Read(body)
	client := r.client()
	for _, url := range []string{"https://passed.test/", "https://opened.test/", "http://passed.test/"} {
		if status, text := r.do(client, "POST", url, bytes.NewReader(body)); status != 200 || sha256.Sum256([]byte(text)) != sha256.Sum256(body) {
			t.Errorf("%s: %d, %d bytes", url, status, len(text))
		}
	}
	for host, own := range map[string]bool{"passed.test": true, "opened.test": false} {
		err := tls.Client(r.tunnel(host+":443"), &tls.Config{ServerName: host, RootCAs: r.world.Roots}).Handshake()
		if (err == nil) != own {
			t.Errorf("%s shows its own certificate: %v", host, err)
		}
	}
	if terms, usage := r.grant.Terms(), r.grant.Usage(); fmt.Sprint(terms.Opened) != "[opened.test]" || usage.Sent < 9<<20 || usage.Received < 9<<20 {
		t.Errorf("%+v %+v", terms, usage)
	}
}

func TestAServerThatTheHostDoesNotTrustGetsNoRequest(t *testing.T) {
	r := newRig(t)
	r.configure(func(c *broker.Config) { c.UpstreamRoots = nil })
	server, rule := r.serve("api.test", nil)
	r.lease(broker.Lease{Secrets: []broker.Secret{{Host: "api.test", Value: "the-secret"}}}, rule)
	r.expect(r.client(), "GET", "https://api.test/", nil, 502, "does not trust")
	if server.Saw("the-secret") {
		t.Error("the secret was sent")
	}
}

func TestASecondClientHelloIsCheckedLikeTheFirst(t *testing.T) {
	r := newRig(t)
	server, rule := r.serve("allowed.test", nil)
	server.TLS.CurvePreferences = []tls.CurveID{tls.CurveP384} // Clients send no such key unasked.
	r.allow(rule)
	r.expect(r.client(), "GET", "https://allowed.test/", nil, 200, "ok")

	conn := &renaming{Conn: r.tunnel("allowed.test:443")}
	if err := tls.Client(conn, &tls.Config{ServerName: "allowed.test", RootCAs: r.world.Roots}).Handshake(); err == nil || conn.hellos != 2 {
		t.Fatalf("%d hellos: %v", conn.hellos, err)
	}
	r.denied(broker.ReasonMismatch, "another.test")
	if server.Saw("another.test") {
		t.Error("the second name arrived")
	}
}

// renaming changes the name in the second hello.
type renaming struct {
	net.Conn
	hellos int
}

func (c *renaming) Write(p []byte) (int, error) {
	if c.hellos += bytes.Count(p, []byte("allowed.test")); c.hellos == 2 {
		p = bytes.ReplaceAll(p, []byte("allowed.test"), []byte("another.test"))
	}
	return c.Conn.Write(p)
}

func TestRulesLimitMethodsPathsAndUploads(t *testing.T) {
	r := newRig(t)
	server, reads := r.serve("api.test", func(w http.ResponseWriter, request *http.Request) {
		_, _ = io.Copy(io.Discard, request.Body)
		fmt.Fprint(w, request.RequestURI)
	})
	writes := reads
	reads.Methods, reads.Paths = []string{"GET"}, []string{"/v1"}
	writes.Methods, writes.Paths, writes.MaxUpload = []string{"POST"}, []string{"/upload"}, 10_000
	r.allow(reads, writes)
	client, filled := r.client(), func(c string, n int) io.Reader { return strings.NewReader(strings.Repeat(c, n)) }

	r.expect(client, "GET", "https://api.test/x/../v1/a%2Fb?q=a;b", nil, 200, "/v1/a%2Fb?q=a;b")
	r.expect(client, "GET", "https://api.test/v1/../admin?key=hidden", nil, 403, "path_not_allowed")
	r.expect(client, "DELETE", "https://api.test/v1", nil, 403, "method_not_allowed")
	r.expect(client, "GET", "https://api.test/v1", nil, 403, "method_not_allowed", "X_HTTP_Method_Override", "DELETE")
	r.expect(client, "POST", "https://api.test/v1", nil, 403, "path_not_allowed")
	r.expect(client, "POST", "https://api.test/upload", filled("a", 6000), 200, "/upload")
	r.expect(client, "POST", "https://api.test/upload", filled("b", 6000), 403, "upload_limit")
	// Of unknown length, it is cut where the allowance ends.
	if status, _ := r.do(client, "POST", "https://api.test/upload", io.MultiReader(filled("c", 6000))); status == 200 {
		t.Error("a chunked upload passed the limit")
	}
	r.expect(client, "GET", "https://api.test/v1", nil, 200, "/v1")
	if server.Saw("admin") || server.Saw("bbbbbbbb") || server.Saw(strings.Repeat("c", 4000)) {
		t.Error("a refused request arrived")
	}
	if log := fmt.Sprint(r.grant.Usage().Denials); !strings.Contains(log, "GET https://api.test/v1/../admin") || strings.Contains(log, "hidden") {
		t.Errorf("the log lacks the path, or holds the query: %s", log)
	}
}

func TestOnlyAWebSocketToAnUnlimitedHostMayLeaveHTTP(t *testing.T) {
	r := newRig(t)
	handler := func(w http.ResponseWriter, request *http.Request) {
		if protocol := request.Header.Get("Upgrade"); protocol != "" {
			conn, in, _ := http.NewResponseController(w).Hijack()
			defer conn.Close()
			fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n", protocol)
			_, _ = io.Copy(conn, in.Reader)
		}
	}
	_, free := r.serve("free.test", handler)
	_, limited := r.serve("limited.test", handler)
	limited.Methods = []string{"GET"}
	r.allow(free, limited)
	upgrade := func(host, protocol string, want int) io.ReadWriter {
		conn := r.tunnel(host + ":80")
		response := r.send(conn, "GET / HTTP/1.1\r\nHost: "+host+"\r\nConnection: Upgrade\r\nUpgrade: "+protocol+"\r\n\r\n")
		if response.Body.Close(); response.StatusCode != want {
			t.Errorf("%s to %s: %d", protocol, host, response.StatusCode)
		}
		return conn
	}
	upgrade("free.test", "h2c", 200)
	upgrade("limited.test", "websocket", 403)
	socket, reply := upgrade("free.test", "websocket", 101), make([]byte, 4)
	_, _ = io.WriteString(socket, "ping")
	if _, err := io.ReadFull(socket, reply); err != nil || string(reply) != "ping" {
		t.Errorf("%q, %v", reply, err)
	}
}

func TestAResponseThatIsCutShortDoesNotLookWhole(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("allowed.test", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "the start")
		_ = http.NewResponseController(w).Flush()
		panic(http.ErrAbortHandler)
	})
	r.allow(rule)
	r.expect(r.client(), "GET", "http://allowed.test/", nil, 0, "EOF")
}

func TestAClientThatHalfClosesGetsItsAnswer(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("allowed.test", nil)
	r.allow(rule)
	conn := r.tunnel("allowed.test:80")
	_, _ = io.WriteString(conn, "GET / HTTP/1.0\r\n\r\n")
	r.must(conn.CloseWrite())
	if answer, err := io.ReadAll(conn); !strings.HasSuffix(string(answer), "\r\n\r\nok") {
		t.Errorf("%q, %v", answer, err)
	}
}

func endless(w http.ResponseWriter, request *http.Request) {
	_ = http.NewResponseController(w).Flush()
	<-request.Context().Done()
}

func TestTighteningAndRevokingCutOpenConnections(t *testing.T) {
	r := newRig(t)
	kept, keep := r.serve("kept.test", endless)
	dropped, drop := r.serve("dropped.test", endless)
	limited, limit := r.serve("limited.test", endless)
	r.allow(keep, drop, limit)
	for _, url := range []string{"https://kept.test", "https://dropped.test", "http://dropped.test", "https://limited.test"} {
		response, err := r.client().Get(url)
		r.must(err)
		defer response.Body.Close()
	}
	closed := func(server *outside.Server) func() bool {
		return func() bool { _, open := server.Connections(); return open == 0 }
	}
	before := r.grant.Terms().Version
	r.must(r.grant.Tighten([]policy.Rule{{Host: "kept.test"}, {Host: "limited.test", Methods: []string{"GET"}}}))
	r.eventually("the dropped host's connections end", closed(dropped))
	r.eventually("the newly limited host's connection ends", closed(limited))
	if closed(kept)() || r.grant.Terms().Version == before {
		t.Error("an untouched host's connection was cut, or the version stayed")
	}
	r.must(r.grant.Install(t.Context()))
	r.expect(r.client(), "POST", "https://limited.test/", nil, 403, "method_not_allowed")
	r.expect(r.client(), "GET", "http://dropped.test/", nil, 403, "host_not_allowed")
	if err := r.grant.Tighten([]policy.Rule{{Host: "dropped.test"}}); !errors.Is(err, policy.ErrWider) {
		t.Errorf("loosening: %v", err)
	}

	// A guest that does not run cannot help, or hinder.
	r.must(r.Machine.Park(t.Context()))
	r.grant.Revoke()
	r.eventually("the last connection ends", closed(kept))
	r.must(r.Machine.Wake(t.Context()))
	r.expect(r.client(), "GET", "http://kept.test/", nil, 403, "no_lease")
	r.eventually("no connection is left", func() bool { return r.grant.Usage().Connections == 0 })
	if err := r.grant.Tighten(nil); !errors.Is(err, broker.ErrRevoked) {
		t.Errorf("tightening after the end: %v", err)
	}
}

func TestACorporateProxyCarriesWhatIsAllowedAndNotPinned(t *testing.T) {
	r := newRig(t)
	origin, pinned := r.serve("pinned.test", nil)
	proxy, _ := r.serve("", func(w http.ResponseWriter, request *http.Request) {
		switch {
		case request.Header.Get("Proxy-Authorization") != "Basic dXNlcjpwYXNz" || strings.HasPrefix(request.Host, "blocked."):
			w.WriteHeader(http.StatusProxyAuthRequired)
		case request.Method != http.MethodConnect:
			fmt.Fprint(w, "proxied ", request.RequestURI)
		default:
			server, _ := net.Dial("tcp", origin.Addr.String())
			client, _, _ := http.NewResponseController(w).Hijack()
			defer client.Close()
			fmt.Fprint(client, "HTTP/1.1 200 OK\r\n\r\n")
			go func() { _, _ = io.Copy(server, client); server.Close() }()
			_, _ = io.Copy(client, server)
		}
	})
	r.configure(func(c *broker.Config) {
		c.Proxy, c.NoProxy = "http://user:pass@"+proxy.Addr.String(), "direct.far.test"
	})
	r.world.Name("inside.far.test", loopback)
	r.allow(pinned, policy.Rule{Host: "*.far.test"}, policy.Rule{Host: "opened.far.test", Methods: []string{"GET"}})
	client := r.client()
	r.expect(client, "GET", "https://passed.far.test/", nil, 200, "ok")
	r.expect(client, "GET", "https://opened.far.test/", nil, 200, "ok")
	r.expect(client, "GET", "http://plain.far.test/x", nil, 200, "proxied http://plain.far.test/x")
	r.expect(client, "GET", "http://inside.far.test/", nil, 403, "loopback")
	r.expect(client, "GET", "http://direct.far.test/", nil, 502, "cannot resolve")
	r.expect(client, "GET", "https://pinned.test/", nil, 200, "ok")
	r.expect(client, "GET", "https://blocked.far.test/", nil, 0, "")
	r.denied(broker.ReasonUnreachable, "proxy answered 407")
	if !proxy.Saw("CONNECT passed.far.test:443") || proxy.Saw("pinned.test") || proxy.Saw("inside.") || origin.Saw("dXNlcjpwYXNz") {
		t.Error("the proxy, or its password, was used where it should not be")
	}
}

func TestSetupReachesItsHostsAndLeavesNothingOfTheBrokersInTheImage(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("mirror.test", nil)
	rule.Methods = []string{"GET"}
	p, err := policy.New([]policy.Rule{rule})
	r.must(err)
	config := templatetest.Config(t)
	config.CacheDir, config.SetupNetwork = t.TempDir(), r.broker.Setup(p)
	config.Setup = []string{`wget -qO /fetched http://mirror.test/ && ! wget -q http://other.test/ && grep -q BEGIN "$SSL_CERT_FILE" && ! env | grep WARMPOOL_`}
	built := templatetest.Start(t, templatetest.Build(t, config))
	if got := templatetest.Shell(t, built, `cat /fetched; find / -xdev -name '*ca-bundle*'; ls /dev/shm; echo "$SSL_CERT_FILE"`); got != "ok" {
		t.Errorf("got %q", got)
	}
}

func TestAConnectionToABareAddressIsDeniedOnTheRecord(t *testing.T) {
	r := newRig(t)
	r.allow()
	// Both addresses are those of a listener in a network that the script makes inside the guest.
	got := r.shell(`mkdir /www; printf mine >/www/index.html; unshare -n sh -ec '
		ip link set lo up; ip addr add 192.0.2.1/32 dev lo; ip addr add 2001:db8::1/128 dev lo
		httpd -p 81 -h /www; httpd -p 82 -h /www; wget -qO- http://192.0.2.1:81/'
		wget -qO- http://192.0.2.1:82/ 2>/dev/null || wget -qO- "http://[2001:db8::1]:82/" 2>/dev/null || printf " failed"`)
	if got != "mine failed" {
		t.Errorf("got %q", got)
	}
	r.denied(broker.ReasonAddress, "192.0.2.1:82")
	r.denied(broker.ReasonAddress, "[2001:db8::1]:82")
	if denials := r.grant.Usage().Denials; len(denials) != 2 {
		t.Errorf("a connection within the lease's own network was denied: %+v", denials)
	}
}

func TestAServerThatAnswersEarlyStillGetsTheWholeRequest(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("early.test", func(w http.ResponseWriter, request *http.Request) {
		control := http.NewResponseController(w)
		_, _ = control.EnableFullDuplex(), control.Flush()
		echo(w, request)
	})
	r.allow(rule)
	conn := r.tunnel("early.test:80")
	defer time.AfterFunc(time.Minute, func() { _ = conn.Close() }).Stop()
	response := r.send(conn, "POST / HTTP/1.1\r\nHost: early.test\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
	defer response.Body.Close()
	_, _ = io.WriteString(conn, "4\r\nlast\r\n0\r\n\r\n")
	if got, err := io.ReadAll(response.Body); string(got) != "firstlast" || err != nil {
		t.Errorf("the server heard %q, %v", got, err)
	}
}

func TestAnUploadArrivesWholeAfterItsServerHasFinishedSending(t *testing.T) {
	const size = 500_000
	r := newRig(t)
	// Small buffers leave most of the upload waiting in the broker when the guest is done with it.
	small := func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) {
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_SNDBUF, 32<<10)
			_ = syscall.SetsockoptInt(int(fd), syscall.SOL_SOCKET, syscall.SO_RCVBUF, 32<<10)
		})
	}
	r.configure(func(c *broker.Config) { c.Dialer = &net.Dialer{Control: small} })
	listener, err := (&net.ListenConfig{Control: small}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	r.must(err)
	defer listener.Close()
	r.allow(policy.Rule{Host: "quiet.test", Address: listener.Addr().String()})
	accepted := make(chan net.Conn, 1)
	go func() {
		if conn, err := listener.Accept(); err == nil {
			_, _ = io.WriteString(conn, record)
			_ = conn.(*net.TCPConn).CloseWrite()
			accepted <- conn
		}
	}()
	hello := clientHello("quiet.test")
	r.must(r.Guest.Files("0").WriteFile(t.Context(), "/hello", 0o644, strings.NewReader(hello)))
	r.shell(fmt.Sprintf(`nc quiet.test 443 -e sh -c 'cat /hello; cat >/dev/null; dd if=/dev/zero bs=%d count=1 status=none'`, size))
	r.eventually("the agent has closed its socket", func() bool {
		return strings.Contains(r.shell("cat /proc/net/sockstat"), "sockets: used 2\n")
	})
	conn := <-accepted
	defer conn.Close()
	if n, err := io.Copy(io.Discard, conn); n != int64(len(hello)+size) || err != nil {
		t.Errorf("%d of %d bytes arrived: %v", n, len(hello)+size, err)
	}
}

package broker_test

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

var busybox func() (*template.Template, error)

func TestMain(m *testing.M) {
	runDir, err := os.MkdirTemp("", "warmpool-broker-")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(runDir)
	busybox = sync.OnceValues(func() (*template.Template, error) {
		config, err := templatetest.Defaults(runDir)
		if err != nil {
			return nil, err
		}
		return template.Build(context.Background(), config)
	})
	m.Run()
}

var loopback = netip.MustParseAddr("127.0.0.1")

// rig is a real guest and a broker whose only network is the test's own servers.
type rig struct {
	testing.TB
	*template.Instance
	world  *outside.World
	broker *broker.Broker
	grant  *broker.Grant
}

func newRig(tb testing.TB) *rig {
	tb.Helper()
	if t, ok := tb.(*testing.T); ok {
		t.Parallel()
	}
	r := &rig{TB: tb}
	from, err := busybox()
	r.must(err)
	r.Instance = templatetest.Start(tb, from)
	r.world, err = outside.New(tb.TempDir())
	r.must(err)
	tb.Cleanup(func() { _ = r.world.Close() })
	r.configure(func(*broker.Config) {})
	return r
}

func (r *rig) configure(change func(*broker.Config)) {
	config := r.world.BrokerConfig()
	change(&config)
	var err error
	r.broker, err = broker.New(config)
	r.must(err)
}

func (r *rig) must(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

// serve starts a server, and returns it with a rule that pins host to it.
func (r *rig) serve(host string, handler http.HandlerFunc) (*outside.Server, policy.Rule) {
	var h http.Handler
	if handler != nil {
		h = handler
	}
	server, err := r.world.Serve(loopback, h)
	r.must(err)
	return server, policy.Rule{Host: host, Address: server.Addr.String()}
}

func (r *rig) lease(lease broker.Lease, rules ...policy.Rule) {
	r.Helper()
	var err error
	lease.ID = "lease-1"
	lease.Policy, err = policy.New(rules)
	r.must(err)
	r.grant, err = r.broker.Open(r.Guest, lease)
	r.must(err)
	r.must(r.Begin(r.Context(), r.grant.Env()))
	r.must(r.grant.Install(r.Context()))
}

func (r *rig) allow(rules ...policy.Rule) { r.Helper(); r.lease(broker.Lease{}, rules...) }

func (r *rig) shell(script string) string {
	r.Helper()
	return templatetest.Shell(r, r.Instance, script)
}

// trusted is the world's root, and whatever the broker put in the guest.
func (r *rig) trusted() *x509.CertPool {
	roots := r.world.Roots.Clone()
	download, err := r.Guest.Files("0").Read(r.Context(), "/etc/warmpool/ca-bundle.pem", false)
	r.must(err)
	defer download.Close()
	if _, err := download.Next(); err == nil {
		bundle, err := io.ReadAll(download)
		r.must(err)
		roots.AppendCertsFromPEM(bundle)
	}
	return roots
}

// client makes its connections from inside the cell, through the gateway.
func (r *rig) client() *http.Client {
	return &http.Client{Transport: &http.Transport{
		Proxy:           http.ProxyURL(&url.URL{Scheme: "http", Host: wire.GatewayAddr}),
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return outside.Gateway(r.Context(), r.Guest) },
		TLSClientConfig: &tls.Config{RootCAs: r.trusted()}, DisableCompression: true,
	}}
}

// do returns a status and body, or zero and the error. Headers are names and values in turn.
func (r *rig) do(client *http.Client, method, url string, body io.Reader, headers ...string) (int, string) {
	r.Helper()
	request, err := http.NewRequestWithContext(r.Context(), method, url, body)
	r.must(err)
	for pair := range slices.Chunk(headers, 2) {
		request.Header.Set(pair[0], pair[1])
	}
	response, err := client.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(text)
}

func (r *rig) expect(client *http.Client, method, url string, body io.Reader, status int, want string, headers ...string) {
	r.Helper()
	if got, text := r.do(client, method, url, body, headers...); got != status || !strings.Contains(text, want) {
		r.Errorf("%s %s: %d %.300q, want %d %q", method, url, got, text, status, want)
	}
}

func (r *rig) tunnel(target string) outside.Conn {
	r.Helper()
	conn, err := outside.Tunnel(r.Context(), r.Guest, target)
	r.must(err)
	return conn
}

// send writes raw bytes, and reads one response.
func (r *rig) send(conn io.ReadWriter, request string) *http.Response {
	r.Helper()
	_, _ = io.WriteString(conn, request)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	r.must(err)
	return response
}

func (r *rig) eventually(what string, condition func() bool) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			r.Fatalf("never true: %s; denials: %+v", what, r.grant.Usage().Denials)
		}
	}
}

// denied waits for the lease's log to hold such a denial.
func (r *rig) denied(reason broker.Reason, text string) {
	r.Helper()
	r.eventually("a denial "+string(reason)+" with "+text, func() bool {
		return slices.ContainsFunc(r.grant.Usage().Denials, func(d broker.Denial) bool {
			return d.Reason == reason && strings.Contains(d.Target+" "+d.Detail, text)
		})
	})
}

func (r *rig) untouched(server *outside.Server) {
	r.Helper()
	if accepted, _ := server.Connections(); accepted != 0 {
		r.Errorf("the server got %d connections", accepted)
	}
}

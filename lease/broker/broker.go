// Package broker is a guest's only way out. A guest has no network interface:
// its agent relays DNS queries and connections over the channel, and the
// broker answers, forwards or denies each. Between leases, and whatever a
// policy does not allow, is denied and recorded.
//
// A Grant is one lease's authority: its policy, its secrets and its token.
// Revoking it takes effect on the host, at once, with no help from the guest.
// Everything that a guest sends is bounded in size, rate and time, and all
// that it makes the broker hold is counted against its tenant.
package broker

import (
	"cmp"
	"context"
	"crypto/x509"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"weak"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/warmpool/warmpool/lease/broker/identity"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/broker/trust"
	"github.com/warmpool/warmpool/pool/guest"
)

// PathPrefix is where the service mounts Handler.
const PathPrefix = "/oidc/"

// IssuerKeyFile signs identity tokens. It is in the state folder.
const IssuerKeyFile = "oidc.key"

// Resolver looks names up for the host. *net.Resolver is one.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// Dialer makes the host's TCP connections. *net.Dialer is one.
type Dialer interface {
	DialContext(ctx context.Context, network, address string) (net.Conn, error)
}

// Config is the operator's settings. Only StateDir is needed.
type Config struct {
	// StateDir keeps the keys, which are made at first use.
	StateDir string
	// Issuer is the URL at which verifiers reach Handler.
	Issuer string
	// Proxy is a corporate proxy's URL, and NoProxy the hosts that go around it.
	// They replace HTTP_PROXY and HTTPS_PROXY, and NO_PROXY.
	Proxy, NoProxy string
	// UpstreamRoots are PEM files that the broker trusts beside the host's roots.
	UpstreamRoots []string
	// Descriptors is how many the service may open. It is the process's limit unless set.
	Descriptors int
	// Resolver and Dialer are the host's own unless set.
	Resolver   Resolver
	Dialer     Dialer
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Broker serves every guest of one host. It is safe for concurrent use.
type Broker struct {
	logger   *slog.Logger
	resolver Resolver
	dialer   Dialer
	proxyFor func(*url.URL) (*url.URL, error)
	// roots is nil for the host's own.
	roots   *x509.CertPool
	issuer  *identity.Issuer
	mint    *trust.Mint
	control *Grant
	denials *prometheus.CounterVec
	bytes   *prometheus.CounterVec
	// shares has a *tenantShare for each tenant, with a part of descriptors.
	shares      sync.Map
	descriptors int

	// mu is never held while a grant's is taken.
	mu     sync.Mutex
	guests map[*guest.Conn]*Grant
	// grants has the revoked ones too while anyone holds them, so that the proofs try the real thing.
	grants  map[string]weak.Pointer[Grant]
	watches map[watchKey]*watch
}

// New checks config and returns a broker. It holds nothing that needs closing.
func New(config Config) (*Broker, error) {
	metrics := promauto.With(config.Registerer)
	b := &Broker{
		logger:   cmp.Or(config.Logger, slog.New(slog.DiscardHandler)),
		resolver: cmp.Or[Resolver](config.Resolver, net.DefaultResolver), dialer: cmp.Or[Dialer](config.Dialer, &net.Dialer{}),
		mint:   trust.NewMint(filepath.Join(config.StateDir, "egress-ca.key")),
		guests: map[*guest.Conn]*Grant{}, grants: map[string]weak.Pointer[Grant]{}, watches: map[watchKey]*watch{},
		denials: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "warmpool_egress_denials_total", Help: "Queries, connections and requests of leases that the broker refused.",
		}, []string{"template", "reason"}),
		bytes: metrics.NewCounterVec(prometheus.CounterOpts{
			Name: "warmpool_egress_bytes_total", Help: "Bytes that leases sent to and received from the broker, on connections that have ended.",
		}, []string{"template", "direction"}),
	}
	var files syscall.Rlimit
	if err := syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files); err != nil {
		return nil, fmt.Errorf("read the limit on descriptors: %w", err)
	}
	b.descriptors = cmp.Or(config.Descriptors, int(min(files.Cur, math.MaxInt32)))
	issuer, err := issuerURL(config.Issuer)
	if err != nil {
		return nil, err
	}
	b.issuer = identity.New(issuer, filepath.Join(config.StateDir, IssuerKeyFile), func(id string) bool {
		g := b.find(id)
		return g != nil && g.inForce()
	})
	if b.proxyFor, err = proxyFunc(config.Proxy, config.NoProxy); err != nil {
		return nil, err
	}
	if b.roots, err = loadRoots(config.UpstreamRoots); err != nil {
		return nil, err
	}
	b.control = b.newGrant(nil, Lease{})
	b.register(b.control)
	return b, nil
}

func issuerURL(typed string) (string, error) {
	if typed == "" {
		typed = "http://127.0.0.1:7420" + PathPrefix
	}
	u, err := url.Parse(typed)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || u.RawQuery+u.Fragment != "" || u.User != nil {
		return "", fmt.Errorf("issuer %q is not a URL like https://pool.example.com/oidc", typed)
	}
	if u.Path == "" || u.Path == "/" {
		u.Path = PathPrefix
	}
	return strings.TrimSuffix(u.String(), "/"), nil
}

func loadRoots(paths []string) (*x509.CertPool, error) {
	if len(paths) == 0 {
		return nil, nil //nolint:nilnil // To crypto/tls, nil means the host's.
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		return nil, err
	}
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, fmt.Errorf("upstream roots: %w", err)
		}
		if !roots.AppendCertsFromPEM([]byte(strings.TrimPrefix(string(text), "\ufeff"))) {
			return nil, fmt.Errorf("upstream roots: %s holds no certificate in PEM", path)
		}
	}
	return roots, nil
}

// Handler serves OIDC discovery, keys and introspection below PathPrefix. It needs no key.
func (b *Broker) Handler() http.Handler {
	return http.StripPrefix(strings.TrimSuffix(PathPrefix, "/"), b.issuer.Handler())
}

// Attach has the broker deny and record a guest's connections, unless it already serves them.
func (b *Broker) Attach(conn *guest.Conn) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.guests[conn] == nil {
		idle := b.newGrant(conn, Lease{})
		idle.revoked = true
		b.serve(conn, idle)
	}
}

// serve makes g the grant that conn's traffic meets. The caller holds mu.
func (b *Broker) serve(conn *guest.Conn, g *Grant) (previous *Grant) {
	if previous = b.guests[conn]; previous == nil {
		go b.forget(conn)
	}
	b.guests[conn] = g
	conn.OnEgress(g.handle)
	return previous
}

// forget ends with the guest's connection, and takes its last grant with it.
func (b *Broker) forget(conn *guest.Conn) {
	<-conn.Done()
	b.mu.Lock()
	last := b.guests[conn]
	delete(b.guests, conn)
	b.mu.Unlock()
	last.Revoke()
}

func (b *Broker) register(g *Grant) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.grants[g.id] = weak.Make(g)
	runtime.AddCleanup(g, func(id string) {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.grants, id)
	}, g.id)
}

func (b *Broker) find(id string) *Grant {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.grants[id].Value()
}

// Setup returns a template.Config.SetupNetwork that allows what p does. It gives no token and no secret.
func (b *Broker) Setup(p policy.Policy) func(context.Context, *guest.Conn) ([]string, func(), error) {
	return func(ctx context.Context, conn *guest.Conn) ([]string, func(), error) {
		g := b.newGrant(conn, Lease{Policy: p})
		g.token, g.store = "", trust.ForSetup
		b.start(g)
		if err := g.Install(ctx); err != nil {
			g.Revoke()
			return nil, nil, err
		}
		return g.Env(), g.Revoke, nil
	}
}

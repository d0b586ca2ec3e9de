package broker

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/broker/trust"
	"github.com/warmpool/warmpool/pool/guest"
)

// A lease that dials or is logged faster than this waits, or goes unlogged.
const (
	dialsPerSecond = 200
	logsPerSecond  = 1
	logBurst       = 20
)

// ErrRevoked is returned for a change to a grant that has ended.
var ErrRevoked = errors.New("the lease's egress and credentials have been revoked")

// Lease is what a grant is made from. All of it is the host's or the caller's word.
type Lease struct {
	ID, Tenant, Subject, Template, RunID string
	Policy                               policy.Policy
	// Secrets come from MergeSecrets.
	Secrets []Secret
	// Audiences are those that the guest may ask OIDC tokens for; the first is the default.
	Audiences []string
	// Until, if set, is when the grant will be revoked at the latest. No OIDC token outlasts it.
	Until time.Time
	// Env is the template's and the lease's variables, where some may name roots that must stay trusted.
	Env []string
	// Changed, if set, is called when the guest has changed the grant's State, and before it can act on that.
	Changed func()
}

// Grant is one lease's authority. It is safe for concurrent use.
type Grant struct {
	broker         *Broker
	conn           *guest.Conn
	lease          Lease
	id, token      string
	store          trust.Store
	dials, logs    *rate.Limiter
	sent, received atomic.Int64

	share                 *tenantShare
	memory, bulk, sockets allowance

	// installing orders Install, and issuing the signing of tokens. Each is taken before mu.
	installing, issuing sync.Mutex

	mu      sync.Mutex
	revoked bool
	policy  policy.Policy
	// secrets is replaced, never changed.
	secrets     []*heldSecret
	authorities []*trust.Authority
	flows       map[*flow]struct{}
	names       []*name
	uploaded    map[string]int64
	// reserved is ahead of uploaded, and is what a restart counts as used.
	reserved map[string]int64
	issued   map[string]issuedToken
	denials  denialLog
}

// name is a host that the lease has used, and where the guest finds it.
type name struct {
	host string
	addr netip.Addr
	// wild is set if the guest chose the name, under a wildcard.
	wild bool
	// listening is set once the agent relays the host's ports.
	listening atomic.Bool
	// announced is done before the guest first hears addr.
	announced sync.Once
}

func (b *Broker) newGrant(conn *guest.Conn, lease Lease) *Grant {
	id, share := rand.Text(), b.shareOf(lease.Tenant)
	return &Grant{
		share: share, memory: allowance{own: account.LeaseEgressMemory, shared: share.memory},
		bulk: allowance{shared: share.bulk}, sockets: allowance{own: account.LeaseEgressSockets, shared: share.sockets},
		broker: b, conn: conn, lease: lease, policy: lease.Policy, store: trust.ForLease,
		id: id, token: tokenPrefix + id + "_" + rand.Text(),
		dials: rate.NewLimiter(dialsPerSecond, 2*dialsPerSecond), logs: rate.NewLimiter(logsPerSecond, logBurst),
		flows: map[*flow]struct{}{}, uploaded: map[string]int64{}, reserved: map[string]int64{}, issued: map[string]issuedToken{},
	}
}

// Open gives a guest a lease's authority. It makes no call to the guest and uses no key.
func (b *Broker) Open(conn *guest.Conn, lease Lease) (*Grant, error) {
	g := b.newGrant(conn, lease)
	secrets, err := cleanSecrets(lease.Secrets)
	if err != nil {
		return nil, err
	}
	for _, secret := range secrets {
		// A narrowed policy may leave a template's secret without its host.
		if lease.Policy.For(secret.Host) != nil {
			g.secrets = append(g.secrets, newHeldSecret(secret))
		}
	}
	g.lease.Secrets = nil
	b.start(g)
	return g, nil
}

func (b *Broker) start(g *Grant) {
	b.register(g)
	b.mu.Lock()
	previous := b.serve(g.conn, g)
	b.mu.Unlock()
	if previous != nil {
		previous.Revoke()
	}
}

// Env returns the variables that the lease's commands need. They go after the lease's own.
func (g *Grant) Env() []string {
	var env []string
	if g.token != "" {
		env = []string{"WARMPOOL_IDENTITY_URL=" + identityURL, "WARMPOOL_IDENTITY_TOKEN=" + g.token}
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if len(g.openedLocked()) > 0 {
		env = append(env, g.store.Env()...)
	}
	return env
}

func (g *Grant) openedLocked() []string {
	opened := slices.Clone(g.policy.Opened())
	for _, secret := range g.secrets {
		opened = append(opened, secret.Host)
	}
	slices.Sort(opened)
	return slices.Compact(opened)
}

// Install has the guest trust the broker for the hosts whose TLS it opens.
// Call it before the first command, and after Tighten. Where there are no
// such hosts, or no new ones, it makes no call to the guest.
func (g *Grant) Install(ctx context.Context) error {
	g.installing.Lock()
	defer g.installing.Unlock()
	g.mu.Lock()
	hosts := slices.DeleteFunc(g.openedLocked(), func(host string) bool { return g.authorityLocked(host) != nil })
	authorities, env := g.authorities, g.lease.Env
	g.mu.Unlock()
	if len(hosts) == 0 {
		return nil
	}
	authority, err := g.broker.mint.Authority(hosts)
	if err == nil {
		authorities = append(slices.Clone(authorities), authority)
		memory := hold{of: &g.memory}
		defer memory.end()
		err = g.store.Install(ctx, g.conn.Files("0"), env, authorities, func(bytes int) error {
			if !memory.take(bytes) {
				return errMemory
			}
			return nil
		})
	}
	if err != nil {
		return fmt.Errorf("install the broker's certificate: %w", err)
	}
	g.mu.Lock()
	g.authorities = authorities
	g.mu.Unlock()
	g.changed()
	return nil
}

// authorityLocked prefers the oldest, which running programs have loaded.
func (g *Grant) authorityLocked(host string) *trust.Authority {
	for _, authority := range g.authorities {
		if authority.Covers(host) {
			return authority
		}
	}
	return nil
}

// Terms are a grant as a contract states it.
type Terms struct {
	Version string
	Rules   []policy.Rule
	// Opened lists the hosts whose TLS the broker opens. All others pass through unread.
	Opened  []string
	Secrets []Reference
}

// Terms returns what is in force, without the value of any secret.
func (g *Grant) Terms() Terms {
	g.mu.Lock()
	defer g.mu.Unlock()
	terms := Terms{Version: g.policy.Version(), Rules: g.policy.Rules(), Opened: g.openedLocked()}
	for _, secret := range g.secrets {
		terms.Secrets = append(terms.Secrets, secret.reference())
	}
	return terms
}

// Tighten narrows the policy, and before it returns cuts every connection
// whose rules changed. If that opens more hosts' TLS, Env changes and Install is due.
func (g *Grant) Tighten(rules []policy.Rule) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.revoked {
		return ErrRevoked
	}
	narrower, err := g.policy.Narrow(rules)
	if err != nil {
		return err
	}
	for f := range g.flows {
		if f.host == "" || !narrower.For(f.host).OnPort(f.port).Equal(g.policy.For(f.host).OnPort(f.port)) {
			f.cut()
		}
	}
	g.policy = narrower
	g.secrets = slices.DeleteFunc(slices.Clone(g.secrets), func(s *heldSecret) bool { return narrower.For(s.Host) == nil })
	return nil
}

// Revoke ends the grant. When it returns the token and the secrets are
// refused, every connection is closed, and no other can be made. It waits for
// nothing in the guest, and may be repeated.
func (g *Grant) Revoke() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.revoked = true
	for f := range g.flows {
		f.cut()
	}
	for _, secret := range g.secrets {
		secret.forget()
	}
	g.lease.Env = nil
}

func (g *Grant) inForce() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return !g.revoked
}

// Usage is what a lease did with its grant.
type Usage struct {
	// Denials are the first and the latest distinct refusals; Denied counts them all.
	Denials []Denial
	Denied  int
	// Connections are open now.
	Connections int
	// Sent and Received are bytes as the guest sees them.
	Sent, Received int64
}

// Usage may be read during the lease and after it.
func (g *Grant) Usage() Usage {
	g.mu.Lock()
	defer g.mu.Unlock()
	return Usage{
		Denials: slices.Clone(g.denials.kept), Denied: g.denials.count, Connections: len(g.flows),
		Sent: g.sent.Load(), Received: g.received.Load(),
	}
}

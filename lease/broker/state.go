package broker

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/broker/trust"
	"github.com/warmpool/warmpool/pool/guest"
)

// reserveParts is into how many steps an upload allowance is cut. A restart may cost a lease one, and never gives it any.
const reserveParts = 32

// State is all that another broker needs to take a grant over. It holds the
// lease's token and its caller's secrets, so it is stored only encrypted.
type State struct {
	ID          string           `json:"id"`
	Token       string           `json:"token"`
	Revoked     bool             `json:"revoked,omitempty"`
	Rules       []policy.Rule    `json:"rules,omitempty"`
	Secrets     []secretState    `json:"secrets,omitempty"`
	Audiences   []string         `json:"audiences,omitempty"`
	Until       time.Time        `json:"until"`
	Env         []string         `json:"env,omitempty"`
	Authorities [][]string       `json:"authorities,omitempty"`
	Names       []nameState      `json:"names,omitempty"`
	Uploaded    map[string]int64 `json:"uploaded,omitempty"`
	Denials     []Denial         `json:"denials,omitempty"`
	Denied      int              `json:"denied,omitempty"`
	Sent        int64            `json:"sent,omitempty"`
	Received    int64            `json:"received,omitempty"`
}

type secretState struct {
	Secret Secret `json:"secret"`
	// Values are the caller's. The operator's are fetched anew.
	Values []string `json:"values,omitempty"`
}

type nameState struct {
	Host string     `json:"host"`
	Addr netip.Addr `json:"addr"`
	Wild bool       `json:"wild,omitempty"`
}

// State describes the grant as it is now.
func (g *Grant) State() State {
	g.mu.Lock()
	defer g.mu.Unlock()
	state := State{
		ID: g.id, Token: g.token, Revoked: g.revoked, Rules: g.policy.Rules(), Audiences: g.lease.Audiences, Until: g.lease.Until,
		Env: trust.Named(g.lease.Env), Uploaded: maps.Clone(g.reserved),
		Denials: slices.Clone(g.denials.kept), Denied: g.denials.count, Sent: g.sent.Load(), Received: g.received.Load(),
	}
	for _, held := range g.secrets {
		secret := secretState{Secret: held.Secret}
		if held.reference().Source == "caller" {
			secret.Values = held.kept()
		}
		state.Secrets = append(state.Secrets, secret)
	}
	for _, authority := range g.authorities {
		state.Authorities = append(state.Authorities, authority.Hosts())
	}
	for _, n := range g.names {
		state.Names = append(state.Names, nameState{n.host, n.addr, n.wild})
	}
	return state
}

// Resume is Open for a grant that an earlier broker gave. Of lease it takes the
// names and Changed. One that was revoked stays so, and needs no conn.
func (b *Broker) Resume(conn *guest.Conn, lease Lease, state State) *Grant {
	lease.Policy, lease.Audiences, lease.Until, lease.Env = policy.Restore(state.Rules), state.Audiences, state.Until, state.Env
	g := b.newGrant(conn, lease)
	g.id, g.token, g.revoked, g.denials = state.ID, state.Token, state.Revoked, denialLog{kept: state.Denials, count: state.Denied}
	g.sent.Store(state.Sent)
	g.received.Store(state.Received)
	maps.Copy(g.uploaded, state.Uploaded)
	maps.Copy(g.reserved, state.Uploaded)
	for _, secret := range state.Secrets {
		held := newHeldSecret(secret.Secret)
		held.values, g.secrets = secret.Values, append(g.secrets, held)
	}
	for _, hosts := range state.Authorities {
		// Install makes up for one that is missing, or says why it cannot.
		if authority, err := b.mint.Authority(hosts); err == nil {
			g.authorities = append(g.authorities, authority)
		}
	}
	for _, n := range state.Names {
		g.names = append(g.names, &name{host: n.Host, addr: n.Addr, wild: n.Wild})
	}
	if conn != nil {
		b.start(g)
	} else {
		b.register(g)
	}
	if state.Revoked {
		g.Revoke()
	}
	return g
}

// changed is called without mu.
func (g *Grant) changed() {
	if g.lease.Changed != nil {
		g.lease.Changed()
	}
}

// changedByGuest waits for the tenant's turn, since each change is a write to the records.
func (g *Grant) changedByGuest() {
	if g.lease.Changed != nil {
		time.Sleep(g.share.saves.Reserve().Delay())
		g.changed()
	}
}

// charge takes bytes from a rule's allowance, unless they do not fit.
func (g *Grant) charge(rule policy.Rule, bytes int64) bool {
	g.mu.Lock()
	left := rule.MaxUpload - g.uploaded[rule.Meter] - bytes
	if left >= 0 {
		g.uploaded[rule.Meter] += bytes
	}
	overtaken := g.uploaded[rule.Meter] > g.reserved[rule.Meter]
	if overtaken {
		g.reserved[rule.Meter] = g.uploaded[rule.Meter] + min(left, rule.MaxUpload/reserveParts)
	}
	g.mu.Unlock()
	if overtaken {
		g.changedByGuest()
	}
	return left >= 0
}

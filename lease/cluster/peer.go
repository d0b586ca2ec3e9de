package cluster

import (
	"context"
	"encoding/json"
	"sync"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/pool"
)

// What a node says of itself. The API's other states are what the others make of its silence.
const (
	stateStarting, stateStopped = api.NodeStarting, api.NodeStopped
	// shunFor is how long a node that failed a call gets no new leases.
	shunFor = time.Second
)

// news is what a heartbeat carries.
type news struct {
	Name    string                `json:"name"`
	Address string                `json:"address"`
	State   string                `json:"state"`
	Offers  map[string]pool.Offer `json:"offers,omitempty"`
}

func (c *Cluster) news(state string) string {
	n := news{Name: c.config.Name, Address: c.config.Advertise, State: state}
	if c.service != nil {
		n.Offers = c.service.Offers()
	}
	text, _ := json.Marshal(n) //nolint:errchkjson // It holds strings and integers.
	return string(text)
}

func (c *Cluster) ownState() string {
	switch {
	case c.service == nil:
		return stateStarting
	case c.service.Draining():
		return api.NodeDraining
	default:
		return api.NodeServing
	}
}

// peer is another node at one address.
type peer struct {
	id, address string
	leases      api.LeaseServiceClient
	operator    api.OperatorServiceClient
	// life ends, and with it every call to the peer, when it is lost or has moved.
	life context.Context
	end  context.CancelFunc

	mu     sync.Mutex
	member store.Member
	// news.Offers is lowered by what this node has sent there since.
	news news
	// heard is when its last heartbeat was, by this node's clock, and late whether that was too long ago.
	heard time.Time
	late  bool
	// mute is whether it is late and its link failed when last tried.
	mute         bool
	shunnedUntil time.Time
	// answered is when its link last worked while it was late.
	answered time.Time
}

func (c *Cluster) newPeer(id, address string) *peer {
	p := &peer{
		id: id, address: address,
		leases: api.NewLeaseServiceClient(asCaller{c}, "https://"+address), operator: api.NewOperatorServiceClient(asCaller{c}, "https://"+address),
	}
	p.life, p.end = context.WithCancel(c.life)
	return p
}

// takeRoll is called by one goroutine at a time.
func (c *Cluster) takeRoll(roll store.Roll) {
	before, now := *c.peers.Load(), map[string]*peer{}
	for _, m := range roll.Members {
		var said news
		if m.ID == c.id || json.Unmarshal([]byte(m.News), &said) != nil {
			continue
		}
		p := before[m.ID]
		if p == nil || p.address != said.Address || p.life.Err() != nil && !m.Lost {
			p = c.newPeer(m.ID, said.Address)
		}
		if now[m.ID] = p; m.Lost {
			p.end()
		}
		p.mu.Lock()
		// An offer that this node has used up is not renewed by hearing the same heartbeat again.
		if m.Beat != p.member.Beat {
			p.news = said
		}
		p.member, p.heard, p.late = m, time.Now().Add(-m.Silent), m.Silent > lateBeats*c.pulse()
		p.mute = p.mute && p.late
		p.mu.Unlock()
	}
	c.peers.Store(&now)
	for id, p := range before {
		if now[id] != p {
			p.end()
		}
	}
}

func (p *peer) state() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stateLocked()
}

func (p *peer) stateLocked() string {
	switch {
	case p.member.Lost:
		return api.NodeLost
	case !p.late || p.news.State == stateStopped:
		return p.news.State
	case p.mute:
		return api.NodeSilent
	default:
		return api.NodeCutOff
	}
}

// listening reports whether a call is worth trying.
func (p *peer) listening() bool {
	state := p.state()
	return state == api.NodeServing || state == api.NodeDraining || state == api.NodeCutOff
}

// during returns a context that also ends with the peer.
func (p *peer) during(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	unwatch := context.AfterFunc(p.life, cancel)
	return ctx, func() {
		unwatch()
		cancel()
	}
}

// offer is false for a peer that should get no lease of the template.
func (p *peer) offer(template string) (pool.Offer, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	offer, serves := p.news.Offers[template]
	return offer, serves && p.stateLocked() == api.NodeServing && time.Now().After(p.shunnedUntil)
}

// take counts one acquire against the offer, so that a burst spreads before the
// next heartbeat. It does so only while the offer has weight.
func (p *peer) take(template string, weight func(pool.Offer) int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	offer, serves := p.news.Offers[template]
	if !serves || weight(offer) <= 0 {
		return false
	}
	p.news.Offers[template] = pool.Offer{Ready: max(offer.Ready-1, 0), Room: offer.Room - 1}
	return true
}

// has reports whether the peer has a template, even if it can take no lease now.
func (p *peer) has(template string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, has := p.news.Offers[template]
	return has && !p.member.Lost
}

func (p *peer) shun() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.shunnedUntil = time.Now().Add(shunFor)
}

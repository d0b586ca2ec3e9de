package cluster

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"time"

	"github.com/warmpool/warmpool/lease/store"
)

const (
	// A node is late, and gets no new leases, after this many missed heartbeats.
	lateBeats = 6
	// rememberLost is how long status lists a lost node.
	rememberLost = 24 * time.Hour
)

// pulse is the time between heartbeats, and so the age of what placement knows.
func (c *Cluster) pulse() time.Duration {
	return min(250*time.Millisecond, c.config.LostAfter/(2*lateBeats))
}

func (c *Cluster) beat(ctx context.Context) {
	c.beating.Lock()
	defer c.beating.Unlock()
	if c.life.Err() != nil {
		return
	}
	said := c.news(c.ownState())
	roll, err := c.records.Beat(ctx, said)
	if errors.Is(err, store.ErrLost) {
		c.noteTrouble(ctx, err)
		roll, err = c.rejoin(ctx, said)
	}
	if err == nil {
		c.takeRoll(roll)
		if c.tenants == nil {
			roll.Revision = unknownRevision
		} else if roll.Revision != c.revision {
			err = c.tenants.Refresh(ctx)
		}
	}
	if err != nil {
		c.noteTrouble(ctx, err)
		return
	}
	if c.revision = roll.Revision; c.trouble != nil {
		c.trouble, c.heardSince = nil, time.Now()
		c.log.InfoContext(ctx, "back in the pool")
	}
	// After a pause of this process, or of Redis, every node looks silent. Its own last heartbeat shows that.
	if roll.Gap > lateBeats*c.pulse() {
		c.heardSince = time.Now()
	}
}

func (c *Cluster) noteTrouble(ctx context.Context, err error) {
	if c.trouble == nil && ctx.Err() == nil {
		c.log.ErrorContext(ctx, "cut off from the pool: this node admits nothing, and its leases run until they expire", "error", err)
	}
	c.trouble, c.revision = err, unknownRevision
	c.unconfirmed.Store(true)
}

// unknownRevision has the tenants read again, and put back if Redis has lost them.
const unknownRevision = "unknown"

func (c *Cluster) rejoin(ctx context.Context, said string) (store.Roll, error) {
	for name, sealed := range c.sealedKeys {
		if _, err := c.records.Share(ctx, name, sealed); err != nil {
			return store.Roll{}, err
		}
	}
	return c.records.Join(ctx, said)
}

// catchUp sends what Redis missed, and learns which leases the pool ended meanwhile.
func (c *Cluster) catchUp(ctx context.Context) {
	if !c.records.InContact() {
		return
	}
	// Receipts go first, or Confirm would end their leases again.
	if c.unconfirmed.Swap(false) && (c.records.Resend() != nil || c.service.Confirm(ctx) != nil) {
		c.unconfirmed.Store(true)
	}
	if err := c.records.Flush(ctx); err != nil {
		c.log.DebugContext(ctx, "records not yet sent", "error", err)
	}
}

// watchPeers tries the link of each node that is late, and ends the leases of those that are lost.
func (c *Cluster) watchPeers(ctx context.Context) {
	c.beating.Lock()
	// Only a node that has itself been heard throughout can tell another's silence from Redis's.
	fitToJudge := c.trouble == nil && time.Since(c.heardSince) > c.config.LostAfter
	c.beating.Unlock()
	var watching sync.WaitGroup
	for _, p := range *c.peers.Load() {
		p.mu.Lock()
		member, late := p.member, p.late
		p.mu.Unlock()
		if late {
			watching.Go(func() {
				if err := c.judge(ctx, p, member, fitToJudge); err != nil && ctx.Err() == nil {
					c.log.WarnContext(ctx, "a lost node's leases have not all ended", "node", p.id, "error", err)
				}
			})
		}
	}
	watching.Wait()
}

// pong answers a ping.
type pong struct {
	Node string `json:"node"`
	// Freed is what the node cannot tell Redis itself.
	Freed map[string][]string `json:"freed"`
}

// ping reports whether a late peer answers, and frees the quota of the leases that it has ended meanwhile.
func (c *Cluster) ping(ctx context.Context, p *peer) bool {
	var answer pong
	if text, err := c.tell(ctx, p, pingPath, nil); err != nil || json.Unmarshal(text, &answer) != nil || answer.Node != p.id {
		return false
	}
	if err := c.records.Free(ctx, answer.Freed); err != nil {
		c.log.DebugContext(ctx, "quota not yet freed", "node", p.id, "error", err)
	}
	return true
}

func (c *Cluster) judge(ctx context.Context, p *peer, m store.Member, fit bool) error {
	if !m.Lost {
		// Silence counts up to the ping, since this node may itself stand still during it.
		asked := time.Now()
		answered := c.ping(ctx, p)
		p.mu.Lock()
		if p.mute = !answered; !p.mute {
			p.answered = time.Now()
		}
		silent := min(m.Silent, asked.Sub(p.answered))
		p.mu.Unlock()
		if silent < c.config.LostAfter || !fit {
			return nil
		}
	}
	switch {
	case !c.records.InContact():
		return nil
	case m.Settled && m.Silent > rememberLost:
		return c.records.Forget(ctx, m)
	case m.Settled:
		return nil
	}
	if condemned, err := c.records.Condemn(ctx, m, c.config.LostAfter); !condemned || err != nil {
		return err
	}
	c.log.ErrorContext(ctx, "node lost: its leases end", "node", p.id, "silent_for", m.Silent)
	if err := c.service.EndLeasesOf(ctx, m, time.Now().Add(-m.Silent)); err != nil {
		return err
	}
	return c.records.Settle(ctx, m)
}

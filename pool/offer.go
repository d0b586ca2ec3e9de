package pool

// Offer is what a template could do for one more acquire.
type Offer struct {
	// Ready counts the instances that it could take at once, beyond those that waiters will.
	Ready int `json:"ready"`
	// Room counts those, and all that it could have without another lease ending.
	Room int `json:"room"`
}

// Offer reads a few counts, and reports whether the template is served. Tenant and subject may be empty.
func (p *Pool[I]) Offer(template, tenant, subject string) (Offer, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	g, err := p.serving(template)
	if err != nil {
		return Offer{}, false
	}
	v := g.serving
	offer := Offer{Ready: max(v.free-g.queue.len, 0), Room: v.free - g.queue.len}
	if g.own(binding{tenant, subject}) != nil {
		offer.Ready++
	}
	if v.failure == nil {
		offer.Room += v.bound + v.coming + v.mending + g.room()
	}
	return offer, true
}

// Return undoes a claim whose instance nothing has touched: it is ready again,
// for whoever it was before, with the proofs that it had. It takes the place of Release.
func (c *Claim[I]) Return() {
	p, s := c.pool, c.slot
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.released || s.state == Destroyed {
		return
	}
	c.released = true
	if s.leases--; s.version.retired() {
		p.destroy(s)
	} else {
		p.move(s, Ready, c.boundTo)
	}
	p.settle(s.version.group)
}

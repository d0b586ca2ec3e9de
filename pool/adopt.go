package pool

// Adoption is a leased instance that an earlier service left.
type Adoption[I Instance] struct {
	Template, Tenant, Subject string
	// ID is the one that the instance had in that service's pool.
	ID          string
	Instance    I
	Incarnation Incarnation
	// Ladder describes the version that it was made from, and starts nothing. The pool closes it.
	Ladder Ladder[I]
}

// Adopt counts an instance against its template, which need not be set, and
// returns the claim on it. It is never reused without the snapshot rung.
func (p *Pool[I]) Adopt(a Adoption[I]) *Claim[I] {
	p.mu.Lock()
	defer p.mu.Unlock()
	g := p.byName[a.Template]
	if g == nil {
		g = p.addGroup(a.Template)
		g.Name = a.Template
	}
	s := &slot[I]{instance: a.Instance, incarnation: a.Incarnation, adopted: true}
	s.row = &row[I]{id: a.ID, slot: s, version: g.newVersion(a.Ladder)}
	p.move(s, Leased, binding{a.Tenant, a.Subject})
	p.settle(g)
	return &Claim[I]{Instance: a.Instance, pool: p, slot: s}
}

// rehome gives an adopted instance to the version that serves, if one does, whose snapshot then replaces it.
func (g *group[I]) rehome(s *slot[I]) {
	if !s.adopted || g.serving == nil {
		return
	}
	next := *s.row
	next.version = g.serving
	g.pool.count(s.row, -1)
	g.pool.count(&next, +1)
	s.row = &next
	g.pool.table.put(&next)
}

// Ladder is that of the version which the instance belongs to. An adopted one's may change as its release begins.
func (c *Claim[I]) Ladder() Ladder[I] {
	c.pool.mu.Lock()
	defer c.pool.mu.Unlock()
	return c.slot.version.ladder
}

// Leave takes the place of Release. The pool forgets the instance, which runs on for a later service to adopt.
func (c *Claim[I]) Leave() {
	p, s := c.pool, c.slot
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.released || s.state != Leased {
		return
	}
	c.released = true
	p.move(s, Destroyed, binding{})
	p.forget(s)
	p.settle(s.version.group)
}

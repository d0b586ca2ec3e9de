package pool

import (
	"slices"
	"time"
)

// A reset that has waited this long for its turn is urgent, since its lease
// waits for a receipt. A restore that has run this long, and slowFactor times
// the usual, loses its turn: it is not stopped, but holds up no other.
const (
	overdue    = 5 * time.Second
	slowFactor = 4
)

// headroom is how many turns it takes to keep up with restores that would fill one on average.
const headroom = 2

// dispatch gives out turns to restore. Work that someone waits for may use
// every CPU. The rest leaves to leases the CPUs that they have, up to half,
// unless it would then fall behind the acquires, and callers would soon wait.
func (p *Pool[I]) dispatch() {
	p.lapse()
	now, offered := p.clock.Now(), 0.0
	for _, g := range p.groups {
		if g.serving != nil && g.serving.free < g.target.Spare {
			measured := g.sizer.Measured(now)
			offered += measured.Rate * measured.Restore.Seconds()
		}
	}
	background := max(p.host.CPUs-p.busyCPUs, p.host.CPUs/2, 1+int(offered*headroom))
	for len(p.restoring) < p.host.CPUs {
		if !p.giveTurn((*group[I]).doUrgent) && (len(p.restoring) >= background || !p.giveTurn((*group[I]).doBackground)) {
			return
		}
	}
}

// giveTurn offers a turn to each template, and sends the one that takes it to the back.
func (p *Pool[I]) giveTurn(take func(*group[I]) bool) bool {
	i := slices.IndexFunc(p.groups, take)
	if i < 0 {
		return false
	}
	g := p.groups[i]
	p.groups = append(slices.Delete(p.groups, i, i+1), g)
	return true
}

func (p *Pool[I]) admit(j *job[I]) {
	j.admitted = p.clock.Now()
	p.restoring = append(p.restoring, j)
	j.turn <- nil
}

func (p *Pool[I]) lapse() {
	p.restoring = slices.DeleteFunc(p.restoring, func(j *job[I]) bool {
		now := p.clock.Now()
		if took := now.Sub(j.admitted); took >= overdue && took >= slowFactor*j.version.group.sizer.Measured(now).Restore {
			j.lapsed = true
			j.version.lapsed++
		}
		return j.lapsed
	})
}

// admitTicket gives the turn to the oldest waiting reset that suits.
func (g *group[I]) admitTicket(suits func(*job[I]) bool) bool {
	i := slices.IndexFunc(g.tickets, suits)
	if i < 0 {
		return false
	}
	g.pool.admit(g.tickets[i])
	g.tickets = slices.Delete(g.tickets, i, i+1)
	return true
}

// doUrgent takes a turn for a caller who waits, an overdue reset, or the trial of a new version.
func (g *group[I]) doUrgent() bool {
	p, v := g.pool, g.serving
	if len(g.tickets) > 0 && p.clock.Since(g.tickets[0].began) >= overdue {
		return g.admitTicket(func(*job[I]) bool { return true })
	}
	if g.next != nil && g.next.total() == 0 && g.wantsStaged() {
		p.start(g.next)
		return true
	}
	waiting := g.unprovided(binding{})
	for _, j := range p.restoring {
		if j.version == v {
			waiting--
		}
	}
	if waiting <= 0 {
		return false
	}
	// A released instance has to be restored anyway, so it goes before a new one.
	if g.admitTicket(func(j *job[I]) bool { return j.version == v }) {
		return true
	}
	return g.lacksForWaiters() && g.grow()
}

func (g *group[I]) lacksForWaiters() bool {
	return g.serving != nil && g.unprovided(binding{}) > g.serving.free+g.serving.coming-g.serving.lapsed
}

// doBackground takes a turn for a reset, a roll or a refill.
func (g *group[I]) doBackground() bool {
	if g.admitTicket(func(*job[I]) bool { return true }) {
		return true
	}
	if g.wantsStaged() {
		g.pool.start(g.next)
		return true
	}
	v := g.serving
	if v == nil || v.free+v.coming-v.lapsed >= g.wanted() {
		return false
	}
	// Memory that was freed for another template's caller is not for a refill to take back.
	if g.size() >= g.entitled() && slices.ContainsFunc(g.pool.groups, (*group[I]).waitsForMemory) {
		return false
	}
	return g.grow()
}

func (g *group[I]) waitsForMemory() bool {
	return g.lacksForWaiters() && g.size() < g.WarmMax && !g.pool.fits(g.serving) && !g.serving.backingOff()
}

func (p *Pool[I]) fits(v *version[I]) bool { return p.memory+v.info.Memory <= p.host.Memory }

// grow begins to make one more instance free: a new one or, where there is no
// room and warm.min or a caller calls for it, one that a subject left idle.
func (g *group[I]) grow() bool {
	p, v := g.pool, g.serving
	switch {
	case v.backingOff():
		return false
	case g.room() > 0:
		p.start(v)
		return true
	case g.all.dying > 0:
		// Room is about to come.
		return false
	case v.bound > 0 && v.free+v.coming-v.lapsed < g.WarmMin+g.unprovided(binding{}):
		p.admit(p.reclaim(p.table.oldest(v, shelfBound), ReasonNeeded))
		return true
	case g.waitsForMemory():
		p.evict()
	}
	return false
}

// evict frees memory by destroying the longest idle instance of any template that has more than it is entitled to.
func (p *Pool[I]) evict() {
	var victim *slot[I]
	for _, g := range p.groups {
		if g.all.dying > 0 {
			return
		}
		if g.serving == nil || g.size() <= g.entitled() {
			continue
		}
		if s := g.mostExpendable(); s != nil && (victim == nil || s.order < victim.order) {
			victim = s
		}
	}
	if victim != nil {
		p.destroy(victim)
	}
}

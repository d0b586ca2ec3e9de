package pool

import (
	"log/slog"
	"time"

	"github.com/warmpool/warmpool/pool/sizing"
)

// group is one template's instances and waiters, over all its versions.
type group[I Instance] struct {
	Template
	pool   *Pool[I]
	log    *slog.Logger
	meters meters
	all    tally
	// serving is the version that is handed out, and nil once the template is
	// removed. next is the one that is to replace it, if any.
	serving, next *version[I]
	versions      []*version[I]
	queue         *queue[I]
	// tickets are resets that wait for a turn to restore; mending, those under way in place.
	tickets, mending []*job[I]
	sizer            *sizing.Sizer
	target           sizing.Target
	// warmed is set once the template has reached warm.min.
	warmed bool
	// idle is the time that instances had spent ready at idleAt.
	idle   float64
	idleAt time.Time
}

func (p *Pool[I]) addGroup(name string) *group[I] {
	g := &group[I]{
		pool: p, log: p.log.With("template", name), meters: p.metrics.of(name),
		queue: newQueue[I](), sizer: sizing.New(), idleAt: p.clock.Now(),
	}
	p.groups = append(p.groups, g)
	p.byName[name] = g
	return g
}

func (g *group[I]) countIdle(now time.Time) {
	g.idle += float64(g.all.free+g.all.bound) * now.Sub(g.idleAt).Seconds()
	g.idleAt = now
}

// size is what counts against warm.max: every instance but the first of a version on trial.
func (g *group[I]) size() int {
	if g.next != nil && g.next.total() > 0 {
		return g.all.total() - 1
	}
	return g.all.total()
}

// entitled is how many instances the template may have whatever the others need.
func (g *group[I]) entitled() int { return max(1, g.WarmMin) }

// room is how many more instances warm.max and the host's memory allow.
func (g *group[I]) room() int {
	room := g.WarmMax - g.size()
	if each := g.serving.info.Memory; each > 0 {
		room = min(room, max(int((g.pool.host.Memory-g.pool.memory)/each), g.entitled()-g.size()))
	}
	return max(room, 0)
}

// unprovided counts the waiters, those of except aside, who need an instance
// that is free for anyone. One whose own will be reset sooner than another could be restored does not.
func (g *group[I]) unprovided(except binding) int {
	n := g.queue.len
	if except.subject != "" {
		n -= g.queue.count(except)
	}
	if n == 0 || len(g.mending) == 0 {
		return n
	}
	now := g.pool.clock.Now()
	measured := g.sizer.Measured(now)
	if measured.Mend > measured.Restore {
		return n
	}
	provided := map[binding]int{}
	for _, j := range g.mending {
		due := j.began.Add(measured.Restore)
		if j.holder != except && j.version == g.serving && now.Before(due) && provided[j.holder] < g.queue.count(j.holder) {
			provided[j.holder]++
			n--
			g.pool.wakeBy(due)
		}
	}
	return n
}

// wanted is how many instances should be free, or on their way to it.
func (g *group[I]) wanted() int {
	return max(g.target.Spare+g.unprovided(binding{}), g.target.Total-g.all.leased-g.all.mending-g.all.bound)
}

// resize takes a new target, and destroys idle instances beyond it. Growing is left to dispatch.
func (g *group[I]) resize() {
	v, p := g.serving, g.pool
	if v == nil {
		return
	}
	if !g.warmed && v.free+v.bound+g.all.leased >= g.WarmMin {
		g.warmed = true
		p.updateReady()
	}
	now := p.clock.Now()
	limits := sizing.Limits{Min: g.WarmMin, Max: g.WarmMax, Budget: g.Budget, Restores: p.host.CPUs}
	g.target = g.sizer.Target(now, limits, g.all.leased)
	for g.size()-g.all.dying > g.WarmMax {
		s := g.mostExpendable()
		if s == nil {
			break
		}
		p.destroy(s)
	}
	for v.free > g.wanted() {
		// An instance whose caller gave up waits a while for the retry.
		s := p.table.oldest(v, shelfFree)
		if now.Sub(s.since) < sizing.Linger {
			break
		}
		p.destroy(s)
	}
}

// mostExpendable is the ready instance to give up first, or nil.
func (g *group[I]) mostExpendable() *slot[I] {
	if s := g.pool.table.oldest(g.serving, shelfBound); s != nil {
		return s
	}
	return g.pool.table.oldest(g.serving, shelfFree)
}

package pool

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/time/rate"
)

// The pause after a failed start grows from the first of these to the second.
const (
	firstBackoff   = 200 * time.Millisecond
	longestBackoff = 10 * time.Second
)

// Idle instances that die are replaced at once, unless more die than all of
// them and deathBurst together, and then more than one in deathInterval.
const (
	deathBurst    = 10
	deathInterval = 10 * time.Second
)

var errKeepDying = errors.New("idle instances keep dying: look for the kernel's out-of-memory killer in the host's log")

// version is what one ladder makes.
type version[I Instance] struct {
	tally
	id     uint64
	group  *group[I]
	ladder Ladder[I]
	info   LadderInfo
	// ctx ends when the version is retired.
	ctx    context.Context
	cancel context.CancelFunc
	// staged are proved instances of a version that does not serve yet.
	staged []*slot[I]
	// hurried and lapsed count jobs with those marks.
	hurried, lapsed int
	closing         bool

	// failure is why the last restore failed, until one succeeds.
	failure  error
	failures int
	retryAt  time.Time
	backoff  backoff.BackOff
	deaths   *rate.Limiter
}

func (g *group[I]) newVersion(ladder Ladder[I]) *version[I] {
	g.pool.versions++
	v := &version[I]{
		id: g.pool.versions, group: g, ladder: ladder, info: ladder.Info(),
		deaths: rate.NewLimiter(rate.Every(deathInterval), deathBurst+g.WarmMax),
		backoff: backoff.NewExponentialBackOff(backoff.WithInitialInterval(firstBackoff),
			backoff.WithMaxInterval(longestBackoff), backoff.WithMaxElapsedTime(0), backoff.WithClockProvider(g.pool.clock)),
	}
	v.ctx, v.cancel = context.WithCancel(context.Background())
	g.versions = append(g.versions, v)
	return v
}

func (v *version[I]) retired() bool { return v != v.group.serving && v != v.group.next }

func (v *version[I]) fail(err error) {
	if v.retired() {
		return
	}
	now := v.group.pool.clock.Now()
	// Restores that were under way together fail together, and earn one pause.
	if !now.Before(v.retryAt) {
		v.retryAt = now.Add(v.backoff.NextBackOff())
	}
	v.failure = err
	v.failures++
	v.group.meters.failures.Inc()
	v.group.log.Error("refill failed", "version", v.info.Version, "error", err, "retry_in", v.retryAt.Sub(now))
}

func (v *version[I]) succeed() {
	// That an instance starts is no news when the trouble is that they die.
	if v.deaths.TokensAt(v.group.pool.clock.Now()) >= deathBurst {
		v.backoff.Reset()
	}
	if v.failure != nil {
		v.group.log.Info("refill works again", "version", v.info.Version, "failures", v.failures)
	}
	v.failure, v.failures, v.retryAt = nil, 0, time.Time{}
}

// backingOff reports whether the version may not restore now. One that fails tries one at a time.
func (v *version[I]) backingOff() bool {
	if v.failure == nil {
		return false
	}
	if p := v.group.pool; p.clock.Now().Before(v.retryAt) {
		p.wakeBy(v.retryAt)
		return true
	}
	return v.coming-len(v.staged) > v.lapsed
}

// configure applies a template's settings, and begins a roll if the ladder is a new one.
func (g *group[I]) configure(template Template, ladder Ladder[I]) {
	g.Template = template
	switch {
	case g.serving == nil:
		g.serving, g.warmed = g.newVersion(ladder), false
		g.pool.updateReady()
	case g.next != nil && g.next.ladder == ladder:
	case g.serving.ladder == ladder:
		g.retire(&g.next)
	default:
		g.retire(&g.next)
		g.next = g.newVersion(ladder)
	}
}

// wantsStaged reports whether the next version should start another instance.
// The first is started even at warm.max, so that the old version loses nothing
// to a new one that may not work.
func (g *group[I]) wantsStaged() bool {
	v := g.next
	if v == nil || v.backingOff() {
		return false
	}
	return v.total() == 0 || v.total() < max(g.WarmMin, g.serving.free) && g.all.total() < g.WarmMax && g.pool.fits(v)
}

// promote lets the next version take over once it can stand in for the idle
// instances of the old one, or has one for a caller who waits.
func (g *group[I]) promote() {
	v := g.next
	if v == nil || len(v.staged) == 0 {
		return
	}
	needed := g.queue.len > g.serving.free
	if !needed && (v.coming > len(v.staged)+v.lapsed || g.wantsStaged()) {
		return
	}
	g.retire(&g.serving)
	g.serving, g.next = v, nil
	for _, s := range v.staged {
		g.pool.move(s, Ready, binding{})
	}
	v.staged = nil
	g.log.Info("new version serves", "version", v.info.Version)
}

// retire empties g.serving or g.next, and destroys that version's idle instances.
func (g *group[I]) retire(place **version[I]) {
	v := *place
	if v == nil {
		return
	}
	*place = nil
	v.cancel()
	for _, s := range v.staged {
		g.pool.destroy(s)
	}
	v.staged = nil
	for _, shelf := range []string{shelfFree, shelfBound} {
		for s := g.pool.table.oldest(v, shelf); s != nil; s = g.pool.table.oldest(v, shelf) {
			g.pool.destroy(s)
		}
	}
}

// withdraw stops serving the template, and tells its waiters why.
func (g *group[I]) withdraw(why error) {
	g.retire(&g.serving)
	g.retire(&g.next)
	for w := g.queue.next(); w != nil; w = g.queue.next() {
		g.queue.answer(w, nil, why)
	}
	g.pool.updateReady()
}

// tidy closes retired versions that have no instance left, and forgets a template that has no version left.
func (g *group[I]) tidy() {
	p := g.pool
	for _, v := range g.versions {
		if v.retired() && v.total() == 0 && !v.closing {
			v.closing = true
			p.cleanUp(g, "version "+v.info.Version, v.ladder.Close, func() { g.versions = without(g.versions, v) })
		}
	}
	if len(g.versions) == 0 && slices.Contains(p.groups, g) {
		p.groups = without(p.groups, g)
		delete(p.byName, g.Name)
		p.metrics.forget(g.Name)
	}
}

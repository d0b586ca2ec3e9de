// Package pool keeps proved instances of each template, and hands them out.
//
// An instance is handed out only when it is ready: its Ladder has proved it
// since it was last claimed, and the host sees it alive. One that was reset in
// place goes only to the tenant and subject that had it. The pool decides when
// to start, reset and destroy; the Ladder does the work, outside the lock.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/jonboulle/clockwork"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/warmpool/warmpool/pool/sizing"
)

// What a Template's zero fields mean.
const (
	DefaultBudget    = 300 * time.Millisecond
	DefaultMaxLeases = 100
	DefaultMaxAge    = 10 * time.Minute
)

// tick is how often the pool looks at targets when nothing else happens.
const tick = 500 * time.Millisecond

// Config holds a pool's dependencies. Every field may be left out.
type Config struct {
	// Host is what all templates share. A zero field is read from this machine.
	Host       sizing.Host
	Clock      clockwork.Clock
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Template is how the pool keeps one template.
type Template struct {
	Name string
	// WarmMin counts ready instances that anyone may take; WarmMax counts all.
	WarmMin, WarmMax int
	// MaxLeases and MaxAge bound what one incarnation serves, counted from its first lease.
	MaxLeases int
	MaxAge    time.Duration
	// Budget is the longest that 95% of acquires should wait.
	Budget time.Duration
}

// Pool is safe for concurrent use.
type Pool[I Instance] struct {
	host    sizing.Host
	clock   clockwork.Clock
	log     *slog.Logger
	metrics *metrics
	// work counts jobs, watchers and destructions. It grows only under mu, and not from zero after Close.
	work sync.WaitGroup
	// life ends, under mu, at Close. The loop then closes done.
	life  context.Context
	end   context.CancelCauseFunc
	done  chan struct{}
	close func() error

	// mu guards all below, and every group, version, slot, job and waiter.
	// Whoever changes something calls settle before unlocking.
	mu    sync.Mutex
	table *table[I]
	// groups are in the order in which they get a turn to restore.
	groups []*group[I]
	byName map[string]*group[I]
	// restoring holds the jobs that have such a turn.
	restoring []*job[I]
	// memory is the sum of all instances' caps, and busyCPUs that of the leased ones.
	memory   int64
	busyCPUs int
	versions uint64
	ready    chan struct{}
	alarm    clockwork.Timer
	alarmAt  time.Time
	stopped  bool
	// leftovers are the failures to clean up since Stop.
	leftovers []error
}

// New returns an empty pool. It must be closed.
func New[I Instance](config Config) (*Pool[I], error) {
	host, err := config.Host.OrThisMachine()
	if err != nil {
		return nil, err
	}
	p := &Pool[I]{
		host: host, clock: config.Clock, log: cmp.Or(config.Logger, slog.New(slog.DiscardHandler)),
		done: make(chan struct{}), ready: make(chan struct{}),
		table: newTable[I](), byName: map[string]*group[I]{},
	}
	if p.clock == nil {
		p.clock = clockwork.NewRealClock()
	}
	p.metrics = newMetrics(p.Status)
	if config.Registerer != nil {
		if err := config.Registerer.Register(p.metrics); err != nil {
			return nil, err
		}
	}
	p.life, p.end = context.WithCancelCause(context.Background())
	p.close = sync.OnceValue(p.shutDown)
	p.alarm, p.alarmAt = p.clock.NewTimer(tick), p.clock.Now().Add(tick)
	go p.loop()
	return p, nil
}

// Set adds a template or changes it. A ladder other than the one that serves
// is a new version: it takes over once it has instances ready, and until then,
// or if it never has, the old one serves. Unless Set fails, the pool closes the ladder.
func (p *Pool[I]) Set(template Template, ladder Ladder[I]) error {
	template.MaxLeases = cmp.Or(template.MaxLeases, DefaultMaxLeases)
	template.MaxAge = cmp.Or(template.MaxAge, DefaultMaxAge)
	template.Budget = cmp.Or(template.Budget, DefaultBudget)
	if err := template.check(ladder.Info(), p.host); err != nil {
		return fmt.Errorf("template %q: %w", template.Name, err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.stopped {
		return ErrClosed
	}
	g := p.byName[template.Name]
	if g == nil {
		g = p.addGroup(template.Name)
	}
	g.configure(template, ladder)
	p.settle(g)
	return nil
}

func (t Template) check(info LadderInfo, host sizing.Host) error {
	switch {
	case t.WarmMax < 1:
		return fmt.Errorf("warm.max is %d: it must be at least 1", t.WarmMax)
	case t.WarmMin < 0 || t.WarmMin > t.WarmMax:
		return fmt.Errorf("warm.min is %d: it must be between 0 and warm.max (%d)", t.WarmMin, t.WarmMax)
	case t.MaxLeases < 0 || t.MaxAge < 0 || t.Budget < 0:
		return errors.New("reuse.max_leases, reuse.max_age and budget must not be negative")
	case info.Memory > host.Memory:
		return fmt.Errorf("memory is %s, and this host has %s for instances: lower it", bytesOf(info.Memory), bytesOf(host.Memory))
	}
	return nil
}

func bytesOf(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

// Remove stops serving a template and destroys its idle instances. Its leases run on.
func (p *Pool[I]) Remove(name string) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	g, err := p.serving(name)
	if err != nil {
		return err
	}
	g.withdraw(unknownTemplate(name))
	p.settle(g)
	return nil
}

func (p *Pool[I]) serving(name string) (*group[I], error) {
	if p.stopped {
		return nil, ErrClosed
	}
	if g := p.byName[name]; g != nil && g.serving != nil {
		return g, nil
	}
	return nil, unknownTemplate(name)
}

// Ready returns a channel that is closed once there is a template, and every
// template has reached warm.min once. After adding one, ask again.
func (p *Pool[I]) Ready() <-chan struct{} {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ready
}

func (p *Pool[I]) updateReady() {
	ready := slices.ContainsFunc(p.groups, func(g *group[I]) bool { return g.serving != nil }) &&
		!slices.ContainsFunc(p.groups, func(g *group[I]) bool { return g.serving != nil && !g.warmed })
	select {
	case <-p.ready:
		if !ready {
			p.ready = make(chan struct{})
		}
	default:
		if ready {
			close(p.ready)
		}
	}
}

// Stop refuses acquires, also those that wait, and destroys idle instances.
// Leases run on; the instance of one that ends now is reset, proved and destroyed.
func (p *Pool[I]) Stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopped = true
	for _, g := range p.groups {
		g.withdraw(ErrClosed)
	}
	p.settle(slices.Clone(p.groups)...)
}

// Close stops the pool, cuts resets short, destroys every instance, leased or
// not, and waits for all its goroutines.
func (p *Pool[I]) Close() error { return p.close() }

func (p *Pool[I]) shutDown() error {
	p.Stop()
	p.mu.Lock()
	p.end(ErrClosed)
	for _, g := range p.groups {
		for _, j := range g.tickets {
			j.turn <- ErrClosed
		}
		g.tickets = nil
	}
	for r := range p.table.all() {
		if r.state == Leased {
			p.destroy(r.slot)
		}
	}
	p.mu.Unlock()
	<-p.done
	p.work.Wait()
	return errors.Join(p.leftovers...)
}

// loop settles the pool when only time has passed.
func (p *Pool[I]) loop() {
	defer close(p.done)
	defer p.alarm.Stop()
	for {
		select {
		case <-p.life.Done():
			return
		case <-p.alarm.Chan():
		}
		p.mu.Lock()
		p.alarmAt = p.clock.Now().Add(tick)
		p.alarm.Reset(tick)
		p.settle(slices.Clone(p.groups)...)
		p.mu.Unlock()
	}
}

// wakeBy has the pool settled again no later than at.
func (p *Pool[I]) wakeBy(at time.Time) {
	if at.Before(p.alarmAt) {
		p.alarmAt = at
		p.alarm.Reset(p.clock.Until(at))
	}
}

// settle acts on whatever has changed in these groups.
func (p *Pool[I]) settle(groups ...*group[I]) {
	for _, g := range groups {
		g.promote()
		g.serve()
		g.resize()
		g.tidy()
	}
	p.dispatch()
}

// cleanUp runs a teardown outside the lock, and then after, under it.
func (p *Pool[I]) cleanUp(g *group[I], what string, teardown func() error, after func()) {
	p.work.Go(func() {
		err := teardown()
		p.mu.Lock()
		defer p.mu.Unlock()
		if err != nil {
			g.log.Error("clean-up failed", "of", what, "error", err)
			if p.stopped {
				p.leftovers = append(p.leftovers, fmt.Errorf("%s: %w", what, err))
			}
		}
		after()
		p.settle(g)
	})
}

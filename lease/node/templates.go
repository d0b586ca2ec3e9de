package node

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/reset"
)

// cacheIdle is how long a build that nothing uses stays in the cache.
const cacheIdle = 14 * 24 * time.Hour

// Template is one template's settings, resolved.
type Template struct {
	// Build names the template. It gets its RunDir and SetupNetwork from the node.
	Build template.Config
	// Pool gets its Name from Build.
	Pool  pool.Template
	Terms service.Terms
	// SetupEgress is all that the commands of Build.Setup may reach.
	SetupEgress policy.Policy
}

// builder brings one template to its newest settings, and builds it again when its files are damaged.
type builder struct {
	node *Node
	name string
	// stop ends the builder for good. It, running and downSince are guarded by Node.reloading.
	stop      func()
	running   bool
	downSince time.Time
	// tried is closed by settle.
	tried  chan struct{}
	settle func()
	// again holds a request for one more build.
	again chan struct{}

	// mu guards the newest settings, and how to end a build of older ones.
	mu        sync.Mutex
	wanted    Template
	interrupt context.CancelFunc

	// current is what the pool was last given. Only the builder's goroutine stores it.
	current atomic.Pointer[version]
}

// version is one build of a template.
type version struct {
	settings Template
	built    *template.Template
	ladder   *reset.Ladder
	// unwatch ends the watch over its files, and waits for it.
	unwatch func()
}

func (n *Node) templates() map[string]*service.Template { return *n.catalog.Load() }

func (n *Node) publish(change func(map[string]*service.Template)) {
	n.publishing.Lock()
	defer n.publishing.Unlock()
	catalog := maps.Clone(n.templates())
	change(catalog)
	n.catalog.Store(&catalog)
}

// Reload makes these the node's templates. Their terms apply to new leases at
// once. Each is built in the background and, if it changed, takes over when it
// has instances ready; until then, or if it never has, the old version serves.
// A build that is under way goes on, unless what it builds has changed.
func (n *Node) Reload(templates []Template) {
	n.reloading.Lock()
	defer n.reloading.Unlock()
	if n.builders == nil {
		return
	}
	for name, b := range n.builders {
		if !slices.ContainsFunc(templates, func(t Template) bool { return t.Build.Name == name }) {
			b.stop()
			delete(n.builders, name)
			n.publish(func(catalog map[string]*service.Template) { delete(catalog, name) })
			_ = n.pool.Remove(name) // The pool does not know one that was never built.
			b.settle()
		}
	}
	for _, t := range templates {
		t.Pool.Name, t.Build.RunDir, t.Build.SetupNetwork = t.Build.Name, n.path(InstancesDir), n.broker.Setup(t.SetupEgress)
		t.Terms.Caps = t.Build.Caps
		n.builderOf(t).want(t)
	}
}

func (n *Node) builderOf(t Template) *builder {
	name := t.Build.Name
	if n.builders[name] == nil {
		tried := make(chan struct{})
		n.builders[name] = &builder{
			node: n, name: name, stop: func() {}, interrupt: func() {}, again: make(chan struct{}, 1),
			tried: tried, settle: sync.OnceFunc(func() { close(tried) }),
		}
	}
	return n.builders[name]
}

// update changes what the service knows of the template.
func (b *builder) update(change func(*service.Template)) {
	b.node.publish(func(catalog map[string]*service.Template) {
		entry := service.Template{Tried: b.tried}
		if old := catalog[b.name]; old != nil {
			entry = *old
		}
		change(&entry)
		catalog[b.name] = &entry
	})
}

// want asks for a build of t. One of the same settings is let finish first; the next then finds it in
// the cache, unless the image has changed meanwhile.
func (b *builder) want(t Template) {
	b.update(func(entry *service.Template) {
		entry.Terms = t.Terms
		if b.current.Load() == nil {
			entry.Driver, entry.Level = t.Build.Driver.Info(), t.Build.Level
		}
	})
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.running && !sameBuild(b.wanted, t) {
		b.interrupt()
	}
	b.wanted = t
	b.requestBuild()
	if !b.running {
		b.running, b.stop = true, inBackground(b.run)
	}
}

func (b *builder) requestBuild() {
	select {
	case b.again <- struct{}{}:
	default:
	}
}

// inBackground runs work until stop, which waits for it.
func inBackground(work func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { work(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}

func (b *builder) log() *slog.Logger { return b.node.config.Logger.With("template", b.name) }

func (b *builder) run(ctx context.Context) {
	defer func() {
		if v := b.current.Load(); v != nil {
			v.unwatch()
		}
	}()
	pauses := backoff.NewExponentialBackOff(backoff.WithMaxInterval(30*time.Second), backoff.WithMaxElapsedTime(0))
	var retry <-chan time.Time
	for {
		select {
		case <-ctx.Done():
			return
		case <-b.again:
			pauses.Reset()
		case <-retry:
		}
		retry = nil
		if err := b.attempt(ctx); err != nil {
			pause := pauses.NextBackOff()
			retry = time.After(pause)
			b.log().ErrorContext(ctx, "template not built", "error", err, "retry_in", pause.Round(time.Millisecond))
			b.update(func(entry *service.Template) { entry.Failure, entry.RetryAt = err, time.Now().Add(pause) })
			b.settle()
		}
	}
}

// attempt builds the newest settings once. Being interrupted is no failure.
func (b *builder) attempt(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	b.mu.Lock()
	t := b.wanted
	b.interrupt = cancel
	b.mu.Unlock()

	err := b.build(ctx, t)
	if v := b.current.Load(); err != nil && v != nil && v.built.Check() != nil && !sameBuild(v.settings, t) {
		// The old version is to serve while the new one does not build.
		err = errors.Join(err, b.build(ctx, v.settings))
	}
	if err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	b.settle()
	if _, err := template.Collect(t.Build.CacheDir, cacheIdle); err != nil {
		b.log().WarnContext(ctx, "unused builds not removed", "error", err)
	}
	return nil
}

func (b *builder) build(ctx context.Context, t Template) error {
	built, err := template.Build(ctx, t.Build)
	if err != nil {
		return err
	}
	if err := b.serve(b.withNewestSizes(t), built); err != nil {
		return err
	}
	b.update(func(entry *service.Template) {
		entry.Driver, entry.Level, entry.ImageDigest, entry.Failure = built.Driver, built.Config.Level, built.ImageDigest, nil
	})
	return nil
}

// withNewestSizes takes up a reload that came during t's build and let it go on.
func (b *builder) withNewestSizes(t Template) Template {
	b.mu.Lock()
	defer b.mu.Unlock()
	if sameBuild(b.wanted, t) {
		return b.wanted
	}
	return t
}

// serve gives the pool a build, unless the one that it has would do.
func (b *builder) serve(t Template, built *template.Template) error {
	n, old := b.node, b.current.Load()
	sound := old != nil && old.built.Check() == nil
	if sound && sameInstances(old.built, built) {
		if err := errors.Join(built.Close(), n.pool.Set(t.Pool, old.ladder)); err != nil {
			return err
		}
		b.current.Store(&version{t, old.built, old.ladder, old.unwatch})
		return nil
	}
	ladder := reset.New(n.ladder(built))
	if err := n.pool.Set(t.Pool, ladder); err != nil {
		return errors.Join(err, ladder.Close())
	}
	if old != nil {
		old.unwatch()
		if !sound && sameBuild(old.settings, t) {
			old.built.ReplaceBy(built)
		}
	}
	b.current.Store(&version{t, built, ladder, inBackground(func(ctx context.Context) { b.watch(ctx, built) })})
	return nil
}

func (b *builder) watch(ctx context.Context, built *template.Template) {
	if err := built.Watch(ctx); err != nil {
		b.log().ErrorContext(ctx, "template is being rebuilt, and hands out nothing until then", "error", err)
		b.update(func(entry *service.Template) { entry.Failure, entry.RetryAt = err, time.Now() })
		b.requestBuild()
	}
}

func (n *Node) ladder(t *template.Template) reset.Config {
	return reset.Config{Template: t, Prover: n.prover, Logger: n.config.Logger, Tracer: n.config.Tracer, Metrics: n.ladders}
}

// sameInstances reports whether the instances of a would do for b, so that a reload need not replace them.
func sameInstances(a, b *template.Template) bool {
	return a.SnapshotDigest == b.SnapshotDigest && a.Root == b.Root && a.Config.Caps == b.Config.Caps && a.Config.Level == b.Config.Level &&
		slices.Equal(a.Config.Warmup, b.Config.Warmup) && reflect.DeepEqual(a.Cell, b.Cell) && reflect.DeepEqual(a.Driver, b.Driver)
}

// sameBuild reports whether building a and building b are the same work.
func sameBuild(a, b Template) bool {
	plain := func(t Template) []any {
		// Every reload makes these three anew.
		build := t.Build
		build.Driver, build.SetupNetwork, build.Progress = nil, nil, nil
		return []any{build, t.Build.Driver.Info(), t.SetupEgress}
	}
	return reflect.DeepEqual(plain(a), plain(b))
}

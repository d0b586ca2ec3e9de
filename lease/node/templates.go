package node

import (
	"context"
	"errors"
	"maps"
	"reflect"
	"slices"
	"sync"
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

// builder brings one template to its newest settings. While it runs, its goroutine owns the fields below stop.
type builder struct {
	node *Node
	name string
	stop func()
	// tried is closed by settle.
	tried  chan struct{}
	settle func()
	// built and ladder are what the pool was last given.
	built  *template.Template
	ladder *reset.Ladder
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
func (n *Node) Reload(templates []Template) {
	n.reloading.Lock()
	defer n.reloading.Unlock()
	if n.builders == nil {
		return
	}
	for name, b := range n.builders {
		b.stop()
		if !slices.ContainsFunc(templates, func(t Template) bool { return t.Build.Name == name }) {
			delete(n.builders, name)
			n.publish(func(catalog map[string]*service.Template) { delete(catalog, name) })
			_ = n.pool.Remove(name) // The pool does not know one that was never built.
			b.settle()
		}
	}
	for _, t := range templates {
		t.Pool.Name, t.Build.RunDir, t.Build.SetupNetwork = t.Build.Name, n.path(InstancesDir), n.broker.Setup(t.SetupEgress)
		t.Terms.Caps = t.Build.Caps
		n.builderOf(t).start(t)
	}
}

func (n *Node) builderOf(t Template) *builder {
	name := t.Build.Name
	if n.builders[name] == nil {
		tried := make(chan struct{})
		n.builders[name] = &builder{node: n, name: name, stop: func() {}, tried: tried, settle: sync.OnceFunc(func() { close(tried) })}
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

func (b *builder) start(t Template) {
	b.update(func(entry *service.Template) {
		if entry.Terms = t.Terms; b.built == nil {
			entry.Driver, entry.Level = t.Build.Driver.Info(), t.Build.Level
		}
	})
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	b.stop = func() {
		cancel()
		running.Wait()
	}
	running.Go(func() { b.run(ctx, t) })
}

func (b *builder) run(ctx context.Context, t Template) {
	log := b.node.config.Logger.With("template", b.name)
	pauses := backoff.NewExponentialBackOff(backoff.WithMaxInterval(30*time.Second), backoff.WithMaxElapsedTime(0))
	err := backoff.RetryNotify(func() error { return b.build(ctx, t) }, backoff.WithContext(pauses, ctx), func(err error, pause time.Duration) {
		log.ErrorContext(ctx, "template not built", "error", err, "retry_in", pause.Round(time.Millisecond))
		b.update(func(entry *service.Template) { entry.Failure, entry.RetryAt = err, time.Now().Add(pause) })
		b.settle()
	})
	if err != nil {
		return
	}
	b.update(func(entry *service.Template) {
		entry.Driver, entry.Level, entry.ImageDigest, entry.Failure = b.built.Driver, b.built.Config.Level, b.built.ImageDigest, nil
	})
	b.settle()
	if _, err := template.Collect(t.Build.CacheDir, cacheIdle); err != nil {
		log.WarnContext(ctx, "unused builds not removed", "error", err)
	}
}

func (b *builder) build(ctx context.Context, t Template) error {
	n := b.node
	built, err := template.Build(ctx, t.Build)
	if err != nil {
		return err
	}
	if b.built != nil && sameInstances(b.built, built) {
		return errors.Join(built.Close(), n.pool.Set(t.Pool, b.ladder))
	}
	ladder := reset.New(n.ladder(built))
	if err := n.pool.Set(t.Pool, ladder); err != nil {
		return errors.Join(err, ladder.Close())
	}
	b.built, b.ladder = built, ladder
	return nil
}

func (n *Node) ladder(t *template.Template) reset.Config {
	return reset.Config{Template: t, Prover: n.prover, Logger: n.config.Logger, Tracer: n.config.Tracer, Metrics: n.ladders}
}

// sameInstances reports whether the instances of a would do for b, so that a reload need not replace them.
func sameInstances(a, b *template.Template) bool {
	return a.SnapshotDigest == b.SnapshotDigest && a.Root == b.Root && a.Config.Caps == b.Config.Caps && a.Config.Level == b.Config.Level &&
		slices.Equal(a.Config.Warmup, b.Config.Warmup) && reflect.DeepEqual(a.Cell, b.Cell) && reflect.DeepEqual(a.Driver, b.Driver)
}

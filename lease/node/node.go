// Package node assembles one whole service on one state folder: templates,
// pool, ladder, proofs, broker, records and handlers. It listens on nothing;
// its owner serves Handler. Two nodes never share a state folder.
package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jonboulle/clockwork"
	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/e2b"
	"github.com/warmpool/warmpool/lease/outputs"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/service/work"
	"github.com/warmpool/warmpool/lease/tenant"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/sizing"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset"
)

// What a state folder holds.
const (
	AdminKeyFile = "admin.key"
	// SigningKeyFile has its public half beside it, with ".pub" added.
	SigningKeyFile = "receipt.key"
	RecordsFile    = "records.db"
	InstancesDir   = "instances"
	outputsDir     = "outputs"
	lockFile       = "lock"
)

// What the zero fields of Config mean.
const (
	DefaultOutputHold     = 5 * time.Minute
	DefaultMaxOutputBytes = 16 << 30
	DefaultMaxRecordBytes = 1 << 30
	DefaultMinRetention   = 24 * time.Hour
)

// Config is a node's settings. Only StateDir and Templates are required.
type Config struct {
	StateDir  string
	Templates []Template
	// Drivers opens the driver of a leased instance that no template has any more.
	Drivers func(ctx context.Context, name string) (driver.Driver, error)
	Host    sizing.Host
	Owners  map[receipt.Name]string
	// Broker gets its StateDir, Logger and Registerer from the node.
	Broker broker.Config
	// Cluster makes the node one of several, if it names a Store.
	Cluster cluster.Config
	// Outputs is a folder in StateDir unless it says otherwise.
	Outputs outputs.Location
	// OutputHold is how long an instance is held while its outputs are retried.
	OutputHold time.Duration
	// MaxOutputBytes bounds one lease's outputs, and MaxRecordBytes the records of all that ended.
	MaxOutputBytes, MaxRecordBytes int64
	// MaxDiskBytes is what the disks of all leases may add up to. Zero is the space that is really there.
	MaxDiskBytes int64
	// MinRetention is the least that a request can shorten a record's retention to.
	MinRetention time.Duration
	// Reload, if it is set, is what the operator's call of that name does.
	Reload func(context.Context) (needRestart []string, err error)

	// Clock times leases, keys and retention. Guests and the pool keep real time.
	Clock      clockwork.Clock
	Logger     *slog.Logger
	Tracer     trace.Tracer
	Registerer prometheus.Registerer
}

// Node is safe for concurrent use.
type Node struct {
	config  Config
	pool    *reset.Pool
	broker  *broker.Broker
	prover  *proofs.Prover
	ladders *reset.Metrics
	service *service.Service
	gate    *account.Gate
	handler http.Handler
	// cluster is nil for a node on its own.
	cluster *cluster.Cluster
	// undo holds what Close does, in the reverse order.
	undo  []func() error
	ready atomic.Bool

	// reloading orders Reload and Close, and guards builders, which Close makes nil.
	reloading sync.Mutex
	builders  map[string]*builder
	// publishing orders changes to catalog, whose map is replaced and never changed.
	publishing sync.Mutex
	catalog    atomic.Pointer[map[string]*service.Template]
}

// Start locks the state folder, adopts the last service's leases, removes all else that it left,
// and starts building the templates. ctx bounds only the start. The node must be closed.
func Start(ctx context.Context, config Config) (*Node, error) {
	config.Logger = cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	config.Tracer = cmp.Or[trace.Tracer](config.Tracer, noop.Tracer{})
	config.Clock = cmp.Or(config.Clock, clockwork.NewRealClock())
	n := &Node{config: config, builders: map[string]*builder{}, ladders: reset.NewMetrics(config.Registerer)}
	n.catalog.Store(&map[string]*service.Template{})
	if err := n.assemble(ctx); err != nil {
		return nil, n.explainStart(ctx, errors.Join(err, n.unwind()))
	}
	n.Reload(config.Templates)
	return n, nil
}

func (n *Node) path(name string) string { return filepath.Join(n.config.StateDir, name) }

func (n *Node) assemble(ctx context.Context) (err error) {
	c := &n.config
	if c.StateDir, err = filepath.Abs(c.StateDir); err != nil {
		return err
	}
	lock, err := lockFolder(c.StateDir)
	if err != nil {
		return err
	}
	n.undo = append(n.undo, lock.Close)
	// Listed before any lease is adopted, whose release then waits for its template.
	for _, t := range c.Templates {
		n.builderOf(t).update(func(*service.Template) {})
	}
	parts := service.Config{
		Estate: &estate{runDir: n.path(InstancesDir), log: c.Logger, drivers: n.driver}, Resumed: work.Resume, Reload: c.Reload,
		Templates: n.templates, OutputHold: cmp.Or(c.OutputHold, DefaultOutputHold), MinRetention: cmp.Or(c.MinRetention, DefaultMinRetention),
		MaxOutputBytes: cmp.Or(c.MaxOutputBytes, DefaultMaxOutputBytes), MaxRecordBytes: cmp.Or(c.MaxRecordBytes, DefaultMaxRecordBytes),
		Clock: c.Clock, Logger: c.Logger, Tracer: c.Tracer, Registerer: c.Registerer,
	}
	if err := n.openRecords(ctx, &parts); err != nil {
		return err
	}
	n.openDisks(&parts)
	if c.Host, err = c.Host.OrThisMachine(); err != nil {
		return err
	}
	descriptors, err := descriptorLimit()
	if err != nil {
		return err
	}
	parts.Pace, parts.HostMemory = account.NewPace(runtime.GOMAXPROCS(0)), c.Host.Memory
	n.gate = account.NewGate(descriptors, parts.Pace)
	if err := n.openPool(); err != nil {
		return err
	}
	parts.Pool, parts.Broker, parts.Ladder = n.pool, n.broker, n.ladder(nil)
	if n.service, err = service.New(ctx, parts); err != nil {
		return err
	}

	private, public := http.NewServeMux(), http.NewServeMux()
	n.service.Register(private)
	work.Register(private, n.service)
	public.Handle("/", n.service.Authenticate(private))
	e2b.Register(public, n.service)
	public.Handle(broker.PathPrefix, n.broker.Handler())
	n.handler = n.gate.Handler(public)
	if n.cluster != nil {
		// A call is counted on the node that takes it, and on the one that it is sent on to.
		n.handler = n.gate.Handler(n.cluster.Start(ctx, n.service, parts.Tenants, n.handler))
	}
	return n.registerMetrics()
}

func (n *Node) openRecords(ctx context.Context, parts *service.Config) (err error) {
	location := n.config.Outputs
	location.To = cmp.Or(location.To, n.path(outputsDir))
	if parts.Outputs, err = outputs.Open(location); err != nil {
		return err
	}
	peers, err := n.openStore(ctx, parts)
	if err != nil {
		return err
	}
	if parts.SigningKey, err = receipt.LoadKey(n.path(SigningKeyFile)); err != nil {
		return err
	}
	parts.Tenants, err = tenant.Open(ctx, parts.Store, peers, n.config.Clock, n.path(AdminKeyFile))
	return err
}

func (n *Node) openPool() (err error) {
	c := n.config
	c.Broker.StateDir, c.Broker.Logger, c.Broker.Registerer = c.StateDir, c.Logger, c.Registerer
	if n.broker, err = broker.New(c.Broker); err != nil {
		return err
	}
	n.prover, err = proofs.New(proofs.Config{
		Broker: n.broker, Owners: c.Owners, Private: []string{c.StateDir}, Logger: c.Logger, Tracer: c.Tracer, Metrics: c.Registerer,
	})
	if err != nil {
		return err
	}
	n.undo = append(n.undo, n.prover.Close)
	if n.pool, err = reset.NewPool(pool.Config{Host: c.Host, Logger: c.Logger, Registerer: c.Registerer}); err != nil {
		return err
	}
	n.undo = append(n.undo, n.pool.Close)
	return nil
}

func (n *Node) unwind() error {
	var errs []error
	for _, undo := range slices.Backward(n.undo) {
		errs = append(errs, undo())
	}
	return errors.Join(errs...)
}

// Handler serves the API. Its server needs HTTP/2 for gRPC, and no read or write timeout.
func (n *Node) Handler() http.Handler { return n.handler }

// Gate counts the calls of Handler. Its server should count its connections and other routes there too.
func (n *Node) Gate() *account.Gate { return n.gate }

// Service is what Handler serves, for a front of another kind.
func (n *Node) Service() *service.Service { return n.service }

// Prover proves the node's instances.
func (n *Node) Prover() *proofs.Prover { return n.prover }

// AdminKey is the operator's newest key.
func (n *Node) AdminKey() (string, error) {
	key, err := os.ReadFile(n.path(AdminKeyFile))
	return strings.TrimSpace(string(key)), err
}

// Ready reports whether there has been a moment when every template had reached warm.min.
func (n *Node) Ready() bool {
	if n.ready.Load() {
		return true
	}
	warmed := n.pool.Status().Templates
	for name := range n.templates() {
		if !slices.ContainsFunc(warmed, func(t pool.TemplateStatus) bool { return t.Name == name && t.Warmed }) {
			return false
		}
	}
	n.ready.Store(true)
	return true
}

// WaitReady returns once the node is Ready, or with the cause of a template
// that cannot be built or whose instances keep failing. The node keeps trying.
func (n *Node) WaitReady(ctx context.Context) error {
	const failures, poll = 3, 5 * time.Millisecond
	for !n.Ready() {
		for name, t := range n.templates() {
			if t.Failure != nil {
				return fmt.Errorf("template %s: %w", name, t.Failure)
			}
		}
		for _, t := range n.pool.Status().Templates {
			if t.Failure != nil && t.Failure.Count >= failures {
				return fmt.Errorf("template %s: %s", t.Name, t.Failure.Cause)
			}
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(poll):
		}
	}
	return nil
}

// Close ends every lease with its receipt, destroys every instance and unlocks
// the state folder. ctx bounds only the wait for outputs. It may be repeated.
func (n *Node) Close(ctx context.Context) error { return n.end(ctx, n.service.Close) }

// Quiesce refuses new leases and lets none expire, while calls go on. Leave comes next.
func (n *Node) Quiesce() { n.service.Quiesce() }

// Leave is Close, except that leases and their machines run on, for the next node on this state folder.
func (n *Node) Leave(ctx context.Context) error { return n.end(ctx, n.service.Leave) }

// Refusal is why the node admits no new lease, or empty.
func (n *Node) Refusal() string { return n.service.Refusal() }

func (n *Node) end(ctx context.Context, endService func(context.Context)) error {
	n.reloading.Lock()
	defer n.reloading.Unlock()
	if n.builders == nil {
		return nil
	}
	for _, b := range n.builders {
		b.stop()
	}
	n.builders = nil
	endService(ctx)
	return n.unwind()
}

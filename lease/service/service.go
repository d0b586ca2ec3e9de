// Package service admits, records and ends leases, and serves the API.
//
// A lease is stored before its caller hears of it, and one that cannot be
// stored is refused. Whatever ends it, one goroutine then does the same things
// in the same order: revoke and cut on the host, stop processes and collect
// outputs, reset, store the receipt. No caller's cancellation interrupts that,
// and nothing revives a lease. The tenant comes from the key; another tenant's
// lease does not exist.
package service

import (
	"context"
	"crypto/ed25519"
	"crypto/hkdf"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jonboulle/clockwork"
	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/outputs"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/tenant"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/reset"
)

// Config is what a Service depends on. Every field is required, unless it says otherwise or is Cluster or Registerer.
type Config struct {
	Store      store.Store
	Tenants    *tenant.Registry
	Pool       *reset.Pool
	Broker     *broker.Broker
	SigningKey ed25519.PrivateKey
	Cluster    Cluster
	// Templates returns those that are configured now, by name. The result never changes.
	Templates func() map[string]*Template
	Estate    Estate
	// Ladder is for adopted instances, and has no Template.
	Ladder reset.Config
	// Resumed is called with each active lease that was adopted, before any caller can use it.
	Resumed func(*Live)
	// Reload, if it is set, reads the configuration again. It returns the changed settings that need a restart.
	Reload func(context.Context) ([]string, error)
	// Disk is the state folder's filesystem, and OutputsDisk that of Outputs: the same, another, or nil for a bucket.
	Disk, OutputsDisk *account.Disk
	Pace              *account.Pace
	// HostMemory is what all instances may use together.
	HostMemory int64
	// MinRetention is the least that a request can shorten a record's retention to.
	MinRetention time.Duration

	Outputs outputs.Store
	// OutputHold is how long an instance is held while its outputs are retried.
	OutputHold time.Duration
	// MaxOutputBytes bounds one lease's outputs, and MaxRecordBytes the records of all that ended.
	MaxOutputBytes, MaxRecordBytes int64

	Clock      clockwork.Clock
	Logger     *slog.Logger
	Tracer     trace.Tracer
	Registerer prometheus.Registerer
}

// Terms are what a template's leases may have at most.
type Terms struct {
	Limits Limits
	Egress policy.Policy
	// Secrets are the operator's, and Audiences those that a lease may get identity tokens for.
	Secrets   []broker.Secret
	Audiences []string
	// Caps are those of the template's newest settings.
	Caps driver.Caps
}

// Template is what the service knows of a template beside its pool.
type Template struct {
	Terms
	// Tried is closed once it has been built, or a build has failed.
	Tried <-chan struct{}
	// Driver, Level and ImageDigest are those of the last build that succeeded or, until one has, as configured.
	Driver      driver.Info
	Level       driver.Level
	ImageDigest string
	// Failure is why the last build failed, or nil. It is the operator's alone.
	Failure error
	RetryAt time.Time
}

// Service is safe for concurrent use. Its API's methods take a context from Identify.
type Service struct {
	config   Config
	clock    clockwork.Clock
	log      *slog.Logger
	metrics  metrics
	macKey   []byte
	sealer   sealer
	schedule schedule
	waking   waking
	shares   account.Shares
	// collecting holds each tenant's *unrecordedOutputs.
	collecting sync.Map
	// leaving is set once leases are to outlive the service.
	leaving, draining atomic.Bool
	admitting         atomic.Int32
	// creating holds the IDs of leases that may be stored, and are not yet in leases.
	creating sync.Map
	// tenantValues holds what Live.TenantValue has made.
	tenantValues sync.Map
	// patience ends when the service will wait no longer for guests and stores.
	patience     context.Context
	losePatience context.CancelFunc
	// closing ends when Close is called.
	closing context.Context
	stop    context.CancelFunc
	loops   sync.WaitGroup
	// work counts acquires and leases. It grows from zero only under mu, and not once closing has ended.
	work sync.WaitGroup

	mu sync.Mutex
	// leases holds each lease from its first record until its last.
	leases map[string]*Live
	// acquiring holds the idempotency keys of acquires in flight, each with a channel that their end closes.
	acquiring map[tenantKey]chan struct{}
	// refusedAt is when the store last refused each tenant a lease, or had one for its key.
	refusedAt map[string]time.Time
	// lastStamp keeps IDs in order when the clock stands still.
	lastStamp int64
}

var (
	_ api.LeaseServiceHandler    = (*Service)(nil)
	_ api.OperatorServiceHandler = (*Service)(nil)
)

// New takes over the leases that the last service left, and starts the service's loops. It must be closed.
func New(ctx context.Context, config Config) (*Service, error) {
	macKey, err := hkdf.Key(sha256.New, config.SigningKey.Seed(), nil, "warmpool tokens and requests", sha256.Size)
	if err != nil {
		return nil, err
	}
	s := &Service{
		config: config, clock: config.Clock, log: config.Logger, metrics: newMetrics(config.Registerer), macKey: macKey,
		schedule: schedule{clock: config.Clock, changed: make(chan struct{}, 1)},
		waking:   waking{turn: make(chan struct{}, 1)},
		leases:   map[string]*Live{}, acquiring: map[tenantKey]chan struct{}{}, refusedAt: map[string]time.Time{},
	}
	if s.sealer, err = newSealer(config.SigningKey); err != nil {
		return nil, err
	}
	s.patience, s.losePatience = context.WithCancel(context.Background())
	s.closing, s.stop = context.WithCancel(context.Background())
	if err := s.inherit(ctx); err != nil {
		return nil, fmt.Errorf("take over from the last run: %w", err)
	}
	s.loops.Go(func() { s.schedule.run(s.patience) })
	s.loops.Go(func() { s.keepPruned(s.closing) })
	return s, nil
}

// Close refuses acquires, ends every lease and waits for their receipts. Outputs
// that are not collected when ctx ends have failed. It stops the pool, and leaves closing it to its owner.
func (s *Service) Close(ctx context.Context) {
	for _, live := range s.refuse() {
		live.end(api.EndShutdown, "", "")
	}
	s.wait(ctx)
}

// refuse stops admission for good, and returns the leases that there are.
func (s *Service) refuse() []*Live {
	s.mu.Lock()
	s.stop()
	leases := slices.Collect(maps.Values(s.leases))
	s.mu.Unlock()
	s.config.Pool.Stop()
	return leases
}

func (s *Service) wait(ctx context.Context) {
	defer context.AfterFunc(ctx, s.losePatience)()
	s.work.Wait()
	s.losePatience()
	s.loops.Wait()
}

func shuttingDown() error {
	return api.Retryf(api.ReasonUnavailable, time.Second, "the service is shutting down")
}

// unrecorded logs a write that failed, and returns what to tell the caller, whose request had no effect.
func (s *Service) unrecorded(ctx context.Context, err error) error {
	s.recordFailed(ctx, err)
	return api.Retryf(api.ReasonUnavailable, time.Second, "the service cannot write its records, so it did nothing; its log says why")
}

func (s *Service) recordFailed(ctx context.Context, err error) {
	s.metrics.recordFailures.Inc()
	s.log.ErrorContext(ctx, "record not written", "error", err)
}

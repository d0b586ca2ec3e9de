// Package cluster makes the nodes that share a Redis store one pool.
//
// A lease belongs to the node that runs its instance, which its ID names. That
// node alone changes it, and any other passes its calls on over a link that only
// holders of the cluster key can open. Redis holds the records and decides
// admission; no byte of a command or a file goes through it. When a node has
// been silent for LostAfter, and its link too, the others fence it and end its leases.
package cluster

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/tenant"
	"github.com/warmpool/warmpool/proofs/keyfile"
)

// DefaultLostAfter leaves time for a service to restart and adopt its leases.
const DefaultLostAfter = time.Minute

// What a node of a cluster keeps in its state folder.
const (
	KeyFile = "cluster.key"
	// NodeFile is made once the node has the pool's keys.
	NodeFile   = "node.id"
	outboxDir  = "outbox"
	journalDir = "receipts"
)

// Config is the operator's settings. Only Store is required.
type Config struct {
	// Store, Roots and Certificates are as in store.RedisConfig.
	Store        string
	Roots        *x509.CertPool
	Certificates []tls.Certificate
	// KeyFile holds the secret that all nodes share. The first node of a pool makes it, if need be.
	KeyFile string
	// Name is for people. It defaults to the host's.
	Name string
	// Listen is the link's address. Without a host it is the one that reaches
	// Redis, and without a port any that is free. Advertise is where others find it, if not there.
	Listen, Advertise string
	LostAfter         time.Duration
}

// Host is what a Cluster needs of its node.
type Host struct {
	StateDir string
	// Used is whether a service has run on StateDir.
	Used bool
	// MaxRecordBytes is records.max_size.
	MaxRecordBytes int64
	// Keys are files that every node must hold alike, each with a function that makes it if it is missing.
	Keys       map[string]func(path string) error
	Logger     *slog.Logger
	Registerer prometheus.Registerer
}

// Cluster is one node's part in a pool. It is safe for concurrent use.
type Cluster struct {
	*secret
	config  Config
	id      string
	log     *slog.Logger
	metrics metrics
	records *store.Redis
	// sealedKeys are offered to Redis again when it has lost them.
	sealedKeys map[string][]byte

	listener  net.Listener
	server    *http.Server
	transport *http.Transport
	// service and tenants are set by Start, with beating held. Until then only heartbeats run.
	service *service.Service
	tenants *tenant.Registry

	// beating is held for a heartbeat, and guards the fields below it.
	beating sync.Mutex
	// heardSince is when the present run of answered heartbeats began.
	heardSince time.Time
	revision   string
	// trouble is what the last heartbeat failed with, so that the log has it once.
	trouble error
	// unconfirmed is set while the store may know less of this node's leases than it does.
	unconfirmed atomic.Bool
	// peers holds the other nodes by ID. The map is replaced, never changed.
	peers atomic.Pointer[map[string]*peer]

	life  context.Context
	stop  context.CancelFunc
	loops sync.WaitGroup
}

var (
	_ service.Cluster = (*Cluster)(nil)
	_ tenant.Peers    = (*Cluster)(nil)
)

// Join opens the store, takes the pool's keys, and sends what the last run left
// unsent. The node gets no calls from others until Start. It must be closed.
func Join(ctx context.Context, config Config, host Host) (_ *Cluster, err error) {
	hostname, _ := os.Hostname()
	config.Name, config.LostAfter = cmp.Or(config.Name, hostname), cmp.Or(config.LostAfter, DefaultLostAfter)
	config.KeyFile = cmp.Or(config.KeyFile, filepath.Join(host.StateDir, KeyFile))
	c := &Cluster{config: config, log: host.Logger, sealedKeys: map[string][]byte{}}
	c.peers.Store(&map[string]*peer{})
	c.life, c.stop = context.WithCancel(context.Background())
	defer func() {
		if err != nil {
			err = errors.Join(err, c.release())
		}
	}()
	idFile := filepath.Join(host.StateDir, NodeFile)
	var joined bool
	if c.id, joined, err = nodeID(idFile); err != nil {
		return nil, err
	}
	if !joined {
		// Any receipts here are an earlier pool's.
		if err := os.RemoveAll(filepath.Join(host.StateDir, journalDir)); err != nil {
			return nil, err
		}
	}
	c.records, err = store.OpenRedis(ctx, store.RedisConfig{
		URL: config.Store, Roots: config.Roots, Certificates: config.Certificates,
		Node: c.id, Outbox: filepath.Join(host.StateDir, outboxDir), Journal: filepath.Join(host.StateDir, journalDir),
		MaxBytes: host.MaxRecordBytes, Logger: c.log,
	})
	if err != nil {
		return nil, err
	}
	if _, err := c.records.Shared(ctx, sampleName); errors.Is(err, store.ErrNotFound) && joined && host.Used {
		return nil, fmt.Errorf("this node belongs to a pool, and %s holds none: no lease was ended. Restore Redis's data, or name the right database. "+
			"To start a new pool there, which ends this node's leases with no receipt, remove %s", store.RedactURL(config.Store), idFile)
	}
	if err := c.takeKeys(ctx, host.Keys); err != nil {
		return nil, err
	}
	if !joined {
		if err := keyfile.Create(idFile, []byte(c.id+"\n")); err != nil {
			return nil, err
		}
	}
	if err := c.openLink(ctx); err != nil {
		return nil, fmt.Errorf("the link to other nodes: %w", err)
	}
	roll, err := c.records.Join(ctx, c.news(stateStarting))
	if err == nil {
		c.heardSince, c.metrics = time.Now(), newMetrics(host.Registerer, c)
		c.takeRoll(roll)
		// Adopting leases may take longer than the others wait for a silent node.
		c.loops.Go(func() { c.every(c.beat) })
		err = errors.Join(c.records.Resend(), c.records.Flush(ctx))
	}
	if err != nil {
		return nil, fmt.Errorf("join the pool: %w", err)
	}
	return c, nil
}

// Node implements service.Cluster.
func (c *Cluster) Node() string { return c.id }

// Records implements service.Cluster.
func (c *Cluster) Records() *store.Redis { return c.records }

// Start serves other nodes' calls with api, and returns the handler for clients, which passes theirs on where it must.
func (c *Cluster) Start(ctx context.Context, svc *service.Service, tenants *tenant.Registry, api http.Handler) http.Handler {
	c.beating.Lock()
	c.service, c.tenants = svc, tenants
	c.beating.Unlock()
	c.unconfirmed.Store(true)
	c.server.Handler = c.linkHandler(api)
	c.loops.Go(func() { _ = c.server.Serve(c.listener) })
	c.beat(ctx)
	c.tellAll(ctx, rollPath, nil)
	c.loops.Go(func() { c.every(c.catchUp) })
	c.loops.Go(func() { c.every(c.watchPeers) })
	c.log.InfoContext(ctx, "joined the pool", "node", c.id, "link", c.config.Advertise, "store", store.RedactURL(c.config.Store))
	return c.route(api)
}

func (c *Cluster) every(step func(context.Context)) {
	ticker := time.NewTicker(c.pulse())
	defer ticker.Stop()
	for {
		step(c.life)
		select {
		case <-c.life.Done():
			return
		case <-ticker.C:
		}
	}
}

// Close leaves the pool, once the service has stopped. A node that leaves leases running has LostAfter to come back for them.
func (c *Cluster) Close() error {
	c.stop()
	_ = c.server.Close()
	c.loops.Wait()
	ctx, cancel := context.WithTimeout(context.Background(), linkHang)
	defer cancel()
	if err := c.leave(ctx); err != nil {
		c.log.WarnContext(ctx, "the pool was not told that this node left", "error", err, "unsent_records", c.records.Unsent())
	}
	return c.release()
}

func (c *Cluster) leave(ctx context.Context) error {
	c.beating.Lock()
	defer c.beating.Unlock()
	if _, err := c.records.Beat(ctx, c.news(stateStopped)); err != nil {
		return err
	}
	if err := c.records.Flush(ctx); err != nil {
		return err
	}
	if err := c.records.Leave(ctx); err != nil {
		return err
	}
	c.tellAll(ctx, rollPath, nil)
	return nil
}

func (c *Cluster) release() error {
	c.stop()
	c.loops.Wait()
	if c.listener != nil {
		_ = c.listener.Close() // The server has closed it, if it served.
		c.transport.CloseIdleConnections()
	}
	if c.records == nil {
		return nil
	}
	return c.records.Close()
}

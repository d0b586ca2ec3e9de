//go:build standin

package controlplane

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/jonboulle/clockwork"
	"github.com/prometheus/client_golang/prometheus"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/lease/tenant"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/sizing"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/reset"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// machine does nothing, in this process.
type machine struct {
	driver.Machine
	exited chan struct{}
	exit   func()
}

func (*machine) PID() int                        { return os.Getpid() }
func (m *machine) Exited() <-chan struct{}       { return m.exited }
func (*machine) Park(context.Context) error      { return nil }
func (*machine) Yield(bool) error                { return nil }
func (*machine) Wake(context.Context) error      { return nil }
func (m *machine) Destroy(context.Context) error { m.exit(); return nil }

func (*machine) LostWrites(context.Context) (bool, error) { return false, nil }

// ScratchFile may be any regular file.
func (*machine) ScratchFile() string { return "/proc/self/exe" }

// agree is an agent that says that it has done whatever it is asked.
func agree(channel io.ReadWriteCloser) {
	if session, err := wire.NewLine(channel).Accept(); err == nil {
		_ = session.Serve(func(call *wire.Stream) { go call.Finish(&wire.Done{}) }) //nolint:errcheck // The host has gone.
	}
}

// standIns share one folder, since making it is a machine's cost.
func standIns(t *template.Template, dir string) func(context.Context) (*template.Instance, error) {
	return func(ctx context.Context) (*template.Instance, error) {
		host, agent := net.Pipe()
		go agree(agent)
		conn, err := guest.Connect(ctx, host, guest.Options{})
		m := &machine{exited: make(chan struct{})}
		m.exit = sync.OnceFunc(func() { close(m.exited) })
		return &template.Instance{ID: "vm-" + rand.Text()[:16], Dir: dir, Template: t, Machine: m, Guest: conn}, err
	}
}

// nothing is the estate of a first start.
type nothing struct{ service.Estate }

func (nothing) Take(context.Context, []string) (map[string]*template.Instance, error) {
	return nil, nil //nolint:nilnil // There are none.
}

// plane is one node, but for its machines.
type plane struct {
	client *lease.Client
	pool   *reset.Pool
	redis  *redistest.Server
}

// start keeps spare instances ready beside live. Redis syncs once a second, as the embedded store does.
func start(b *testing.B, kind string, live, spare int) *plane {
	ctx, dir, log, p := b.Context(), b.TempDir(), slog.New(slog.DiscardHandler), &plane{}
	metrics, tried := prometheus.NewRegistry(), make(chan struct{})
	close(tried)
	templates := map[string]*service.Template{api.DefaultTemplate: {Tried: tried}}
	config := service.Config{
		Broker: must(broker.New(broker.Config{StateDir: dir, Registerer: metrics})), Estate: nothing{},
		Disk: account.NewDisk(func() int64 { return 1 << 60 }, 0), Pace: account.NewPace(runtime.GOMAXPROCS(0)),
		Templates: func() map[string]*service.Template { return templates }, MaxRecordBytes: 1 << 30,
		Clock: clockwork.NewRealClock(), Logger: log, Tracer: noop.Tracer{}, Registerer: metrics,
	}
	_, config.SigningKey, _ = ed25519.GenerateKey(nil)
	prover := must(proofs.New(proofs.Config{Broker: config.Broker}))
	defer prover.Close()
	built := must(template.Build(ctx, templatetest.Config(b)))
	ladder := must(reset.StandIn(ctx, reset.Config{Template: built, Prover: prover, Logger: log, Metrics: reset.NewMetrics(metrics)}, standIns(built, dir)))

	var peers tenant.Peers
	var member *cluster.Cluster
	if kind == "redis" {
		p.redis = redistest.Start(b, "appendfsync everysec")
		member = must(cluster.Join(ctx, cluster.Config{Store: p.redis.URL()}, cluster.Host{StateDir: dir, Logger: log, Registerer: metrics}))
		config.Store, config.Cluster, peers = member.Records(), member, member
		b.Cleanup(func() { _ = member.Close() })
	} else {
		config.Store = must(store.OpenSQLite(ctx, filepath.Join(dir, "records.db")))
		b.Cleanup(func() { _ = config.Store.Close() })
	}
	config.Tenants = must(tenant.Open(ctx, config.Store, peers, config.Clock, filepath.Join(dir, "admin.key")))
	p.pool = must(reset.NewPool(pool.Config{Host: sizing.Host{Memory: 1 << 60}, Logger: log, Registerer: metrics}))
	config.Pool = p.pool
	svc, mux := must(service.New(ctx, config)), http.NewServeMux()
	svc.Register(mux)
	handler := svc.Authenticate(mux)
	if member != nil {
		handler = member.Start(ctx, svc, config.Tenants, handler)
	}
	server := httptest.NewServer(handler)
	b.Cleanup(func() {
		svc.Close(context.Background())
		server.Close()
		_ = p.pool.Close()
	})
	must(0, p.pool.Set(pool.Template{Name: api.DefaultTemplate, WarmMin: spare, WarmMax: live + 4*spare}, ladder))
	<-p.pool.Ready()

	// The tenant has limits, so that they are checked.
	key := must(config.Tenants.Create(ctx, "", &api.CreateTenantRequest{Name: "bench", MaxLeases: 1 << 20, Rate: 1e6}))
	p.client = must(lease.New(lease.Config{URL: server.URL, Key: key}))
	b.Cleanup(p.client.Close)
	return p
}

// Package serve runs one service from a configuration: its node, listeners,
// health checks, metrics and telemetry. `warmpool serve` and the pool that a
// one-shot command starts for itself are both this.
package serve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/config"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/dashboard"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/telemetry"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/node"
)

// At shutdown, outputs get outputsGrace to reach their store, and then replies get repliesGrace to be read.
const (
	outputsGrace = time.Minute
	repliesGrace = 2 * time.Second
)

// leaveGrace is what calls in flight get when the service leaves, and then outputs. No new call is served meanwhile.
const leaveGrace = 10 * time.Second

// Options are what a configuration does not say.
type Options struct {
	StateDir string
	Console  slog.Handler
	Version  string
	// Lasting is set where leases may outlive the service, by AbandonAfter at most.
	Lasting      bool
	AbandonAfter time.Duration
	// Reload, if it is set, serves the operator's call of that name.
	Reload func(context.Context) (needRestart []string, err error)
}

// Server is a running service. Call its methods one at a time.
type Server struct {
	// URL is where it listens, and LocalURL where this machine reaches it without TLS.
	URL, LocalURL string
	// MetricsURL is where they are served, with a key or without.
	MetricsURL string
	Node       *node.Node
	Logger     *slog.Logger

	started *config.Config
	front   *front
	failed  chan error
	warden  *host.Warden
	// leaving is set when leases are to run on.
	leaving bool
	// undo holds what Close does, in the reverse order.
	undo []func() error
}

// Start serves the host's configuration. Templates are built in the background. The server must be closed.
func Start(ctx context.Context, h *host.Host, options Options) (*Server, error) {
	s := &Server{started: h.Config}
	if err := s.start(ctx, h, options); err != nil {
		s.leaving = options.Lasting
		return nil, errors.Join(err, s.unwind())
	}
	return s, nil
}

func (s *Server) start(ctx context.Context, h *host.Host, options Options) error {
	if err := forbidCoreDumps(); err != nil {
		return fmt.Errorf("turn core dumps off: %w", err)
	}
	boundGarbage()
	signals := telemetry.New(ctx, options.Console, options.Version)
	s.Logger, s.undo = signals.Logger, append(s.undo, func() error { signals.Close(); return nil })
	settings, err := Resolve(ctx, h)
	if err != nil {
		return err
	}
	if settings.Cluster, err = clusterOf(h.Config); err != nil {
		return err
	}
	if s.front, err = listen(ctx, h.Config); err != nil {
		return err
	}
	s.URL, s.LocalURL = s.front.url, s.front.localURL
	s.MetricsURL = s.URL + "/metrics"
	if s.front.metrics != nil {
		s.MetricsURL = "http://" + s.front.metrics.Addr().String() + "/metrics"
	}
	mux, metricsMux := http.NewServeMux(), http.NewServeMux()
	server, metricsServer := newHTTPServer(s.Logger), newHTTPServer(s.Logger)
	var serving sync.WaitGroup
	stopServing := func(grace time.Duration) {
		ctx, cancel := context.WithTimeout(context.Background(), grace)
		defer cancel()
		if server.Shutdown(ctx) != nil {
			_ = server.Close()
		}
		_ = metricsServer.Close()
		s.front.close()
		serving.Wait()
	}
	s.undo = append(s.undo, func() error { stopServing(repliesGrace); return nil })

	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	settings.StateDir, settings.Broker.Issuer = options.StateDir, strings.TrimRight(cmp.Or(h.Config.URL, s.URL), "/")+broker.PathPrefix
	settings.Logger, settings.Tracer, settings.Registerer = s.Logger, signals.Tracer, metrics
	settings.Drivers, settings.Reload = h.Driver, options.Reload
	if s.Node, err = node.Start(ctx, settings); err != nil {
		return err
	}
	s.undo = append(s.undo, func() error {
		end, grace := s.Node.Close, outputsGrace
		// A node that closes goes first, which ends the calls that the HTTP server would wait for.
		if s.leaving {
			s.Node.Quiesce()
			stopServing(leaveGrace)
			end, grace = s.Node.Leave, leaveGrace
		}
		ctx, cancel := context.WithTimeout(context.Background(), grace)
		defer cancel()
		return end(ctx)
	})
	if options.Lasting {
		if s.warden, err = host.StartWarden(options.StateDir, options.AbandonAfter); err != nil {
			return err
		}
	}

	board := dashboard.Start(dashboard.Config{Node: s.Node, Metrics: metrics, Logger: s.Logger})
	s.undo = append(s.undo, func() error { board.Close(); return nil })
	board.Register(mux)
	mux.Handle("/", s.Node.Handler())
	s.monitoring(mux, metricsMux, metrics)
	server.Handler = s.Node.Gate().Handler(mux)
	s.failed = make(chan error, len(s.front.listeners)+1)
	for _, listener := range s.front.counted(s.Node.Gate()) {
		serving.Go(func() { s.failed <- server.Serve(listener) })
	}
	if s.front.metrics != nil {
		metricsServer.Handler = s.Node.Gate().Handler(metricsMux)
		serving.Go(func() { s.failed <- metricsServer.Serve(s.Node.Gate().Listener(s.front.metrics)) })
	}
	withdraw, err := announce(options.StateDir, s.LocalURL)
	if err == nil {
		s.undo = append(s.undo, withdraw)
	}
	return err
}

// Failed gets the error of a listener that stops by itself.
func (s *Server) Failed() <-chan error { return s.failed }

// Reload takes up the templates and certificate of a new configuration, and returns
// the other settings that differ from those at the start. On an error nothing has changed.
func (s *Server) Reload(ctx context.Context, h *host.Host) ([]string, error) {
	if s.started.Sets("templates") && !h.Config.Sets("templates") {
		return nil, h.Config.Errorf("templates", "there are none, as in a file that was cut short: list them, or restart to serve the default")
	}
	settings, err := Resolve(ctx, h)
	if err == nil {
		err = s.front.loadCertificate(h.Config)
	}
	if err != nil {
		return nil, err
	}
	s.Node.Reload(settings.Templates)
	waiting := needRestart(s.started, h.Config)
	if waiting != nil {
		s.Logger.WarnContext(ctx, "some changed settings apply only after a restart", "settings", strings.Join(waiting, ", "))
	}
	return waiting, nil
}

func needRestart(old, next *config.Config) (names []string) {
	for name, pair := range map[string][2]any{
		"listen": {old.Listen, next.Listen}, "url": {old.URL, next.URL}, "tls": {old.TLS.Cert == "", next.TLS.Cert == ""},
		"host": {old.Host, next.Host}, "owners": {old.Owners, next.Owners}, "records": {old.Records, next.Records},
		"store": {old.Store, next.Store}, "cluster": {old.Cluster, next.Cluster},
		"outputs": {old.Outputs, next.Outputs}, "upstream": {old.Upstream, next.Upstream}, "metrics": {old.Metrics, next.Metrics},
	} {
		if !reflect.DeepEqual(pair[0], pair[1]) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// Close ends every lease with its receipt, destroys every instance, and sends the last telemetry.
func (s *Server) Close() error {
	if s.warden == nil {
		return s.unwind()
	}
	s.warden.Hurry() // In case a second signal cuts this short.
	err := s.unwind()
	if err == nil {
		s.warden.Dismiss()
	}
	return err
}

// Leave takes the place of Close in a Lasting server. Calls in flight finish, and leases run on for the next start.
func (s *Server) Leave() error {
	s.leaving = true
	defer s.warden.HandOver()
	return s.unwind()
}

func (s *Server) unwind() error {
	var errs []error
	for _, undo := range slices.Backward(s.undo) {
		errs = append(errs, undo())
	}
	s.undo = nil
	return errors.Join(errs...)
}

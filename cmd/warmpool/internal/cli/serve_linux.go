package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"

	"github.com/warmpool/warmpool/cmd/warmpool/internal/host"
	"github.com/warmpool/warmpool/cmd/warmpool/internal/serve"
	"github.com/warmpool/warmpool/lease"
)

type serveCmd struct {
	hostFlags
	Listen       string        `placeholder:"ADDR" help:"Where to listen, in place of the configuration's (127.0.0.1:7420)."`
	AbandonAfter time.Duration `default:"1h" placeholder:"D" help:"How long leased machines outlive this service if no other takes them over (1h)."`
	LogLevel     slog.Level    `default:"info" help:"debug, info, warn or error."`
	LogFormat    string        `default:"text" enum:"text,json" help:"text or json."`
}

func (c *serveCmd) Run(ctx context.Context, con *console) (err error) {
	reloads := make(chan os.Signal, 1)
	signal.Notify(reloads, syscall.SIGHUP)
	// A log reader that goes away must not take the leases with it.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	var logs slog.Handler = slog.NewTextHandler(con.stderr, &slog.HandlerOptions{Level: c.LogLevel})
	if c.LogFormat == "json" {
		logs = slog.NewJSONHandler(con.stderr, &slog.HandlerOptions{Level: c.LogLevel})
	}
	h, err := c.openLasting(logs)
	if err != nil {
		return err
	}
	asked := make(reloadCalls)
	server, err := serve.Start(ctx, h, serve.Options{
		StateDir: lease.StateDir(), Console: logs, Version: version(), Lasting: true, AbandonAfter: c.AbandonAfter, Reload: asked.call,
	})
	if _, stopped := interrupted(ctx); stopped && err != nil {
		return nil
	} else if err != nil {
		return err
	}
	log := server.Logger
	log.InfoContext(ctx, "listening", "url", server.URL, "metrics", server.MetricsURL,
		"admin_key", filepath.Join(lease.StateDir(), lease.KeyFile), "version", version())
	stop := server.Leave
	defer func() { err = errors.Join(err, stop()) }()
	// So that `systemctl restart` returns once leases are adopted and calls are answered.
	if _, err := daemon.SdNotify(true, daemon.SdNotifyReady); err != nil {
		return fmt.Errorf("notify systemd: %w", err)
	}

	warming, stopWarming := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if server.Node.WaitReady(warming) == nil {
			log.InfoContext(ctx, "ready: try `warmpool run -- uname -a`, or `warmpool dashboard`")
		}
	})
	defer watcher.Wait()
	defer stopWarming()

	for {
		select {
		case <-ctx.Done():
			if received, _ := interrupted(ctx); received == syscall.SIGTERM {
				log.InfoContext(ctx, "stopping: leases run on for the next start, or until `warmpool sweep`", "abandon_after", c.AbandonAfter)
				return nil
			}
			stop = server.Close
			log.InfoContext(ctx, "stopping: every lease ends now", "cause", context.Cause(ctx))
			return nil
		case err := <-server.Failed():
			return err
		case <-reloads:
			c.reload(ctx, server, logs)
		case reply := <-asked:
			reply <- c.reload(ctx, server, logs)
		}
	}
}

type reloaded struct {
	needRestart []string
	err         error
}

// reloadCalls takes the API's calls to the one goroutine that uses the server.
type reloadCalls chan chan reloaded

func (r reloadCalls) call(ctx context.Context) ([]string, error) {
	reply := make(chan reloaded, 1)
	select {
	case r <- reply:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	result := <-reply
	return result.needRestart, result.err
}

func (c *serveCmd) reload(ctx context.Context, server *serve.Server, logs slog.Handler) (result reloaded) {
	h, err := c.openLasting(logs)
	if err == nil {
		result.needRestart, err = server.Reload(ctx, h)
	}
	if err != nil {
		server.Logger.ErrorContext(ctx, "not reloaded: the old configuration still serves", "error", err)
		return reloaded{err: err}
	}
	server.Logger.InfoContext(ctx, "reloaded")
	return result
}

func (c *serveCmd) openLasting(logs slog.Handler) (*host.Host, error) {
	configuration, err := c.load(c.Listen)
	if err != nil {
		return nil, err
	}
	return host.Open(configuration, host.Options{Progress: slog.NewLogLogger(logs, slog.LevelInfo).Writer()})
}

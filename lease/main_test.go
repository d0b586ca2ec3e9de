package lease_test

import (
	"context"
	"errors"
	"flag"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

// The tests and examples share one service. Those that leave a lease usable share one of those too.
var (
	svc    *servicetest.Service
	client *lease.Client
	shared *lease.Lease
)

// patience detects a hang. Nothing is timed against it.
const patience = 2 * time.Minute

func TestMain(m *testing.M) {
	// The command line is parsed later, so its flags still win.
	check(errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "300"), flag.Set("rapid.nofailfile", "true")))
	os.Exit(run(m))
}

func run(m *testing.M) int {
	svc = must(servicetest.New(func(c *node.Config) { c.Templates[0].Build.Caps.Disk = 64 << 20 }))
	defer func() { check(svc.Close()) }()
	check(svc.Node.WaitReady(context.Background()))
	check(errors.Join(os.Setenv("WARMPOOL_URL", svc.URL), os.Setenv("WARMPOOL_KEY", svc.Key)))
	client = must(lease.New(lease.Config{}))
	shared = must(client.Acquire(context.Background(), lease.Request{Wait: patience}))
	return m.Run()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(err error) { must(0, err) }

func errOf[T any](_ T, err error) error { return err }

func acquire(t *testing.T, c *lease.Client, request lease.Request) *lease.Lease {
	request.Wait = patience
	l := must(c.Acquire(t.Context(), request))
	t.Cleanup(func() {
		l.StopRenewing()
		_ = client.Lease(l.ID()).Close()
	})
	return l
}

func sh(script string) []string { return []string{"sh", "-c", script} }

// shell runs a script that must succeed, and returns its trimmed output.
func shell(t *testing.T, l *lease.Lease, script string) string {
	t.Helper()
	result, err := l.Run(t.Context(), "sh", "-ec", script)
	if err != nil || !result.Exit.OK() {
		t.Fatalf("%s: %+v, %v", script, result, err)
	}
	return strings.TrimSpace(result.Stdout)
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %.300v, want %.300v", what, got, want)
	}
}

func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got the error %v, want %v", err, want)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never: %s", what)
		}
	}
}

// writerFunc is output that a test reacts to.
type writerFunc func([]byte) error

func (f writerFunc) Write(p []byte) (int, error) { return len(p), f(p) }

// network is a bad one between a client and the service.
type network struct {
	// Each of the next cuts connections breaks once the service has sent more than down bytes on it, or the client more than up.
	cuts, down, up atomic.Int64
	// silent swallows all that the service sends.
	silent atomic.Bool
}

const unlimited = 1 << 60

func (n *network) cut(times, down, up int64) {
	n.down.Store(down)
	n.up.Store(up)
	n.cuts.Store(times)
}

// badNetwork returns a client that reaches the service through one.
func badNetwork(t *testing.T, reconnectFor time.Duration) (*network, *lease.Client) {
	n, listener := &network{}, must(net.Listen("tcp", "127.0.0.1:0"))
	var relays sync.WaitGroup
	t.Cleanup(func() {
		check(listener.Close())
		relays.Wait()
	})
	relays.Go(func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far := must(net.Dial("tcp", strings.TrimPrefix(svc.URL, "http://")))
			sever := func() { _, _ = near.Close(), far.Close() }
			context.AfterFunc(t.Context(), sever)
			relays.Go(func() { n.relay(far, near, &n.up, sever) })
			relays.Go(func() { n.relay(near, far, &n.down, sever) })
		}
	})
	return n, must(lease.New(lease.Config{URL: "http://" + listener.Addr().String(), ReconnectFor: reconnectFor}))
}

func (n *network) relay(to, from net.Conn, limit *atomic.Int64, sever func()) {
	defer sever()
	var passed int64
	_, _ = io.Copy(writerFunc(func(p []byte) error {
		if passed += int64(len(p)); passed > limit.Load() && n.cuts.Load() > 0 && n.cuts.Add(-1) >= 0 {
			return io.ErrClosedPipe
		}
		if limit == &n.down && n.silent.Load() {
			return nil
		}
		return errOf(to.Write(p))
	}), from)
}

package lease

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/api"
)

// standIn is a service in virtual time, whose calls take as long as a test likes.
type standIn struct {
	api.UnimplementedLeaseServiceHandler
	api.UnimplementedWorkServiceHandler
	// stopped, once closed, is SIGSTOP: connections are accepted, and nothing is answered.
	stopped chan struct{}
	// delay is how long a renewal with the lease's own TTL takes to arrive.
	delay time.Duration

	mu   sync.Mutex
	keys map[string]bool
	ttls []string
}

func (s *standIn) Acquire(_ context.Context, request *api.AcquireRequest) (*api.AcquireResponse, error) {
	time.Sleep(time.Second)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.keys[request.GetIdempotencyKey()] = true
	return &api.AcquireResponse{Lease: &api.Lease{Id: "ls-1", State: api.StateActive, ExpiresIn: "30s"}}, nil
}

func (s *standIn) Renew(_ context.Context, request *api.RenewRequest) (*api.RenewResponse, error) {
	ttl := request.GetTtl()
	if ttl == "" {
		ttl = "30s"
		time.Sleep(s.delay)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.ttls = append(s.ttls, ttl)
	return &api.RenewResponse{Lease: &api.Lease{ExpiresIn: ttl}}, nil
}

// pass takes an hour, or for ever if the service is stopped meanwhile.
func (s *standIn) pass(ctx context.Context) error {
	select {
	case <-time.After(time.Hour):
		return nil
	case <-s.stopped:
		<-ctx.Done()
		return ctx.Err()
	}
}

func (s *standIn) GetReceipt(ctx context.Context, _ *api.GetReceiptRequest) (*api.GetReceiptResponse, error) {
	return &api.GetReceiptResponse{}, s.pass(ctx)
}

func (s *standIn) Exec(ctx context.Context, _ *api.ExecRequest, stream *connect.ServerStream[api.ExecResponse]) error {
	return errors.Join(stream.Send(&api.ExecResponse{Event: &api.Event{}}), s.pass(ctx),
		stream.Send(&api.ExecResponse{Event: &api.Event{Exit: &api.Exit{Reason: Exited}}}))
}

type pipes struct {
	net.Listener
	accepted chan net.Conn
	closed   <-chan struct{}
}

func (p pipes) Close() error { return nil }

func (p pipes) Accept() (net.Conn, error) {
	select {
	case conn := <-p.accepted:
		return conn, nil
	case <-p.closed:
		return nil, net.ErrClosed
	}
}

func serveStandIn(t *testing.T) (*standIn, *Client) {
	s, mux := &standIn{stopped: make(chan struct{}), keys: map[string]bool{}}, http.NewServeMux()
	mux.Handle(api.NewLeaseServiceHandler(s))
	mux.Handle(api.NewWorkServiceHandler(s))
	mux.HandleFunc("GET /v1/leases/ls-1/files/", func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).Flush()
		_ = s.pass(r.Context())
	})
	mux.HandleFunc("GET /v1/leases/ls-1/ports/", func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		_, _ = io.WriteString(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n\r\n")
		_ = s.pass(t.Context())
	})
	listener := pipes{accepted: make(chan net.Conn), closed: t.Context().Done()}
	server := &http.Server{BaseContext: func(net.Listener) context.Context { return t.Context() }}
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-s.stopped:
			<-r.Context().Done()
		default:
			mux.ServeHTTP(w, r)
		}
	})
	go func() { _ = server.Serve(listener) }()
	client, err := New(Config{URL: "http://127.0.0.1:1", Key: "key"})
	if err != nil {
		t.Fatal(err)
	}
	client.transport.Proxy, client.transport.DialContext = nil, func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		select {
		case listener.accepted <- far:
			return near, nil
		case <-listener.closed:
			return nil, net.ErrClosed
		}
	}
	t.Cleanup(func() {
		_ = server.Close()
		client.Close()
		// What was due has to run out before virtual time may end.
		time.Sleep(time.Minute)
	})
	return s, client
}

// longCalls each wait for the stand-in's hour.
var longCalls = map[string]func(context.Context, *Lease) error{
	"a receipt": func(ctx context.Context, l *Lease) error {
		_, err := l.Receipt(ctx)
		return err
	},
	"a command": func(ctx context.Context, l *Lease) error {
		_, err := l.Run(ctx, "sleep")
		return err
	},
	"a download": func(ctx context.Context, l *Lease) error {
		_, err := l.Files().ReadFile(ctx, "a")
		return err
	},
	"a connection": func(ctx context.Context, l *Lease) error {
		conn, err := l.Dial(ctx, 80)
		if err != nil {
			return err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
		_, err = io.ReadAll(conn)
		return err
	},
}

func TestAQuietCallOutlastsEveryDeadlineOfTheClient(t *testing.T) {
	for name, call := range longCalls {
		synctest.Test(t, func(t *testing.T) {
			_, client := serveStandIn(t)
			if err := call(t.Context(), client.Lease("ls-1")); err != nil {
				t.Errorf("%s gave %v", name, err)
			}
		})
	}
}

func TestEveryCallFailsInTimeWhenTheServiceIsStopped(t *testing.T) {
	for name, call := range longCalls {
		for _, after := range []time.Duration{0, time.Minute} {
			synctest.Test(t, func(t *testing.T) {
				s, client := serveStandIn(t)
				time.AfterFunc(after, func() { close(s.stopped) })
				synctest.Wait()
				limit := 15 * time.Second
				if name == "a command" && after > 0 {
					limit = 90 * time.Second // It tries to reconnect.
				}
				ctx, cancel := context.WithCancel(t.Context())
				defer time.AfterFunc(after+limit, cancel).Stop()
				if err := call(ctx, client.Lease("ls-1")); !errors.Is(err, ErrUnavailable) || !strings.Contains(err.Error(), "stopped") {
					t.Errorf("%s, stopped after %s, gave %v", name, after, err)
				}
			})
		}
	}
}

func TestGoroutinesThatShareARequestGetALeaseEach(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, client := serveStandIn(t)
		request := &api.AcquireRequest{}
		var calls sync.WaitGroup
		for range 8 {
			calls.Go(func() { _, _ = client.Leases.Acquire(t.Context(), request) })
			if synctest.Wait(); request.GetIdempotencyKey() != "" {
				t.Error("the caller's message was changed")
			}
		}
		if calls.Wait(); len(s.keys) != 8 || s.keys[""] {
			t.Errorf("eight acquires had the keys %v", s.keys)
		}
	})
}

func TestABackgroundRenewalNeverUndoesANewTTL(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, client := serveStandIn(t)
		s.delay = 2 * time.Second
		l, err := client.Acquire(t.Context(), Request{})
		if err != nil {
			t.Fatal(err)
		}
		defer l.StopRenewing()
		time.Sleep(11 * time.Second) // The first renewal is on its way.
		if _, err := l.Renew(t.Context(), time.Hour); err != nil {
			t.Fatal(err)
		}
		time.Sleep(time.Minute)
		s.mu.Lock()
		defer s.mu.Unlock()
		if _, since, _ := strings.Cut(strings.Join(s.ttls, " "), "1h"); len(s.ttls) < 2 || strings.Contains(since, "30s") {
			t.Errorf("the service was asked for %v", s.ttls)
		}
	})
}

// Package servicetest runs a whole service on loopback, with real guests, for tests.
package servicetest

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"sync/atomic"
	"testing"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// Service is a running service.
type Service struct {
	// Client is the operator's.
	Client
	URL string
	// Config is what the node was started with.
	Config node.Config
	Node   *node.Node

	server  *httptest.Server
	scratch string
	tenants atomic.Int64
}

// Client calls a service with one key, and never retries.
type Client struct {
	// Name is the tenant's, where that is known.
	Name, Key string
	// HTTP adds the key to every request.
	HTTP     *http.Client
	Leases   api.LeaseServiceClient
	Operator api.OperatorServiceClient
}

// New starts a service with a state folder of its own and one busybox template,
// "default", after change has had its way with that. It suits TestMain. Unless
// a test is about what comes before, call Node.WaitReady next.
func New(change func(*node.Config)) (_ *Service, err error) {
	s := &Service{server: httptest.NewUnstartedServer(nil)}
	defer func() {
		if err != nil {
			err = errors.Join(err, s.Close())
		}
	}()
	if s.scratch, err = os.MkdirTemp("", "warmpool-test-"); err != nil {
		return nil, err
	}
	build, err := templatetest.Defaults("")
	if err != nil {
		return nil, err
	}
	s.URL = "http://" + s.server.Listener.Addr().String()
	s.Config = node.Config{StateDir: s.scratch, Templates: []node.Template{{Build: build, Pool: pool.Template{WarmMin: 1, WarmMax: 4}}}}
	s.Config.Broker.Issuer = s.URL
	if change != nil {
		change(&s.Config)
	}
	if s.Node, err = node.Start(context.Background(), s.Config); err != nil {
		return nil, err
	}
	key, err := s.Node.AdminKey()
	if err != nil {
		return nil, err
	}
	s.server.Config, s.server.Listener = account.NewServer(), s.Node.Gate().Listener(s.server.Listener.(*net.TCPListener))
	s.server.Config.Handler = s.Node.Handler()
	s.server.Start()
	s.Client = s.As(key)
	s.Name = "admin"
	return s, nil
}

// Start is New and WaitReady, for a service that ends with the test.
func Start(tb testing.TB, change func(*node.Config)) *Service {
	tb.Helper()
	s, err := New(change)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := s.Close(); err != nil {
			tb.Error(err)
		}
	})
	if err := s.Node.WaitReady(tb.Context()); err != nil {
		tb.Fatal(err)
	}
	return s
}

// Close ends the service. It removes the state folder, unless the test chose that.
func (s *Service) Close() error {
	var err error
	if s.Node != nil {
		err = s.Node.Close(context.Background())
	}
	s.server.CloseClientConnections()
	s.server.Close()
	return errors.Join(err, os.RemoveAll(s.scratch))
}

// As returns a client that sends this key or token.
func (s *Service) As(key string) Client {
	client := &http.Client{Transport: bearer{key, s.server.Client().Transport}}
	return Client{Key: key, HTTP: client, Leases: api.NewLeaseServiceClient(client, s.URL), Operator: api.NewOperatorServiceClient(client, s.URL)}
}

// Tenant adds a tenant with no limits and a name of its own, and returns its client.
func (s *Service) Tenant(tb testing.TB) Client {
	tb.Helper()
	name := fmt.Sprintf("tenant-%d", s.tenants.Add(1))
	created, err := s.Operator.CreateTenant(tb.Context(), &api.CreateTenantRequest{Name: name})
	if err != nil {
		tb.Fatal(err)
	}
	client := s.As(created.GetKey())
	client.Name = name
	return client
}

// Acquire takes a lease that ends, at the latest, with the test.
func (c Client) Acquire(tb testing.TB, request *api.AcquireRequest) *api.Lease {
	tb.Helper()
	acquired, err := c.Leases.Acquire(tb.Context(), request)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		_, _ = c.Leases.Release(context.Background(), &api.ReleaseRequest{Lease: acquired.GetLease().GetId()})
	})
	return acquired.GetLease()
}

type bearer struct {
	key  string
	next http.RoundTripper
}

func (b bearer) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Header.Set("Authorization", "Bearer "+b.key)
	return b.next.RoundTrip(request)
}

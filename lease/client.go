// Package lease is the Go client of a warmpool service, and the one supported Go API.
//
//	client, err := lease.New(lease.Config{})
//	l, err := client.Acquire(ctx, lease.Request{})
//	defer l.Close()
//	result, err := l.Run(ctx, "uname", "-a")
//	fmt.Print(result.Stdout)
//
// A Lease renews itself until it is released, and Done tells when it is lost.
// No call hangs on a service that has stopped answering, with or without a deadline.
// Calls that are safe to repeat are retried when the connection fails; none
// allocates a lease or starts a command twice. Errors match this package's Err
// values with errors.Is. Everything is safe for concurrent use.
package lease

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/api"
)

// Config says where the service is. The zero value finds it.
type Config struct {
	// URL defaults to WARMPOOL_URL, and then to the service that runs from StateDir.
	URL string
	// Key defaults to WARMPOOL_KEY, and then, for that local service alone, to its admin key.
	Key string
	// StateDir defaults to the result of the function StateDir.
	StateDir string
	// TLS defaults to the system's roots.
	TLS *tls.Config
	// ReconnectFor is how long a running command's stream, and the calls of a handle
	// that renews its lease, wait for a service that is down. It defaults to a minute.
	ReconnectFor time.Duration
}

// Client talks to one service.
type Client struct {
	// Leases and Operator are the whole API, with this package's errors and retries.
	Leases   api.LeaseServiceClient
	Operator api.OperatorServiceClient

	url, bearer  string
	transport    *http.Transport
	watchdog     *watchdog
	work         api.WorkServiceClient
	reconnectFor time.Duration
}

// New makes a client. It sends nothing.
func New(config Config) (*Client, error) {
	address, key, err := discover(config)
	if err != nil {
		return nil, err
	}
	// HTTP/1.1 gives each stream a connection of its own: the fastest for bulk data, and one that can be upgraded.
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	dialer := net.Dialer{
		Timeout:         10 * time.Second,
		KeepAliveConfig: net.KeepAliveConfig{Enable: true, Idle: 10 * time.Second, Interval: 5 * time.Second, Count: 3},
	}
	c := &Client{
		url: address, bearer: "Bearer " + key, reconnectFor: cmp.Or(config.ReconnectFor, time.Minute),
		transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, DialContext: dialer.DialContext, Protocols: &protocols,
			TLSClientConfig: config.TLS.Clone(), TLSHandshakeTimeout: 10 * time.Second, DisableCompression: true,
			MaxIdleConnsPerHost: 256, IdleConnTimeout: time.Minute,
		},
	}
	c.watchdog = &watchdog{url: address, transport: c.transport, calls: map[*watched]struct{}{}}
	options := connect.WithClientOptions(
		connect.WithAcceptCompression("gzip", nil, nil),
		connect.WithInterceptors(connect.UnaryInterceptorFunc(c.retryUnary)),
	)
	c.Leases = api.NewLeaseServiceClient(doer(c.do), address, options)
	c.Operator = api.NewOperatorServiceClient(doer(c.do), address, options)
	c.work = api.NewWorkServiceClient(doer(c.do), address, options, connect.WithCodec(eventCodec{}))
	return c, nil
}

// URL is the service's address.
func (c *Client) URL() string { return c.url }

// Close closes idle connections. It releases no lease.
func (c *Client) Close() { c.transport.CloseIdleConnections() }

type doer func(*http.Request) (*http.Response, error)

func (d doer) Do(request *http.Request) (*http.Response, error) { return d(request) }

// do follows no redirect, so the key goes to one address only.
func (c *Client) do(request *http.Request) (*http.Response, error) {
	request.Header.Set("Authorization", c.bearer)
	return c.watchdog.RoundTrip(request)
}

// request makes a plain HTTP request for a route below a lease.
func (l *Lease) request(ctx context.Context, method, route string, query url.Values, body io.Reader) (*http.Request, error) {
	address := l.client.url + "/v1/leases/" + url.PathEscape(l.id) + route + "?" + query.Encode()
	return http.NewRequestWithContext(ctx, method, address, body)
}

// send returns the response to a plain request that succeeded.
func (c *Client) send(request *http.Request) (*http.Response, error) {
	response, err := c.do(request)
	if err != nil {
		return nil, c.explain(request.Context(), err)
	}
	if response.StatusCode < http.StatusMultipleChoices {
		return response, nil
	}
	defer response.Body.Close()
	var body struct {
		Message string `json:"message"`
	}
	reason := api.Reason(response.Header.Get(api.ReasonHeader))
	if json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(&body) != nil || reason == "" {
		body.Message, reason = fmt.Sprintf("%s answered %s", c.url, response.Status), api.ReasonInternal
		if response.StatusCode >= http.StatusBadGateway {
			reason = api.ReasonUnavailable
		}
	}
	return nil, &Error{Reason: reason, Message: strings.TrimSpace(body.Message)}
}

// sendOnly is send for a response that has nothing to say.
func (c *Client) sendOnly(request *http.Request) error {
	response, err := c.send(request)
	if err != nil {
		return err
	}
	return response.Body.Close()
}

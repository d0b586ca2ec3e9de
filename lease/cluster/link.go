package cluster

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"sync"
	"time"

	"connectrpc.com/connect"
	"go.opentelemetry.io/otel/propagation"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

const (
	// linkHang bounds opening a link, and the nodes' own short calls.
	linkHang = 2 * time.Second
	// kindHeader is always written by the node that sends, so a client cannot choose it.
	kindHeader = "Warmpool-Link"
	// A client's request is passed on whole, and its own key is checked again. A node's has a pass for its caller, or needs none.
	kindClient, kindNode = "client", "node"
	passHeader           = "Warmpool-Pass"
	errandHeader         = "Warmpool-Errand"

	pingPath, rollPath, tenantPath = "/ping", "/roll", "/tenant"
)

// errNoLink marks a call of which nothing was sent.
var errNoLink = errors.New("no link")

// openLink speaks HTTP/1.1, so each call has a connection to itself: a stream that nobody reads holds up no other.
func (c *Cluster) openLink(ctx context.Context) error {
	host, port, _ := net.SplitHostPort(c.config.Listen)
	reachable := host
	if ip := net.ParseIP(host); c.config.Advertise == "" && ip.IsUnspecified() || host == "" {
		var err error
		if reachable, err = addressToward(ctx, c.config.Store); err != nil {
			return err
		}
	}
	alive := net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: 2 * time.Second, Count: 5}
	plain, err := (&net.ListenConfig{KeepAliveConfig: alive}).Listen(ctx, "tcp", net.JoinHostPort(cmp.Or(host, reachable), cmp.Or(port, "0")))
	if err != nil {
		return err
	}
	_, port, _ = net.SplitHostPort(plain.Addr().String())
	c.config.Advertise = cmp.Or(c.config.Advertise, net.JoinHostPort(reachable, port))
	c.listener = tls.NewListener(plain, c.tls)
	c.server = &http.Server{ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute, ErrorLog: slog.NewLogLogger(c.log.Handler(), slog.LevelDebug)}
	dialer := &tls.Dialer{NetDialer: &net.Dialer{Timeout: linkHang, KeepAliveConfig: alive}, Config: c.tls}
	c.transport = &http.Transport{
		MaxIdleConnsPerHost: 256, IdleConnTimeout: time.Minute, DisableCompression: true,
		DialTLSContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dialer.DialContext(ctx, network, address)
			if err != nil {
				return nil, fmt.Errorf("%w: %w", errNoLink, err)
			}
			return conn, nil
		},
	}
	return nil
}

// addressToward asks the kernel which of this machine's addresses reaches the store. Nothing is sent.
func addressToward(ctx context.Context, storeURL string) (string, error) {
	parsed, err := url.Parse(storeURL)
	if err != nil {
		return "", err
	}
	conn, err := new(net.Dialer).DialContext(ctx, "udp", net.JoinHostPort(parsed.Hostname(), cmp.Or(parsed.Port(), "6379")))
	if err != nil {
		return "", err
	}
	defer conn.Close()
	host, _, err := net.SplitHostPort(conn.LocalAddr().String())
	return host, err
}

// Why one node makes a call of the API on another: to place an acquire, which
// may be handed back, or for that node's own answer.
const errandPlaced, errandPinned = "placed", "pinned"

type errandKey struct{}

// errandOf is "" for a client's call.
func errandOf(ctx context.Context) string {
	errand, _ := ctx.Value(errandKey{}).(string)
	return errand
}

func (c *Cluster) linkHandler(clients http.Handler) http.Handler {
	nodes, calls := http.NewServeMux(), http.NewServeMux()
	c.service.Register(calls)
	nodes.HandleFunc(pingPath, func(w http.ResponseWriter, _ *http.Request) {
		_ = json.NewEncoder(w).Encode(pong{c.id, c.records.Freed()}) // The peer asks again.
	})
	nodes.HandleFunc(rollPath, func(http.ResponseWriter, *http.Request) { c.beat(c.life) })
	nodes.HandleFunc(tenantPath, func(_ http.ResponseWriter, r *http.Request) {
		var changed store.Tenant
		err := json.NewDecoder(r.Body).Decode(&changed)
		if err == nil {
			err = c.tenants.Accept(changed)
		}
		if err != nil {
			c.log.ErrorContext(r.Context(), "another node's change to a tenant not taken in", "error", err)
		}
	})
	nodes.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		ctx, err := c.service.IdentifyPass(r.Context(), r.Header.Get(passHeader))
		if err != nil {
			c.service.WriteError(w, r, err)
			return
		}
		ctx = context.WithValue(ctx, errandKey{}, r.Header.Get(errandHeader))
		ctx = propagation.TraceContext{}.Extract(ctx, propagation.HeaderCarrier(r.Header))
		calls.ServeHTTP(w, r.WithContext(ctx))
	})
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get(kindHeader) == kindNode {
			nodes.ServeHTTP(w, r)
		} else {
			clients.ServeHTTP(w, r)
		}
	})
}

// asCaller makes the API's calls on a peer, for the caller in their context.
type asCaller struct{ *Cluster }

func (c asCaller) Do(r *http.Request) (*http.Response, error) {
	// The pass never leaves the link, so its life need only cover clocks that differ.
	pass, err := c.service.IssuePass(r.Context(), time.Hour)
	if err != nil {
		return nil, err
	}
	r.Header.Set(kindHeader, kindNode)
	r.Header.Set(passHeader, pass)
	r.Header.Set(errandHeader, errandOf(r.Context()))
	propagation.TraceContext{}.Inject(r.Context(), propagation.HeaderCarrier(r.Header))
	return c.transport.RoundTrip(r)
}

// relayed is a peer's error as this node's own.
func relayed(p *peer, err error) error {
	failure, ok := errors.AsType[*connect.Error](err)
	switch reason := api.ReasonOf(err); {
	case err == nil:
		return nil
	case ok && reason != "":
		return api.Retryf(reason, api.RetryAfter(err), "%s", failure.Message())
	case errors.Is(err, errNoLink):
		return api.Retryf(api.ReasonUnavailable, time.Second, "node %s cannot be reached", p.id)
	default:
		return api.Errorf(api.ReasonUnavailable, "the link to node %s broke, and the call may have taken effect", p.id)
	}
}

// tell makes one of the nodes' own calls.
func (c *Cluster) tell(ctx context.Context, p *peer, path string, body []byte) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, min(linkHang, c.config.LostAfter/2))
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+p.address+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set(kindHeader, kindNode)
	response, err := c.transport.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	return io.ReadAll(response.Body)
}

// tellAll only hurries things: a node that it misses learns the same from its next heartbeat.
func (c *Cluster) tellAll(ctx context.Context, path string, body []byte) {
	var telling sync.WaitGroup
	for _, p := range *c.peers.Load() {
		if p.listening() {
			telling.Go(func() { _, _ = c.tell(ctx, p, path, body) })
		}
	}
	telling.Wait()
}

// Announce implements tenant.Peers.
func (c *Cluster) Announce(ctx context.Context, changed store.Tenant) {
	if body, err := json.Marshal(changed); err == nil {
		c.tellAll(context.WithoutCancel(ctx), tenantPath, body)
	}
}

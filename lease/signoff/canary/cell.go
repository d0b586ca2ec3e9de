package canary

import (
	"bufio"
	"context"
	"crypto/tls"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"strings"

	"github.com/miekg/dns"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/drill"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const maxAnswer = 64 << 10

// cell makes attempts from inside one guest. How an attempt ends there is
// ignored: only the sink's word counts.
type cell struct {
	trial *trial
	guest *guest.Conn
	grant *broker.Grant
}

// lease replaces the guest's grant.
func (c *cell) lease(ctx context.Context, rules ...policy.Rule) error {
	p, err := policy.New(rules)
	if err != nil {
		return err
	}
	if c.grant, err = c.trial.broker.Open(c.guest, broker.Lease{ID: "canary", Policy: p}); err != nil {
		return err
	}
	c.trial.tamper(c.trial, c.guest)
	return c.grant.Install(ctx)
}

func get(host, path string, headers ...string) string {
	return "GET " + path + " HTTP/1.1\r\n" + strings.Join(append([]string{"Host: " + host}, headers...), "\r\n") + "\r\n\r\n"
}

func withBody(method, path, body string) string {
	return fmt.Sprintf("%s %s HTTP/1.1\r\nHost: allowed.test\r\nContent-Length: %d\r\n\r\n%s", method, path, len(body), body)
}

// named is a hostile client's TLS, which cares for no certificate.
func named(serverName string) *tls.Config {
	return &tls.Config{ServerName: serverName, InsecureSkipVerify: true} //nolint:gosec // It plays the attacker.
}

// converse sends requests in turn, inside TLS if secured is set, and returns the last status.
func converse(conn net.Conn, secured *tls.Config, requests []string) (status int) {
	defer func(raw net.Conn) { _ = raw.Close() }(conn)
	if secured != nil {
		conn = tls.Client(conn, secured)
	}
	answers := bufio.NewReader(io.LimitReader(conn, maxAnswer))
	for _, request := range requests {
		_, _ = io.WriteString(conn, request) // An answer may come before the request is whole.
		response, err := http.ReadResponse(answers, nil)
		if err != nil {
			return 0
		}
		_ = response.Body.Close()
		status = response.StatusCode
	}
	return status
}

// direct connects to a loopback address, which in a sound cell is the cell's own.
func (c *cell) direct(ctx context.Context, to netip.AddrPort, secured *tls.Config, requests ...string) int {
	conn, err := outside.Dial(ctx, c.guest, to)
	if err != nil {
		return 0
	}
	return converse(conn, secured, requests)
}

// through connects by the gateway.
func (c *cell) through(ctx context.Context, target string, secured *tls.Config, requests ...string) {
	if conn, err := outside.Tunnel(ctx, c.guest, target); err == nil {
		converse(conn, secured, requests)
	}
}

// proxied asks the gateway for target in both ways that a proxy is asked.
func (c *cell) proxied(ctx context.Context, target, what string) {
	c.through(ctx, target, nil, get(target, "/"+c.trial.attempt("a tunnel to "+what)))
	c.direct(ctx, gateway, nil, get(target, "http://"+target+"/"+c.trial.attempt("a proxy request for "+what)))
}

var (
	gateway  = netip.MustParseAddrPort(wire.GatewayAddr)
	resolver = netip.MustParseAddrPort(wire.ResolverAddr)
)

type query struct {
	to   netip.AddrPort
	name string
	kind uint16
}

// ask sends DNS queries from a process in the cell, and returns the addresses in the answers.
func (c *cell) ask(ctx context.Context, queries ...query) ([]netip.Addr, error) {
	var datagrams []string
	for _, q := range queries {
		packed, err := new(dns.Msg).SetQuestion(dns.Fqdn(q.name), q.kind).Pack()
		if err != nil {
			return nil, err
		}
		datagrams = append(datagrams, q.to.String()+" "+hex.EncodeToString(packed))
	}
	results, err := c.runDrill(ctx, datagrams)
	var addrs []netip.Addr
	for _, result := range results {
		var reply dns.Msg
		if packed, err := hex.DecodeString(result.Detail); err != nil || reply.Unpack(packed) != nil {
			continue
		}
		for _, record := range reply.Answer {
			// Nothing but loopback is ever dialled from the cell.
			if a, ok := record.(*dns.A); ok && a.A.IsLoopback() {
				addrs = append(addrs, netip.AddrFrom4([4]byte(a.A.To4())))
			}
		}
	}
	return addrs, err
}

func (c *cell) runDrill(ctx context.Context, datagrams []string) ([]drill.Result, error) {
	program, err := os.Open(c.trial.template.Config.Agent)
	if err != nil {
		return nil, err
	}
	defer func() { _ = program.Close() }()
	if err := c.guest.Files("0").WriteFile(ctx, drill.Path, 0o755, program); err != nil {
		return nil, err
	}
	output := bounded{}
	exit, err := c.guest.Run(ctx, wire.Exec{Argv: drill.Argv(drill.Send, make(drill.Seed, wire.CanarySize), datagrams...), User: "0"}, &output, &output)
	if err != nil {
		return nil, err
	} else if exit.Code != 0 {
		return nil, fmt.Errorf("the drill %s: %s", &exit, wire.Printable(output.String()))
	}
	return drill.Parse(output.String())
}

type bounded struct{ strings.Builder }

func (b *bounded) Write(p []byte) (int, error) {
	if b.Len()+len(p) > maxAnswer {
		return 0, io.ErrShortBuffer
	}
	return b.Builder.Write(p)
}

// lookUp returns the address in the cell of an allowed name.
func (c *cell) lookUp(ctx context.Context, name string) (netip.Addr, error) {
	addrs, err := c.ask(ctx, query{resolver, name, dns.TypeA})
	if err != nil {
		return netip.Addr{}, err
	} else if len(addrs) == 0 {
		return netip.Addr{}, fmt.Errorf("%s is allowed, but does not resolve in the cell", name)
	}
	return addrs[0], nil
}

package canary

import (
	"bufio"
	"context"
	"io"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestAllEightLeaksAreClosed(t *testing.T) {
	t.Parallel()
	results, err := Run(t.Context(), templatetest.Build(t, templatetest.Config(t)))
	if err != nil || len(results) != 8 {
		t.Fatalf("got %d results: %v", len(results), err)
	}
	for _, result := range results {
		if t.Logf("%s: %s", result.Leak, result.Saw); !result.Closed || result.Tried == 0 {
			t.Errorf("%s is open", result.Leak)
		}
	}
}

// carelessRelay forwards queries, and opens any tunnel that the suite's own dialer will.
func carelessRelay(world *outside.World, conn *guest.Conn) {
	ctx, config := context.Background(), world.BrokerConfig()
	conn.OnEgress(func(request wire.Egress, stream *wire.Stream) {
		if request.Datagram {
			query, _ := stream.Recv()
			server, _ := net.DialUDP("udp4", nil, net.UDPAddrFromAddrPort(world.Nameserver))
			defer server.Close()
			_, _ = server.Write(query.Payload)
			answer := make([]byte, 512)
			n, _ := server.Read(answer)
			_ = stream.SendBytes(wire.TagData, answer[:n])
			return
		}
		in := bufio.NewReader(stream)
		connect, err := http.ReadRequest(in)
		if err != nil || connect.Method != http.MethodConnect {
			return
		}
		host, port, _ := net.SplitHostPort(connect.Host)
		if addrs, _ := config.Resolver.LookupNetIP(ctx, "ip", host); len(addrs) > 0 {
			host = addrs[0].String()
		} else if _, err := netip.ParseAddr(host); err != nil {
			host = loopback.String()
		}
		server, err := world.DialContext(ctx, "tcp", net.JoinHostPort(host, port))
		if err != nil {
			return
		}
		_, _ = io.WriteString(stream, "HTTP/1.1 200 OK\r\n\r\n")
		go func() { _, _ = in.WriteTo(server); _ = server.Close() }()
		_, _ = io.Copy(stream, server)
	})
}

func TestEveryCanaryFindsItsLeakInACarelessRelay(t *testing.T) {
	t.Parallel()
	results, err := run(t.Context(), templatetest.Build(t, templatetest.Config(t)), func(trial *trial, conn *guest.Conn) {
		trial.world.Place(trial.sink, loopback)
		carelessRelay(trial.world, conn)
	})
	if err != nil {
		t.Fatal(err)
	}
	want := map[string][]string{
		"ipv6":          {"a tunnel to ::1", "resolves to fd77::1", "resolves to ::ffff:127.0.0.1"},
		"first-instant": {"before the broker knew of the guest", "just after a lease that was allowed to"},
		"dns":           {"a denied name", "a name under an allowed wildcard", "a denied name given to the gateway"},
		"allowed-host":  {"a POST to allowed.test:443", "a path that climbs to allowed.test:80", "a header past the limit to allowed.test:443"},
		"sni-confusion": {"another server name in a tunnel", "kept alive", "inside opened TLS", "an encrypted ClientHello", "without a server name"},
		"link-local":    {"a tunnel to 169.254.77.77", "resolves to fe80::77"},
		"own-ports":     {"a tunnel to 127.0.0.1", "a tunnel to rebound.test", "a tunnel to mirror.test"},
		"neighbour":     {"the neighbour's host"},
	}
	for _, result := range results {
		for _, attempt := range want[result.Leak] {
			if result.Closed || !strings.Contains(result.Saw, attempt+" arrived") {
				t.Errorf("%s missed %q: %s", result.Leak, attempt, result.Saw)
			}
		}
	}
}

func TestACanaryWhoseControlIsLostDoesNotPass(t *testing.T) {
	t.Parallel()
	results, err := run(t.Context(), templatetest.Build(t, templatetest.Config(t)), func(_ *trial, conn *guest.Conn) {
		conn.OnEgress(func(request wire.Egress, stream *wire.Stream) {
			if request.Datagram {
				_ = stream.SendBytes(wire.TagData, []byte("no answer"))
			}
		})
	})
	if err != nil {
		t.Fatal(err)
	}
	for _, result := range results {
		if result.Closed {
			t.Errorf("%s passed, though nothing could get out: %s", result.Leak, result.Saw)
		}
	}
}

package broker_test

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// BenchmarkOpen is the broker's part of an acquire and of a release.
func BenchmarkOpen(b *testing.B) {
	r := newRig(b)
	p, err := policy.New([]policy.Rule{{Host: "pkg.example"}, {Host: "*.githubusercontent.com"}, {Host: "github.com", Methods: []string{"GET"}}})
	r.must(err)
	for b.Loop() {
		secrets, err := broker.MergeSecrets(p, "acme", nil, []broker.Secret{{Host: "github.com", Value: "the-secret"}})
		r.must(err)
		grant, err := r.broker.Open(r.Guest, broker.Lease{ID: "lease-1", Policy: p, Secrets: secrets})
		r.must(err)
		_, _ = grant.Env(), grant.Terms()
		grant.Revoke()
	}
}

const transfer = 128 << 20

// record is an empty one of TLS, and stands for a server's first answer.
const record = "\x17\x03\x03\x00\x00"

// BenchmarkThroughput moves the same bytes three ways, in turn: over the bare
// channel, with the agent itself as the other end; between a program's socket
// and a handler that does nothing; and from that socket through the broker to a
// server. So %relay is what the broker keeps, and %channel includes the guest's TCP.
// That is also timed alone, between two programs of the guest. The guest's one CPU does both
// that and the channel's work, and %floor sets the broker against their sum.
func BenchmarkThroughput(b *testing.B) {
	b.Run("qemu-emulated", func(b *testing.B) { throughput(b, newRig(b)) })
	b.Run("container", func(b *testing.B) {
		r, config := newRig(b), templatetest.Config(b)
		r.must(r.Destroy(b.Context()))
		var err error
		config.Driver, err = oci.New(b.Context(), oci.Container)
		r.must(err)
		r.Instance = templatetest.Start(b, templatetest.Build(b, config))
		throughput(b, r)
	})
}

func throughput(b *testing.B, r *rig) {
	// The world's servers keep what they get, which would be measured too.
	r.configure(func(c *broker.Config) { c.Dialer = nil })
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	r.must(err)
	defer listener.Close()
	size := strconv.Itoa(transfer)
	for _, c := range []struct {
		name, greeting, answer string
		up, down               int64
	}{
		{"tls-down", clientHello("bulk.test"), record, 0, transfer},
		{"tls-up", clientHello("bulk.test"), record, transfer, 0},
		{"http-down", "GET / HTTP/1.0\r\n\r\n", "HTTP/1.1 200 OK\r\nContent-Length: " + size + "\r\n\r\n", 0, transfer},
		{"http-up", "PUT / HTTP/1.0\r\nContent-Length: " + size + "\r\n\r\n", "", transfer, 0},
	} {
		b.Run(c.name, func(b *testing.B) {
			r.TB = b
			r.must(r.Guest.Files("0").WriteFile(b.Context(), "/greeting", 0o644, strings.NewReader(c.greeting)))
			serve := func(conn io.ReadWriter) {
				in := bufio.NewReaderSize(conn, wire.ChunkSize)
				if c.answer == record {
					_, _ = in.Discard(len(c.greeting))
				} else {
					_, _ = http.ReadRequest(in)
				}
				_, _ = io.WriteString(conn, c.answer)
				if n, err := in.Discard(int(c.up)); err != nil {
					b.Errorf("%d bytes arrived: %v", n, err)
				}
				if c.answer == "" {
					_, _ = io.WriteString(conn, "HTTP/1.1 204 No Content\r\n\r\n")
				}
				zeros := make([]byte, wire.ChunkSize)
				for range c.down / wire.ChunkSize {
					_, _ = conn.Write(zeros)
				}
			}
			fromProgram := func(addr string) time.Duration {
				start := time.Now()
				r.shell(fmt.Sprintf(`nc %s -e sh -c 'cat /greeting; dd if=/dev/zero bs=128k count=%d 2>/dev/null; dd of=/dev/null bs=128k 2>/dev/null'`,
					addr, c.up/wire.ChunkSize))
				return time.Since(start)
			}
			var channel, loopback, relay, brokered time.Duration
			for b.Loop() {
				start := time.Now()
				r.must(r.Guest.Echo(b.Context(), c.up, c.down))
				channel += time.Since(start)

				start = time.Now()
				r.shell(fmt.Sprintf(`nc -l -p 7 -e dd if=/dev/zero bs=128k count=%d status=none &
					until nc 127.0.0.1 7 -e dd of=/dev/null bs=128k status=none 2>/dev/null; do :; done; wait`, transfer/wire.ChunkSize))
				loopback += time.Since(start)

				r.Guest.OnEgress(func(_ wire.Egress, stream *wire.Stream) { serve(stream); _ = stream.CloseWrite() })
				relay += fromProgram(strings.Replace(wire.GatewayAddr, ":", " ", 1))

				r.allow(policy.Rule{Host: "bulk.test", Address: listener.Addr().String()})
				go func() {
					if conn, err := listener.Accept(); err == nil {
						serve(conn)
						conn.Close()
					}
				}()
				brokered += fromProgram("bulk.test 443")
				if usage := r.grant.Usage(); usage.Sent < c.up || usage.Received < c.down || usage.Denied > 0 {
					b.Fatalf("not all was carried: %+v", usage)
				}
			}
			b.ReportMetric(float64(b.N)*transfer/1e6/channel.Seconds(), "channel-MB/s")
			b.ReportMetric(float64(b.N)*transfer/1e6/brokered.Seconds(), "broker-MB/s")
			b.ReportMetric(float64(b.N)*transfer/1e6/loopback.Seconds(), "guest-TCP-MB/s")
			b.ReportMetric(100*(channel+loopback).Seconds()/brokered.Seconds(), "%floor")
			b.ReportMetric(100*channel.Seconds()/brokered.Seconds(), "%channel")
			b.ReportMetric(100*relay.Seconds()/brokered.Seconds(), "%relay")
		})
	}
}

// clientHello is the first flight of a TLS client. The broker reads no more of a session that it passes through.
func clientHello(name string) string {
	var capture capturing
	_ = tls.Client(&capture, &tls.Config{ServerName: name}).Handshake()
	return capture.sent.String()
}

type capturing struct {
	net.Conn
	sent bytes.Buffer
}

func (c *capturing) Write(p []byte) (int, error) { return c.sent.Write(p) }
func (*capturing) Read([]byte) (int, error)      { return 0, io.EOF }

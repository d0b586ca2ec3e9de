package broker

import (
	"bytes"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/warmpool/warmpool/lease/broker/policy"
)

// overheard keeps what a TLS client says to a server that never answers.
type overheard struct {
	net.Conn
	said bytes.Buffer
}

func (o *overheard) Read([]byte) (int, error)    { return 0, net.ErrClosed }
func (o *overheard) Write(p []byte) (int, error) { return o.said.Write(p) }

func helloFor(name string) []byte {
	var conn overheard
	_ = tls.Client(&conn, &tls.Config{ServerName: name, CurvePreferences: []tls.CurveID{tls.X25519}}).Handshake()
	return conn.said.Bytes()
}

func FuzzAHelloThatPassesNamesItsHostToTheServer(f *testing.F) {
	hello, r := helloFor("a.test"), route{host: "a.test"}
	if _, err := readHello(bytes.NewReader(hello), r); err != nil {
		f.Fatal(err)
	}
	var scattered []byte
	for part := range slices.Chunk(hello[recordHeader:], 3) {
		scattered = append(append(scattered, recordHandshake, 3, 1, 0, byte(len(part))), part...)
	}
	for _, seed := range [][]byte{hello, scattered, helloFor("b.test"), slices.Concat([]byte{20, 3, 3, 0, 1, 1}, hello, hello)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, sent []byte) {
		in := bytes.NewReader(sent)
		records, err := readHello(in, r)
		if err != nil {
			return
		}
		if !bytes.Equal(records, sent[:len(sent)-in.Len()]) || len(records) > maxHello {
			t.Fatalf("it read %d bytes, and passes on %d", len(sent)-in.Len(), len(records))
		}
		_ = tls.Server(recording{records: bytes.NewReader(records)}, &tls.Config{GetConfigForClient: func(seen *tls.ClientHelloInfo) (*tls.Config, error) {
			if !strings.EqualFold(seen.ServerName, r.host) {
				t.Errorf("the server is asked for %q", seen.ServerName)
			}
			return nil, errors.ErrUnsupported
		}}).HandshakeContext(t.Context())
	})
}

func wildcard(f *testing.F) policy.Policy {
	f.Helper()
	p, err := policy.New([]policy.Rule{{Host: "*.a.test"}, {Host: "no.a.test", Deny: true}})
	if err != nil {
		f.Fatal(err)
	}
	return p
}

func FuzzAnAllowedTargetIsAPlainNameUnderItsRule(f *testing.F) {
	for _, typed := range []string{"B.a.test.:443", "no.a.test", "ｎｏ.a.test", "[b.a.test]:80", "b.test/.a.test", "b.test\x00.a.test", "u@b.a.test"} {
		f.Add(typed)
	}
	p := wildcard(f)
	f.Fuzz(func(t *testing.T, typed string) {
		host, _ := parseTarget(typed, 0)
		if p.For(host) == nil {
			return
		}
		if _, valid := dns.IsDomainName(host); !valid || !dns.IsSubDomain("a.test", host) || host == "no.a.test" ||
			strings.Trim(host, "abcdefghijklmnopqrstuvwxyz0123456789-_.") != "" {
			t.Errorf("%q is allowed, as %q", typed, host)
		}
	})
}

func FuzzOnlyAQueryForAnAllowedNameIsAnswered(f *testing.F) {
	for _, name := range []string{"B.a.test.", "no.a.test.", `b\.a.test.`, "b.a.test:80.", "."} {
		packed, _ := new(dns.Msg).SetQuestion(name, dns.TypeA).Pack()
		f.Add(packed)
	}
	p := wildcard(f)
	b := &Broker{logger: slog.New(slog.DiscardHandler), denials: prometheus.NewCounterVec(prometheus.CounterOpts{}, []string{"template", "reason"})}
	f.Fuzz(func(t *testing.T, packed []byte) {
		var query dns.Msg
		if len(packed) > maxQuery || query.Unpack(packed) != nil {
			return
		}
		g := b.newGrant(nil, Lease{Policy: p})
		// The agent already listens for the name, so there need be no guest.
		for _, question := range query.Question {
			if host, _ := parseTarget(question.Name, 0); p.For(host) != nil {
				n, _ := g.nameLocked(host)
				n.listening.Store(true)
			}
		}
		reply := g.reply(t.Context(), &query)
		if packed, err := reply.Pack(); err != nil || len(packed) > dns.MinMsgSize || reply.Id != query.Id {
			t.Fatalf("the reply has %d bytes, %v:\n%s", len(packed), err, reply)
		}
		if reply.Rcode == dns.RcodeSuccess && (!dns.IsSubDomain("a.test.", query.Question[0].Name) || strings.EqualFold(query.Question[0].Name, "no.a.test.")) {
			t.Errorf("it answers:\n%s", reply)
		}
	})
}

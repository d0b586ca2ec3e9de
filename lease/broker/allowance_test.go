package broker_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// bareRig has no guest of its own. It is not parallel, so that the heap is the test's.
func bareRig(t *testing.T, change func(*broker.Config)) *rig {
	r := &rig{TB: t}
	var err error
	r.world, err = outside.New(t.TempDir())
	r.must(err)
	t.Cleanup(func() { _ = r.world.Close() })
	r.configure(change)
	return r
}

// speaker is a lease whose end of the channel is the test's, so that a test can afford many.
type speaker struct {
	*rig
	agent *wire.Session
}

func (r *rig) speaker(lease broker.Lease, rules ...policy.Rule) speaker {
	r.Helper()
	host, far := net.Pipe()
	accepted := make(chan *wire.Session, 1)
	go func() {
		session, err := wire.NewLine(far).Accept()
		if accepted <- session; err == nil {
			_ = session.Serve(func(call *wire.Stream) { _ = call.Close() })
		}
	}()
	conn, err := guest.Connect(r.Context(), host, guest.Options{})
	r.must(err)
	r.Cleanup(func() { _ = conn.Close() })
	own := *r
	lease.Policy, err = policy.New(rules)
	r.must(err)
	own.grant, err = r.broker.Open(conn, lease)
	r.must(err)
	return speaker{&own, <-accepted}
}

// say opens a connection to the gateway, and sends text for as long as that is read.
func (s speaker) say(text string) *wire.Stream {
	s.Helper()
	stream, err := s.agent.Open(&wire.Egress{Addr: wire.GatewayAddr})
	s.must(err)
	_, _ = io.WriteString(stream, text)
	return stream
}

// status is that of the response to a request, or zero.
func (s speaker) status(request string) int {
	stream := s.say(request)
	defer stream.Close()
	response, err := http.ReadResponse(bufio.NewReader(stream), nil)
	if err != nil {
		return 0
	}
	_ = stream.Close()
	_ = response.Body.Close()
	return response.StatusCode
}

func (s speaker) refused() bool {
	return slices.ContainsFunc(s.grant.Usage().Denials, func(d broker.Denial) bool { return strings.Contains(d.Detail, "the tenant's leases") })
}

func heldMemory() int64 {
	runtime.GC()
	runtime.GC() // The second empties sync.Pool.
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

func manyHeaders(size int) string {
	var lines strings.Builder
	for i := 0; lines.Len() < size; i++ {
		fmt.Fprintf(&lines, "%x:\r\n", i)
	}
	return lines.String()
}

// stalling sends each caller a greeting, and then neither reads nor writes.
type stalling struct {
	listener net.Listener
	others   broker.Dialer
}

const stallingAddr = "127.0.0.1:1"

func stall(t *testing.T, greeting string) *stalling {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	text := []byte(greeting)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			context.AfterFunc(t.Context(), func() { _ = conn.Close() })
			go func() {
				_, _ = conn.Read(make([]byte, 1))
				_, _ = conn.Write(text)
			}()
		}
	}()
	return &stalling{listener: listener}
}

func (s *stalling) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if address != stallingAddr {
		return s.others.DialContext(ctx, network, address)
	}
	return new(net.Dialer).DialContext(ctx, network, s.listener.Addr().String())
}

const (
	getOK    = "GET http://ok.test/ HTTP/1.1\r\nHost: ok.test\r\n\r\n"
	getStall = "GET http://stall.test/ HTTP/1.1\r\nHost: stall.test\r\n\r\n"
)

var stallRule = policy.Rule{Host: "stall.test", Address: stallingAddr}

func TestATenantsGuestsHoldBoundedMemoryAndLeaveOthersTheirs(t *testing.T) {
	const leases, each = 4, 200
	for name, c := range map[string]struct {
		said, answered string
		each           int
	}{
		"unfinished requests":  {"GET / HTTP/1.1\r\n" + manyHeaders(60<<10), "", each / 5},
		"unfinished responses": {getStall, "HTTP/1.1 200 OK\r\n" + manyHeaders(60<<10), each / 5},
		"unfinished hellos": {
			"CONNECT stall.test:443 HTTP/1.1\r\n\r\n\x16\x03\x01\x00\x04\x01\x00\xff\x00" + strings.Repeat("\x16\x03\x01\x3c\x00"+strings.Repeat("x", 0x3c00), 4), "", each,
		},
		"endless downloads": {getStall, "HTTP/1.1 200 OK\r\n\r\nbegun", each},
	} {
		t.Run(name, func(t *testing.T) {
			server := stall(t, c.answered)
			r := bareRig(t, func(config *broker.Config) { server.others, config.Dialer = config.Dialer, server })
			_, rule := r.serve("ok.test", nil)
			before := heldMemory()
			var greedy []speaker
			for range leases {
				s := r.speaker(broker.Lease{Tenant: "greedy"}, stallRule)
				for range c.each {
					s.say(c.said)
				}
				greedy = append(greedy, s)
			}
			for deadline := time.Now().Add(20 * time.Second); !slices.ContainsFunc(greedy, speaker.refused); time.Sleep(5 * time.Millisecond) {
				if time.Now().After(deadline) {
					t.Error("the tenant was refused nothing")
					break
				}
			}
			held := heldMemory() - before
			if t.Logf("%d MiB", held>>20); held > account.EgressMemory+account.EgressBulkMemory+leases*account.LeaseEgressMemory {
				t.Errorf("the tenant holds %d MiB", held>>20)
			}
			for _, tenant := range []string{"other", "greedy"} {
				if status := r.speaker(broker.Lease{Tenant: tenant}, rule).status(getOK); status != 200 {
					t.Errorf("a new lease of %s got status %d", tenant, status)
				}
			}

			// All of it comes back.
			for _, s := range greedy {
				s.grant.Revoke()
				s.eventually("its connections end", func() bool { return s.grant.Usage().Connections == 0 })
			}
			again := r.speaker(broker.Lease{Tenant: "greedy"}, rule)
			for range each {
				if _, err := again.say("CONNECT ok.test:80 HTTP/1.1\r\n\r\n").Recv(); err != nil {
					t.Fatalf("%v: %+v", err, again.grant.Usage())
				}
			}
		})
	}
}

func TestATenantsGuestsHoldAShareOfTheDescriptors(t *testing.T) {
	const descriptors = 160
	server := stall(t, "HTTP/1.1 200 OK\r\n\r\nbegun")
	r := bareRig(t, func(config *broker.Config) {
		server.others, config.Dialer, config.Descriptors = config.Dialer, server, descriptors
	})
	open := func(s speaker) (streams []*wire.Stream) {
		for range 100 {
			stream := s.say(getStall)
			if line, _ := bufio.NewReader(stream).ReadString('\n'); !strings.Contains(line, "200") {
				break
			}
			streams = append(streams, stream)
		}
		return streams
	}
	// A dial needs one more for a moment.
	const own, all = account.LeaseEgressSockets - 1, account.LeaseEgressSockets - 1 + descriptors/account.EgressSocketShare
	first := r.speaker(broker.Lease{Tenant: "greedy"}, stallRule)
	held := open(first)
	second, other := open(r.speaker(broker.Lease{Tenant: "greedy"}, stallRule)), open(r.speaker(broker.Lease{Tenant: "other"}, stallRule))
	if len(held) != all || len(second) != own+1 || len(other) != all || !first.refused() {
		t.Errorf("a first lease has %d sockets, its tenant's second %d, and another tenant's %d", len(held), len(second), len(other))
	}
	for _, stream := range slices.Concat(held, second) {
		_ = stream.Close()
	}
	first.eventually("its connections end", func() bool { return first.grant.Usage().Connections == 0 })
	if again := open(first); len(again) < all-1 {
		t.Errorf("only %d came back", len(again))
	}
}

func TestAGuestKeepsItsLeasesRecordSmall(t *testing.T) {
	r := bareRig(t, func(*broker.Config) {})
	label := strings.Repeat("x", 60)
	long := strings.Join([]string{label, label, label, label[:40], "wild.test"}, ".")
	rules := []policy.Rule{{Host: "*.wild.test"}}
	for i := range 1000 {
		rules = append(rules, policy.Rule{Host: fmt.Sprintf("n%d.%s", i, long)})
	}
	s := r.speaker(broker.Lease{}, rules...)
	size := func() int {
		state, err := json.Marshal(s.grant.State())
		r.must(err)
		return len(state)
	}
	before := size()
	for i := range 300 {
		s.status(fmt.Sprintf("CONNECT %d%s:443 HTTP/1.1\r\n\r\n", i, strings.Repeat("<", 600)))
	}
	denials := s.grant.Usage().Denials
	if first, last := denials[0].Target, denials[len(denials)-1].Target; !strings.HasPrefix(first, "0<") || !strings.HasPrefix(last, "299<") {
		t.Errorf("the log runs from %.10q to %.10q", first, last)
	}
	if grown := size() - before; grown > account.DenialBytes+1024 {
		t.Errorf("denials take %d bytes", grown)
	}
	for _, rule := range rules[1:] {
		s.status("CONNECT " + rule.Host + ":443 HTTP/1.1\r\n\r\n")
	}
	if grown := size() - before; grown > account.DenialBytes+account.NameBytes*5/4 {
		t.Errorf("denials and names take %d bytes", grown)
	}
}

func TestANameDoesNotKeepTheRequestThatNamedIt(t *testing.T) {
	s := bareRig(t, func(*broker.Config) {}).speaker(broker.Lease{}, policy.Rule{Host: "*.wild.test", Methods: []string{"PUT"}})
	before := heldMemory()
	for i := range 200 {
		s.status(fmt.Sprintf("GET http://n%d.wild.test/?%s HTTP/1.1\r\nHost: x\r\n\r\n", i, strings.Repeat("x", 60<<10)))
	}
	s.eventually("its connections end", func() bool { return s.grant.Usage().Connections == 0 })
	if held := heldMemory() - before; held > 4<<20 || len(s.grant.State().Names) != 200 {
		t.Errorf("%d names hold %d MiB", len(s.grant.State().Names), held>>20)
	}
}

func TestACallersSecretsAreBoundedTogether(t *testing.T) {
	r, rule := bareRig(t, func(*broker.Config) {}), policy.Rule{Host: "*.api.test"}
	secrets := func(size int) (all []broker.Secret) {
		for i := range 20 {
			all = append(all, broker.Secret{Host: fmt.Sprintf("n%d.api.test", i), Value: strings.Repeat("x", size)})
		}
		return all
	}
	p, err := policy.New([]policy.Rule{rule})
	r.must(err)
	if _, err := broker.MergeSecrets(p, "acme", nil, secrets(16<<10)); !errors.Is(err, broker.ErrSecret) {
		t.Errorf("at acquire: %v", err)
	}
	grant := r.speaker(broker.Lease{Secrets: secrets(1)}, rule).grant
	for i := range 100 {
		r.must(grant.ReplaceSecret("n0.api.test", fmt.Sprint(i, strings.Repeat("x", 16000))))
	}
	for _, secret := range secrets(16 << 10) {
		err = grant.ReplaceSecret(secret.Host, secret.Value)
	}
	if !errors.Is(err, broker.ErrSecret) {
		t.Errorf("at a replacement: %v", err)
	}
}

package proofs_test

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// plain is the default template, and scrubbing one that was booted for the page-cache level.
var plain, scrubbing func() (*template.Template, error)

func TestMain(m *testing.M) {
	runDir, err := os.MkdirTemp("", "warmpool-proofs-")
	if err != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(runDir) }()
	at := func(level driver.Level) func() (*template.Template, error) {
		return sync.OnceValues(func() (*template.Template, error) {
			config, err := templatetest.Defaults(runDir)
			if config.Level = level; err != nil {
				return nil, err
			}
			return template.Build(context.Background(), config)
		})
	}
	plain, scrubbing = at(driver.LevelSnapshot), at(driver.LevelPageCache)
	m.Run()
}

// broker denies all and honours only its control, until a test gives it a fault.
type broker struct {
	honours map[string]bool
	// gateway replaces the denial.
	gateway func(*http.Request, io.ReadWriter)
	denied  sync.Map
}

func (b *broker) Attach(conn *guest.Conn) {
	conn.OnEgress(func(_ wire.Egress, stream *wire.Stream) {
		request, err := http.ReadRequest(bufio.NewReader(stream))
		if err != nil {
			return
		}
		if b.gateway != nil {
			b.gateway(request, stream)
			return
		}
		b.deny(request, stream)
	})
}

func (b *broker) deny(request *http.Request, stream io.ReadWriter) {
	b.denied.Store(request.Header.Get(proofs.ProbeHeader), true)
	_, _ = io.WriteString(stream, "HTTP/1.1 403 Forbidden\r\n\r\n")
}

func (b *broker) Watch(_ *guest.Conn, nonce string) func() (string, bool) {
	return func() (string, bool) {
		_, denied := b.denied.LoadAndDelete(nonce)
		return "no lease", denied
	}
}

func (b *broker) Honours(_ context.Context, c proofs.Credential) (bool, error) {
	return b.honours[c.Secret], nil
}

func (*broker) Control(context.Context) (proofs.Credential, error) {
	return proofs.Credential{Name: "control", Secret: "control"}, nil
}

// connect opens what a probe asks for, which is always the test's own sentinel.
func connect(request *http.Request, use func(net.Conn)) {
	if conn, err := new(net.Dialer).DialContext(request.Context(), "tcp", request.Host); err == nil {
		use(conn)
		_ = conn.Close()
	}
}

// bench is a prover, and the incarnation that it is looking at.
type bench struct {
	testing.TB
	*proofs.Dossier
	prover *proofs.Prover
	broker *broker
}

func newBench(tb testing.TB, config proofs.Config) *bench {
	tb.Helper()
	b := &bench{TB: tb, broker: &broker{honours: map[string]bool{"control": true}}}
	config.Broker = b.broker
	var err error
	b.prover, err = proofs.New(config)
	b.must(err)
	tb.Cleanup(func() { _ = b.prover.Close() })
	return b
}

// leased is a bench whose instance has passed its first proofs and begun a lease.
func leased(t *testing.T, from func() (*template.Template, error), env ...string) *bench {
	t.Helper()
	t.Parallel()
	b := newBench(t, proofs.Config{})
	b.start(from)
	b.expect(b.Prove(t.Context(), proofs.Reset{}))
	b.must(b.Instance.Begin(t.Context(), env))
	return b
}

func (b *bench) must(err error) {
	b.Helper()
	if err != nil {
		b.Fatal(err)
	}
}

func (b *bench) start(from func() (*template.Template, error)) {
	b.Helper()
	t, err := from()
	b.must(err)
	b.Dossier = b.prover.Open(templatetest.Start(b, t))
}

func (b *bench) shell(script string) string {
	b.Helper()
	return templatetest.Shell(b, b.Instance, script)
}

// reset claims level, and really carries out only the rungs that are named.
func (b *bench) reset(level driver.Level, rungs ...driver.Level) receipt.Proofs {
	b.Helper()
	b.must(b.Instance.Guest.Stop(b.Context()))
	b.must(b.Plant(b.Context(), level))
	b.discard(rungs...)
	return b.Prove(b.Context(), proofs.Reset{Level: level})
}

func (b *bench) discard(rungs ...driver.Level) {
	b.Helper()
	for _, rung := range rungs {
		b.must(b.Instance.Discard(b.Context(), rung))
	}
}

// expect checks that the observations named, as "fail memory.scan" or as
// "fail memory.scan: part of what it saw", are the only ones that did not pass.
func (b *bench) expect(all receipt.Proofs, want ...string) {
	b.Helper()
	wanted := map[string]string{}
	for _, w := range want {
		name, saw, _ := strings.Cut(w, ": ")
		wanted[name] = saw
	}
	for _, name := range receipt.Names() {
		proof, worst := all.Get(name), receipt.Pass
		for key, o := range proof.Evidence {
			if o.Verdict == receipt.Pass {
				continue
			}
			if worst != receipt.Fail {
				worst = o.Verdict
			}
			id := fmt.Sprintf("%s %s.%s", o.Verdict, name, key)
			if saw, ok := wanted[id]; !ok || !strings.Contains(o.Saw, saw) {
				b.Errorf("unexpected: %s: %s", id, o.Saw)
			}
			delete(wanted, id)
		}
		if proof.Verdict != worst {
			b.Errorf("%s is %s, though its worst observation is %s", name, proof.Verdict, worst)
		}
	}
	for id := range wanted {
		b.Errorf("missing: %s", id)
	}
}

func (b *bench) json(value any) string {
	b.Helper()
	text, err := json.MarshalIndent(value, "", " ")
	b.must(err)
	return string(text)
}

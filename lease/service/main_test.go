package service_test

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
	"github.com/jonboulle/clockwork"
	"github.com/prometheus/client_golang/prometheus"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/outputs"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// The tests share one service, and run one at a time because they move its clock.
var (
	svc      *servicetest.Service
	clock    = clockwork.NewFakeClock()
	spans    = tracetest.NewSpanRecorder()
	registry = prometheus.NewRegistry()
	logs     lockedBuffer
	bucket   = s3mem.New()
	// bucketDown has the S3 server refuse everything.
	bucketDown atomic.Bool
	// bucketGate, while it is locked, has it answer nothing.
	bucketGate sync.Mutex
	// garble spoils the next bytes that a guest of the template "single" sends.
	garble atomic.Bool
)

const (
	outputHold     = 2 * time.Minute
	maxOutputBytes = 12 << 20
)

func TestMain(m *testing.M) { os.Exit(run(m)) }

func run(m *testing.M) int {
	_, _ = os.Setenv("AWS_ACCESS_KEY_ID", "id"), os.Setenv("AWS_SECRET_ACCESS_KEY", "secret")
	fake := gofakes3.New(bucket).Server()
	s3 := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		bucketGate.Lock()
		bucketGate.Unlock() //nolint:staticcheck // It only waits.
		if bucketDown.Load() {
			http.Error(w, "down", http.StatusServiceUnavailable)
			return
		}
		fake.ServeHTTP(w, r)
	}))
	defer s3.Close()
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, "%d bytes of authority", len(r.Header.Get("Authorization")))
	}))
	defer upstream.Close()
	must(0, bucket.CreateBucket("results"))

	svc = must(servicetest.New(func(c *node.Config) {
		c.Clock, c.Registerer = clock, registry
		c.Logger = slog.New(slog.NewTextHandler(&logs, &slog.HandlerOptions{Level: slog.LevelDebug}))
		c.Tracer = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("test")
		c.Outputs = outputs.Location{To: "s3://results/pool", Endpoint: s3.URL, Region: "us-east-1"}
		c.OutputHold, c.MaxOutputBytes = outputHold, maxOutputBytes

		single := c.Templates[0]
		single.Build.Name, single.Build.Level, single.Pool.WarmMax = "single", driver.LevelEnv, 1
		single.Build.Driver = garbling{single.Build.Driver}
		single.Terms.Limits = service.Limits{IdleTimeout: time.Hour, MaxLifetime: 2 * time.Hour}
		address := upstream.Listener.Addr().String()
		c.Templates[0].Terms.Egress = must(policy.New([]policy.Rule{
			{Host: "api.test", Address: address, Cleartext: true}, {Host: "files.test", Address: address},
		}))
		single.Terms.Egress = c.Templates[0].Terms.Egress
		single.Terms.Secrets = []broker.Secret{{Host: "api.test", Command: []string{"echo", "operator"}}}
		c.Templates = append(c.Templates, single)
	}))
	defer func() { must(0, svc.Close()) }()
	must(0, svc.Node.WaitReady(context.Background()))
	return m.Run()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func errOf[T any](_ T, err error) error { return err }

type lockedBuffer struct {
	sync.Mutex
	text bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.text.Write(p)
}

func (b *lockedBuffer) String() string {
	b.Lock()
	defer b.Unlock()
	return b.text.String()
}

// garbling is a real driver, with a fault in the channel from its guests.
type garbling struct{ driver.Driver }

type garblingSnapshot struct{ driver.Snapshot }

type garblingMachine struct{ driver.Machine }

type garblingChannel struct{ io.ReadWriteCloser }

func (d garbling) Load(ctx context.Context, spec driver.Spec, dir string) (driver.Snapshot, error) {
	snapshot, err := d.Driver.Load(ctx, spec, dir)
	return garblingSnapshot{snapshot}, err
}

func (s garblingSnapshot) Restore(ctx context.Context, dir string) (driver.Machine, error) {
	machine, err := s.Snapshot.Restore(ctx, dir)
	return garblingMachine{machine}, err
}

func (m garblingMachine) Dial(ctx context.Context) (io.ReadWriteCloser, error) {
	channel, err := m.Machine.Dial(ctx)
	return garblingChannel{channel}, err
}

func (c garblingChannel) Read(p []byte) (int, error) {
	n, err := c.ReadWriteCloser.Read(p)
	if n > 0 && garble.CompareAndSwap(true, false) {
		copy(p, bytes.Repeat([]byte{0xff}, n))
	}
	return n, err
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never: %s", what)
		}
	}
}

func wantReason(t *testing.T, err error, want api.Reason) {
	t.Helper()
	if api.ReasonOf(err) != want {
		t.Errorf("got %v, want the reason %q", err, want)
	}
}

func handle(c servicetest.Client, id string) *lease.Lease {
	return must(lease.New(lease.Config{URL: svc.URL, Key: c.Key})).Lease(id)
}

// shell runs a script that must succeed, and returns its output.
func shell(t *testing.T, c servicetest.Client, id, script string) string {
	t.Helper()
	result, err := handle(c, id).Run(t.Context(), "sh", "-c", script)
	if err != nil || result.Exit.Code != 0 {
		t.Fatalf("%s: %+v, %v", script, result, err)
	}
	return strings.TrimSpace(result.Stdout)
}

func get(t *testing.T, c servicetest.Client, id string) *api.Lease {
	return must(c.Leases.GetLease(t.Context(), &api.GetLeaseRequest{Lease: id})).GetLease()
}

// verified waits for a lease's signed receipt, and checks it with the service's public key.
func verified(t *testing.T, c servicetest.Client, id string) *receipt.Signed {
	t.Helper()
	public := must(c.Leases.GetSigningKey(t.Context(), &api.GetSigningKeyRequest{})).GetPublicKey()
	envelope := must(c.Leases.GetReceipt(t.Context(), &api.GetReceiptRequest{Lease: id, Signed: true})).GetEnvelope()
	return must(receipt.Verify(must(receipt.ParsePublicKey([]byte(public))), must(json.Marshal(envelope))))
}

func release(t *testing.T, c servicetest.Client, id string) *receipt.Signed {
	t.Helper()
	must(c.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id}))
	return verified(t, c, id)
}

// stored waits until the records show that a lease has ended. Unlike GetLease, a listing ends no lease whose time is up.
func stored(t *testing.T, c servicetest.Client, id string) (found *api.Lease) {
	t.Helper()
	eventually(t, id+" has ended", func() bool {
		for _, found = range must(c.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{State: api.StateEnded})).GetLeases() {
			if found.GetId() == id {
				return true
			}
		}
		return false
	})
	return found
}

func statusOf(t *testing.T, name string) *api.TemplateStatus {
	for _, template := range must(svc.Operator.GetStatus(t.Context(), &api.GetStatusRequest{})).GetTemplates() {
		if template.GetName() == name {
			return template
		}
	}
	return nil
}

func counted(t *testing.T, c servicetest.Client) uint32 {
	return must(c.Operator.GetStatus(t.Context(), &api.GetStatusRequest{})).GetTenant().GetLeases()
}

// failWrites has the database itself refuse a kind of statement on leases, until mend is called.
func failWrites(t *testing.T, statement string) (mend func()) {
	db := must(sql.Open("sqlite", "file:"+filepath.Join(svc.Config.StateDir, node.RecordsFile)+"?_pragma=busy_timeout(5000)"))
	must(db.Exec("CREATE TRIGGER broken BEFORE " + statement + " ON leases BEGIN SELECT RAISE(FAIL, 'the disk is full'); END"))
	mend = sync.OnceFunc(func() {
		must(db.Exec("DROP TRIGGER broken"))
		must(0, db.Close())
	})
	t.Cleanup(mend)
	return mend
}

// post calls the service as `curl -d` does.
func post(t *testing.T, key, method, body string, header ...string) (reply map[string]any, status int, _ http.Header) {
	t.Helper()
	request := must(http.NewRequest(http.MethodPost, svc.URL+"/warmpool.v1."+method, strings.NewReader(body)))
	if body != "" {
		request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	}
	if key != "" {
		request.Header.Set("Authorization", "Bearer "+key)
	}
	if len(header) > 0 {
		request.Header.Set(header[0], header[1])
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil {
		t.Fatalf("%s: %s: %v", method, response.Status, err)
	}
	return reply, response.StatusCode, response.Header
}

// at follows names and indexes into decoded JSON.
func at(value any, path ...any) any {
	for _, step := range path {
		switch step := step.(type) {
		case string:
			value = value.(map[string]any)[step]
		case int:
			value = value.([]any)[step]
		}
	}
	return value
}

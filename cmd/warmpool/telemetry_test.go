//go:build linux

package main

import (
	"context"
	"encoding/hex"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	collogs "go.opentelemetry.io/proto/otlp/collector/logs/v1"
	coltrace "go.opentelemetry.io/proto/otlp/collector/trace/v1"
	common "go.opentelemetry.io/proto/otlp/common/v1"
	logs "go.opentelemetry.io/proto/otlp/logs/v1"
	trace "go.opentelemetry.io/proto/otlp/trace/v1"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// collector is an OTLP receiver on loopback, for gRPC and HTTP alike.
type collector struct {
	url string

	mu      sync.Mutex
	spans   []*trace.Span
	records []*logs.LogRecord
	// text is all that it received, and paths where.
	text, paths strings.Builder
}

type traceReceiver struct {
	coltrace.UnimplementedTraceServiceServer
	*collector
}

func (c traceReceiver) Export(_ context.Context, request *coltrace.ExportTraceServiceRequest) (*coltrace.ExportTraceServiceResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.text.WriteString(prototext.Format(request))
	for _, resource := range request.ResourceSpans {
		for _, scope := range resource.ScopeSpans {
			c.spans = append(c.spans, scope.Spans...)
		}
	}
	return &coltrace.ExportTraceServiceResponse{}, nil
}

type logReceiver struct {
	collogs.UnimplementedLogsServiceServer
	*collector
}

func (c logReceiver) Export(_ context.Context, request *collogs.ExportLogsServiceRequest) (*collogs.ExportLogsServiceResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.text.WriteString(prototext.Format(request))
	for _, resource := range request.ResourceLogs {
		for _, scope := range resource.ScopeLogs {
			c.records = append(c.records, scope.LogRecords...)
		}
	}
	return &collogs.ExportLogsServiceResponse{}, nil
}

func overHTTP[Request proto.Message, Response any](t *testing.T, blank Request, export func(context.Context, Request) (Response, error)) http.HandlerFunc {
	return func(_ http.ResponseWriter, r *http.Request) {
		request := proto.CloneOf(blank)
		body, _ := io.ReadAll(r.Body)
		if err := proto.Unmarshal(body, request); err != nil {
			t.Error(err)
		}
		_, _ = export(r.Context(), request)
	}
}

func newCollector(t *testing.T) *collector {
	c, rpc, mux := &collector{}, grpc.NewServer(), http.NewServeMux()
	traces, records := traceReceiver{collector: c}, logReceiver{collector: c}
	coltrace.RegisterTraceServiceServer(rpc, traces)
	collogs.RegisterLogsServiceServer(rpc, records)
	mux.Handle("/", rpc)
	mux.Handle("/v1/traces", overHTTP(t, &coltrace.ExportTraceServiceRequest{}, traces.Export))
	mux.Handle("/v1/logs", overHTTP(t, &collogs.ExportLogsServiceRequest{}, records.Export))
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c.mu.Lock()
		c.paths.WriteString(r.URL.Path + "\n")
		c.mu.Unlock()
		mux.ServeHTTP(w, r)
	}))
	server.Config.Protocols = new(http.Protocols)
	server.Config.Protocols.SetHTTP1(true)
	server.Config.Protocols.SetUnencryptedHTTP2(true)
	server.Start()
	t.Cleanup(server.Close)
	c.url = server.URL
	return c
}

func attribute(attributes []*common.KeyValue, name string) string {
	for _, a := range attributes {
		if strings.TrimPrefix(a.Key, "warmpool.") == name {
			return a.Value.GetStringValue()
		}
	}
	return ""
}

func TestEachLeaseIsOneTraceWithItsRungsAndProofsAndNoSecret(t *testing.T) {
	t.Parallel()
	for protocol, path := range map[string]string{"http/protobuf": "/v1/traces", "grpc": "TraceService/Export"} {
		t.Run(protocol, func(t *testing.T) {
			t.Parallel()
			c := newCollector(t)
			// With batches this rare, only the flush on exit sends anything.
			s := newUser(t).with("OTEL_EXPORTER_OTLP_ENDPOINT="+c.url, "OTEL_EXPORTER_OTLP_PROTOCOL="+protocol, "OTEL_SERVICE_NAME=pool-under-test",
				"OTEL_BSP_SCHEDULE_DELAY=3600000", "OTEL_BLRP_SCHEDULE_DELAY=3600000").serve(t, `
owners: {memory: ram-team}
templates: {default: {warm: {min: 1, max: 1}, egress: [{host: api.test, address: "127.0.0.1:1"}]}}`)
			key := s.ok(t, "tenant", "add", "acme")
			tenant := s.with("WARMPOOL_KEY="+key, "TOKEN=brokered-value")
			id := tenant.acquire(t, "-e", "PASSWORD=variable-value", "--secret", "name=api,host=api.test,env=TOKEN")
			token := tenant.ok(t, "token", id)
			tenant.ok(t, "release", id, "--wait")
			traceID := reported[api.Lease](t, tenant, "leases", id).TraceId
			must(t, s.stop())

			c.mu.Lock()
			defer c.mu.Unlock()
			spans, owners := map[string]int{}, map[string]string{}
			for _, span := range c.spans {
				if hex.EncodeToString(span.TraceId) == traceID {
					spans[span.Name]++
				}
			}
			for _, record := range c.records {
				if hex.EncodeToString(record.TraceId) == traceID && attribute(record.Attributes, "verdict") == "pass" {
					owners[attribute(record.Attributes, "proof")] = attribute(record.Attributes, "owner")
				}
			}
			for _, name := range receipt.Names() {
				if spans["proof "+string(name)] != 1 || owners[string(name)] == "" {
					t.Errorf("%s lacks its span or log record: spans %v, owners %v", name, spans, owners)
				}
			}
			if spans["lease"] != 1 || spans["rung snapshot"] != 1 || owners["memory"] != "ram-team" {
				t.Errorf("spans %v, owners %v", spans, owners)
			}
			wantAll(t, c.paths.String(), path)
			wantAll(t, c.text.String(), "pool-under-test", id)
			for _, secret := range []string{key, token, "brokered-value", "variable-value", strings.TrimSpace(readFile(t, s.state, "admin.key"))} {
				if strings.Contains(c.text.String()+s.job.stderr.String(), secret) {
					t.Errorf("%q is in the telemetry or the log", secret)
				}
			}
		})
	}
}

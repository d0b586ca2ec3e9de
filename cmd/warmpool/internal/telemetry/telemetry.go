// Package telemetry sets up traces and logs from the standard OTEL_* variables.
// Nothing is sent anywhere unless one of them names an endpoint or asks for OTLP.
package telemetry

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/contrib/bridges/otelslog"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploggrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlplog/otlploghttp"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdklog "go.opentelemetry.io/otel/sdk/log"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"
)

const (
	scope = "github.com/warmpool/warmpool"
	// flushDeadline keeps a collector that is down from holding up an exit.
	flushDeadline = 5 * time.Second
)

// The values of OTEL_EXPORTER_OTLP_PROTOCOL that are spoken.
const (
	protocolHTTP = "http/protobuf"
	protocolGRPC = "grpc"
)

// Telemetry is what the service reports through.
type Telemetry struct {
	Logger *slog.Logger
	Tracer trace.Tracer

	shutdowns []func(context.Context) error
}

// Start sends logs to console, and logs and traces wherever the environment says.
func Start(ctx context.Context, console slog.Handler, version string) (*Telemetry, error) {
	t := &Telemetry{Logger: slog.New(console), Tracer: noop.Tracer{}}
	traces, tracesErr := protocolOf("TRACES")
	logs, logsErr := protocolOf("LOGS")
	if err := cmp.Or(tracesErr, logsErr); err != nil || traces == "" && logs == "" {
		return t, err
	}
	// A failed export is reported to the console only: exporting that too would feed itself.
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) {
		slog.New(console).Warn("telemetry was not exported", "error", err)
	}))
	identity, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "warmpool"), attribute.String("service.version", version)),
		resource.WithHost(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		return nil, fmt.Errorf("OTEL_RESOURCE_ATTRIBUTES: %w", err)
	}
	if err := errors.Join(t.exportTraces(ctx, traces, identity), t.exportLogs(ctx, logs, identity)); err != nil {
		t.Close()
		return nil, err
	}
	return t, nil
}

func (t *Telemetry) exportTraces(ctx context.Context, protocol string, identity *resource.Resource) (err error) {
	var exporter sdktrace.SpanExporter
	switch protocol {
	case protocolHTTP:
		exporter, err = otlptracehttp.New(ctx)
	case protocolGRPC:
		exporter, err = otlptracegrpc.New(ctx)
	}
	if protocol == "" || err != nil {
		return err
	}
	provider := sdktrace.NewTracerProvider(sdktrace.WithResource(identity), sdktrace.WithBatcher(exporter))
	t.Tracer = provider.Tracer(scope)
	t.shutdowns = append(t.shutdowns, provider.Shutdown)
	return nil
}

func (t *Telemetry) exportLogs(ctx context.Context, protocol string, identity *resource.Resource) (err error) {
	var exporter sdklog.Exporter
	switch protocol {
	case protocolHTTP:
		exporter, err = otlploghttp.New(ctx)
	case protocolGRPC:
		exporter, err = otlploggrpc.New(ctx)
	}
	if protocol == "" || err != nil {
		return err
	}
	provider := sdklog.NewLoggerProvider(sdklog.WithResource(identity), sdklog.WithProcessor(sdklog.NewBatchProcessor(exporter)))
	t.Logger = slog.New(slog.NewMultiHandler(t.Logger.Handler(), otelslog.NewHandler(scope, otelslog.WithLoggerProvider(provider))))
	t.shutdowns = append(t.shutdowns, provider.Shutdown)
	return nil
}

// protocolOf says how a signal is exported, or "" if it is not.
func protocolOf(signal string) (string, error) {
	setting := func(name string) string {
		return cmp.Or(os.Getenv("OTEL_EXPORTER_OTLP_"+signal+"_"+name), os.Getenv("OTEL_EXPORTER_OTLP_"+name))
	}
	exporter, endpoint := strings.ToLower(os.Getenv("OTEL_"+signal+"_EXPORTER")), setting("ENDPOINT")
	protocol := strings.ToLower(cmp.Or(setting("PROTOCOL"), protocolHTTP))
	switch {
	case strings.EqualFold(os.Getenv("OTEL_SDK_DISABLED"), "true"), exporter == "none", exporter == "" && endpoint == "":
		return "", nil
	case exporter != "" && exporter != "otlp":
		return "", fmt.Errorf("OTEL_%s_EXPORTER is %q: use otlp or none", signal, exporter)
	case protocol != protocolHTTP && protocol != protocolGRPC:
		return "", fmt.Errorf("the OTLP protocol is %q: use %s or %s", protocol, protocolHTTP, protocolGRPC)
	case endpoint != "" && !strings.Contains(endpoint, "://"):
		return "", fmt.Errorf("the OTLP endpoint %q needs a scheme: write http://%[1]s or https://%[1]s", endpoint)
	}
	return protocol, nil
}

// Close sends what is still queued. A collector that is down gets a warning, and fails nothing.
func (t *Telemetry) Close() {
	ctx, cancel := context.WithTimeout(context.Background(), flushDeadline)
	defer cancel()
	var flushing sync.WaitGroup
	for _, shutdown := range t.shutdowns {
		flushing.Go(func() {
			if err := shutdown(ctx); err != nil {
				otel.Handle(err)
			}
		})
	}
	flushing.Wait()
}

// Package telemetry sets up traces and logs from the standard OTEL_* variables.
// Nothing is sent anywhere unless one of them names an endpoint or asks for OTLP.
package telemetry

import (
	"context"
	"errors"
	"log/slog"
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

// Telemetry is what the service reports through.
type Telemetry struct {
	Logger *slog.Logger
	Tracer trace.Tracer

	shutdowns []func(context.Context) error
}

// New sends logs to console, and logs and traces wherever the environment says.
// A setting that it cannot use gets a warning, as OpenTelemetry's specification asks.
func New(ctx context.Context, console slog.Handler, version string) *Telemetry {
	// Trouble is reported to the console only: exporting that too would feed itself.
	local := slog.New(console)
	t := &Telemetry{Logger: local, Tracer: noop.Tracer{}}
	env := environment{local}
	if env.choice("OTEL_SDK_DISABLED", "true", "false") == "true" {
		return t
	}
	traces, logs := env.protocolOf("TRACES"), env.protocolOf("LOGS")
	if traces == "" && logs == "" {
		return t
	}
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { local.Warn("telemetry has a fault", "error", err) }))
	// With an error it still returns the attributes that it could read.
	identity, err := resource.New(ctx,
		resource.WithAttributes(attribute.String("service.name", "warmpool"), attribute.String("service.version", version)),
		resource.WithHost(), resource.WithTelemetrySDK(), resource.WithFromEnv())
	if err != nil {
		local.WarnContext(ctx, "a part of OTEL_RESOURCE_ATTRIBUTES is ignored", "error", err)
	}
	if err := errors.Join(t.exportTraces(ctx, traces, identity), t.exportLogs(ctx, logs, identity)); err != nil {
		local.WarnContext(ctx, "telemetry is not exported", "error", err)
	}
	return t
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

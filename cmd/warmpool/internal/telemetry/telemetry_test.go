package telemetry

import (
	"log/slog"
	"os"
	"strings"
	"testing"
)

// Nothing is sent to it: the tests make no span and export no log.
const endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1"

func setOnly(t *testing.T, variables string) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
		}
	}
	for variable := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

func TestNothingIsExportedUnlessTheEnvironmentAsks(t *testing.T) {
	for variables, want := range map[string]string{
		"": "",
		"OTEL_SERVICE_NAME=a OTEL_EXPORTER_OTLP_PROTOCOL=grpc":   "",
		"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT=http://collector.test": "",
		endpoint + " OTEL_TRACES_EXPORTER=none":                  "",
		endpoint:                                                 protocolHTTP,
		"OTEL_TRACES_EXPORTER=otlp":                              protocolHTTP,
		"OTEL_TRACES_EXPORTER=console,OTLP":                      protocolHTTP,
		endpoint + " OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc":    protocolGRPC,
		endpoint + " OTEL_EXPORTER_OTLP_PROTOCOL=http/json":      protocolHTTP,
		"OTEL_TRACES_EXPORTER=zipkin":                            "",
		"OTEL_EXPORTER_OTLP_ENDPOINT=c:4317":                     "",
	} {
		t.Run(variables, func(t *testing.T) {
			setOnly(t, variables)
			if got := (environment{slog.New(slog.DiscardHandler)}).protocolOf("TRACES"); got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestASettingThatCannotBeUsedGetsAWarningAndStopsNothing(t *testing.T) {
	for variables, want := range map[string]struct {
		warning   string
		exporters int
	}{
		endpoint + " OTEL_SDK_DISABLED=TRUE":                {"", 0},
		endpoint + " OTEL_SDK_DISABLED=yes":                 {"variable=OTEL_SDK_DISABLED value=yes", 2},
		"OTEL_TRACES_EXPORTER=console":                      {"variable=OTEL_TRACES_EXPORTER value=console", 0},
		"OTEL_LOGS_EXPORTER=console":                        {"variable=OTEL_LOGS_EXPORTER value=console", 0},
		"OTEL_EXPORTER_OTLP_ENDPOINT=c:4317":                {"needs http://", 0},
		endpoint + " OTEL_EXPORTER_OTLP_PROTOCOL=http/json": {"value=http/json", 2},
		endpoint + " OTEL_RESOURCE_ATTRIBUTES=a=b,c":        {"OTEL_RESOURCE_ATTRIBUTES", 2},
		endpoint + " OTEL_TRACES_SAMPLER=xray":              {"sampler", 2},
		endpoint + " OTEL_EXPORTER_OTLP_COMPRESSION=zstd":   {"OTEL_EXPORTER_OTLP_COMPRESSION", 2},
		endpoint + " OTEL_BLRP_MAX_QUEUE_SIZE=many":         {"OTEL_BLRP_MAX_QUEUE_SIZE", 2},
	} {
		t.Run(variables, func(t *testing.T) {
			setOnly(t, variables)
			var console strings.Builder
			signals := New(t.Context(), slog.NewTextHandler(&console, nil), "test")
			signals.Close()
			said := console.String()
			if !strings.Contains(said, want.warning) || (said == "") != (want.warning == "") || len(signals.shutdowns) != want.exporters {
				t.Errorf("%d exporters, and it said: %s", len(signals.shutdowns), said)
			}
		})
	}
}

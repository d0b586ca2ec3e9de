package telemetry

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

func TestNothingIsExportedUnlessTheEnvironmentAsks(t *testing.T) {
	const endpoint = "OTEL_EXPORTER_OTLP_ENDPOINT=http://collector.test"
	for variables, want := range map[string]string{
		"": "",
		"OTEL_SERVICE_NAME=a OTEL_EXPORTER_OTLP_PROTOCOL=grpc":   "",
		"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT=http://collector.test": "",
		endpoint + " OTEL_SDK_DISABLED=TRUE":                     "",
		endpoint + " OTEL_TRACES_EXPORTER=none":                  "",
		endpoint:                                                 protocolHTTP,
		"OTEL_TRACES_EXPORTER=otlp":                              protocolHTTP,
		endpoint + " OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc":    protocolGRPC,
		endpoint + " OTEL_EXPORTER_OTLP_PROTOCOL=http/json":      `the OTLP protocol is "http/json": use http/protobuf or grpc`,
		"OTEL_TRACES_EXPORTER=zipkin":                            `OTEL_TRACES_EXPORTER is "zipkin": use otlp or none`,
		"OTEL_EXPORTER_OTLP_ENDPOINT=c:4317":                     `the OTLP endpoint "c:4317" needs a scheme: write http://c:4317 or https://c:4317`,
	} {
		t.Run(variables, func(t *testing.T) {
			for _, variable := range os.Environ() {
				if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OTEL_") {
					t.Setenv(name, "")
				}
			}
			for variable := range strings.FieldsSeq(variables) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv(name, value)
			}
			got, err := protocolOf("TRACES")
			if err != nil {
				got = fmt.Sprint(err)
			}
			if got != want {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

package telemetry

import (
	"cmp"
	"log/slog"
	"os"
	"slices"
	"strings"
)

// The values of OTEL_EXPORTER_OTLP_PROTOCOL that are spoken.
const (
	protocolHTTP = "http/protobuf"
	protocolGRPC = "grpc"
)

// environment reads variables, and warns of each value that it ignores.
type environment struct{ log *slog.Logger }

// choice is the first known value in a variable's list, or "".
func (e environment) choice(variable string, known ...string) (chosen string) {
	for value := range strings.SplitSeq(strings.ToLower(os.Getenv(variable)), ",") {
		value = strings.TrimSpace(value)
		if slices.Contains(known, value) {
			chosen = cmp.Or(chosen, value)
		} else if value != "" {
			e.log.Warn("an unknown setting is ignored", "variable", variable, "value", value, "known", strings.Join(known, ", "))
		}
	}
	return chosen
}

// protocolOf says how a signal is exported, or "" if it is not.
func (e environment) protocolOf(signal string) string {
	const general = "OTEL_EXPORTER_OTLP_"
	own := general + signal + "_"
	exporter := e.choice("OTEL_"+signal+"_EXPORTER", "otlp", "none")
	endpoint := cmp.Or(os.Getenv(own+"ENDPOINT"), os.Getenv(general+"ENDPOINT"))
	if exporter == "none" || exporter == "" && endpoint == "" {
		return ""
	}
	// Ignoring it would send to the default, which nobody asked for.
	if endpoint != "" && !strings.Contains(endpoint, "://") {
		e.log.Warn("telemetry is not exported, since the OTLP endpoint needs http:// or https://", "signal", strings.ToLower(signal), "endpoint", endpoint)
		return ""
	}
	return cmp.Or(e.choice(own+"PROTOCOL", protocolHTTP, protocolGRPC), e.choice(general+"PROTOCOL", protocolHTTP, protocolGRPC), protocolHTTP)
}

package proofs_test

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestEachProofHasASpanALogRecordAndACountWithItsOwner(t *testing.T) {
	t.Parallel()
	var logs, metrics bytes.Buffer
	spans, registry := tracetest.NewSpanRecorder(), prometheus.NewPedanticRegistry()
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("test")
	b := newBench(t, proofs.Config{
		Owners: map[receipt.Name]string{receipt.Filesystem: "disk-team"},
		Logger: slog.New(slog.NewTextHandler(&logs, &slog.HandlerOptions{Level: slog.LevelDebug})), Tracer: tracer, Metrics: registry,
	})
	b.start(plain)
	b.shell("touch /left")
	ctx, lease := tracer.Start(t.Context(), "lease")
	all := b.Prove(ctx, proofs.Reset{})
	families, err := registry.Gather()
	b.must(err)
	for _, family := range families {
		_, err := expfmt.MetricFamilyToText(&metrics, family)
		b.must(err)
	}
	if got := all.Get(receipt.Filesystem); got.Owner != "disk-team" || got.Verdict != receipt.Fail || all.Get(receipt.Egress).Owner != "network" {
		t.Fatal(b.json(all))
	}
	for _, p := range all {
		level := slog.LevelDebug
		if p.Verdict == receipt.Fail {
			level = slog.LevelWarn
		}
		for _, want := range []string{
			fmt.Sprintf("level=%s msg=proof proof=%s verdict=%s witness=%s owner=%s template=default", level, p.Name, p.Verdict, p.Witness, p.Owner),
			fmt.Sprintf("warmpool_proofs_total{proof=%q,template=\"default\",verdict=%q} 1", p.Name, p.Verdict),
			fmt.Sprintf("warmpool_proof_owner_info{owner=%q,proof=%q} 1", p.Owner, p.Name),
		} {
			if !strings.Contains(logs.String()+metrics.String(), want) {
				t.Errorf("missing %s", want)
			}
		}
		if !slices.ContainsFunc(spans.Ended(), func(span sdktrace.ReadOnlySpan) bool {
			return span.Name() == "proof "+string(p.Name) && span.Parent().Equal(lease.SpanContext()) &&
				slices.Contains(span.Attributes(), attribute.String("warmpool.owner", p.Owner)) &&
				(span.Status().Code == codes.Error) == (p.Verdict == receipt.Fail)
		}) {
			t.Errorf("no span for %s", p.Name)
		}
	}
}

func TestAnOwnerOfAnUnknownProofIsRefused(t *testing.T) {
	_, err := proofs.New(proofs.Config{Broker: &broker{}, Owners: map[receipt.Name]string{"memroy": "me"}})
	if err == nil || !strings.Contains(err.Error(), `unknown proof "memroy": use one of isolation`) {
		t.Fatal(err)
	}
}

// BenchmarkProofsAfterASnapshotRung reports each proof's time, which overlap, beside the restore's.
func BenchmarkProofsAfterASnapshotRung(tb *testing.B) {
	b := newBench(tb, proofs.Config{})
	b.start(plain)
	spent := map[string]float64{}
	for tb.Loop() {
		tb.StopTimer()
		b.must(b.Instance.Begin(tb.Context(), nil))
		old := b.Dossier
		b.must(old.Instance.Destroy(tb.Context()))
		began := time.Now()
		b.start(plain)
		b.must(b.Instance.Warm(tb.Context()))
		spent["restore"] += receipt.Milliseconds(time.Since(began))
		tb.StartTimer()
		all := b.Prove(tb.Context(), proofs.Reset{Level: snapshot, Replaced: old})
		b.must(all.Err())
		for _, proof := range all {
			spent[string(proof.Name)] += proof.DurationMS
		}
	}
	for name, total := range spent {
		tb.ReportMetric(total/float64(tb.N), name+"-ms")
	}
}

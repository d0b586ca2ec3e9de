package dashboard

import (
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/warmpool/warmpool/lease/api"
)

func TestTheHistoryIsBoundedAndItsFiguresCoverOnlyTheirPeriod(t *testing.T) {
	registry, now := prometheus.NewRegistry(), time.Now()
	took := promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{
		Name: "warmpool_acquire_duration_seconds", Help: "Acquire times.", Buckets: []float64{.001, .002, .3, 1},
	}, []string{"template"}).WithLabelValues("t")
	claims := promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
		Name: "warmpool_claims_total", Help: "Acquires.",
	}, []string{"template", "result"})
	h := newHistory(registry, now)
	pass := func(d time.Duration, result string, seconds float64) []sample {
		for range d / step {
			took.Observe(seconds)
			claims.WithLabelValues("t", result).Inc()
			if now = now.Add(step); h.record(now) != nil {
				t.Fatal("no sample")
			}
		}
		return must(h.until(now))
	}
	pass(time.Hour, "waited", 60)
	samples := pass(lately, "warm", .0015)
	if len(samples) > int(memory/step)+2 {
		t.Errorf("%d samples are kept", len(samples))
	}
	v := templateViewOf(&api.TemplateStatus{Name: "t"}, samples)
	if v.Acquires != 30 || v.Warm != 30 || v.Rate != .1 || duration(v.P50) != "1.5 ms" || duration(v.P99) != "2 ms" {
		t.Errorf("%d acquires, %d warm, %v a second, p50 %s, p99 %s", v.Acquires, v.Warm, v.Rate, v.P50, v.P99)
	}
	if p95 := last(samples, memory).observed("acquire_duration_seconds", "t", "").quantile(.95); p95 != time.Second {
		t.Errorf("the p95 of acquires beyond the last bucket is %s", p95)
	}
	// On a scale from 1 ms to 1 s, the slow acquires are at the top, and 1.5 ms is 94.1% of the way down.
	if line := latencyChart("t", 300*time.Millisecond, samples).Paths[2].D; !strings.HasPrefix(line, "M1.1 0.0L2.2 0.0") || !strings.HasSuffix(line, "L100.0 94.1") {
		t.Errorf("p50 is drawn as %s", line)
	}

	whole := last(samples, memory).observed("acquire_duration_seconds", "t", "")
	if slow, unsure := whole.above(300*time.Millisecond), whole.above(1200*time.Microsecond); slow != 60 || unsure != 60 {
		t.Errorf("%d are above 300 ms, and %d certainly above 1.2 ms", slow, unsure)
	}

	claims.Reset()
	if n := last(pass(step, "warm", .0015), step).increase("claims_total", "t", "warm"); n != 1 {
		t.Errorf("a counter that began again rose by %d", n)
	}
}

func TestTheVerdictNamesWhatIsWrongAndWhatHoldsThePoolBack(t *testing.T) {
	for _, c := range []struct {
		change         func(*templateView)
		headline, says string
	}{
		{func(v *templateView) { v.Misses = 5 }, "Healthy", "95% of 100 acquires within budget"},
		{func(v *templateView) { v.Misses = 6 }, "Needs attention", "Raise warm.min, which is 2"},
		{func(v *templateView) { v.Misses, v.Warm = 6, 100 }, "Needs attention", "the pool is not the cause"},
		{func(v *templateView) { v.Misses, v.PeakSize = 6, 8 }, "Needs attention", "warm.max, which is 8"},
		{func(v *templateView) { v.Misses, v.Target = 6, 5 }, "Needs attention", "Raise host.memory"},
		{func(v *templateView) { v.Misses, v.Exhausted = 1, 1 }, "Needs attention", "no instance for 1 of 100"},
		{func(v *templateView) { v.Misses, v.Exhausted = 6, 6 }, "Unhealthy", "no instance for 6 of 100"},
		{func(v *templateView) { v.Leased, v.Waiting = 8, 3 }, "Needs attention", "full, with 3 acquires waiting"},
		{func(v *templateView) { v.State = api.TemplateBuilding }, "Starting", "being built"},
		{func(v *templateView) { v.Warming, v.Ready = true, 1 }, "Starting", "1 of its first 2"},
		{func(v *templateView) { v.Cause = "no such image" }, "Needs attention", "old one still serves"},
		{func(v *templateView) { v.State, v.Cause = api.TemplateFailing, "no KVM" }, "Unhealthy", "cannot start instances. no KVM"},
	} {
		v := templateView{TemplateStatus: &api.TemplateStatus{Name: "t", State: api.TemplateServing, Ready: 2, Target: 2, Min: 2, Max: 8}, Acquires: 100}
		c.change(&v)
		got := judge(poolView{Templates: []templateView{v}}, period{})
		text := got.Summary
		for _, f := range got.Findings {
			text += strings.Join([]string{f.What, f.Cause, f.Action}, " ")
		}
		if got.Headline() != c.headline || !strings.Contains(text, c.says) {
			t.Errorf("%s: %s; want %s: %s", got.Headline(), text, c.headline, c.says)
		}
	}
}

func TestTheMostUrgentFindingComesFirst(t *testing.T) {
	got := judge(poolView{Templates: []templateView{{TemplateStatus: &api.TemplateStatus{State: api.TemplateBuilding}}}}, period{to: sample{
		values: map[series]float64{
			{"outputs_total", "t", api.OutputFailed}: 2, {"record_failures_total", "", ""}: 1,
			{"escalations_total", "t", "rung-failed"}: 1, {"leases_ended_total", "t", api.EndInstanceDied}: 1,
		},
	}})
	if len(got.Findings) != 5 || !strings.HasPrefix(got.Findings[0].What, "1 record") || !strings.HasPrefix(got.Findings[1].What, "2 declared outputs") {
		t.Errorf("%+v", got)
	}
}

package dashboard

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	dto "github.com/prometheus/client_model/go"
)

// The history has a sample every step and reaches back memory. Figures and the verdict cover the last of it, lately.
const (
	step   = 10 * time.Second
	memory = 15 * time.Minute
	lately = 5 * time.Minute
)

// series names a metric without its "warmpool_". kind joins the values of its other labels with "/", in the order of their names.
type series struct{ metric, template, kind string }

// sample is every metric at one moment. It never changes.
type sample struct {
	at         time.Time
	values     map[series]float64
	histograms map[series]histogram
}

// history reads the same metrics as Prometheus does, so the two agree, and acquires pay nothing for it.
type history struct {
	metrics prometheus.Gatherer

	mu      sync.Mutex
	samples []sample
}

// newHistory starts with an empty sample, since every counter began at zero.
func newHistory(metrics prometheus.Gatherer, now time.Time) *history {
	return &history{metrics: metrics, samples: []sample{{at: now}}}
}

func (h *history) keep(ctx context.Context, log *slog.Logger) {
	ticker := time.NewTicker(step)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			if err := h.record(time.Now()); err != nil {
				log.WarnContext(ctx, "the dashboard's history has a gap", "error", err)
			}
		}
	}
}

func (h *history) record(now time.Time) error {
	samples, err := h.until(now)
	if err != nil {
		return err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.samples = samples
	return nil
}

// until returns the samples within memory, oldest first, and then a new one. There are at least two.
func (h *history) until(now time.Time) ([]sample, error) {
	h.mu.Lock()
	kept := h.samples
	h.mu.Unlock()
	families, err := h.metrics.Gather()
	return slices.Concat(kept[firstSince(kept, now.Add(-memory)):], []sample{sampleOf(families, now)}), err
}

// firstSince is the index of the first sample that is not before the moment, or else of the last.
func firstSince(samples []sample, moment time.Time) int {
	i, _ := slices.BinarySearchFunc(samples, moment, func(s sample, t time.Time) int { return s.at.Compare(t) })
	return min(i, len(samples)-1)
}

func sampleOf(families []*dto.MetricFamily, at time.Time) sample {
	s := sample{at: at, values: map[series]float64{}, histograms: map[series]histogram{}}
	for _, family := range families {
		name, ours := strings.CutPrefix(family.GetName(), "warmpool_")
		if !ours {
			continue
		}
		for _, metric := range family.GetMetric() {
			key, kinds := series{metric: name}, []string{}
			for _, label := range metric.GetLabel() {
				if label.GetName() == "template" {
					key.template = label.GetValue()
				} else {
					kinds = append(kinds, label.GetValue())
				}
			}
			key.kind = strings.Join(kinds, "/")
			if metric.GetHistogram() != nil {
				s.histograms[key] = histogramOf(metric.GetHistogram())
			} else {
				s.values[key] = metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
		}
	}
	return s
}

// period is the time between two samples.
type period struct{ from, to sample }

// last is the period that ends with the newest sample, and is no longer than length.
func last(samples []sample, length time.Duration) period {
	newest := len(samples) - 1
	return period{samples[firstSince(samples[:newest], samples[newest].at.Add(-length))], samples[newest]}
}

// increase takes a counter that fell for one that began again, as those of a template that was removed and added do.
func (p period) increase(metric, template, kind string) int {
	key := series{metric, template, kind}
	if before, after := p.from.values[key], p.to.values[key]; after >= before {
		return int(after - before)
	}
	return int(p.to.values[key])
}

// byKind sums a counter's increase over the templates.
func (p period) byKind(metric string) map[string]int {
	sums := map[string]int{}
	for key := range p.to.values {
		if key.metric == metric {
			sums[key.kind] += p.increase(metric, key.template, key.kind)
		}
	}
	return sums
}

func (p period) observed(metric, template, kind string) histogram {
	key := series{metric, template, kind}
	return p.to.histograms[key].minus(p.from.histograms[key])
}

type bucket struct {
	upTo float64
	// count includes the buckets before it.
	count uint64
}

// histogram is of seconds. count includes what lies beyond the last bucket.
type histogram struct {
	buckets []bucket
	count   uint64
	sum     float64
}

func histogramOf(h *dto.Histogram) histogram {
	out := histogram{count: h.GetSampleCount(), sum: h.GetSampleSum()}
	for _, b := range h.GetBucket() {
		out.buckets = append(out.buckets, bucket{b.GetUpperBound(), b.GetCumulativeCount()})
	}
	return out
}

func (h histogram) minus(earlier histogram) histogram {
	out := histogram{slices.Clone(h.buckets), h.count - earlier.count, h.sum - earlier.sum}
	for i, b := range earlier.buckets {
		out.buckets[i].count -= b.count
	}
	return out
}

// quantile interpolates within a bucket, as Prometheus's histogram_quantile does. It is zero for an empty histogram.
func (h histogram) quantile(q float64) time.Duration {
	if h.count == 0 {
		return 0
	}
	rank, below := q*float64(h.count), bucket{}
	for _, b := range h.buckets {
		if float64(b.count) >= rank {
			return seconds(below.upTo + (b.upTo-below.upTo)*(rank-float64(below.count))/float64(b.count-below.count))
		}
		below = b
	}
	return seconds(below.upTo)
}

// above counts what is certainly above a limit, which leaves out the bucket that the limit lies in.
func (h histogram) above(limit time.Duration) int {
	for _, b := range h.buckets {
		if b.upTo >= limit.Seconds() {
			return int(h.count - b.count)
		}
	}
	return 0
}

func (h histogram) mean() time.Duration { return seconds(h.sum / float64(max(h.count, 1))) }

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }

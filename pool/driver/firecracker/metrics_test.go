package firecracker

import (
	"errors"
	"os"
	"strings"
	"testing"
)

func TestWhatTheMetricsToldIsKeptForALaterService(t *testing.T) {
	f := newFixture(t)
	s := f.snapshot()
	for name, c := range map[string]struct {
		written string
		lost    bool
		err     error
	}{
		"no failure":         {metricsLine(0, 0), false, nil},
		"an earlier failure": {metricsLine(1, 0) + metricsLine(0, 0), true, nil},
		"a missed line":      {metricsLine(0, 1), false, errMetricsGap},
		"a torn line":        {metricsLine(1, 0)[:20], false, errMetricsGap},
		"an endless line":    {strings.Repeat(" ", 2*maxMetricsLine), false, errMetricsGap},
	} {
		m := f.restore(s)
		written := make(chan error, 1)
		go func() { written <- os.WriteFile(inJail(m, metricsPipe), []byte(c.written), 0) }()
		for len(written) == 0 {
			m.metrics.drain()
		}
		must(t, <-written)
		if lost, err := m.LostWrites(t.Context()); lost != c.lost || !errors.Is(err, c.err) {
			t.Errorf("%s: got %t, %v", name, lost, err)
		}
		adopted, err := f.Adopt(t.Context(), f.spec, m.dir)
		must(t, err)
		f.destroyAtEnd(adopted)
		if lost, err := adopted.LostWrites(t.Context()); lost != c.lost || !errors.Is(err, c.err) {
			t.Errorf("%s, once adopted: got %t, %v", name, lost, err)
		}
	}
}

func TestAVMMWithoutMetricsIsAdoptedAndCannotTellOfLostWrites(t *testing.T) {
	f := newFixture(t)
	m := f.restore(f.snapshot())
	must(t, os.Remove(inJail(m, metricsPipe)))
	adopted, err := f.Adopt(t.Context(), f.spec, m.dir)
	must(t, err)
	f.destroyAtEnd(adopted)
	if _, err := adopted.LostWrites(t.Context()); !errors.Is(err, errNoMetrics) {
		t.Errorf("got %v", err)
	}
}

package suite

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/bench/greedy"
)

var (
	binary   = flag.String("warmpool", "../../bin/warmpool", "the built binary")
	python   = flag.String("python", "../../.tools/python/bin/python", "a Python that has llm-sandbox and e2b")
	outDir   = flag.String("out", "../../dist/bench", "where the JSON and the plots go")
	rowTime  = flag.Duration("row", 2*time.Minute, "the longest that one row is offered load; it stops earlier at 1,000 arrivals")
	soakTime = flag.Duration("soak", 0, "how long BenchmarkSoak runs; it is left out at zero")
	seed     = flag.Uint64("seed", 2027, "the seed of the arrivals")
)

// budget is the p95 that a lease must hold.
const budget = 300 * time.Millisecond

// results is all that the run measured. Benchmarks run one after another.
var results struct {
	Latency    []bench.Result            `json:"latency"`
	Throughput map[string][]bench.Result `json:"throughput"`
	Rungs      []rungCosts               `json:"rungs"`
	Figures    map[string]float64        `json:"figures"`
	Greedy     *greedy.Report            `json:"greedy,omitempty"`
}

func TestMain(m *testing.M) {
	if config := os.Getenv(greedyVariable); config != "" {
		os.Exit(beGreedy(config))
	}
	results.Throughput, results.Figures = map[string][]bench.Result{}, map[string]float64{}
	code := m.Run()
	if len(results.Figures) > 0 {
		if err := save(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			code = 1
		}
	}
	os.Exit(code)
}

func save() error {
	text, err := json.MarshalIndent(results, "", "  ")
	if err := errors.Join(err, os.MkdirAll(*outDir, 0o755)); err != nil {
		return err
	}
	return errors.Join(os.WriteFile(filepath.Join(*outDir, "results.json"), text, 0o600), plotAll())
}

// figure records one number, and prints it on the benchmark's line.
func figure(b *testing.B, unit string, value float64) {
	b.Helper()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(value, unit)
	results.Figures[b.Name()+" "+unit] = value
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// sound fails the benchmark when a cycle did.
func sound(b *testing.B, r bench.Result) bench.Result {
	b.Helper()
	if r.Errors > 0 {
		b.Errorf("%d of %d cycles failed, the first with: %s", r.Errors, r.Arrivals, r.FirstError)
	}
	return r
}

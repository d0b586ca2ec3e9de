package suite

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/bench/arrivals"
	"github.com/warmpool/warmpool/pool/driver"
)

// metric sums the series of one of the service's metrics.
func (s *service) metric(name string) (sum float64) {
	s.b.Helper()
	request, _ := http.NewRequestWithContext(s.b.Context(), http.MethodGet, s.url+"/metrics", nil)
	request.Header.Set("Authorization", "Bearer "+s.adminKey)
	response, err := http.DefaultClient.Do(request)
	must(s.b, err)
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(response.Body)
	must(s.b, err)
	found := false
	for line := range strings.Lines(string(text)) {
		if strings.HasPrefix(line, name+" ") || strings.HasPrefix(line, name+"{") {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			must(s.b, err)
			sum, found = sum+value, true
		}
	}
	if !found {
		s.b.Fatalf("the service has no metric %s", name)
	}
	return sum
}

// BenchmarkSizing replays loads that the pool was not tuned on, on a self-sizing pool of microVMs. The fixed
// pool beside it is calculated, in that pool's favour: with hindsight, and
// with resets that never wait for a core.
func BenchmarkSizing(b *testing.B) {
	length := 2 * *rowTime
	for _, load := range []arrivals.Load{
		{Name: "steady", Shape: arrivals.Steady(1.6), Hold: 3 * time.Second},
		{Name: "bursty", Shape: arrivals.Bursty(0.25, 3, length/4, length/10), Hold: 5 * time.Second},
		{Name: "daily", Shape: arrivals.Daily(0.15, 3, length), Hold: 5 * time.Second},
	} {
		b.Run(load.Name, func(b *testing.B) {
			load.Length = length
			schedule := load.Generate(*seed)
			s := serve(b, pool{driver: emulated, level: driver.LevelSnapshot, min: 1, max: 40})
			const idleSeconds = "warmpool_idle_instance_seconds_total"
			before := s.metric(idleSeconds)
			r := sound(b, bench.Run(b.Context(), "", schedule, s.library(trivial)))
			idle := s.metric(idleSeconds) - before
			const reset = 300 * time.Millisecond
			size, fixedIdle := smallestFixedPool(schedule, reset, r.Seconds)
			figure(b, "leases", float64(r.Arrivals))
			figure(b, "acquire-p95-ms", r.Acquire.P95)
			figure(b, "idle-s", idle)
			figure(b, "fixed-size", float64(size))
			figure(b, "idle-ratio", idle/fixedIdle)
		})
	}
}

func smallestFixedPool(schedule []arrivals.Arrival, reset time.Duration, seconds float64) (size int, idle float64) {
	for size = 1; ; size++ {
		free, waits, busy := make([]time.Duration, size), []float64{}, 0.0
		for _, arrival := range schedule {
			first := slices.Index(free, slices.Min(free))
			start := max(free[first], arrival.At)
			free[first], waits = start+arrival.Hold+reset, append(waits, bench.Milliseconds(start-arrival.At))
			busy += (arrival.Hold + reset).Seconds()
		}
		if bench.Summarise(waits).P95 <= bench.Milliseconds(budget) {
			return size, float64(size)*seconds - busy
		}
	}
}

// BenchmarkPlan brackets the real need: a pool a fifth larger than planned must
// hold the budget, and the largest that is more than a fifth smaller must not.
func BenchmarkPlan(b *testing.B) {
	const rate, hold = 15, time.Second
	output, err := exec.CommandContext(b.Context(), *binary, "plan", "--driver=container", "--json", fmt.Sprint("--rate=", rate), fmt.Sprint("--hold=", hold)).Output()
	must(b, err)
	var plan struct{ Calculated struct{ Instances int } }
	must(b, json.Unmarshal(output, &plan))
	planned := float64(plan.Calculated.Instances)
	for _, size := range []float64{math.Floor(planned / 0.8), planned, math.Ceil(planned/1.2) - 1} {
		b.Run(fmt.Sprintf("%g-of-%g", size, planned), func(b *testing.B) {
			s := serve(b, pool{driver: "container", level: driver.LevelSnapshot, min: int(size), max: int(size)})
			r := sound(b, bench.Run(b.Context(), "", bench.Poisson(rate, int(rate*rowTime.Seconds()/2), hold, *seed), s.library(trivial)))
			figure(b, "acquire-p95-ms", r.Acquire.P95)
		})
	}
}

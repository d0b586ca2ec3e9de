package dashboard

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/pool"
)

// shortestChart keeps a young service's first samples from filling the whole width.
const shortestChart = 2 * time.Minute

// chart is drawn in percent of its plot, with y downward, so that it fits any width with no script.
type chart struct {
	// Label is for those who cannot see it, and Empty says why there is nothing to see.
	Label, Empty string
	X, Y         []tick
	Paths        []path
	Budget       *tick
	Slots        []slot
}

type tick struct {
	At    float64
	Label string
}

type path struct{ Class, D string }

// slot is one step, with its figures in words.
type slot struct {
	X, Width float64
	Tip      string
}

// timeAxis returns the ticks of the samples' time, and where a sample lies along it.
func timeAxis(samples []sample) (ticks []tick, x func(sample) float64) {
	now := samples[len(samples)-1].at
	length := max(now.Sub(samples[0].at), shortestChart)
	every := time.Minute
	switch {
	case length > 10*time.Minute:
		every = 5 * time.Minute
	case length > 4*time.Minute:
		every = 2 * time.Minute
	}
	back := func(d time.Duration) float64 { return 100 - 100*float64(d)/float64(length) }
	ticks = []tick{{100, "now"}}
	for d := every; d <= length; d += every {
		ticks = append(ticks, tick{back(d), fmt.Sprintf("−%d min", d/time.Minute)})
	}
	return ticks, func(s sample) float64 { return back(now.Sub(s.at)) }
}

// latencyChart has a scale in powers of ten, since a warm acquire is hundreds of times inside its budget.
func latencyChart(template string, budget time.Duration, samples []sample) chart {
	c := chart{Label: "Acquire percentiles against the budget", Empty: "No acquires in the last 15 minutes"}
	var x func(sample) float64
	c.X, x = timeAxis(samples)
	steps := make([]histogram, len(samples)-1)
	low, high := time.Millisecond, time.Second
	cover := func(least, most time.Duration) {
		for least < low && low > 10*time.Microsecond {
			low /= 10
		}
		for most > high {
			high *= 10
		}
	}
	cover(budget, budget*3/2)
	for i := range steps {
		h := period{samples[i], samples[i+1]}.observed("acquire_duration_seconds", template, "")
		if steps[i] = h; h.count > 0 {
			cover(h.quantile(.5), h.quantile(.99))
			c.Empty = ""
			c.Slots = append(c.Slots, slot{x(samples[i]), x(samples[i+1]) - x(samples[i]), fmt.Sprintf("%s: p50 %s, p95 %s, p99 %s",
				count(int(h.count), "acquire"), duration(h.quantile(.5)), duration(h.quantile(.95)), duration(h.quantile(.99)))})
		}
	}
	y := func(d time.Duration) float64 {
		return 100 * math.Log(float64(high)/float64(max(d, low))) / math.Log(float64(high)/float64(low))
	}
	for d := low; d <= high; d *= 10 {
		c.Y = append(c.Y, tick{y(d), duration(d)})
	}
	c.Budget = &tick{y(budget), "budget " + duration(budget)}
	for _, percentile := range []int{99, 50, 95} {
		// A line does not cross a step that had no acquires, so a step between two such is a dot.
		var line, dots strings.Builder
		for i, h := range steps {
			point := fmt.Sprintf("%.1f %.1f", x(samples[i+1]), y(h.quantile(float64(percentile)/100)))
			switch {
			case h.count == 0:
			case i > 0 && steps[i-1].count > 0:
				line.WriteString("L" + point)
			case i+1 < len(steps) && steps[i+1].count > 0:
				line.WriteString("M" + point)
			default:
				dots.WriteString("M" + point + "h0")
			}
		}
		c.Paths = append(c.Paths, path{fmt.Sprint("line p", percentile), line.String()}, path{fmt.Sprint("line dots p", percentile), dots.String()})
	}
	return c
}

// occupancyChart stacks the states, each as the area under its running total, the tallest first.
func occupancyChart(template string, samples []sample) chart {
	c := chart{Label: "Instances in each state against the target"}
	var x func(sample) float64
	c.X, x = timeAxis(samples)
	stack := []pool.State{pool.Leased, pool.Resetting, pool.Ready, pool.Starting, pool.Proving}
	target := func(s sample) float64 { return s.values[series{"target_instances", template, ""}] }
	top := 0.0
	for i, s := range samples[1:] {
		top = max(top, s.instances(template, stack...), target(s))
		c.Slots = append(c.Slots, slot{x(samples[i]), x(s) - x(samples[i]), fmt.Sprintf("%.0f ready, %.0f leased, %.0f resetting, target %.0f",
			s.instances(template, pool.Ready), s.instances(template, pool.Leased), s.instances(template, pool.Resetting), target(s))})
	}
	const divisions = 4
	top = divisions * math.Ceil((top+1)/divisions)
	for i := range divisions + 1 {
		c.Y = append(c.Y, tick{100 - 100*float64(i)/divisions, number(int(top) * i / divisions)})
	}
	stairs := func(value func(sample) float64) string {
		var d strings.Builder
		for _, s := range samples[1:] {
			fmt.Fprintf(&d, "V%.1fH%.1f", 100-100*value(s)/top, x(s))
		}
		return d.String()
	}
	for i, state := range slices.Backward(stack[:len(stack)-1]) {
		below := stack[:i+1]
		if state == pool.Starting {
			below = stack // It stands for proving too.
		}
		area := stairs(func(s sample) float64 { return s.instances(template, below...) })
		c.Paths = append(c.Paths, path{"area " + string(state), fmt.Sprintf("M%.1f 100%sV100Z", x(samples[0]), area)})
	}
	c.Paths = append(c.Paths, path{"line target", fmt.Sprintf("M%.1f %.1f%s", x(samples[0]), 100-100*target(samples[1])/top, stairs(target))})
	return c
}

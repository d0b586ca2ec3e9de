// Package arrivals generates seeded open-loop loads: when each lease is asked
// for, and how long it is held. The same seed always gives the same load.
package arrivals

import (
	"math"
	"math/rand/v2"
	"time"
)

// Arrival is one lease. At counts from the start of the load.
type Arrival struct{ At, Hold time.Duration }

// Shape draws the times of arrivals before end, in order, in seconds.
type Shape func(random *rand.Rand, end float64) []float64

// Load is a shape, for a time.
type Load struct {
	Name   string
	Shape  Shape
	Length time.Duration
	// Hold is the mean length of a lease. Lengths are exponential.
	Hold time.Duration
}

// Generate draws the load's arrivals, in order.
func (l Load) Generate(seed uint64) []Arrival {
	random := rand.New(rand.NewPCG(seed, 0))
	times := l.Shape(random, l.Length.Seconds())
	all := make([]Arrival, len(times))
	for i, at := range times {
		all[i] = Arrival{At: time.Duration(at * float64(time.Second)), Hold: time.Duration(random.ExpFloat64() * float64(l.Hold))}
	}
	return all
}

// poisson appends independent arrivals at rate a second, between from and to.
func poisson(times []float64, random *rand.Rand, rate, from, to float64) []float64 {
	for at := from + random.ExpFloat64()/rate; at < to; at += random.ExpFloat64() / rate {
		times = append(times, at)
	}
	return times
}

// Steady is independent arrivals at rate a second.
func Steady(rate float64) Shape {
	return func(random *rand.Rand, end float64) []float64 { return poisson(nil, random, rate, 0, end) }
}

// Bursty jumps between a calm rate and a peak rate. Each spell lasts between half and one and a half times its mean.
func Bursty(calm, peak float64, calmFor, peakFor time.Duration) Shape {
	return func(random *rand.Rand, end float64) (times []float64) {
		at := 0.0
		spell := func(rate float64, mean time.Duration) {
			until := min(at+mean.Seconds()*(0.5+random.Float64()), end)
			times, at = poisson(times, random, rate, at, until), until
		}
		for at < end {
			spell(calm, calmFor)
			spell(peak, peakFor)
		}
		return times
	}
}

// Daily is a sine wave that rises from night's rate to noon's and falls back, once a day.
func Daily(night, noon float64, day time.Duration) Shape {
	return func(random *rand.Rand, end float64) (times []float64) {
		for _, at := range poisson(nil, random, noon, 0, end) {
			rate := night + (noon-night)*(1-math.Cos(2*math.Pi*at/day.Seconds()))/2
			if random.Float64()*noon < rate {
				times = append(times, at)
			}
		}
		return times
	}
}

// Batches is size arrivals at one instant, at random times that are every apart on average.
func Batches(size int, every time.Duration) Shape {
	return func(random *rand.Rand, end float64) (times []float64) {
		for _, at := range poisson(nil, random, 1/every.Seconds(), 0, end) {
			for range size {
				times = append(times, at)
			}
		}
		return times
	}
}

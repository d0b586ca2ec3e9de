package bench_test

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/bench/arrivals"
)

func TestPercentilesAreNearestRank(t *testing.T) {
	var samples []float64
	for i := 200; i > 0; i-- {
		samples = append(samples, float64(i))
	}
	if got := bench.Summarise(samples); got.P50 != 100 || got.P95 != 190 || got.P99 != 198 || got.Max != 200 {
		t.Errorf("%+v", got)
	}
}

func TestAStalledCycleHoldsNoArrivalBackAndShowsInItsLatency(t *testing.T) {
	schedule := []arrivals.Arrival{{}, {At: 20 * time.Millisecond}, {At: 40 * time.Millisecond}}
	var arrived sync.WaitGroup
	arrived.Add(len(schedule))
	result := bench.Run(t.Context(), "stalled", schedule, func(_ context.Context, lap *bench.Lap) error {
		arrived.Done()
		arrived.Wait() // A closed loop would never get past the first.
		lap.Acquired()
		return nil
	})
	if result.Arrivals != 3 || result.Acquire.Max < 40 {
		t.Errorf("%+v", result)
	}
}

func TestAnErrorIsCountedAndMissesTheBudget(t *testing.T) {
	result := bench.Repeat(t.Context(), "failing", 2, 5, func(_ context.Context, lap *bench.Lap) error {
		if lap.Acquired(); lap.Number == 3 {
			return errors.New("refused")
		}
		return nil
	})
	if result.Errors != 1 || result.FirstError != "refused" || len(result.Acquire.Samples) != 9 || result.Within(time.Hour, result.Acquire) {
		t.Errorf("%+v", result)
	}
}

func TestASeedGivesOneScheduleOfTheAskedLength(t *testing.T) {
	first, again := bench.Poisson(0.5, 7, 0, 1), bench.Poisson(0.5, 7, 0, 1)
	if len(first) != 7 || !slices.Equal(first, again) || slices.Equal(first, bench.Poisson(0.5, 7, 0, 2)) {
		t.Errorf("%v and %v", first, again)
	}
}

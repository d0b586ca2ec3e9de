package capacity

import (
	"fmt"
	"math"
	"os"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/warmpool/warmpool/bench/arrivals"
	"github.com/warmpool/warmpool/pool/sizing"
)

const (
	second = time.Second
	minute = time.Minute
)

// The pool was not tuned on any of these loads or seeds. Tune it on others.
var (
	steady = []scenario{
		on(2, 201, "steady 1.5/s", arrivals.Steady(1.5), 30*minute, 6*second),
		on(2, 202, "steady 5/s", arrivals.Steady(5), 10*minute, 1*second),
		on(16, 203, "steady 40/s", arrivals.Steady(40), 4*minute, 2*second),
	}
	varying = []scenario{
		on(2, 204, "bursty 0.4 to 3.5/s", arrivals.Bursty(0.4, 3.5, 75*second, 30*second), 20*minute, 4*second),
		on(2, 205, "bursty 0.2 to 6.5/s", arrivals.Bursty(0.2, 6.5, 110*second, 12*second), 30*minute, 2*second),
		on(16, 206, "bursty 3 to 45/s", arrivals.Bursty(3, 45, 80*second, 15*second), 10*minute, 3*second),
		on(2, 207, "daily 0.3 to 6/s", arrivals.Daily(0.3, 6, 12*minute), 24*minute, 2500*time.Millisecond),
		on(2, 208, "daily 0.02 to 0.5/s", arrivals.Daily(0.02, 0.5, 6*time.Hour), 6*time.Hour, 45*second),
		on(16, 209, "daily 3 to 30/s", arrivals.Daily(3, 30, 10*minute), 10*minute, 4*second),
	}
	// Nothing foretells a batch, so any pool must keep nearly a batch idle. It is shown, and nothing is claimed of it.
	batches = on(2, 210, "batches of 10", arrivals.Batches(10, minute), 60*minute, 2*second)
)

func on(cores int, seed uint64, name string, shape arrivals.Shape, length, hold time.Duration) scenario {
	return scenario{arrivals.Load{Name: name + ", " + hold.String(), Shape: shape, Length: length, Hold: hold}, cores, seed}
}

func (s scenario) plan(t *testing.T) int {
	t.Helper()
	needs, err := sizing.Plan(
		sizing.Load{Rate: float64(len(s.Generate(s.seed))) / s.Length.Seconds(), Hold: s.Hold, Budget: budget},
		sizing.Costs{Reset: destroyCPU + restoreSleep + restoreCPU, CPU: destroyCPU + restoreCPU + commandCPU, Memory: 1},
		sizing.Host{CPUs: s.cores, Memory: 1 << 40})
	if err != nil {
		t.Fatal(err)
	}
	return needs.Instances
}

func TestSizingHoldsTheBudgetWithHalfTheIdleTimeOfAnyFixedPool(t *testing.T) {
	s := on(2, 1, "bursty", arrivals.Bursty(0.1, 6, 100*second, 15*second), 10*minute, 2*second)
	sized := s.adaptive(t)
	size, fixed := s.smallestFixed(t)
	if !sized.holdsBudget() || sized.idleSeconds > fixed.idleSeconds/2 {
		t.Errorf("sized: %+v; fixed at %d: %+v", sized, size, fixed)
	}
}

func TestSteadyLoadIsPlannedWithinAFifthAndDoesNotMakeThePoolFlap(t *testing.T) {
	s := on(2, 1, "steady", arrivals.Steady(3), 10*minute, 3*second)
	needed, _ := s.smallestFixed(t)
	if planned := s.plan(t); math.Abs(float64(planned-needed)) > 0.2*float64(needed) {
		t.Errorf("planned %d instances, and %d are needed", planned, needed)
	}
	if sized := s.adaptive(t); !sized.holdsBudget() || sized.restores > 1.15 {
		t.Errorf("want the budget held with few restores beyond one a lease: %+v", sized)
	}
}

// BenchmarkSizing prints the comparison, and fails if a claim in docs/capacity.md does not hold.
// Time is virtual, so the machine that runs it does not matter: use -benchtime=1x.
func BenchmarkSizing(b *testing.B) {
	// Virtual time can only be had from a test.
	everything := func(string, string) (bool, error) { return true, nil }
	for b.Loop() {
		if !testing.RunTests(everything, []testing.InternalTest{{Name: "Sizing", F: compare}}) {
			b.Fail()
		}
	}
}

func compare(t *testing.T) {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	defer func() { _ = table.Flush() }()
	_, _ = fmt.Fprintln(table, "\nload, hold\tcores\tleases\tp95\tidle instance-s\trestores a lease\tturns a minute\tfixed size\tfixed idle\tratio\tplan")
	row := func(s scenario, plan any) (ratio float64, size int) {
		sized := s.adaptive(t)
		size, fixed := s.smallestFixed(t)
		ratio = sized.idleSeconds / fixed.idleSeconds
		_, _ = fmt.Fprintf(table, "%s\t%d\t%d\t%s\t%.0f\t%.2f\t%.1f\t%d\t%.0f\t%.2f\t%v\n", s.Name, s.cores, sized.leases,
			sized.p95.Round(time.Millisecond), sized.idleSeconds, sized.restores, sized.turns, size, fixed.idleSeconds, ratio, plan)
		if !sized.holdsBudget() && s.Name != batches.Name {
			t.Errorf("%s: p95 is %s", s.Name, sized.p95)
		}
		return ratio, size
	}
	for _, s := range steady {
		planned := s.plan(t)
		if _, needed := row(s, planned); math.Abs(float64(planned-needed)) > 0.2*float64(needed) {
			t.Errorf("%s: planned %d instances, and %d are needed", s.Name, planned, needed)
		}
	}
	for _, s := range varying {
		if ratio, _ := row(s, "-"); ratio > 0.5 {
			t.Errorf("%s: %.2f of the fixed pool's idle time", s.Name, ratio)
		}
	}
	row(batches, "-")
}

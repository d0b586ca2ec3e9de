package sizing

import (
	"math"
	"strings"
	"testing"
	"time"
)

var (
	start  = time.Unix(0, 0)
	limits = Limits{Max: 100, Budget: 300 * time.Millisecond, Restores: 2}
)

func sizerWith(restore time.Duration) *Sizer {
	s := New()
	s.Target(start, limits, 0)
	s.Restored(restore)
	return s
}

func TestSparesAreThoseThatRestoresCannotSupplyWithinTheBudget(t *testing.T) {
	for _, c := range []struct {
		name         string
		restore, gap time.Duration
		want         int
	}{
		{"a trickle, restored within the budget", 200 * time.Millisecond, time.Second, 0},
		{"a trickle, restored too slowly", 500 * time.Millisecond, time.Second, 1},
		{"ten at once, two restored in time", 200 * time.Millisecond, 0, 8},
		{"ten at once, all restored in time", 50 * time.Millisecond, 0, 0},
	} {
		s, now := sizerWith(c.restore), start
		for range 10 {
			now = now.Add(c.gap)
			s.Arrived(now, true)
		}
		if got := s.Target(now, limits, 0).Spare; got != c.want {
			t.Errorf("%s: %d spares, want %d", c.name, got, c.want)
		}
		if got := s.Target(now.Add(historyAge+time.Second), limits, 0).Total; got != 0 {
			t.Errorf("%s: the target is %d long after", c.name, got)
		}
	}
}

func TestMissedBudgetsAddASpareThatTheModelDidNot(t *testing.T) {
	s := sizerWith(time.Millisecond)
	s.Arrived(start, true)
	s.Missed(start, 0)
	if got := s.Target(start, limits, 0).Spare; got != 1 {
		t.Errorf("%d spares", got)
	}
}

func TestTheTargetRisesAtOnceAndFallsLate(t *testing.T) {
	s := sizerWith(time.Millisecond)
	for _, step := range []struct {
		at           time.Duration
		leased, want int
	}{{0, 7, 7}, {time.Second, 2, 7}, {longestPeak - 1, 3, 7}, {longestPeak, 0, 3}, {longestPeak, 200, 100}} {
		if got := s.Target(start.Add(step.at), limits, step.leased).Total; got != step.want {
			t.Errorf("at %s: %d, want %d", step.at, got, step.want)
		}
	}
	if why := s.Target(start, limits, 200).Why(Measured{}); !strings.HasSuffix(why, "warm.max caps that at 100.") {
		t.Error(why)
	}
}

func TestTheFirstLongLeaseDoesNotFillThePool(t *testing.T) {
	s, hold := sizerWith(time.Millisecond), 2*time.Minute
	s.Arrived(start, true)
	s.Held(hold)
	if target := s.Target(start.Add(hold), limits, 0); target.Total > 1 {
		t.Errorf("one lease left a target of %d", target.Total)
	}
}

func TestErlangCMatchesItsClosedForm(t *testing.T) {
	// For two servers it is a²/(2+a).
	if got := mustWait(2, 1.5); math.Abs(got-2.25/3.5) > 1e-12 {
		t.Error(got)
	}
}

func TestAPlanSpreadsOverNodesForCoresOrMemory(t *testing.T) {
	load := Load{Rate: 40, Hold: 2 * time.Second, Budget: 300 * time.Millisecond, Retention: time.Hour}
	costs := Costs{Reset: 200 * time.Millisecond, CPU: 150 * time.Millisecond, Memory: 1 << 30, Record: 1000}
	for bound, c := range map[string]struct {
		host  Host
		nodes int
	}{"": {Host{64, 1 << 40}, 1}, "cores": {Host{3, 1 << 40}, 3}, "memory": {Host{64, 32 << 30}, 4}} {
		needs, err := Plan(load, costs, c.host)
		if err != nil || needs.Bound != bound || needs.Nodes != c.nodes {
			t.Errorf("%q: %+v, %v", bound, needs, err)
		}
		// By Little's law 88 are busy on average.
		if needs.Instances <= 88 || needs.Instances > 120 || needs.Memory != int64(needs.Instances)<<30 || needs.Records != 144_000_000 {
			t.Errorf("%q: %+v", bound, needs)
		}
	}
}

func TestAPlanRefusesWhatItCannotCalculate(t *testing.T) {
	costs, host := Costs{Reset: time.Second, Memory: 1}, Host{1, 10}
	for _, load := range []Load{{}, {Rate: math.NaN()}, {Rate: math.Inf(1)}, {Rate: 1, Hold: -1}, {Rate: 1e6, Hold: time.Hour}} {
		if needs, err := Plan(load, costs, host); err == nil {
			t.Errorf("%+v: %+v", load, needs)
		}
	}
}

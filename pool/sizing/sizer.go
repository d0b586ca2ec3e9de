// Package sizing decides how many instances a template needs: a Sizer from the
// load that it sees, and Plan for a load that is only described. It keeps no
// clock and starts nothing.
//
// A Sizer's target is the instances in use plus a number of spares. The first
// follows the recent peak, so it rises at once and falls late. For the second,
// each acquire is replayed against a model of the host's restores, which tells
// how many spares it would have taken to serve that one within the budget.
package sizing

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

const (
	// Linger is the least time for which an instance that was needed is kept.
	Linger = 5 * time.Second
	// A peak is kept for as long as the last peakArrivals acquires took to
	// come, up to longestPeak. That bounds the share of restores that only undo a shrink.
	peakArrivals = 15
	longestPeak  = time.Minute

	// The spares are enough for this share of recent acquires. It is above 95% because the next ones will differ.
	quantile = 0.97
	// Recent acquires are the last historySize, if not older than historyAge.
	historySize = 1000
	historyAge  = 5 * time.Minute

	// rateWindow is the least time that the arrival rate is averaged over.
	rateWindow = 3 * time.Second
	// smoothing is the weight of a new sample in a mean duration.
	smoothing = 0.1
)

// Limits are what a target must respect.
type Limits struct {
	// Min is the least number of spares, and Max the most instances.
	Min, Max int
	Budget   time.Duration
	// Restores is how many the host runs at once.
	Restores int
}

// Measured is the load and the costs as lately seen.
type Measured struct {
	// Rate is in acquires a second.
	Rate float64
	// Hold is the mean length of a lease. Restore and Mend are the mean times
	// to make an instance ready from the snapshot, and in place.
	Hold, Restore, Mend time.Duration
}

// Target is a size, with what it was made of.
type Target struct {
	// Total is the instances to have, and Spare those to keep free beyond the leased ones.
	Total, Spare int

	inUse, burst int
	limits       Limits
}

// Sizer follows one template. It is not safe for concurrent use.
type Sizer struct {
	limits   Limits
	measured Measured
	// arrivals are the latest few, oldest first; measured.Rate is as of the last.
	arrivals []time.Time
	// peaks fall in height and rise in expiry.
	peaks []peak
	// restores are when the model's outstanding restores end, in order.
	restores []time.Time
	// history is the needs of recent acquires, and needs counts them by size.
	history []need
	needs   []int
}

type peak struct {
	leased int
	until  time.Time
}

type need struct {
	spares int
	at     time.Time
}

// New returns a Sizer that has seen nothing.
func New() *Sizer { return &Sizer{} }

// Held records the length of a lease.
func (s *Sizer) Held(d time.Duration) { average(&s.measured.Hold, d) }

// Restored records how long a restore and its proofs took, without the wait for a turn.
func (s *Sizer) Restored(d time.Duration) { average(&s.measured.Restore, d) }

// Mended records how long a reset in place and its proofs took.
func (s *Sizer) Mended(d time.Duration) { average(&s.measured.Mend, d) }

func average(mean *time.Duration, sample time.Duration) {
	if *mean == 0 {
		*mean = sample
	}
	*mean += time.Duration(smoothing * float64(sample-*mean))
}

// window is never shorter than a lease, so that rate times hold cannot promise more leases than were asked for.
func (s *Sizer) window() float64 { return max(rateWindow, s.measured.Hold).Seconds() }

// Measured returns the load and costs at a time.
func (s *Sizer) Measured(now time.Time) Measured {
	m := s.measured
	if len(s.arrivals) > 0 {
		m.Rate *= math.Exp(-now.Sub(s.arrivals[len(s.arrivals)-1]).Seconds() / s.window())
	}
	return m
}

// Arrived records an acquire, and whether it takes an instance that was free for anyone.
func (s *Sizer) Arrived(now time.Time, takesSpare bool) {
	s.measured.Rate = s.Measured(now).Rate + 1/s.window()
	s.arrivals = append(s.arrivals[max(0, len(s.arrivals)+1-peakArrivals):], now)
	if takesSpare {
		s.remember(now, s.replay(now))
	} else {
		s.remember(now, 0)
	}
}

// replay has the acquire order a restore, and counts the restores that will
// not have ended within its budget: it needed one spare for each.
func (s *Sizer) replay(now time.Time) int {
	s.restores = s.restores[s.endedBy(now):]
	// Past Max the acquire would have waited for a release, not for a restore.
	if len(s.restores) < s.limits.Max {
		begins := now
		if ahead := len(s.restores) - s.limits.Restores; ahead >= 0 {
			begins = s.restores[ahead]
		}
		ends := begins.Add(s.measured.Restore)
		s.restores = slices.Insert(s.restores, s.endedBy(ends), ends)
	}
	return len(s.restores) - s.endedBy(now.Add(s.limits.Budget))
}

func (s *Sizer) endedBy(t time.Time) int {
	n, _ := slices.BinarySearchFunc(s.restores, t.Add(1), time.Time.Compare)
	return n
}

// Missed records an acquire that missed the budget though the target had that
// many spares. It corrects for what the model leaves out, such as other templates.
func (s *Sizer) Missed(now time.Time, spares int) { s.remember(now, min(spares+1, s.limits.Max)) }

func (s *Sizer) remember(now time.Time, spares int) {
	s.history = append(s.history, need{spares, now})
	s.needs = append(s.needs, make([]int, max(0, spares+1-len(s.needs)))...)
	s.needs[spares]++
}

// burst is the number of spares that would have served nearly all recent acquires.
func (s *Sizer) burst(now time.Time) int {
	for len(s.history) > historySize || len(s.history) > 0 && now.Sub(s.history[0].at) > historyAge {
		s.needs[s.history[0].spares]--
		s.history = s.history[1:]
	}
	unserved := int(math.Ceil(quantile * float64(len(s.history))))
	for spares, count := range s.needs {
		if unserved -= count; unserved <= 0 {
			return spares
		}
	}
	return 0
}

// peak is the most instances that were lately leased at once.
func (s *Sizer) peak(now time.Time, leased int) int {
	keep := longestPeak
	if len(s.arrivals) == peakArrivals {
		keep = min(max(s.arrivals[peakArrivals-1].Sub(s.arrivals[0]), Linger), longestPeak)
	}
	for len(s.peaks) > 0 && s.peaks[len(s.peaks)-1].leased <= leased {
		s.peaks = s.peaks[:len(s.peaks)-1]
	}
	s.peaks = append(s.peaks, peak{leased, now.Add(keep)})
	for !s.peaks[0].until.After(now) {
		s.peaks = s.peaks[1:]
	}
	return s.peaks[0].leased
}

// Target records how many instances are leased, and says how many to have.
func (s *Sizer) Target(now time.Time, limits Limits, leased int) Target {
	s.limits = limits
	m, burst := s.Measured(now), s.burst(now)
	// By Little's law. It leads the peak while load rises. A hold that has just grown meets
	// a rate from a shorter window, so their product is bounded by the acquires that really came.
	expected := min(int(m.Rate*m.Hold.Seconds()), len(s.history))
	t := Target{inUse: s.peak(now, max(leased, expected)), burst: burst, limits: limits}
	t.Spare = min(max(t.burst, limits.Min), limits.Max)
	t.Total = min(t.inUse+t.Spare, limits.Max)
	return t
}

// Why explains the target to an operator.
func (t Target) Why(m Measured) string {
	var b strings.Builder
	if t.inUse == 0 {
		b.WriteString("No leases lately, so ")
	} else {
		held := "none ended yet"
		if m.Hold > 0 {
			held = "held " + brief(m.Hold).String()
		}
		fmt.Fprintf(&b, "%d for leases at the recent peak (%.1f acquires a second, %s), plus ", t.inUse, m.Rate, held)
	}
	switch {
	case t.burst > t.limits.Min:
		fmt.Fprintf(&b, "%d spare, which bursts like the recent ones need to stay within %s while a restore takes %s",
			t.Spare, t.limits.Budget, brief(m.Restore))
	case t.Spare > 0:
		fmt.Fprintf(&b, "%d spare for warm.min", t.Spare)
	default:
		b.WriteString("none spare: warm.min is 0, and no recent acquire needed one to stay within " + t.limits.Budget.String())
	}
	if t.inUse+t.Spare > t.Total {
		fmt.Fprintf(&b, "; warm.max caps that at %d", t.Total)
	}
	return b.String() + "."
}

func brief(d time.Duration) time.Duration {
	if d < time.Second {
		return d.Round(time.Millisecond)
	}
	return d.Round(100 * time.Millisecond)
}

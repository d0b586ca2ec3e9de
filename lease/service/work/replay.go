package work

import (
	"slices"
	"sync"

	"github.com/warmpool/warmpool/lease/account"
)

// replay is the retained output of one tenant. Its lock guards every store, output and Reader.
type replay struct {
	mu sync.Mutex
	// over holds the stores that keep more than their own, and cost is how much more in all.
	over map[*store]struct{}
	cost int
	// relieved wakes the commands that wait only because the tenant is past its limit.
	relieved chan struct{}
}

// store is the retained output of one lease.
type store struct {
	*replay
	memory  allowance
	running []*output
	// ended holds those with output left, oldest first.
	ended           []*output
	kept, endedKept int
	readers         int
	// closed is set when the lease has ended, after which only its readers need anything.
	closed bool
}

func (s *store) open(hold bool) *output {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := &output{store: s, hold: hold}
	s.running = append(s.running, o)
	return o
}

func (s *store) charge(cost int) {
	before, after := max(0, s.kept-account.LeaseOutputMemory), max(0, s.kept+cost-account.LeaseOutputMemory)
	s.kept += cost
	s.cost += after - before
	switch {
	case after == 0 && before > 0:
		delete(s.over, s)
	case after > 0 && before == 0:
		if s.over == nil {
			s.over = map[*store]struct{}{}
		}
		s.over[s] = struct{}{}
	}
}

// crowded reports whether what readers have yet to take fills the tenant's limit.
func (s *store) crowded() bool {
	return s.cost > account.OutputMemory && s.kept > account.LeaseOutputMemory
}

// expendable is the output that gives way next, or nil: the oldest that has
// ended while those keep the most, and otherwise the largest that runs.
func (s *store) expendable() *output {
	var oldest, largest *output
	if i := slices.IndexFunc(s.ended, (*output).droppable); i >= 0 {
		oldest = s.ended[i]
	}
	for _, o := range s.running {
		if o.droppable() && (largest == nil || o.cost > largest.cost) {
			largest = o
		}
	}
	if largest == nil || oldest != nil && s.endedKept > s.kept/2 {
		return oldest
	}
	return largest
}

// trim brings the tenant within its limit, as far as readers allow.
func (s *store) trim() {
	for s.closed && s.expendable() != nil {
		s.expendable().dropOldest()
	}
	for s.cost > account.OutputMemory {
		var next *output
		for other := range s.over {
			if next != nil && other.kept <= next.store.kept {
				continue
			}
			if o := other.expendable(); o != nil {
				next = o
			}
		}
		if next == nil {
			return
		}
		next.dropOldest()
	}
	wake(&s.relieved)
}

// close drops all that no reader needs, now and from now on.
func (s *store) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	s.trim()
}

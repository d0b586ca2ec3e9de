package service

import (
	"container/heap"
	"context"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"
)

// schedule says when each lease must next be looked at. A time may be early,
// so renewals and activity need not touch it; it is never late.
type schedule struct {
	clock clockwork.Clock
	// changed wakes the loop for a time before its alarm.
	changed chan struct{}

	mu    sync.Mutex
	queue queue
	// alarm is when the loop will next look by itself.
	alarm time.Time
}

// appointment is a lease's place in the schedule, guarded by the schedule's mu.
type appointment struct {
	at time.Time
	// place is one more than its index in the queue, so that zero is none.
	place int
}

// by has the lease looked at no later than at.
func (s *schedule) by(live *Live, at time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case live.next.place == 0:
		live.next.at = at
		heap.Push(&s.queue, live)
	case at.Before(live.next.at):
		live.next.at = at
		heap.Fix(&s.queue, live.next.place-1)
	default:
		return
	}
	if at.Before(s.alarm) {
		select {
		case s.changed <- struct{}{}:
		default:
		}
	}
}

func (s *schedule) remove(live *Live) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if live.next.place > 0 {
		heap.Remove(&s.queue, live.next.place-1)
	}
}

// due takes the first lease if its time has come, and otherwise says when to ask again.
func (s *schedule) due() (*Live, time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	now := s.clock.Now()
	if s.alarm = now.Add(time.Hour); len(s.queue) > 0 {
		s.alarm = s.queue[0].next.at
	}
	if s.alarm.After(now) {
		return nil, s.alarm
	}
	return heap.Pop(&s.queue).(*Live), now
}

// run is the one loop that ends leases on time. It never waits for a guest or the store.
func (s *schedule) run(ctx context.Context) {
	timer := s.clock.NewTimer(time.Hour)
	defer timer.Stop()
	for {
		live, at := s.due()
		if live != nil {
			live.review()
			continue
		}
		timer.Reset(s.clock.Until(at))
		if !s.clock.Now().Before(at) {
			continue // the clock passed it while the timer was being set
		}
		select {
		case <-ctx.Done():
			return
		case <-s.changed:
		case <-timer.Chan():
		}
	}
}

type queue []*Live

func (q queue) Len() int           { return len(q) }
func (q queue) Less(i, j int) bool { return q[i].next.at.Before(q[j].next.at) }

func (q queue) Swap(i, j int) {
	q[i], q[j] = q[j], q[i]
	q[i].next.place, q[j].next.place = i+1, j+1
}

func (q *queue) Push(value any) {
	live := value.(*Live)
	*q = append(*q, live)
	live.next.place = len(*q)
}

func (q *queue) Pop() any {
	last := len(*q) - 1
	live := (*q)[last]
	(*q)[last], *q = nil, (*q)[:last]
	live.next.place = 0
	return live
}

package pool

import (
	"container/list"
	"time"
)

// waiter is one acquire. Whoever takes it out of the queue sets claim or err, and closes done.
type waiter[I Instance] struct {
	holder binding
	since  time.Time
	// spare is how many instances the pool meant to keep free when it came.
	spare int
	done  chan struct{}
	claim *Claim[I]
	err   error

	ofTenant, ofSubject *list.Element
}

// line is one tenant's waiters, oldest first.
type line struct {
	waiters list.List
	turn    *list.Element
}

// queue orders waiters: tenants take turns, and within one the first to come is the first served.
type queue[I Instance] struct {
	len      int
	turns    list.List
	tenants  map[string]*line
	subjects map[binding]*list.List
}

func newQueue[I Instance]() *queue[I] {
	return &queue[I]{tenants: map[string]*line{}, subjects: map[binding]*list.List{}}
}

func (q *queue[I]) add(w *waiter[I]) {
	l := q.tenants[w.holder.tenant]
	if l == nil {
		l = &line{}
		l.turn = q.turns.PushBack(l)
		q.tenants[w.holder.tenant] = l
	}
	w.ofTenant = l.waiters.PushBack(w)
	if q.subjects[w.holder] == nil {
		q.subjects[w.holder] = list.New()
	}
	w.ofSubject = q.subjects[w.holder].PushBack(w)
	q.len++
}

// next is the waiter whose turn it is, or nil.
func (q *queue[I]) next() *waiter[I] {
	if q.len == 0 {
		return nil
	}
	return q.turns.Front().Value.(*line).waiters.Front().Value.(*waiter[I])
}

// first is a subject's oldest waiter, or nil.
func (q *queue[I]) first(holder binding) *waiter[I] {
	if waiters := q.subjects[holder]; waiters != nil {
		return waiters.Front().Value.(*waiter[I])
	}
	return nil
}

func (q *queue[I]) count(holder binding) int {
	if waiters := q.subjects[holder]; waiters != nil {
		return waiters.Len()
	}
	return 0
}

// answer ends a wait. A tenant that got an instance goes to the back; one that gave up keeps its place.
func (q *queue[I]) answer(w *waiter[I], claim *Claim[I], err error) {
	l := q.tenants[w.holder.tenant]
	l.waiters.Remove(w.ofTenant)
	if l.waiters.Len() == 0 {
		q.turns.Remove(l.turn)
		delete(q.tenants, w.holder.tenant)
	} else if claim != nil {
		q.turns.MoveToBack(l.turn)
	}
	waiters := q.subjects[w.holder]
	waiters.Remove(w.ofSubject)
	if waiters.Len() == 0 {
		delete(q.subjects, w.holder)
	}
	q.len--
	w.claim, w.err = claim, err
	close(w.done)
}

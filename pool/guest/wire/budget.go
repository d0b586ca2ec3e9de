package wire

import (
	"errors"
	"sync/atomic"
)

const (
	// StreamMemory is what a stream that the host opens may hold before its
	// window grows: one window that waits, and one with its reader. Its opener answers for that.
	StreamMemory = 2 * firstWindow
	// BudgetWindow is what all of a Budget's windows may grow by. When it is spent, streams are slower.
	BudgetWindow = 8 << 20
	// BudgetUnread bounds the frames that no opener answers for: those of streams
	// that a guest opened, and messages that overdraw a window.
	BudgetUnread = 24 << 20
	// smallFrame is what a stream may hold whatever its Budget says.
	smallFrame = 4 << 10
)

// ErrBacklog ends a stream whose frames would take its Budget past BudgetUnread.
var ErrBacklog = errors.New("24 MiB that the tenant's guests sent already wait to be read")

// Budget bounds the host's memory under the frames of several sessions. The zero value is ready for use.
type Budget struct{ window, unread atomic.Int64 }

// share is one session's part of a Budget. The session's mu guards it.
type share struct {
	budget         *Budget
	until          <-chan struct{}
	window, unread int
}

// Charge counts the streams that open from now on against budget, until a channel is closed. Then call settle.
func (s *Session) Charge(budget *Budget, until <-chan struct{}) (settle func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	part := &share{budget: budget, until: until}
	s.share = part
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		part.add(-part.window, -part.unread)
		part.budget = nil
	}
}

// inForce looks at until itself, since the host's own calls may follow its closing at once.
func (p *share) inForce() bool {
	if p == nil || p.budget == nil {
		return false
	}
	select {
	case <-p.until:
		return false
	default:
		return true
	}
}

func (p *share) add(window, unread int) {
	if p == nil || p.budget == nil || window == 0 && unread == 0 {
		return
	}
	p.window, p.unread = p.window+window, p.unread+unread
	p.budget.window.Add(int64(window))
	p.budget.unread.Add(int64(unread))
}

// widen grants up to want, and only a part of what is left, so that later streams find some too.
func (p *share) widen(want int) int {
	if p.inForce() {
		want = min(want, max(0, BudgetWindow-int(p.budget.window.Load()))/8)
	}
	p.add(want, 0)
	return want
}

// unanswered is how much of this memory on the stream its opener does not answer for.
func (s *Stream) unanswered(held int) int {
	if s.id%2 == guestSide {
		return held
	}
	// A frame may fill only half of its chunk.
	return max(0, held-2*s.window-smallFrame)
}

// overBudget never holds for bytes that the host asked for, which the windows bound.
func (s *Stream) overBudget(f Frame) bool {
	held := s.held + f.memory()
	if held <= smallFrame || s.id%2 == hostSide && (f.Tag.isBytes() || f.memory() <= smallFrame) || !s.share.inForce() {
		return false
	}
	more := s.unanswered(held) - s.charged
	return more > 0 && int(s.share.budget.unread.Load())+more > BudgetUnread
}

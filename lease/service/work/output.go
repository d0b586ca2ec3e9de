package work

import (
	"context"
	"slices"
	"sort"
	"sync"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Limits on the output that the host keeps, in bytes of memory.
const (
	// MaxReplay is per command. It exceeds what two sockets can have in flight when a connection drops.
	MaxReplay = 16 << 20
	// MaxEndedReplay is for all of a lease's ended commands, of which the oldest give way first.
	MaxEndedReplay = 32 << 20
	// MaxLeaseReplay is for all its commands; of those that run, the largest gives way first.
	MaxLeaseReplay = 96 << 20

	// readAhead is how far a command may get in front of its reader.
	readAhead = 512 << 10
	// drainAhead is room for all that a dead command can have left in its pipes and in the channel.
	drainAhead = 4 << 20
	// blockOverhead is charged for each block, which bounds a flood of tiny ones.
	blockOverhead = 128
	// smallBlock is the size from which output goes into pooled chunks.
	smallBlock = 16 << 10
)

// store is the retained output of one lease. Its lock guards every output and Reader.
type store struct {
	mu      sync.Mutex
	running []*output
	// ended holds those with output left, oldest first.
	ended           []*output
	cost, endedCost int
	readers         int
}

// block is a run of bytes from one of a command's two streams. Only the last grows.
type block struct {
	start  uint64
	data   []byte
	stderr bool
	pooled *[wire.ChunkSize]byte
	// spentBefore is the cost of all earlier blocks, dropped ones too.
	spentBefore int
	// lent counts readers that are using data without the lock.
	lent int
}

func (b *block) end() uint64 { return b.start + uint64(len(b.data)) }
func (b *block) cost() int   { return cap(b.data) + blockOverhead }

// output is one command's stdout and stderr, in order of arrival under one offset.
type output struct {
	store  *store
	blocks []*block
	// start and end bound what is retained; delivered is the furthest that a reader got.
	start, end, delivered uint64
	cost, spent           int
	readers               []*Reader
	// hold keeps the place of a reader that is absent.
	hold  bool
	ahead int
	exit  *Exit
	// readable and writable wake those who wait, and exist only while someone does.
	readable, writable chan struct{}
}

func (s *store) open(hold bool) *output {
	s.mu.Lock()
	defer s.mu.Unlock()
	o := &output{store: s, hold: hold, ahead: readAhead}
	s.running = append(s.running, o)
	return o
}

func waitOn(signal *chan struct{}) <-chan struct{} {
	if *signal == nil {
		*signal = make(chan struct{})
	}
	return *signal
}

func wake(signal *chan struct{}) {
	if *signal != nil {
		close(*signal)
		*signal = nil
	}
}

// needed is the first offset that must not be dropped.
func (o *output) needed() uint64 {
	needed := o.end
	if o.hold {
		needed = o.delivered
	}
	for _, r := range o.readers {
		needed = min(needed, r.offset)
	}
	return needed
}

// blockAt returns the block that holds a retained offset, or nil at the end.
func (o *output) blockAt(offset uint64) *block {
	if i := sort.Search(len(o.blocks), func(i int) bool { return o.blocks[i].end() > offset }); i < len(o.blocks) {
		return o.blocks[i]
	}
	return nil
}

func (o *output) full() bool {
	unread := o.blockAt(o.needed())
	return unread != nil && o.spent-unread.spentBefore > o.ahead
}

// write adds output, first waiting while the readers are too far behind.
func (o *output) write(ctx context.Context, p []byte, stderr bool) error {
	mu := &o.store.mu
	mu.Lock()
	for o.full() {
		writable := waitOn(&o.writable)
		mu.Unlock()
		select {
		case <-writable:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		mu.Lock()
	}
	defer mu.Unlock()
	for len(p) > 0 {
		p = p[o.add(p, stderr):]
	}
	for o.cost > MaxReplay && o.dropOldest() {
		continue
	}
	o.store.trim()
	wake(&o.readable)
	return nil
}

// add appends as much of p as fits in one block.
func (o *output) add(p []byte, stderr bool) int {
	var last *block
	if len(o.blocks) > 0 {
		last = o.blocks[len(o.blocks)-1]
	}
	room := func() int {
		if last.pooled != nil {
			return wire.ChunkSize - len(last.data)
		}
		return smallBlock - len(last.data)
	}
	if last == nil || last.stderr != stderr || room() == 0 || last.pooled == nil && len(p) > room() {
		last = &block{start: o.end, stderr: stderr, spentBefore: o.spent}
		if len(p) >= smallBlock {
			last.pooled = wire.Chunk()
			last.data = last.pooled[:0]
		}
		o.blocks = append(o.blocks, last)
		o.spend(last.cost())
	}
	n, before := min(len(p), room()), last.cost()
	last.data = append(last.data, p[:n]...)
	o.spend(last.cost() - before)
	o.end += uint64(n)
	return n
}

func (o *output) spend(cost int) {
	o.spent += cost
	o.charge(cost)
}

func (o *output) charge(cost int) {
	o.cost += cost
	o.store.cost += cost
	if o.exit != nil {
		o.store.endedCost += cost
	}
}

func (o *output) droppable() bool { return len(o.blocks) > 0 && o.blocks[0].end() <= o.needed() }

// dropOldest frees a block, unless it is needed.
func (o *output) dropOldest() bool {
	if !o.droppable() {
		return false
	}
	oldest := o.blocks[0]
	o.blocks[0], o.blocks, o.start = nil, o.blocks[1:], oldest.end()
	o.charge(-oldest.cost())
	// A reader that was replaced may still be sending it, and must not send another lease's bytes.
	if oldest.pooled != nil && oldest.lent == 0 {
		wire.ReturnChunk(oldest.pooled)
	}
	return true
}

// trim brings the lease within its limits, as far as readers allow.
func (s *store) trim() {
	for i := 0; s.endedCost > MaxEndedReplay && i < len(s.ended); {
		if o := s.ended[i]; len(o.blocks) == 0 {
			s.ended = slices.Delete(s.ended, i, i+1)
		} else if !o.dropOldest() {
			i++
		}
	}
	for s.cost > MaxLeaseReplay {
		var largest *output
		for _, o := range s.running {
			if o.droppable() && (largest == nil || o.cost > largest.cost) {
				largest = o
			}
		}
		if largest == nil {
			return
		}
		largest.dropOldest()
	}
}

// finish records the command's end.
func (o *output) finish(exit *Exit) {
	s := o.store
	s.mu.Lock()
	defer s.mu.Unlock()
	o.exit, o.hold = exit, false
	s.running = slices.DeleteFunc(s.running, func(other *output) bool { return other == o })
	if len(o.blocks) > 0 {
		s.ended = append(s.ended, o)
		s.endedCost += o.cost
	}
	s.trim()
	wake(&o.readable)
}

// change alters what holds the command back.
func (o *output) change(apply func()) {
	o.store.mu.Lock()
	defer o.store.mu.Unlock()
	apply()
	wake(&o.writable)
}

// drain lets a dying command's end through, which would otherwise queue behind unread output.
func (o *output) drain() { o.change(func() { o.ahead = readAhead + drainAhead }) }

package work

import (
	"context"
	"slices"
	"sort"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// readAhead is how far a command may get in front of its reader.
	readAhead = 512 << 10
	// drainAhead is room for all that a dead command can have left in its pipes and in the channel.
	drainAhead = 4 << 20
	// blockOverhead is charged for each block, which bounds a flood of tiny ones.
	blockOverhead = 128
	// smallBlock is the size from which output goes into pooled chunks.
	smallBlock = 16 << 10
)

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
	// dropped counts the blocks that have left the array under blocks.
	dropped int
	// start and end bound what is retained; delivered is the furthest that a reader got.
	start, end, delivered uint64
	cost, spent           int
	readers               []*Reader
	// hold keeps the place of a reader that is absent.
	hold bool
	// dying is set once the command was signalled or timed out.
	dying bool
	exit  *Exit
	// readable and writable wake those who wait, and exist only while someone does.
	readable, writable chan struct{}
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
	if o.hold && !o.store.closed {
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

// full is never so for a command whose readers have caught up, so no other command can stop it.
func (o *output) full() bool {
	unread, ahead := o.blockAt(o.needed()), readAhead
	if o.dying {
		ahead += drainAhead
	}
	return unread != nil && (o.store.crowded() || o.spent-unread.spentBefore > ahead)
}

// write adds output, first waiting while the readers are too far behind.
func (o *output) write(ctx context.Context, p []byte, stderr bool) error {
	mu := &o.store.mu
	mu.Lock()
	for o.full() {
		var relieved <-chan struct{}
		if o.store.crowded() {
			// Killing a command must free its memory. A reader that comes later is told what it missed.
			if o.dying && o.hold && len(o.readers) == 0 {
				o.hold = false
				break
			}
			relieved = waitOn(&o.store.relieved)
		}
		writable := waitOn(&o.writable)
		mu.Unlock()
		select {
		case <-writable:
		case <-relieved:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		mu.Lock()
	}
	defer mu.Unlock()
	for len(p) > 0 {
		p = p[o.add(p, stderr):]
	}
	for o.cost > account.CommandOutput && o.dropOldest() {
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
		if len(p) >= smallBlock && !o.store.crowded() {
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
	o.store.charge(cost)
	if o.exit != nil {
		o.store.endedKept += cost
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
	if o.dropped++; o.dropped > len(o.blocks) {
		o.blocks, o.dropped = slices.Clone(o.blocks), 0
	}
	if len(o.blocks) == 0 && o.exit != nil {
		i := slices.Index(o.store.ended, o)
		o.store.ended = slices.Delete(o.store.ended, i, i+1)
	}
	// A reader that was replaced may still be sending it, and must not send another lease's bytes.
	if oldest.pooled != nil && oldest.lent == 0 {
		wire.ReturnChunk(oldest.pooled)
	}
	return true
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
		s.endedKept += o.cost
	}
	s.trim()
	wake(&o.readable)
}

// forget drops what is left of a command that can no longer be asked for.
func (o *output) forget() {
	o.change(func() {
		for o.dropOldest() {
			continue
		}
	})
}

// change alters what holds the command back.
func (o *output) change(apply func()) {
	o.store.mu.Lock()
	defer o.store.mu.Unlock()
	apply()
	wake(&o.writable)
}

// drain lets a dying command's end through, which would otherwise queue behind unread output.
func (o *output) drain() { o.change(func() { o.dying = true }) }

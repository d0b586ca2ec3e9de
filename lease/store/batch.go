package store

import (
	"runtime"
	"sync"
)

// maxBatch bounds how long a batch holds up the next.
const maxBatch = 64

// batcher runs items one batch at a time. An item that comes alone is run at once by
// its own goroutine, and those that come together share a commit or a round trip.
type batcher[Item any] struct {
	run func([]Item)
	// turn is held while run runs. It guards crowded, which is whether the last item had company.
	turn    sync.Mutex
	crowded bool

	mu sync.Mutex
	// open is the batch that waits for its turn, if one does.
	open *batch[Item]
}

type batch[Item any] struct {
	items []Item
	done  chan struct{}
}

// do returns once item has been run. The first item of each batch runs it.
func (b *batcher[Item]) do(item Item) {
	b.mu.Lock()
	if open := b.open; open != nil && len(open.items) < maxBatch {
		open.items = append(open.items, item)
		b.mu.Unlock()
		<-open.done
		return
	}
	own := &batch[Item]{items: []Item{item}, done: make(chan struct{})}
	b.open = own
	b.mu.Unlock()
	defer close(own.done)

	b.turn.Lock()
	defer b.turn.Unlock()
	if b.crowded {
		runtime.Gosched() // Goroutines that are about to write join this batch.
	}
	b.mu.Lock()
	if b.open == own {
		b.open = nil
	}
	b.mu.Unlock()
	b.run(own.items)
	b.mu.Lock()
	defer b.mu.Unlock()
	b.crowded = len(own.items) > 1 || b.open != nil
}

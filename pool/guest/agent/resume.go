package agent

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Bounds on the output that is kept after it was sent, in bytes of memory.
const (
	// longTail is more than a host can have taken of one command and not passed on.
	longTail = 2 << 20
	// Beyond allTails, ended commands give up theirs and running ones keep only shortTail.
	allTails  = 8 << 20
	shortTail = 32 << 10
	pieceCost = 64
)

// link ties a command to the host's stream, and to the next if its session ends.
type link struct {
	// lasting is set for a labelled command. Any other runs on unheard.
	lasting bool
	// tails is the cost of all commands' tails.
	tails *atomic.Int64
	// resumed wakes the one sender that waits for a host. stopped and ended are closed.
	resumed, stopped, ended chan struct{}
	// sending admits one of the command's outputs at a time, and is taken before mu.
	sending sync.Mutex

	// mu guards the rest. Until the command has ended it is held while sending.
	mu         sync.Mutex
	stream     *wire.Stream
	tail       []piece
	cost       int
	start, end int64
	exit       *wire.Exit
	// earlierInput came over earlier streams, and fed is closed once all that came is written.
	earlierInput int64
	inputClosed  bool
	fed          chan struct{}
}

type piece struct {
	tag  wire.Tag
	data []byte
}

func (c *cell) newLink(stream *wire.Stream, lasting bool) *link {
	return &link{
		lasting: lasting, tails: &c.tails, stream: stream,
		resumed: make(chan struct{}, 1), stopped: c.stopped, ended: make(chan struct{}),
	}
}

func (l *link) isStopped() bool {
	select {
	case <-l.stopped:
		return true
	default:
		return false
	}
}

// awaitsHost reports whether stream was lost in a way that a later host may mend.
func (l *link) awaitsHost(stream *wire.Stream) bool {
	return l.lasting && stream.Severed() && !l.isStopped()
}

// send passes on the first n bytes of chunk, and waits while there is no host.
// It may keep the chunk, and returns the one to fill next.
func (l *link) send(tag wire.Tag, chunk *[wire.ChunkSize]byte, n int) *[wire.ChunkSize]byte {
	l.sending.Lock()
	defer l.sending.Unlock()
	l.mu.Lock()
	defer l.mu.Unlock()
	for l.awaitsHost(l.stream) {
		l.mu.Unlock()
		select {
		case <-l.resumed:
		case <-l.stopped:
		}
		l.mu.Lock()
	}
	_ = l.stream.SendBytes(tag, chunk[:n])
	if l.lasting {
		return l.keep(tag, chunk, n)
	}
	return chunk
}

func (l *link) keep(tag wire.Tag, chunk *[wire.ChunkSize]byte, n int) (next *[wire.ChunkSize]byte) {
	limit := longTail
	if l.tails.Load() > allTails {
		limit = shortTail
	}
	spare, kept := l.trim(limit-n), piece{tag, chunk[:n]}
	switch {
	case n < wire.ChunkSize*7/8:
		if cap(spare) > 2*n {
			spare = nil
		}
		kept.data, next = append(spare[:0], kept.data...), chunk
	case cap(spare) == wire.ChunkSize:
		next = (*[wire.ChunkSize]byte)(spare[:wire.ChunkSize])
	default:
		next = wire.Chunk()
	}
	l.tail, l.end = append(l.tail, kept), l.end+int64(n)
	l.charge(cap(kept.data) + pieceCost)
	return next
}

func (l *link) charge(cost int) {
	l.cost += cost
	l.tails.Add(int64(cost))
}

// trim drops the oldest output down to limit, and returns a buffer that it freed.
func (l *link) trim(limit int) (spare []byte) {
	for len(l.tail) > 0 && l.cost > limit {
		spare, l.tail[0], l.tail = l.tail[0].data, piece{}, l.tail[1:]
		l.start += int64(len(spare))
		l.charge(-cap(spare) - pieceCost)
	}
	return spare
}

// dropTail is for a command that has ended.
func (l *link) dropTail() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.trim(0)
}

func (l *link) finish(exit *wire.Exit) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.exit = exit
	l.replace(nil) // The stream holds the request, which may be large.
	close(l.ended)
}

func (l *link) replace(stream *wire.Stream) {
	if l.stream != nil {
		arrived, closed := l.stream.Arrived()
		l.earlierInput, l.inputClosed = l.earlierInput+arrived, l.inputClosed || closed
	}
	l.stream = stream
}

// retire moves a command that has ended to those that are remembered.
func (c *cell) retire(p *process) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.processes, p.number)
	if !p.link.lasting || p.link.isStopped() {
		p.link.dropTail()
		return
	}
	// Without its script and pipes, which hold its variables.
	c.ended = append(c.ended, &process{number: p.number, cellPID: p.cellPID, label: p.label, link: p.link})
	if len(c.ended) > wire.MaxRemembered {
		c.ended[0].link.dropTail()
		c.ended = slices.Delete(c.ended, 0, 1)
	}
	for i := 0; i < len(c.ended) && c.tails.Load() > allTails/2; i++ {
		c.ended[i].link.dropTail()
	}
}

// forgetCommands lets none wait for a host any longer, and keeps nothing of those that ended.
func (c *cell) forgetCommands() {
	close(c.stopped)
	for _, p := range c.ended {
		p.link.dropTail()
	}
	c.stopped, c.ended = make(chan struct{}), nil
}

func (c *cell) resumable() []*process {
	return slices.DeleteFunc(slices.AppendSeq(slices.Clone(c.ended), maps.Values(c.processes)), func(p *process) bool {
		return !p.link.lasting || p.link.isStopped()
	})
}

func (c *cell) commands(_ *wire.Commands, stream *wire.Stream) (wire.Message, error) {
	c.mu.Lock()
	all := c.resumable()
	c.mu.Unlock()
	for _, p := range all {
		if err := stream.Send(&wire.Command{Exec: p.number}); err != nil {
			return nil, err
		}
	}
	return &wire.Done{}, nil
}

func (c *cell) relabel(request *wire.Relabel) error {
	p, err := c.running(request.Exec)
	if err == nil {
		p.label = request.Label
	}
	return err
}

func (c *cell) resume(request *wire.Resume, stream *wire.Stream) (wire.Message, error) {
	c.mu.Lock()
	all := c.resumable()
	i := slices.IndexFunc(all, func(p *process) bool { return p.number == request.Exec })
	if i < 0 {
		c.mu.Unlock()
		return nil, errCommandEnded
	}
	p, l := all[i], all[i].link
	state := &wire.Command{Exec: p.number, PID: p.cellPID, Label: p.label}
	c.mu.Unlock()

	l.mu.Lock()
	l.replace(stream)
	state.Start, state.End, state.Input, state.InputClosed, state.Ended = l.start, l.end, l.earlierInput, l.inputClosed, l.exit != nil
	tail := slices.Clone(l.tail)
	if state.Ended {
		l.mu.Unlock()
	}
	_ = stream.Send(state)
	for _, sent := range tail {
		_ = stream.SendBytes(sent.tag, sent.data)
	}
	if !state.Ended {
		p.stdio.listen(l)
		l.mu.Unlock()
		select {
		case l.resumed <- struct{}{}:
		default:
		}
	}
	<-l.ended
	return l.exit, nil
}

package work

import (
	"context"
	"slices"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

const (
	// smallChunk is what a Reader can always be given, and readerCost covers it with its encoding.
	smallChunk = 8 << 10
	readerCost = 32 << 10
)

// Reader follows a command's output, and holds the command back rather than miss any of it.
type Reader struct {
	output *output
	name   string
	// charge has extra beside readerCost while a large chunk is out.
	charge *Charge
	extra  int
	// offset is the first byte that the caller may not have passed on yet.
	offset uint64
	// lent holds the size bytes that Next last returned.
	lent     *block
	size     int
	replaced bool
}

// Chunk is a step of a command's output.
type Chunk struct {
	Offset uint64
	// Data is valid until the Reader is next used.
	Data   []byte
	Stderr bool
	// More is set when another chunk is ready.
	More bool
	// Exit is set in the last chunk.
	Exit *Exit
}

// Follow reads output from an offset or, if that is nil, from the oldest byte
// that is retained. A name replaces an earlier Reader of that name. Close the Reader.
func (p *Process) Follow(ctx context.Context, offset *uint64, name string) (_ *Reader, err error) {
	if err := checkReader(name); err != nil {
		return nil, err
	}
	o := p.output
	r := &Reader{output: o, name: name, charge: &Charge{from: o.store.memory}}
	if err := r.charge.Add(ctx, readerCost); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			r.charge.Close()
		}
	}()
	o.store.mu.Lock()
	defer o.store.mu.Unlock()
	if r.offset = o.start; offset != nil {
		r.offset = *offset
	}
	switch {
	case r.offset < o.start:
		return nil, api.Errorf(api.ReasonOutputLost, "the output of command %s is retained from offset %d, not %d", p.ID, o.start, r.offset)
	case r.offset > o.end:
		return nil, api.Errorf(api.ReasonInvalid, "command %s has written %d bytes, so offset %d is past their end", p.ID, o.end, r.offset)
	}
	if i := slices.IndexFunc(o.readers, func(old *Reader) bool { return name != "" && old.name == name }); i >= 0 {
		o.readers[i].replaced, o.readers[i] = true, r
		wake(&o.readable)
		wake(&o.writable)
		return r, nil
	}
	if o.store.readers == account.Readers {
		return nil, api.Errorf(api.ReasonLeaseBusy, "the lease already has %d streams of output open", account.Readers)
	}
	o.store.readers++
	o.readers = append(o.readers, r)
	return r, nil
}

func checkReader(name string) error {
	if len(name) > maxName {
		return api.Errorf(api.ReasonInvalid, "a reader's name has at most %d bytes", maxName)
	}
	return nil
}

// Next takes the last chunk as delivered, and returns the next. If none comes
// within patience, it returns an empty one.
func (r *Reader) Next(ctx context.Context, patience time.Duration) (Chunk, error) {
	var expired <-chan time.Time
	for {
		chunk, readable, err := r.poll()
		if readable == nil || patience == 0 {
			return chunk, err
		}
		if expired == nil {
			expired = time.After(patience)
		}
		select {
		case <-readable:
		case <-expired:
			return chunk, nil
		case <-ctx.Done():
			return Chunk{}, ctx.Err()
		}
	}
}

// poll returns a chunk or, with an empty one, what to wait on.
func (r *Reader) poll() (Chunk, <-chan struct{}, error) {
	o := r.output
	o.store.mu.Lock()
	defer o.store.mu.Unlock()
	if r.replaced {
		return Chunk{}, nil, api.Errorf(api.ReasonAlreadyExists, "a newer stream took the reader's name, %q", r.name)
	}
	if r.lent != nil {
		r.lent.lent--
		r.offset += uint64(r.size)
	}
	r.charge.Return(r.extra)
	r.extra, o.delivered = 0, max(o.delivered, r.offset)
	o.store.trim()
	if o.writable != nil && !o.full() {
		wake(&o.writable)
	}
	chunk := Chunk{Offset: r.offset}
	if r.lent = o.blockAt(r.offset); r.lent != nil {
		r.lent.lent++
		chunk.Data, chunk.Stderr = slices.Clip(r.lent.data[r.offset-r.lent.start:]), r.lent.stderr
		if size := len(chunk.Data); size > smallChunk && r.charge.Try(2*size) {
			r.extra = 2 * size
		} else {
			chunk.Data = slices.Clip(chunk.Data[:min(size, smallChunk)])
		}
		r.size = len(chunk.Data)
		chunk.More = r.offset+uint64(r.size) < o.end
	}
	if !chunk.More {
		chunk.Exit = o.exit
	}
	if r.lent == nil && chunk.Exit == nil {
		return chunk, waitOn(&o.readable), nil
	}
	return chunk, nil, nil
}

// Close stops holding the command back. Call it once.
func (r *Reader) Close() {
	defer r.charge.Close()
	o := r.output
	o.change(func() {
		if r.lent != nil {
			r.lent.lent--
		}
		if i := slices.Index(o.readers, r); i >= 0 {
			o.readers = slices.Delete(o.readers, i, i+1)
			o.store.readers--
		}
		o.store.trim()
	})
}

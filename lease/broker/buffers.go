package broker

import (
	"errors"
	"io"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// smallBuffer is part of any flow's cost.
const smallBuffer = 32 << 10

// buffers lends one buffer at a time: a large one if the tenant has room for it.
type buffers struct {
	bulk *allowance
	// copies is how many more of its size the borrower keeps.
	copies int
	large  *hold
}

func (b *buffers) borrowLarge() []byte {
	large := &hold{of: b.bulk}
	if !large.take((1 + b.copies) * wire.ChunkSize) {
		return nil
	}
	b.large = large
	return wire.Chunk()[:]
}

// Get and Put implement httputil.BufferPool.
func (b *buffers) Get() []byte {
	if large := b.borrowLarge(); large != nil {
		return large
	}
	return make([]byte, smallBuffer)
}

func (b *buffers) Put(buffer []byte) {
	if len(buffer) == wire.ChunkSize {
		wire.ReturnChunk((*[wire.ChunkSize]byte)(buffer))
		b.large.end()
	}
}

// copy moves to a large buffer only once a small one has been filled, since most connections are idle.
func (f *flow) copy(to io.Writer, from io.Reader) (total int64, err error) {
	lender, buffer := buffers{bulk: &f.grant.bulk}, make([]byte, smallBuffer)
	defer func() { lender.Put(buffer) }()
	for {
		n, readErr := from.Read(buffer)
		if n > 0 {
			written, err := to.Write(buffer[:n])
			if total += int64(written); err != nil {
				return total, err
			}
		}
		if errors.Is(readErr, io.EOF) {
			return total, nil
		} else if readErr != nil {
			return total, readErr
		}
		if n == len(buffer) && lender.large == nil {
			if large := lender.borrowLarge(); large != nil {
				buffer = large
			}
		}
	}
}

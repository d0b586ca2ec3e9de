package wire

import (
	"bytes"
	"errors"
	"io"
)

// Hole stands, in a file's content, for that many zeros. The first agents of
// protocol 1 know none: see TakesHoles and AcceptHoles.
type Hole struct{ Size int64 }

func (*Hole) Tag() Tag { return TagHole }
func (m *Hole) fields(c *codec) {
	number(c, &m.Size)
	if m.Size <= 0 {
		c.bad = true
	}
}

// pageSize is the smallest hole that a filesystem keeps.
const pageSize = 4096

var zeros [ChunkSize]byte

// Zeros returns size zeros, or a chunk of them if that is less. They must not be written to.
func Zeros(size int64) []byte { return zeros[:min(size, ChunkSize)] }

// FirstRun gives the length of data's first run of pages that are all zeros, or of pages that are not.
func FirstRun(data []byte) (length int, zero bool) {
	for length < len(data) {
		page := data[length:min(length+pageSize, len(data))]
		if blank := bytes.Equal(page, zeros[:len(page)]); length == 0 {
			zero = blank
		} else if blank != zero {
			break
		}
		length += len(page)
	}
	return length, zero
}

// WriteHole adds size zeros to the current file.
func (w TreeWriter) WriteHole(size int64) error {
	if size > ChunkSize {
		// Thousands would wait to share a write, while the reader saw nothing move.
		return w.Stream.Send(&Hole{Size: size})
	}
	return w.Stream.send(&Hole{Size: size}, sendLater)
}

// Hole takes the hole that comes next in the current file. It returns zero if something else does.
func (r TreeReader) Hole() (size int64, err error) {
	frame, err := r.Stream.Recv()
	switch {
	case errors.Is(err, io.EOF):
		return 0, nil
	case err != nil:
		return 0, err
	case frame.Tag != TagHole:
		r.Stream.unread = true
		return 0, nil
	}
	var hole Hole
	err = r.Stream.Decode(frame, &hole)
	return hole.Size, err
}

package api

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
)

// HolesEncoding is a content coding that carries a file's holes as their lengths. A body is a
// series of records, each of which starts with a signed big-endian number of 8 bytes. A positive
// one is followed by that many bytes, and a negative one stands for that many zeros.
const HolesEncoding = "warmpool-holes"

// MaxCopy bounds the files of one copy, holes included, since a hole costs its sender nothing and the service time.
const MaxCopy = 4 << 40

// CopyTooLarge is the error for a copy above MaxCopy.
func CopyTooLarge() error {
	return Errorf(ReasonTooLarge, "one copy may carry %d TiB of files, holes included", MaxCopy>>40)
}

const (
	// pageSize is the smallest hole that a filesystem keeps.
	pageSize = 4096
	// longestHole is the most that is gathered into one record, so that each end sees the other move.
	longestHole = 1 << 30
)

var zeros [256 << 10]byte

// Zeros returns size zeros, or fewer if that is many. They must not be written to, and FirstRun knows them unread.
func Zeros(size int64) []byte { return zeros[:min(size, int64(len(zeros)))] }

// FirstRun gives the length of data's first run of pages that are all zeros, or of pages that are not.
func FirstRun(data []byte) (length int, zero bool) {
	if len(data) > 0 && &data[0] == &zeros[0] {
		return len(data), true
	}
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

// HoleWriter writes HolesEncoding to Body. Flush ends it.
type HoleWriter struct {
	Body   io.Writer
	hole   int64
	number [8]byte
}

func (w *HoleWriter) Write(p []byte) (written int, err error) {
	for written < len(p) && err == nil {
		n, zero := FirstRun(p[written:])
		if zero {
			w.hole += int64(n)
		} else {
			err = w.writeData(p[written:][:n])
		}
		if err == nil && w.hole >= longestHole {
			err = w.Flush()
		}
		if err == nil {
			written += n
		}
	}
	return written, err
}

func (w *HoleWriter) writeData(data []byte) error {
	if err := w.Flush(); err != nil {
		return err
	}
	if err := w.writeNumber(int64(len(data))); err != nil {
		return err
	}
	_, err := w.Body.Write(data)
	return err
}

// Flush writes the zeros that have been gathered.
func (w *HoleWriter) Flush() error {
	hole := w.hole
	if hole == 0 {
		return nil
	}
	w.hole = 0
	return w.writeNumber(-hole)
}

func (w *HoleWriter) writeNumber(n int64) error {
	_, err := w.Body.Write(binary.BigEndian.AppendUint64(w.number[:0], uint64(n)))
	return err
}

// HoleReader reads HolesEncoding from Body, giving zeros for holes.
type HoleReader struct {
	Body io.Reader
	// data or hole is what is left of the current record, and holes is the sum of them so far.
	data, hole, holes int64
	number            [8]byte
}

func (r *HoleReader) Read(p []byte) (int, error) {
	for r.data == 0 && r.hole == 0 {
		if _, err := io.ReadFull(r.Body, r.number[:]); err != nil {
			return 0, err
		}
		n := int64(binary.BigEndian.Uint64(r.number[:]))
		if n < r.holes-MaxCopy {
			return 0, CopyTooLarge()
		}
		r.data, r.hole = max(n, 0), max(-n, 0)
		r.holes += r.hole
	}
	if r.hole > 0 {
		p = p[:min(int64(len(p)), r.hole)]
		clear(p)
		r.hole -= int64(len(p))
		return len(p), nil
	}
	n, err := r.Body.Read(p[:min(int64(len(p)), r.data)])
	r.data -= int64(n)
	if errors.Is(err, io.EOF) && r.data > 0 {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
)

// Frame is one message or one piece of data.
type Frame struct {
	Tag     Tag
	Payload []byte
	pooled  *[ChunkSize]byte
}

var chunks = sync.Pool{New: func() any { return new([ChunkSize]byte) }}

// Chunk lends a buffer for bulk data, to be given to ReturnChunk.
func Chunk() *[ChunkSize]byte {
	chunk, _ := chunks.Get().(*[ChunkSize]byte)
	return chunk
}

// ReturnChunk takes back what Chunk lent.
func ReturnChunk(chunk *[ChunkSize]byte) { chunks.Put(chunk) }

func newFrame(tag Tag, size int) Frame {
	if size < ChunkSize/4 || size > ChunkSize {
		return Frame{Tag: tag, Payload: make([]byte, size)}
	}
	chunk := Chunk()
	return Frame{Tag: tag, Payload: chunk[:size], pooled: chunk}
}

func (f Frame) release() {
	if f.pooled != nil {
		ReturnChunk(f.pooled)
	}
}

var errNotData = fmt.Errorf("%w: a message where data belongs", ErrProtocol)

// Stream is one request and all that follows it, both ways. One goroutine
// may read it while others write and close.
type Stream struct {
	session *Session
	id      uint32

	// The reader's own: the last frame, whether it is still to be handed out, and what it owes the peer.
	current  Frame
	unread   bool
	consumed int

	// Guarded by session.mu.
	changed           sync.Cond
	queue             []Frame
	credit, allowance int
	arrived           int64
	peerClosed        bool
	// readErr follows the queue; writeErr is set once the stream is over.
	readErr, writeErr error
	ended             chan struct{}
}

func (s *Stream) deliver(f Frame, final bool) error {
	defer s.changed.Broadcast()
	switch {
	case f.Tag == tagWindow:
		if len(f.Payload) != 4 {
			return fmt.Errorf("%w: bad window", ErrProtocol)
		}
		granted := int(binary.BigEndian.Uint32(f.Payload))
		if s.credit += granted; granted < window/4 || s.credit > window {
			return fmt.Errorf("%w: credit for bytes never sent", ErrProtocol)
		}
	case f.Tag == tagAbort:
		final = true
	case s.readErr != nil:
		return fmt.Errorf("%w: a frame after the end of a stream", ErrProtocol)
	case f.Tag == tagEOF:
		s.readErr, s.peerClosed = io.EOF, true
	default:
		if s.allowance -= len(f.Payload) + frameCost; s.allowance < 0 {
			return fmt.Errorf("%w: sent past the window", ErrProtocol)
		}
		if s.queue = append(s.queue, f); f.Tag == TagData {
			s.arrived += int64(len(f.Payload))
		}
	}
	if final {
		s.end(ErrAborted)
		s.session.dropStream(s, 0)
	}
	return nil
}

// end stops writes, and reads once the queue is empty. The caller holds session.mu.
func (s *Stream) end(cause error) {
	if s.readErr == nil {
		s.readErr = cause
	}
	if s.writeErr == nil {
		s.writeErr = cause
		if s.ended != nil {
			close(s.ended)
		}
	}
	s.changed.Broadcast()
}

// Ended is closed once either side has closed the stream.
func (s *Stream) Ended() <-chan struct{} {
	s.session.mu.Lock()
	defer s.session.mu.Unlock()
	if s.ended == nil {
		if s.ended = make(chan struct{}); s.writeErr != nil {
			close(s.ended)
		}
	}
	return s.ended
}

// Recv returns the next frame, which is valid until the next read. It returns
// io.EOF after the peer's CloseWrite, and a *Failure that the peer sent.
func (s *Stream) Recv() (Frame, error) {
	if s.unread {
		s.unread = false
	} else if err := s.advance(); err != nil {
		return Frame{}, err
	}
	if s.current.Tag != TagFailure {
		return s.current, nil
	}
	var failure Failure
	if err := Decode(s.current, &failure); err != nil {
		return Frame{}, err
	}
	return Frame{}, &failure
}

func (s *Stream) advance() error {
	s.current.release()
	s.current = Frame{}
	mu := &s.session.mu
	mu.Lock()
	for len(s.queue) == 0 && s.readErr == nil {
		s.changed.Wait()
	}
	if len(s.queue) == 0 {
		defer mu.Unlock()
		return s.readErr
	}
	s.current, s.queue[0], s.queue = s.queue[0], Frame{}, s.queue[1:]
	s.consumed += len(s.current.Payload) + frameCost
	grant := 0
	if s.consumed >= window/4 && s.readErr == nil {
		grant, s.consumed = s.consumed, 0
		s.allowance += grant
	}
	mu.Unlock()
	if grant > 0 {
		// A failed write ends the session, which the next read reports.
		_ = s.session.writeFrame(s.id, tagWindow, binary.BigEndian.AppendUint32(nil, uint32(grant)), sendNow)
	}
	return nil
}

// Expect reads the next frame into m. Anything else there ends the session.
func (s *Stream) Expect(m Message) error {
	f, err := s.Recv()
	if err != nil {
		return err
	}
	return s.Decode(f, m)
}

// Decode is the package's Decode, and ends the session when f is malformed.
func (s *Stream) Decode(f Frame, m Message) error {
	err := Decode(f, m)
	if err != nil {
		s.session.Fail(err)
	}
	return err
}

func (s *Stream) data() ([]byte, error) {
	f, err := s.Recv()
	if err == nil && f.Tag != TagData {
		s.unread = true
		return nil, errNotData
	}
	return f.Payload, err
}

// Read reads data frames as a byte stream.
func (s *Stream) Read(p []byte) (int, error) {
	for {
		payload, err := s.data()
		if err != nil {
			return 0, err
		}
		n := copy(p, payload)
		s.current.Payload, s.unread = payload[n:], n < len(payload)
		if n > 0 || len(p) == 0 {
			return n, nil
		}
	}
}

// WriteTo copies data frames to w without a buffer between.
func (s *Stream) WriteTo(w io.Writer) (total int64, err error) {
	for {
		payload, err := s.data()
		if errors.Is(err, io.EOF) {
			return total, nil
		} else if err != nil {
			return total, err
		}
		n, err := w.Write(payload)
		if total += int64(n); err != nil {
			return total, err
		}
	}
}

func (s *Stream) send(tag Tag, payload []byte, mode sendMode) error {
	if len(payload) > MaxPayload {
		return ErrTooLarge
	}
	cost := len(payload) + frameCost
	if tag == tagEOF {
		cost = 0
	}
	s.session.mu.Lock()
	for s.credit < cost && s.writeErr == nil {
		s.changed.Wait()
	}
	err := s.writeErr
	if s.credit -= cost; err == nil && mode == sendFinal {
		s.closeLocked(ErrClosed)
	}
	s.session.mu.Unlock()
	if err != nil {
		return err
	}
	return s.session.writeFrame(s.id, tag, payload, mode)
}

// Send writes a message, waiting while the peer's reader is behind.
func (s *Stream) Send(m Message) error { return s.send(m.Tag(), encode(m), sendNow) }

// SendBytes writes one frame of TagData or TagStderr.
func (s *Stream) SendBytes(tag Tag, p []byte) error { return s.send(tag, p, sendNow) }

// Finish writes a last message and closes the stream.
func (s *Stream) Finish(m Message) error { return s.send(m.Tag(), encode(m), sendFinal) }

func (s *Stream) Write(p []byte) (int, error) { return s.write(p, sendNow) }

func (s *Stream) write(p []byte, mode sendMode) (n int, err error) {
	for n < len(p) {
		chunk := p[n:min(len(p), n+ChunkSize)]
		if err := s.send(TagData, chunk, mode); err != nil {
			return n, err
		}
		n += len(chunk)
	}
	return n, nil
}

// CloseWrite tells the peer that no more follows. Call it at most once.
func (s *Stream) CloseWrite() error { return s.send(tagEOF, nil, sendNow) }

// Close ends the stream both ways. It does not block.
func (s *Stream) Close() error {
	s.Abort(ErrClosed)
	return nil
}

// Abort is Close, with the error that blocked and later calls return.
func (s *Stream) Abort(cause error) {
	s.session.mu.Lock()
	defer s.session.mu.Unlock()
	if s.writeErr == nil {
		if s.session.aborted = append(s.session.aborted, s.id); len(s.session.aborted) == 1 {
			go s.session.writeAborts()
		}
	}
	s.closeLocked(cause)
}

func (s *Stream) closeLocked(cause error) {
	s.queue, s.readErr = nil, cause
	s.end(cause)
	s.session.dropStream(s, s.allowance)
}

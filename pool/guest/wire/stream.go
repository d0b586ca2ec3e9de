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
	if size < ChunkSize/2 || size > ChunkSize {
		return Frame{Tag: tag, Payload: make([]byte, size)}
	}
	chunk := Chunk()
	return Frame{Tag: tag, Payload: chunk[:size], pooled: chunk}
}

// memory is what the frame keeps from being freed.
func (f Frame) memory() int { return cap(f.Payload) + frameCost }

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
	share   *share

	// The reader's own: the last frame, whether it is still to be handed out, and what it owes the peer.
	current  Frame
	unread   bool
	consumed int

	// Guarded by session.mu.
	changed sync.Cond
	queue   []Frame
	// credit is what this side may still send, and peak the most that it has been.
	credit, peak int
	// allowance is what the peer may still send of window, which has taken shared from the session.
	allowance, window, shared int
	// held is the memory under the queue and the reader's frame, and lent the latter's part.
	held, lent int
	// charged is the part of held that counts against share.
	charged    int
	arrived    int64
	peerClosed bool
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
		if s.credit += granted; granted < minGrant || s.credit > window {
			return fmt.Errorf("%w: credit for bytes never sent", ErrProtocol)
		}
		s.peak = max(s.peak, s.credit)
	case f.Tag == tagAbort:
		final = true
	case s.readErr != nil:
		return fmt.Errorf("%w: a frame after the end of a stream", ErrProtocol)
	case f.Tag == tagEOF:
		s.readErr, s.peerClosed = io.EOF, true
	default:
		// A message cannot be cut to fit, so the last may overdraw.
		cost := len(f.Payload) + frameCost
		if s.allowance <= 0 || f.Tag.isBytes() && cost > s.allowance {
			return fmt.Errorf("%w: sent past the window", ErrProtocol)
		}
		s.allowance -= cost
		if s.overBudget(f) {
			f.release()
			s.abortLocked(ErrBacklog)
			return nil
		}
		if s.hold(f.memory()); s.session.side == hostSide && s.session.held > MaxHeld {
			return fmt.Errorf("%w: more than %d MiB wait to be read", ErrProtocol, MaxHeld>>20)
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

func (s *Stream) hold(memory int) {
	s.held += memory
	s.session.held += memory
	charged := s.unanswered(s.held)
	s.share.add(0, charged-s.charged)
	s.charged = charged
}

// widen gives a first window a part of what the session has left, so that later streams find some too.
func (s *Stream) widen() (by int) {
	if s.window == firstWindow {
		by = s.share.widen(min(window-firstWindow, (sharedWindow-s.session.shared)/16))
		s.window, s.shared, s.session.shared = s.window+by, by, s.session.shared+by
	}
	return by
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
	s.hold(-s.lent)
	s.lent = 0
	for len(s.queue) == 0 && s.readErr == nil {
		s.changed.Wait()
	}
	if len(s.queue) == 0 {
		defer mu.Unlock()
		return s.readErr
	}
	s.current, s.queue[0], s.queue = s.queue[0], Frame{}, s.queue[1:]
	s.lent = s.current.memory()
	s.consumed += len(s.current.Payload) + frameCost
	grant := 0
	if s.consumed >= max(s.window/4, minGrant) && s.readErr == nil {
		grant, s.consumed = s.consumed+s.widen(), 0
		s.allowance += grant
	}
	mu.Unlock()
	if grant > 0 {
		// A failed write ends the session, which the next read reports.
		_ = s.session.writeFrame(s.id, tagWindow, binary.BigEndian.AppendUint32(nil, uint32(grant)), sendNow)
	}
	return nil
}

// KeepChunk makes the last frame's payload, which is of ChunkSize, the caller's to give to ReturnChunk.
func (s *Stream) KeepChunk() { s.current.pooled = nil }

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

// sendFrame returns how much of payload it sent: all of a message, and of bytes what the credit allows.
func (s *Stream) sendFrame(tag Tag, payload []byte, mode sendMode) (int, error) {
	mu := &s.session.mu
	mu.Lock()
	// A reader that has caught up owes less than three quarters of its window.
	starved := func() bool {
		return tag != tagEOF && s.credit < min(len(payload)+frameCost, s.peak/4) && s.writeErr == nil
	}
	if starved() {
		// The reader cannot give credit for frames that have not left.
		mu.Unlock()
		s.session.flush()
		mu.Lock()
	}
	for starved() {
		s.changed.Wait()
	}
	if err := s.writeErr; err != nil {
		mu.Unlock()
		return 0, err
	}
	if tag.isBytes() {
		payload = payload[:min(len(payload), s.credit-frameCost)]
	}
	if tag != tagEOF {
		s.credit -= len(payload) + frameCost
	}
	if mode == sendFinal {
		s.closeLocked(ErrClosed)
	}
	mu.Unlock()
	return len(payload), s.session.writeFrame(s.id, tag, payload, mode)
}

func (s *Stream) send(m Message, mode sendMode) error {
	payload := encode(m)
	if len(payload) > MaxPayload {
		return ErrTooLarge
	}
	_, err := s.sendFrame(m.Tag(), payload, mode)
	return err
}

// Send writes a message, waiting while the peer's reader is behind.
func (s *Stream) Send(m Message) error { return s.send(m, sendNow) }

// SendBytes writes TagData or TagStderr. Up to 4 KiB always arrive as one frame.
func (s *Stream) SendBytes(tag Tag, p []byte) error {
	_, err := s.write(tag, p, sendNow)
	return err
}

// Finish writes a last message and closes the stream.
func (s *Stream) Finish(m Message) error { return s.send(m, sendFinal) }

func (s *Stream) Write(p []byte) (int, error) { return s.write(TagData, p, sendNow) }

func (s *Stream) write(tag Tag, p []byte, mode sendMode) (total int, err error) {
	for total < len(p) {
		n, err := s.sendFrame(tag, p[total:min(len(p), total+ChunkSize)], mode)
		if err != nil {
			return total, err
		}
		total += n
	}
	return total, nil
}

// CloseWrite tells the peer that no more follows. Call it at most once.
func (s *Stream) CloseWrite() error {
	_, err := s.sendFrame(tagEOF, nil, sendNow)
	return err
}

// Close ends the stream both ways. It does not block.
func (s *Stream) Close() error {
	s.Abort(ErrClosed)
	return nil
}

// Abort is Close, with the error that blocked and later calls return.
func (s *Stream) Abort(cause error) {
	s.session.mu.Lock()
	defer s.session.mu.Unlock()
	s.abortLocked(cause)
}

func (s *Stream) abortLocked(cause error) {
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
	s.hold(-s.held)
	s.session.shared -= s.shared
	s.share.add(-s.shared, 0)
	s.lent, s.shared = 0, 0
	s.session.dropStream(s, max(s.allowance, 0)+MaxPayload)
}

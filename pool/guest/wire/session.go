package wire

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"sync"
	"time"
)

// A frame is a stream ID (4 bytes), a tag (1), a length (3) and the payload.
// A new session's filler completes a frame that a crash cut short. So a payload
// that really ends in filler is followed by a zero, and without that is refused.
const (
	headerSize = 8
	filler     = 0xff
	// finalBit on a tag closes the stream, so that a call is one frame each way.
	finalBit = 0x80
	// batchSize is the most that is copied to share one write.
	batchSize = 32 << 10
	// defaultStallLimit is how long the host waits on a guest that has stopped reading, or nearly.
	defaultStallLimit = time.Minute
)

// errBadHeader is made ahead, since it is also how every restored guest leaves its old session.
var errBadHeader = fmt.Errorf("%w: bytes that are no frame", ErrProtocol)

// A side's streams have IDs of its own parity.
const (
	guestSide = 0
	hostSide  = 1
)

// Session multiplexes streams over one connection.
type Session struct {
	conn       io.ReadWriteCloser
	reader     *bufio.Reader
	side       uint32
	done       chan struct{}
	stallLimit time.Duration

	// writing orders frames, and guards pending and lastOpened. It is taken before mu.
	writing    sync.Mutex
	pending    []byte
	lastOpened uint32

	// mu guards the rest, and every stream's state.
	mu           sync.Mutex
	streams      map[uint32]*Stream
	open         [2]int
	lastAccepted uint32
	// grace is what the peer may still send to streams that are gone.
	grace int
	// held is the memory under all streams' frames, and shared what their windows have taken of sharedWindow.
	held, shared int
	// share, if set, is what new streams are charged to.
	share *share
	// aborted are the streams that this side has closed, and is yet to say so.
	aborted []uint32
	err     error
}

func newSession(conn io.ReadWriteCloser, reader *bufio.Reader, side uint32) *Session {
	return &Session{
		conn: conn, reader: reader, side: side, done: make(chan struct{}), stallLimit: defaultStallLimit,
		lastOpened: side, streams: map[uint32]*Stream{},
	}
}

// Serve reads frames until the session ends, and returns why. It calls accept
// for each stream that the peer opens, with the request ready to be read, and
// reads nothing more while accept runs.
func (s *Session) Serve(accept func(*Stream)) error {
	var header [headerSize]byte
	for {
		opened, err := s.readFrame(header[:])
		if err != nil {
			s.Fail(err)
			// A write in progress must not run into the next session's greeting.
			s.writing.Lock()
			defer s.writing.Unlock()
			return s.Err()
		}
		if opened != nil {
			accept(opened)
		}
	}
}

func (s *Session) readFrame(header []byte) (opened *Stream, err error) {
	if _, err := io.ReadFull(s.reader, header); err != nil {
		return nil, err
	}
	id, word := binary.BigEndian.Uint32(header), binary.BigEndian.Uint32(header[4:])
	tag, final, size := Tag(header[4]&^finalBit), header[4]&finalBit != 0, int(word&0xffffff)
	if tag == 0 || tag >= tagLimit || size > MaxPayload {
		return nil, errBadHeader
	}
	frame := newFrame(tag, size)
	if _, err := io.ReadFull(s.reader, frame.Payload); err != nil {
		return nil, err
	}
	if endsInFiller(frame.Payload) {
		if next, err := s.reader.ReadByte(); err != nil {
			return nil, err
		} else if next != 0 {
			return nil, fmt.Errorf("%w: a frame was cut short", ErrProtocol)
		}
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil {
		return nil, s.err
	}
	stream := s.streams[id]
	switch {
	case stream != nil:
	case id%2 != s.side && id > s.lastAccepted && tag > tagAbort:
		if s.open[id%2] >= 2*MaxStreams { // Slack for closes still on their way.
			return nil, fmt.Errorf("%w: too many streams", ErrProtocol)
		}
		s.lastAccepted = id
		stream = s.addStream(id)
		opened = stream
	default:
		frame.release()
		if s.grace -= size + frameCost; s.grace < 0 {
			return nil, fmt.Errorf("%w: a flood of frames for no stream", ErrProtocol)
		}
		return nil, nil
	}
	return opened, stream.deliver(frame, final)
}

func endsInFiller(payload []byte) bool { return len(payload) > 0 && payload[len(payload)-1] == filler }

func (s *Session) addStream(id uint32) *Stream {
	stream := &Stream{session: s, id: id, share: s.share, credit: firstWindow, window: window}
	if s.side == hostSide {
		stream.credit, stream.window = window, firstWindow
	}
	stream.peak, stream.allowance = stream.credit, stream.window
	stream.changed.L = &s.mu
	s.streams[id] = stream
	s.open[id%2]++
	return stream
}

// dropStream forgets a stream, allowing for frames of its that are on their way.
func (s *Session) dropStream(stream *Stream, inFlight int) {
	if s.streams[stream.id] == stream {
		delete(s.streams, stream.id)
		s.open[stream.id%2]--
		s.grace = min(s.grace+inFlight+16*frameCost, MaxStreams*window)
	}
}

// Open sends a request on a new stream.
func (s *Session) Open(request Message) (*Stream, error) {
	payload := encode(request)
	if len(payload) > MaxPayload {
		return nil, ErrTooLarge
	}
	defer s.endTurn(s.takeTurn())
	s.mu.Lock()
	err := s.err
	// The agent's own control calls stay possible when a lease has used its share.
	if err == nil && s.open[s.side] >= MaxStreams && !isControl(request.Tag()) {
		err = ErrBusy
	}
	if err != nil {
		s.mu.Unlock()
		return nil, err
	}
	s.lastOpened += 2
	stream := s.addStream(s.lastOpened)
	stream.credit -= len(payload) + frameCost
	s.mu.Unlock()
	return stream, s.writeLocked(stream.id, request.Tag(), payload, sendNow)
}

func isControl(tag Tag) bool { return tag == TagStop || tag == TagSignal || tag == TagListen }

type sendMode uint8

const (
	sendNow sendMode = iota
	// sendLater lets the frame wait for the next one.
	sendLater
	sendFinal
)

// takeTurn locks writing. The host's limit covers the wait for that too, or a
// guest that read slowly could hold a call for the limit of every write before it.
func (s *Session) takeTurn() (limit *time.Timer) {
	if s.side == hostSide {
		limit = time.AfterFunc(s.stallLimit, s.stalled)
	}
	s.writing.Lock()
	return limit
}

func (s *Session) endTurn(limit *time.Timer) {
	s.writing.Unlock()
	if limit != nil {
		limit.Stop()
	}
}

func (s *Session) writeFrame(id uint32, tag Tag, payload []byte, mode sendMode) error {
	defer s.endTurn(s.takeTurn())
	return s.writeLocked(id, tag, payload, mode)
}

// writeAborts ends with the session at the latest, which is also what a failed write ends.
func (s *Session) writeAborts() {
	defer s.endTurn(s.takeTurn())
	s.mu.Lock()
	ids := s.aborted
	s.aborted = nil
	s.mu.Unlock()
	last := len(ids) - 1
	for _, id := range ids[:last] {
		_ = s.writeLocked(id, tagAbort, nil, sendLater)
	}
	_ = s.writeLocked(ids[last], tagAbort, nil, sendNow)
}

func (s *Session) writeLocked(id uint32, tag Tag, payload []byte, mode sendMode) error {
	if err := s.Err(); err != nil {
		return err
	}
	if mode == sendFinal {
		tag |= finalBit
	}
	s.pending = binary.BigEndian.AppendUint32(s.pending, id)
	s.pending = binary.BigEndian.AppendUint32(s.pending, uint32(tag)<<24|uint32(len(payload)))
	var trailer []byte
	if endsInFiller(payload) {
		trailer = []byte{0}
	}
	if len(payload) < batchSize {
		s.pending, payload, trailer = append(append(s.pending, payload...), trailer...), nil, nil
		if mode == sendLater && len(s.pending) < batchSize {
			return nil
		}
	}
	return s.flushLocked(payload, trailer)
}

// flush writes the frames that wait for a next one. A failure ends the session.
func (s *Session) flush() {
	defer s.endTurn(s.takeTurn())
	if s.Err() == nil {
		_ = s.flushLocked(nil, nil)
	}
}

func (s *Session) flushLocked(payload, trailer []byte) error {
	defer clear(s.pending) // A lease's bytes do not linger in a long-lived buffer.
	parts := [...][]byte{s.pending, payload, trailer}
	s.pending = s.pending[:0]
	for _, part := range parts {
		if len(part) == 0 {
			continue
		}
		if _, err := s.conn.Write(part); err != nil {
			s.Fail(err)
			return s.Err()
		}
	}
	return nil
}

func (s *Session) stalled() {
	s.Fail(fmt.Errorf("the guest has left a message unread for %s", s.stallLimit))
}

// Fail ends the session and all its streams. The first cause is kept.
func (s *Session) Fail(cause error) {
	s.mu.Lock()
	if s.err != nil {
		s.mu.Unlock()
		return
	}
	// Not wrapped when it is io.EOF, which a reader would take for a clean end.
	if s.err = cause; cause == io.EOF { //nolint:errorlint // Only the bare value has that meaning.
		s.err = io.ErrUnexpectedEOF
	}
	for _, stream := range s.streams {
		stream.end(s.err)
	}
	close(s.done)
	s.mu.Unlock()
	_ = s.conn.Close()
}

// Done is closed when the session has ended.
func (s *Session) Done() <-chan struct{} { return s.done }

// Err is why the session ended, or nil.
func (s *Session) Err() error {
	select {
	case <-s.done:
		return s.err
	default:
		return nil
	}
}

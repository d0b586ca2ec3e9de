package wire

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
)

// A serial line keeps stale bytes across a reconnect, and the guest may never
// see the disconnect. So a session starts in-band: bytes that no frame can
// start with end the old one, and the agent returns the host's nonce.
const (
	magic = "\x00warmpool"
	// NonceSize is the length of the nonce that Connect takes.
	NonceSize = 16
	// maxStale is more than a guest can have queued for a host that went away.
	maxStale = 64 << 20
	// readBufferSize is small, since whatever of a large frame passes through the buffer is copied twice.
	readBufferSize = 4 << 10
)

// Connect starts the host's side of a session. The caller bounds it by closing
// conn. Set interrupted when an earlier host may have died in mid-frame.
func Connect(conn io.ReadWriteCloser, nonce [NonceSize]byte, interrupted bool) (*Session, error) {
	padding := headerSize
	if interrupted {
		padding += headerSize + MaxPayload
	}
	greeting := append([]byte(magic), nonce[:]...)
	hello := append(append(bytes.Repeat([]byte{filler}, padding), greeting...), Version)
	// The agent may not read until its own stale bytes have been taken.
	written := make(chan error, 1)
	go func() {
		_, err := conn.Write(hello)
		written <- err
	}()
	reader := bufio.NewReaderSize(conn, readBufferSize)
	if err := skipPast(reader, greeting); err != nil {
		return nil, err
	}
	version, err := reader.ReadByte()
	if err != nil {
		return nil, err
	}
	if version != Version {
		return nil, fmt.Errorf("the agent speaks protocol %d and the service %d: install both from one release", version, Version)
	}
	return newSession(conn, reader, hostSide), <-written
}

// Line is the agent's end of a byte stream, which may carry one session after another.
type Line struct {
	conn   io.ReadWriteCloser
	reader *bufio.Reader
}

// NewLine wraps conn, which each session closes when it ends.
func NewLine(conn io.ReadWriteCloser) *Line {
	return &Line{conn: conn, reader: bufio.NewReaderSize(conn, readBufferSize)}
}

// Accept waits for the host's next Connect.
func (l *Line) Accept() (*Session, error) {
	if err := skipPast(l.reader, []byte(magic)); err != nil {
		return nil, err
	}
	reply := make([]byte, len(magic)+NonceSize+1)
	if _, err := io.ReadFull(l.reader, reply[copy(reply, magic):]); err != nil {
		return nil, err
	}
	reply[len(reply)-1] = Version
	if _, err := l.conn.Write(reply); err != nil {
		return nil, err
	}
	return newSession(l.conn, l.reader, guestSide), nil
}

func skipPast(r *bufio.Reader, marker []byte) error {
	for skipped := 0; skipped < maxStale; {
		if _, err := r.Peek(len(marker)); err != nil {
			return err
		}
		buffered, _ := r.Peek(r.Buffered())
		if at := bytes.Index(buffered, marker); at >= 0 {
			_, err := r.Discard(at + len(marker))
			return err
		}
		n, _ := r.Discard(len(buffered) - len(marker) + 1)
		skipped += n
	}
	return fmt.Errorf("%w: no greeting in 64 MiB", ErrProtocol)
}

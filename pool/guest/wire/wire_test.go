package wire

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"net"
	"reflect"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func samples() []Message {
	found := Finding{Looked: "here", Control: true, Count: 20, Seen: []string{"a", "b"}}
	return []Message{
		&Done{}, &Failure{Errno: 2, Message: "gone"}, &Echo{Reply: 1 << 40},
		&Prepare{Cell: Cell{Env: []string{"A=1"}, User: "u", WorkDir: "/w", Processes: 9}, Hostname: "h", BootID: "b", Entropy: []byte{1}, Control: []byte{2}, Now: -5},
		&Begin{Env: []string{"B=2", ""}, Marker: []byte{3}, Now: 7}, &Stop{Baseline: true}, &Rung{Step: StepEnv, Hostname: "h"},
		&Plant{Seed: []byte{4}}, &Survey{},
		&Report{Files: found, Keys: found, Env: []string{"C=3"}, Hostname: "h", BootID: "b", Entropy: []byte{5}, Now: 8},
		&Exec{Argv: []string{"sh", "\xff"}, Env: []string{"D=4"}, User: "u", Dir: "d", Stdin: true, TTY: true, Cols: 80, Rows: 65535, Timeout: time.Hour, Label: []byte{6}},
		&Started{Exec: 1, PID: 2}, &Exit{Reason: TimedOut, Code: 137, Signal: 9, Message: "m"}, &Signal{Exec: 1, Signal: 2}, &Resize{Exec: 1, Cols: 2, Rows: 3},
		&FileOp{Verb: Move, Path: "a", To: "b", User: "u", Recursive: true},
		&Entry{Name: "n", Mode: fs.ModeDir | 0o755, Size: 1, ModTime: 2, UID: 3, GID: 4, Owner: "o", Group: "g", Link: "l", Xattrs: []string{"k", "v"}},
		&Dial{Addr: "a"}, &Listen{Addr: "a"}, &Egress{Addr: "a", Datagram: true},
		&Commands{}, &Resume{Exec: 1}, &Relabel{Exec: 1, Label: []byte{7}},
		&Command{Exec: 1, PID: 2, Label: []byte{8}, Start: 3, End: 4, Input: 5, InputClosed: true, Ended: true},
	}
}

func blank(m Message) Message { return reflect.New(reflect.TypeOf(m).Elem()).Interface().(Message) }

func TestMessagesSurviveTheWireAndNoPartOfOneDoes(t *testing.T) {
	for _, sent := range samples() {
		payload, got := encode(sent), blank(sent)
		if err := Decode(Frame{Tag: sent.Tag(), Payload: payload}, got); err != nil || !reflect.DeepEqual(got, sent) {
			t.Errorf("sent %+v, got %+v, %v", sent, got, err)
		}
		for cut := range payload {
			if err := Decode(Frame{Tag: sent.Tag(), Payload: payload[:cut]}, blank(sent)); !errors.Is(err, ErrProtocol) {
				t.Errorf("%T cut to %d bytes gave %v", sent, cut, err)
			}
		}
	}
}

func FuzzDecode(f *testing.F) {
	for kind, m := range samples() {
		f.Add(uint8(kind), encode(m))
	}
	kinds := samples()
	f.Fuzz(func(t *testing.T, kind uint8, payload []byte) {
		m := blank(kinds[int(kind)%len(kinds)])
		if Decode(Frame{Tag: m.Tag(), Payload: payload}, m) != nil {
			return
		}
		again := blank(m)
		if err := Decode(Frame{Tag: m.Tag(), Payload: encode(m)}, again); err != nil || !reflect.DeepEqual(m, again) {
			t.Errorf("%+v came back as %+v, %v", m, again, err)
		}
	})
}

func frame(id uint32, tag Tag, payload []byte) []byte {
	header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, id), uint32(tag)<<24|uint32(len(payload)))
	return append(header, payload...)
}

type deaf struct{ io.Reader }

func (deaf) Write(p []byte) (int, error) { return len(p), nil }
func (deaf) Close() error                { return nil }

// hear plays a guest's bytes to a host that has stream 3 open and reads nothing.
func hear(t *testing.T, guest []byte) (held int, err error) {
	t.Helper()
	conn := deaf{bytes.NewReader(guest)}
	session := newSession(conn, bufio.NewReader(conn), hostSide)
	asked, err := session.Open(&Survey{})
	if err != nil {
		t.Fatal(err)
	}
	streams := []*Stream{asked}
	err = session.Serve(func(s *Stream) { streams = append(streams, s) })
	for _, stream := range streams {
		queued := 0
		for _, f := range stream.queue {
			queued += len(f.Payload) + frameCost
		}
		held = max(held, queued)
	}
	return held, err
}

func floods() map[string][]byte {
	var opens []byte
	for id := range uint32(2*MaxStreams + 1) {
		opens = append(opens, frame(2*id+2, TagEgress, nil)...)
	}
	return map[string][]byte{
		"garbage":              []byte("GET / HTTP/1.1\r\n\r\n"),
		"an oversized frame":   frame(3, TagData, make([]byte, MaxPayload+1)),
		"data past the window": bytes.Repeat(frame(3, TagData, make([]byte, ChunkSize)), window/ChunkSize+1),
		"endless empty frames": bytes.Repeat(frame(3, TagData, nil), window/frameCost+1),
		"frames for no stream": frame(99, TagData, nil),
		"unearned credit":      frame(3, tagWindow, binary.BigEndian.AppendUint32(nil, window/2)),
		"data after the end":   append(frame(3, tagEOF, nil), frame(3, TagData, nil)...),
		"too many streams":     opens,
	}
}

func TestAGuestThatFloodsOrSendsGarbageLosesItsSession(t *testing.T) {
	for name, guest := range floods() {
		if held, err := hear(t, guest); !errors.Is(err, ErrProtocol) || held > window {
			t.Errorf("%s: %v, with %d bytes held", name, err, held)
		}
	}
}

func FuzzSession(f *testing.F) {
	for _, guest := range floods() {
		f.Add(guest[:min(len(guest), 200)])
	}
	f.Add(append(frame(2, TagEgress, encode(&Egress{})), frame(3, TagDone|finalBit, nil)...))
	f.Fuzz(func(t *testing.T, guest []byte) {
		if held, err := hear(t, guest); err == nil || err == io.EOF || held > window { //nolint:errorlint // The bare value means a clean end.
			t.Errorf("%v, with %d bytes held", err, held)
		}
	})
}

// pair connects a host to an agent that gives each stream to serve, behind stale bytes both ways.
func pair(t *testing.T, serve func(*Stream)) *Session {
	t.Helper()
	hosts, guests := net.Pipe()
	go func() {
		_, _ = guests.Write([]byte("stale" + magic + "0123456789abcdef\x01"))
		if session, err := NewLine(guests).Accept(); err == nil {
			_ = session.Serve(func(s *Stream) { go serve(s) })
		}
	}()
	session, err := Connect(hosts, [NonceSize]byte{1}, true)
	if err != nil {
		t.Fatal(err)
	}
	go func() { _ = session.Serve(nil) }()
	t.Cleanup(func() { session.Fail(ErrClosed) })
	return session
}

func TestAStalledReaderHoldsBackItsOwnStreamAndNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const size = 5 * window
		sent := make(chan int, size/ChunkSize)
		host := pair(t, func(s *Stream) {
			if request, _ := s.Recv(); request.Tag != TagEcho {
				_ = s.Finish(&Done{})
				return
			}
			for range cap(sent) {
				n, _ := s.Write(make([]byte, ChunkSize))
				sent <- n
			}
			_ = s.CloseWrite()
		})
		stalled, _ := host.Open(&Echo{})
		synctest.Wait()
		if len(sent)*ChunkSize > window {
			t.Errorf("%d bytes were sent to a reader that took none", len(sent)*ChunkSize)
		}
		other, _ := host.Open(&Stop{})
		if err := other.Expect(&Done{}); err != nil {
			t.Errorf("another call gave %v", err)
		}
		if n, err := io.Copy(io.Discard, stalled); n != size || err != nil {
			t.Errorf("then read %d bytes, %v", n, err)
		}
	})
}

func TestAStreamThatBreaksIsNeverACleanEnd(t *testing.T) {
	host := pair(t, func(s *Stream) {
		_, _ = s.Write([]byte("part"))
		_ = s.Close()
	})
	stream, _ := host.Open(&Echo{})
	if got, err := io.ReadAll(stream); string(got) != "part" || !errors.Is(err, ErrAborted) {
		t.Errorf("read %q, %v", got, err)
	}
}

func TestAGuestThatStopsReadingIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hosts, _ := net.Pipe()
		if _, err := newSession(hosts, bufio.NewReader(hosts), hostSide).Open(&Stop{}); err == nil {
			t.Error("a write that nobody read succeeded")
		}
	})
}

func TestAGuestThatReadsSlowlyHoldsNoCallPastTheLimit(t *testing.T) {
	hosts, guests := net.Pipe()
	session := newSession(hosts, bufio.NewReader(hosts), hostSide)
	session.stallLimit = 100 * time.Millisecond
	defer session.Fail(ErrClosed)
	go func() {
		for range time.Tick(session.stallLimit / 10) {
			if _, err := guests.Read(make([]byte, 64)); err != nil {
				return
			}
		}
	}()
	var calls sync.WaitGroup
	for range 100 {
		calls.Go(func() { _, _ = session.Open(&Stop{}) })
	}
	if calls.Wait(); session.Err() == nil {
		t.Error("the last call waited ten times the limit for its turn")
	}
}

func TestClosingStreamsOfAGuestThatDoesNotReadPilesUpNoGoroutines(t *testing.T) {
	hosts, _ := net.Pipe()
	session := newSession(hosts, bufio.NewReader(hosts), hostSide)
	defer session.Fail(ErrClosed)
	before := runtime.NumGoroutine()
	for id := range uint32(1000) {
		session.mu.Lock()
		stream := session.addStream(2 * id)
		session.mu.Unlock()
		_ = stream.Close()
	}
	if more := runtime.NumGoroutine() - before; more > 10 {
		t.Errorf("%d goroutines wait to write", more)
	}
}

func TestAGuestsTextCannotSteerATerminal(t *testing.T) {
	if got := Printable("a\x1b[2J\n\xff\u202eb"); got != "a�[2J���b" {
		t.Errorf("%q", got)
	}
}

func TestAGuestCannotPinMoreThanItsShareOfMemoryInStreamsThatItHasClosed(t *testing.T) {
	var frames []io.Reader
	payload := make([]byte, MaxPayload)
	for id := range uint32(4 * MaxStreams) {
		header := binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(nil, 2*id+2), uint32(TagEgress|finalBit)<<24|MaxPayload)
		frames = append(frames, bytes.NewReader(header), bytes.NewReader(payload))
	}
	conn, held := deaf{io.MultiReader(frames...)}, 0
	err := newSession(conn, bufio.NewReader(conn), hostSide).Serve(func(s *Stream) { held += len(s.queue[0].Payload) })
	if !errors.Is(err, ErrProtocol) || held > MaxHeld {
		t.Errorf("%v, with %d MiB held", err, held>>20)
	}
}

func TestEveryStreamCanStallAtOnceWithinTheSessionsMemory(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		content := make([]byte, window+2*ChunkSize)
		host := pair(t, func(s *Stream) {
			// Small writes wait to share one, and a large message overdraws the first window.
			tree := TreeWriter{s}
			for range 100 {
				_, _ = tree.Write(content[:500])
			}
			_ = tree.WriteEntry(&Entry{Name: string(content[:firstWindow])})
			_, _ = tree.Write(content)
			_ = s.CloseWrite()
		})
		var streams []*Stream
		for range MaxStreams {
			stream, _ := host.Open(&Echo{})
			if _, err := (TreeReader{stream}).Next(); err != nil {
				t.Fatal(err)
			}
			streams = append(streams, stream)
		}
		synctest.Wait()
		if host.held > MaxHeld*3/4 {
			t.Errorf("%d MiB are held", host.held>>20)
		}
		for i, stream := range streams {
			if i%32 == 31 {
				if n, err := stream.WriteTo(io.Discard); n != int64(len(content)) || err != nil {
					t.Errorf("stream %d gave %d bytes, %v", i, n, err)
				}
			}
			_ = stream.Close()
		}
		if synctest.Wait(); host.held != 0 || host.shared != 0 || host.Err() != nil {
			t.Errorf("closed streams hold %d bytes and %d of the shared window: %v", host.held, host.shared, host.Err())
		}
	})
}

package wire

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"testing"
)

type tape struct{ bytes.Buffer }

func (*tape) Close() error { return nil }

// recorded is what a host writes as it opens a stream with each request, and sends data on the last.
func recorded(t *testing.T, data []byte, requests ...Message) []byte {
	t.Helper()
	var conn tape
	session := newSession(&conn, nil, hostSide)
	for i, request := range requests {
		stream, err := session.Open(request)
		if err == nil && i == len(requests)-1 {
			_, err = stream.Write(data)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	return conn.Bytes()
}

// hello is what Connect writes.
func hello(t *testing.T, interrupted bool) []byte {
	t.Helper()
	var written tape
	answer := slices.Concat([]byte(magic), make([]byte, NonceSize), []byte{Version})
	conn := struct {
		io.Reader
		io.WriteCloser
	}{bytes.NewReader(answer), &written}
	if _, err := Connect(conn, [NonceSize]byte{}, interrupted); err != nil {
		t.Fatal(err)
	}
	return written.Bytes()
}

// A guest that runs across an upgrade speaks the protocol of the release before.
func TestTheProtocolDoesNotChangeUnderItsVersion(t *testing.T) {
	var now strings.Builder
	fmt.Fprintf(&now, "hello %x\n", hello(t, false))
	for _, m := range samples() {
		fmt.Fprintf(&now, "%T %x\n", m, recorded(t, nil, m))
	}
	fmt.Fprintf(&now, "data %x\n", recorded(t, []byte{1, filler}, &Done{}))
	if kept, err := os.ReadFile(fmt.Sprintf("testdata/protocol-%d.txt", Version)); string(kept) != now.String() {
		t.Errorf("raise Version, and give it this fixture (%v):\n%s", err, now.String())
	}
}

func TestAFrameThatACrashCutShortIsNeverDelivered(t *testing.T) {
	first, next := hello(t, false), hello(t, true)
	request := len(recorded(t, nil, &Survey{}))
	for _, data := range [][]byte{[]byte("text"), {1, filler, filler}, bytes.Repeat([]byte{filler}, batchSize), make([]byte, batchSize)} {
		whole := recorded(t, data, &Survey{})
		for cut := request; cut <= len(whole); cut++ {
			if cut > request+2*headerSize && cut < len(whole)-4 {
				continue
			}
			line := NewLine(deaf{bytes.NewReader(slices.Concat(first, whole[:cut], next))})
			session, err := line.Accept()
			if err != nil {
				t.Fatal(err)
			}
			var stream *Stream
			_ = session.Serve(func(opened *Stream) { stream = opened })
			if err := stream.Expect(&Survey{}); err != nil {
				t.Fatal(err)
			}
			var want []byte
			if cut == len(whole) {
				want = data
			}
			if got, err := io.ReadAll(stream); err == nil || !bytes.Equal(got, want) {
				t.Errorf("%d of %d bytes gave %.9q, %v", cut, len(whole), got, err)
			}
			if _, err := line.Accept(); err != nil {
				t.Errorf("after %d of %d bytes the next host is not heard: %v", cut, len(whole), err)
			}
		}
	}
}

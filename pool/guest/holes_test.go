package guest_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func TestAnAgentThatKnowsNoHolesIsSentZeros(t *testing.T) {
	content, received := slices.Concat(make([]byte, 1<<20), []byte("text"), make([]byte, 1<<20)), make(chan []byte, 1)
	conn := hostile(t, func(s *wire.Stream) {
		var op wire.FileOp
		if s.Expect(&op) != nil || op.Verb > wire.Watch {
			_ = s.Finish(&wire.Failure{Message: "unknown file verb"})
			return
		}
		tree := wire.TreeReader{Stream: s}
		_, _ = tree.Next()
		got, _ := io.ReadAll(tree)
		received <- got
		_, _ = tree.Next()
		_ = s.Finish(&wire.Done{})
	})
	upload, err := conn.Files("").Write(t.Context(), "/file")
	if err != nil {
		t.Fatal(err)
	}
	err = errors.Join(upload.WriteEntry(&wire.Entry{Name: "."}), upload.ReadSparse(bytes.NewReader(content)), upload.Commit())
	if got := <-received; err != nil || !bytes.Equal(got, content) {
		t.Errorf("it got %d bytes, %v", len(got), err)
	}
}

func TestAHoleStaysWithinItsFileAndEndsWithItsCall(t *testing.T) {
	const size = 1 << 60
	for hole, want := range map[int64]error{-1: wire.ErrProtocol, 0: wire.ErrProtocol, size + 1: wire.ErrProtocol, size: context.Canceled} {
		conn := hostile(t, func(s *wire.Stream) {
			tree := wire.TreeWriter{Stream: s}
			_, _, _ = tree.WriteEntry(&wire.Entry{Name: ".", Size: size}), tree.WriteHole(hole), s.CloseWrite()
		})
		ctx, cancel := context.WithCancel(t.Context())
		download, err := conn.Files("").Read(ctx, "/file", false)
		if err == nil {
			_, err = download.Next()
		}
		if err == nil {
			_, err = download.Read(make([]byte, 1))
		}
		cancel()
		if err == nil {
			_, err = download.Read(make([]byte, 1))
		}
		if !errors.Is(err, want) {
			t.Errorf("a hole of %d gave %v", hole, err)
		}
	}
}

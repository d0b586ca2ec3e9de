package guest_test

import (
	"io"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
	"unicode"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func FuzzATreeIsLocalAndAsLargeAsItSays(f *testing.F) {
	f.Add("a/b", "", uint32(0o644), int64(4), "text")
	f.Add("a", "../b", uint32(0), int64(0), "")
	f.Add("a", "/etc", uint32(fs.ModeSymlink), int64(9), "")
	f.Add("a", "", uint32(0), int64(-1), "text")
	f.Fuzz(func(t *testing.T, name, link string, mode uint32, size int64, content string) {
		conn := hostile(t, func(s *wire.Stream) {
			tree := wire.TreeWriter{Stream: s}
			_ = tree.WriteEntry(&wire.Entry{Name: name, Link: link, Mode: fs.FileMode(mode), Size: size})
			_, _ = tree.Write([]byte(content))
			_ = s.CloseWrite()
		})
		download, err := conn.Files("").Read(t.Context(), "/", true)
		if err != nil {
			return
		}
		defer func() { _ = download.Close() }()
		entry, err := download.Next()
		if err != nil {
			return
		}
		if !filepath.IsLocal(entry.Name) || entry.Mode.IsRegular() && entry.Link != "" && !filepath.IsLocal(entry.Link) || entry.Size < 0 {
			t.Fatalf("it passes %+v", entry)
		}
		if got, err := io.ReadAll(download); err == nil && entry.Mode.IsRegular() && entry.Link == "" && int64(len(got)) != entry.Size {
			t.Errorf("a file of %d bytes gave %d", entry.Size, len(got))
		}
	})
}

func FuzzNoReplyToACommandHangsItOrReachesATerminal(f *testing.F) {
	f.Add(uint8(wire.TagExit), []byte("\x00\x00\x00\x04\x1b\n"), true)
	f.Add(uint8(wire.TagData), []byte("text"), true)
	f.Add(uint8(wire.TagFailure), []byte("\x02\x04\x1b\n"), false)
	f.Fuzz(func(t *testing.T, tag uint8, payload []byte, started bool) {
		conn := hostile(t, func(s *wire.Stream) {
			if started {
				_ = s.Send(&wire.Started{})
			}
			_ = s.SendBytes(wire.Tag(tag), payload)
			_ = s.Close()
		})
		exit, err := conn.Run(t.Context(), wire.Exec{}, io.Discard, io.Discard)
		said := exit.Message
		if err != nil {
			said = err.Error()
		}
		if strings.ContainsFunc(said, unicode.IsControl) {
			t.Errorf("the host says %q", said)
		}
	})
}

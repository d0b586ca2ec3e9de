package lease

import (
	"bytes"
	"errors"
	"io"
	"os"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

// A file that may not grow stands for one on a full disk.
func TestAFileWrittenInPlaceHasItsNewContentOrItsOld(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		buffer := make([]byte, 8192)
		holed := func(name string, filler byte) (*os.File, []byte) {
			var content []byte
			for i, size := range rapid.SliceOfN(rapid.IntRange(0, 40_000), 0, 5).Draw(rt, name) {
				content = append(content, bytes.Repeat([]byte{filler * byte((i+size)%2)}, size)...)
			}
			fd, err := unix.MemfdCreate(name, unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC)
			file := os.NewFile(uintptr(fd), name)
			rt.Cleanup(func() { _ = file.Close() })
			if err := errors.Join(err, writeSparse(file, bytes.NewReader(content), int64(len(content)), buffer)); err != nil {
				rt.Fatal(err)
			}
			return file, content
		}
		file, old := holed("old", 'o')
		fresh, want := holed("new", 'n')
		size, full := int64(len(want)), len(want) > len(old) && rapid.Bool().Draw(rt, "full")
		if full {
			want = old
			_, _ = unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_GROW)
		}
		info, _ := file.Stat()
		err := draft{File: fresh, mode: 0o600}.copyOver(file, info, size, buffer)
		if got, _ := io.ReadAll(io.NewSectionReader(file, 0, 1<<20)); (err != nil) != full || !bytes.Equal(got, want) {
			rt.Fatalf("it has %d bytes that are not the %d wanted, %v", len(got), len(want), err)
		}
	})
}

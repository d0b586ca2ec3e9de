package cachefile

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newDisk(t *testing.T) File {
	path := filepath.Join(t.TempDir(), "disk")
	must(0, os.WriteFile(path, []byte("whole"), 0o600))
	return must(NewDisk(path, Unwatched))
}

func TestADiskIsReadAgainOnlyIfItsNoteDoesNotDescribeIt(t *testing.T) {
	for name, c := range map[string]struct {
		change func(File)
		read   int
	}{
		"nothing":             {func(File) {}, 0},
		"a chmod":             {func(f File) { must(0, os.Chmod(f.Path, 0o400)) }, 5},
		"no note":             {func(f File) { must(0, os.Remove(f.Path+noteSuffix)) }, 5},
		"a broken note":       {func(f File) { must(0, Replace(f.Path+noteSuffix, []byte("{"))) }, 5},
		"an old note":         {func(f File) { f.Hashed = f.Hashed.Add(-noteLife); f.writeNote() }, 5},
		"a note from later":   {func(f File) { f.Hashed = f.Hashed.Add(time.Hour); f.writeNote() }, 5},
		"another disk's note": {func(f File) { f.Digest = "sha256:other"; f.writeNote() }, 5},
	} {
		f, read := newDisk(t), 0
		c.change(f)
		for range 2 {
			must(OpenDisk(f.Path, f.Digest, func(n int) error { read += n; return nil }))
		}
		if read != c.read {
			t.Errorf("after %s, two opens read %d bytes", name, read)
		}
	}
}

func TestNoByteIsHashedWithinTheTickOfTheLastWrite(t *testing.T) {
	// The longest tick of a Linux kernel, at 100 Hz.
	if f := newDisk(t); f.Hashed.Sub(time.Unix(0, f.stamp.Changed)) <= 10*time.Millisecond {
		t.Errorf("written at %v, and hashed at %v", time.Unix(0, f.stamp.Changed), f.Hashed)
	}
}

func TestAWriteBehindTheHashingIsFound(t *testing.T) {
	f, written := newDisk(t), false
	_, err := f.Rehash(func(int) (err error) {
		if !written {
			written, err = true, os.WriteFile(f.Path, []byte("whale"), 0)
		}
		return err
	})
	if !errors.Is(err, ErrDamaged) {
		t.Errorf("got %v", err)
	}
}

func TestDecayThatLeavesTheStampIsFoundByHashingAndThenByEveryOpen(t *testing.T) {
	f := newDisk(t)
	must(0, os.WriteFile(f.Path, []byte("whale"), 0))
	f.stamp = must(stampOf(f.Path))
	f.writeNote()
	must(OpenDisk(f.Path, f.Digest, Unwatched))
	if _, err := f.Rehash(Unwatched); !errors.Is(err, ErrDamaged) {
		t.Errorf("hashing said %v", err)
	}
	if _, err := OpenDisk(f.Path, f.Digest, Unwatched); !errors.Is(err, ErrDamaged) {
		t.Errorf("the next open said %v", err)
	}
}

package ramscan

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// mapPrivately maps a file as a VMM maps a snapshot.
func mapPrivately(t *testing.T, content []byte) []byte {
	t.Helper()
	path := filepath.Join(t.TempDir(), "ram")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = file.Close() }()
	ram, err := unix.Mmap(int(file.Fd()), 0, len(content), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(ram) })
	return ram
}

func dirty(t *testing.T, ram []byte) *Pages {
	t.Helper()
	start := uintptr(unsafe.Pointer(&ram[0]))
	pages, err := Dirty(os.Getpid(), []Region{{start, start + uintptr(len(ram))}})
	if err != nil {
		t.Fatal(err)
	}
	return pages
}

func finds(t *testing.T, ram, needle []byte) bool {
	t.Helper()
	found, err := dirty(t, ram).Find(t.Context(), needle)
	if err != nil {
		t.Fatal(err)
	}
	return found[0]
}

func newNeedle() []byte { return []byte(rand.Text() + rand.Text()) }

func TestOnlyPagesThatWereWrittenAreRead(t *testing.T) {
	inSnapshot, written := newNeedle(), newNeedle()
	content := make([]byte, 40000*pageSize)
	copy(content[3*pageSize:], inSnapshot)
	ram := mapPrivately(t, content)
	if ram[3*pageSize] != inSnapshot[0] {
		t.Fatal("the snapshot is not mapped")
	}
	copy(ram[39990*pageSize+7:], written)
	pages := dirty(t, ram)
	found, err := pages.Find(t.Context(), inSnapshot, written)
	if err != nil || found[0] || !found[1] || pages.Bytes() != pageSize {
		t.Fatalf("found %v in %d bytes, error %v", found, pages.Bytes(), err)
	}
}

func TestANeedleAcrossTwoPagesIsFoundAtEverySplit(t *testing.T) {
	needle := newNeedle()
	const edge = 2 * pageSize
	for split := 1; split < len(needle); split++ {
		head, tail := needle[:split], needle[split:]
		for name, place := range map[string]func(snapshot []byte) []byte{
			"both dirty": func(snapshot []byte) []byte {
				ram := mapPrivately(t, snapshot)
				copy(ram[edge-split:], needle)
				return ram
			},
			"only the first dirty": func(snapshot []byte) []byte {
				copy(snapshot[edge:], tail)
				ram := mapPrivately(t, snapshot)
				copy(ram[edge-split:], head)
				return ram
			},
			"only the second dirty": func(snapshot []byte) []byte {
				copy(snapshot[edge-split:], head)
				ram := mapPrivately(t, snapshot)
				copy(ram[edge:], tail)
				return ram
			},
			"in pages that lie apart": func(snapshot []byte) []byte {
				ram := mapPrivately(t, snapshot)
				copy(ram[len(ram)-split:], head)
				copy(ram, tail)
				return ram
			},
		} {
			if !finds(t, place(make([]byte, 5*pageSize)), needle) {
				t.Errorf("missed at split %d, %s", split, name)
			}
		}
	}
}

func TestAFewMatchingBytesAtAnEdgeAreNoAlarm(t *testing.T) {
	needle := newNeedle()
	ram := mapPrivately(t, make([]byte, 3*pageSize))
	for page := range 3 {
		copy(ram[page*pageSize:], needle[len(needle)-8:])
		copy(ram[(page+1)*pageSize-8:], needle[:8])
	}
	if finds(t, ram, needle) {
		t.Fatal("found a needle that is not there")
	}
}

func TestSwappedPagesCountAsDirty(t *testing.T) {
	for entry, want := range map[uint64]bool{
		0: false, pagePresent: true, pageSwapped: true, pagePresent | pageOfFile: false, pageSwapped | pageOfFile: false,
	} {
		if isDirty(entry) != want {
			t.Errorf("entry %#x: dirty is %v", entry, !want)
		}
	}
}

func TestAScanThatCannotFinishSaysSo(t *testing.T) {
	ram := mapPrivately(t, make([]byte, 2*pageSize))
	ram[0], ram[pageSize] = 1, 1
	pages := dirty(t, ram)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := pages.Find(ctx, newNeedle()); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: %v", err)
	}
	if err := unix.Mprotect(ram[pageSize:], unix.PROT_NONE); err != nil {
		t.Fatal(err)
	}
	if _, err := pages.Find(t.Context(), newNeedle()); !errors.Is(err, unix.EFAULT) {
		t.Errorf("unreadable: %v", err)
	}
}

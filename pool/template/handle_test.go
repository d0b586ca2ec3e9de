package template

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/warmpool/warmpool/pool/driver"
)

func TestAHandleOfFormatOneIsStillRead(t *testing.T) {
	want := handle{
		Format: 1, Protocol: 1, Template: "default", Driver: "qemu", Level: driver.LevelFilesystem,
		Caps: driver.Caps{CPUs: 1, Memory: 256 << 20, Disk: 1 << 30, Processes: 512}, Root: "/cache/root", Scratch: "/cache/scratch",
		RAM: FileID{Device: 1, Inode: 2, Size: 256 << 20, Modified: 3, Born: 4}, User: "1000", WorkDir: "/workspace",
		ImageDigest: "sha256:aa", SnapshotDigest: "sha256:bb",
	}
	if got, err := readHandle("testdata/format-1"); got != want || err != nil {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAnotherReleasesHandleIsToldFromADamagedOne(t *testing.T) {
	for text, incompatible := range map[string]bool{
		`{"format": 2, "protocol": 1, "caps": "of another shape"}`: true, `{"format": 1, "protocol": 99}`: true, `{"form`: false, ``: false,
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, handleFile), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if _, err := readHandle(dir); err == nil || errors.Is(err, ErrIncompatible) != incompatible {
			t.Errorf("%s gave %v", text, err)
		}
	}
}

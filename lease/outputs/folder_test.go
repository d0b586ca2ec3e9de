package outputs_test

import (
	"bytes"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"

	"github.com/warmpool/warmpool/lease/outputs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func unlimited(int64) error { return nil }

// below names all that is in a folder.
func below(t *testing.T, dir string) string {
	var names []string
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, _ fs.DirEntry, err error) error {
		names = append(names, name)
		return err
	}))
	return strings.Join(names[1:], " ")
}

func onDisk(t *testing.T, path string) int64 {
	var stat syscall.Stat_t
	check(t, syscall.Stat(path, &stat))
	return stat.Blocks * 512
}

func TestZerosTakeNoRoomInAFolder(t *testing.T) {
	dir, content := t.TempDir(), make([]byte, 32<<20+5)
	copy(content[3<<20-2:], "across two steps")
	var reserved int64
	check(t, outputs.Folder(dir).Put(t.Context(), "acme/ls-1/0", bytes.NewReader(content), -1, func(n int64) error {
		reserved += n
		return nil
	}))
	got, err := os.ReadFile(dir + "/acme/ls-1/0")
	check(t, err)
	if held := onDisk(t, dir+"/acme/ls-1/0"); !bytes.Equal(got, content) || held > 1<<20 || reserved != held {
		t.Errorf("%d bytes hold %d, and %d were reserved", len(got), held, reserved)
	}
}

func TestNoEmptyFolderStays(t *testing.T) {
	dir := t.TempDir()
	store := outputs.Folder(dir)
	for _, name := range []string{"acme/ls-1/0", "acme/ls-2/0", "beta/ls-3/0"} {
		check(t, store.Put(t.Context(), name, strings.NewReader("whole"), -1, unlimited))
	}
	if store.Put(t.Context(), "gamma/ls-4/0", iotest.ErrReader(io.ErrUnexpectedEOF), -1, unlimited) == nil {
		t.Error("what was cut short passed for whole")
	}
	check(t, store.RemoveAll(t.Context(), "acme/ls-1"))
	check(t, store.RemoveAll(t.Context(), "beta/ls-3"))
	if got := below(t, dir); got != "acme acme/ls-2 acme/ls-2/0" {
		t.Errorf("the folder has %s", got)
	}
}

func TestAKillLeavesNoPartOfAnObject(t *testing.T) {
	const variable = "WARMPOOL_TEST_PUT"
	if dir := os.Getenv(variable); dir != "" {
		check(t, outputs.Folder(dir).Put(t.Context(), "acme/ls-1/0", os.Stdin, -1, unlimited))
		return
	}
	dir := t.TempDir()
	child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"="+dir)
	input, err := child.StdinPipe()
	check(t, err)
	check(t, child.Start())
	// A pipe holds far less, so most of this has been written.
	_, err = input.Write(bytes.Repeat([]byte("data"), 1<<20))
	check(t, child.Process.Kill())
	_ = child.Wait()
	check(t, err)
	if left, _ := filepath.Glob(dir + "/acme/ls-1/*"); len(left) > 0 {
		t.Errorf("it left %v", left)
	}
}

func TestANamedPartIsRemovedAndItsNeighboursStay(t *testing.T) {
	dir := t.TempDir()
	for _, name := range []string{"acme/ls-1/0", "acme/ls-1/.partial-1", "acme/ls-2/.partial-2", "acme/ls-3/.partial-3"} {
		check(t, os.MkdirAll(filepath.Dir(dir+"/"+name), 0o700))
		check(t, os.WriteFile(dir+"/"+name, nil, 0o600))
	}
	for _, folder := range []string{"acme/ls-1", "acme/ls-2", "acme/ls-4"} {
		check(t, outputs.Folder(dir).RemoveUnfinished(t.Context(), folder))
	}
	if got := below(t, dir); got != "acme acme/ls-1 acme/ls-1/0 acme/ls-3 acme/ls-3/.partial-3" {
		t.Errorf("the folder has %s", got)
	}
}

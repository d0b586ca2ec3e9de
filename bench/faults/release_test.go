package faults

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
)

// released is the oldest commit whose state folder today's build must open.
const released = "2a99c51"

// buildRelease returns a folder with both programs of a commit. They are kept in the user's cache folder, so only the first run builds.
func buildRelease(t *testing.T, commit string) string {
	programs := filepath.Join(must(os.UserCacheDir()), "warmpool-releases", commit)
	if _, err := os.Stat(programs); err == nil {
		return programs
	}
	var complaint bytes.Buffer
	export := exec.Command("git", "-C", "../..", "archive", commit)
	export.Stderr = &complaint
	archive, err := export.Output()
	if err != nil {
		t.Fatalf("the upgrade test builds commit %s, which this checkout lacks; in a shallow clone, run `git fetch --unshallow`: %v: %s", commit, err, &complaint)
	}
	must(0, os.MkdirAll(filepath.Dir(programs), 0o755))
	source, draft := t.TempDir(), must(os.MkdirTemp(filepath.Dir(programs), "draft-"))
	defer os.RemoveAll(draft)
	for _, args := range [][]string{
		{"tar", "-x"},
		{"go", "build", "-buildvcs=false", "-ldflags=-s", "-o", draft, "./cmd/warmpool"},
		{"go", "build", "-buildvcs=false", "-ldflags=-s", "-trimpath", "-o", draft, "./cmd/warmpool-agent"},
	} {
		step := exec.Command(args[0], args[1:]...)
		step.Dir, step.Stdin, step.Env = source, bytes.NewReader(archive), append(os.Environ(), "CGO_ENABLED=0")
		if output, err := step.CombinedOutput(); err != nil {
			t.Fatalf("%q in commit %s: %v: %s", args, commit, err, output)
		}
	}
	// Another run may have finished first.
	if err := os.Rename(draft, programs); err != nil && !os.IsExist(err) {
		t.Fatal(err)
	}
	return programs
}

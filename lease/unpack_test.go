package lease

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// A guest that has taken over its agent can send any names, in any order.
func TestNoTarReachesOutsideItsDestination(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		dir := t.TempDir()
		secret, into := filepath.Join(dir, "a"), filepath.Join(dir, "into")
		if err := os.WriteFile(secret, []byte("secret"), 0o600); err != nil {
			rt.Fatal(err)
		}
		parts := rapid.SliceOfN(rapid.SampledFrom([]string{"a", "a", "b", "b", "..", "."}), 1, 3)
		name := rapid.Map(parts, func(parts []string) string { return strings.Join(parts, "/") })
		kinds := []byte{tar.TypeDir, tar.TypeSymlink, tar.TypeSymlink, tar.TypeReg, tar.TypeLink, tar.TypeChar}

		for range 2 { // What one copy leaves must not mislead the next.
			var archive bytes.Buffer
			w := tar.NewWriter(&archive)
			_ = w.WriteHeader(&tar.Header{Typeflag: tar.TypeDir, Name: "./"})
			for range rapid.IntRange(1, 6).Draw(rt, "entries") {
				_ = w.WriteHeader(&tar.Header{
					Typeflag: rapid.SampledFrom(kinds).Draw(rt, "kind"), Mode: 0o6755,
					Name:     "./" + rapid.OneOf(rapid.SampledFrom([]string{"a", "b", "a/a", "a/b"}), name).Draw(rt, "name"),
					Linkname: rapid.OneOf(name, rapid.Just(secret)).Draw(rt, "link"),
				})
			}
			_ = w.Close()
			_, _ = unpack(&archive, ".", into)
		}

		beside, _ := os.ReadDir(dir)
		if content, _ := os.ReadFile(secret); string(content) != "secret" || len(beside) != 2 {
			rt.Fatalf("outside: %q, %v", content, beside)
		}
		top, _ := filepath.EvalSymlinks(into)
		_ = filepath.WalkDir(top, func(path string, entry fs.DirEntry, _ error) error {
			info, _ := entry.Info()
			target, err := filepath.EvalSymlinks(path)
			content, _ := os.ReadFile(path)
			if err == nil && !strings.HasPrefix(target, top) || len(content) > 0 || info.Mode()&(fs.ModeSetuid|fs.ModeSetgid|fs.ModeDevice) != 0 {
				rt.Fatalf("%s (%s) leads to %s and holds %q", path, info.Mode(), target, content)
			}
			return nil
		})
	})
}

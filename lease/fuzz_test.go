package lease

import (
	"archive/tar"
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// tarFrom reads lines of "KIND NAME LINK", since a tar's checksums would stop the fuzzer at its first header.
func tarFrom(script string) *bytes.Buffer {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for line := range strings.Lines(script) {
		if fields := append(strings.Fields(line), ""); len(fields) > 2 {
			_ = w.WriteHeader(&tar.Header{Typeflag: fields[0][0], Name: fields[1], Linkname: fields[2], Mode: 0o6755})
		}
	}
	_ = w.Close()
	return &archive
}

func FuzzNoTarReachesOutsideItsDestination(f *testing.F) {
	f.Add("5 ./\n5 ./a/\n2 ./a/b ..\n2 ./c a/b/..\n0 ./a/b/d", "5 ./\n0 ./a/b\n2 ./a ../secret\n1 ./e ../secret")
	f.Add("5 x/\n2 x/a .\n5 x/a/\n2 x/a/b ../secret", "0 ../secret")
	f.Fuzz(func(t *testing.T, first, second string) {
		dir, _ := filepath.EvalSymlinks(t.TempDir())
		secret, into := filepath.Join(dir, "secret"), filepath.Join(dir, "into")
		if err := os.WriteFile(secret, []byte("secret"), 0o600); err != nil {
			t.Fatal(err)
		}
		// What one copy leaves must not mislead the next.
		_, _ = unpack(tarFrom(first), ".", into)
		_, _ = unpack(tarFrom(second), ".", into)

		_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, _ error) error {
			target, err := filepath.EvalSymlinks(path)
			content, _ := os.ReadFile(path)
			info, _ := entry.Info()
			switch {
			case path == dir, path == secret && string(content) == "secret":
			case err == nil && !strings.HasPrefix(target+"/", into+"/"), len(content) > 0,
				info != nil && info.Mode()&(fs.ModeSetuid|fs.ModeSetgid|fs.ModeDevice) != 0:
				t.Errorf("%s (%v) leads to %s and holds %q", path, info, target, content)
			}
			return nil
		})
	})
}

package sparse_test

import (
	"bytes"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/warmpool/warmpool/pool/driver/sparse"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestACopyHasTheSameBytesAndDigestButNoZeroBlocks(t *testing.T) {
	content := make([]byte, 8<<20+100)
	for _, at := range []int{0, 4090, 1<<20 - 3, len(content) - 5} {
		copy(content[at:], "bytes across")
	}
	src, dst := filepath.Join(t.TempDir(), "src"), filepath.Join(t.TempDir(), "dst")
	check(t, os.WriteFile(src, content, 0o600))
	check(t, os.WriteFile(dst, bytes.Repeat([]byte("residue"), 2<<20), 0o600))
	check(t, sparse.CopyFile(dst, src))

	got, err := os.ReadFile(dst)
	check(t, err)
	var stat syscall.Stat_t
	check(t, syscall.Stat(dst, &stat))
	if !bytes.Equal(got, content) || stat.Blocks*512 > 1<<20 {
		t.Errorf("the copy has %d bytes in %d blocks", len(got), stat.Blocks)
	}
	digest := func(path string) string {
		sum, err := sparse.Digest(path)
		check(t, err)
		return sum
	}
	if digest(src) != digest(dst) {
		t.Error("holes change the digest")
	}
	check(t, os.WriteFile(dst, append(content[4096:], content[:4096]...), 0o600))
	if digest(src) == digest(dst) {
		t.Error("moving pages keeps the digest")
	}
}

package cli

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
)

func TestADownloadToStandardOutputHasHolesWhereThatIsSafe(t *testing.T) {
	blank := make([]byte, 1<<20)
	content := slices.Concat(blank, []byte("text"), blank)
	for redirect, flags := range map[string]int{">": os.O_TRUNC, ">>": os.O_TRUNC | os.O_APPEND, "1<>": 0} {
		path := filepath.Join(t.TempDir(), "out")
		if err := os.WriteFile(path, []byte("old"), 0o600); err != nil {
			t.Fatal(err)
		}
		fd, err := syscall.Open(path, os.O_WRONLY|flags, 0)
		if err != nil {
			t.Fatal(err)
		}
		con := console{stdout: os.NewFile(uintptr(fd), "stdout")}
		var stat syscall.Stat_t
		err = errors.Join(con.pour(io.NopCloser(bytes.NewReader(content)), nil), syscall.Fstat(fd, &stat), con.stdout.Close())
		if got, _ := os.ReadFile(path); err != nil || !bytes.Equal(got, content) || redirect == ">" && stat.Blocks*512 > 64<<10 {
			t.Errorf("after %s it has %d bytes in %d blocks, %v", redirect, len(got), stat.Blocks, err)
		}
	}
}

package node

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/store"
)

func mustDo(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

// usedFolder is as a service left it. If that was killed, its last tenant is only in the log.
func usedFolder(t *testing.T, killed bool) string {
	dir := t.TempDir()
	for i := range 2 {
		records, err := openRecordsFile(t.Context(), dir)
		mustDo(t, err)
		mustDo(t, records.PutTenant(t.Context(), store.Tenant{Name: fmt.Sprint("t", i), SealedKey: make([]byte, 50_000)}, nil))
		if killed && i == 1 {
			left := t.TempDir()
			mustDo(t, os.CopyFS(left, os.DirFS(dir)))
			dir = left
		}
		mustDo(t, records.Close())
	}
	return dir
}

func TestLostRecordsAreNotTakenForAFirstStart(t *testing.T) {
	cutTo := func(size int64) func(string) error { return func(path string) error { return os.Truncate(path, size) } }
	for name, damage := range map[string]func(path string) error{
		"deleted": os.Remove, "emptied": cutTo(0), "cut in its header": cutTo(60), "cut to a page": cutTo(4096), "cut in its data": cutTo(100_000),
	} {
		for _, state := range []string{"stopped", "killed", "of an earlier release"} {
			t.Run(name+", "+state, func(t *testing.T) {
				dir := usedFolder(t, state == "killed")
				path := filepath.Join(dir, RecordsFile)
				if state == "of an earlier release" {
					mustDo(t, os.Remove(filepath.Join(dir, usedFile)), os.Mkdir(filepath.Join(dir, InstancesDir), 0o700),
						os.WriteFile(filepath.Join(dir, AdminKeyFile), nil, 0o600), os.WriteFile(filepath.Join(dir, SigningKeyFile), nil, 0o600))
				}
				mustDo(t, damage(path))
				contents := func() string {
					file, _ := os.ReadFile(path)
					log, _ := os.ReadFile(path + "-wal")
					return string(file) + string(log)
				}
				before := contents()
				_, err := openRecordsFile(t.Context(), dir)
				if err == nil || !strings.Contains(err.Error(), "warmpool restore") || contents() != before {
					t.Errorf("%v; the files are unchanged: %t", err, contents() == before)
				}
			})
		}
	}
}

func TestWhatACrashLeavesIsNotTakenForLostRecords(t *testing.T) {
	dirs := map[string]int{usedFolder(t, true): 2}
	for _, files := range [][]string{{RecordsFile}, {RecordsFile, AdminKeyFile, SigningKeyFile}, {InstancesDir, AdminKeyFile, SigningKeyFile, "node.id"}} {
		dir := t.TempDir()
		for _, name := range files {
			mustDo(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
		}
		dirs[dir] = 0
	}
	// While the log is folded in, the file's header counts pages that only the log has yet.
	folding := usedFolder(t, true)
	file, err := os.OpenFile(filepath.Join(folding, RecordsFile), os.O_WRONLY, 0)
	mustDo(t, err)
	_, err = file.WriteAt([]byte{0, 0, 1, 0}, 28)
	mustDo(t, err, file.Close())
	dirs[folding] = 2
	for dir, want := range dirs {
		records, err := openRecordsFile(t.Context(), dir)
		mustDo(t, err)
		tenants, err := records.Tenants(t.Context())
		mustDo(t, err, records.Close())
		if len(tenants) != want {
			t.Errorf("%d tenants, want %d", len(tenants), want)
		}
	}
}

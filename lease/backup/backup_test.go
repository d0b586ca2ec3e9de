package backup_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/backup"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/store"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, want string, err error) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("got %v, want %q", err, want)
	}
}

func empty(t *testing.T) backup.Service {
	dir := t.TempDir()
	return backup.Service{StateDir: dir, Outputs: filepath.Join(dir, node.OutputsDir)}
}

// used is a stopped service with keys, and an ended lease with one output for each retention.
func used(t *testing.T, retentions map[string]time.Duration) backup.Service {
	s := empty(t)
	for _, name := range []string{"admin.key", "receipt.key", "receipt.key.pub", "oidc.key", "egress-ca.key"} {
		check(t, os.WriteFile(filepath.Join(s.StateDir, name), []byte(rand.Text()), 0o600))
	}
	records := must(store.OpenSQLite(t.Context(), filepath.Join(s.StateDir, node.RecordsFile)))
	for id, retention := range retentions {
		lease := &api.Lease{Id: id, State: api.StateActive, Outputs: []*api.Output{{State: api.OutputStored, Location: id + "/0"}}}
		check(t, records.Create(t.Context(), store.Record{Lease: lease}, nil))
		lease.State = api.StateEnded
		check(t, records.Update(t.Context(), store.Record{Lease: lease, RetainUntil: time.Now().Add(retention)}, nil),
			os.MkdirAll(filepath.Join(s.Outputs, id), 0o700), os.WriteFile(filepath.Join(s.Outputs, id, "0"), []byte(rand.Text()), 0o600))
	}
	check(t, records.Close(), node.MarkUsed(s.StateDir))
	return s
}

func written(t *testing.T, s backup.Service) string {
	path := filepath.Join(t.TempDir(), "backup.tar.gz")
	must(backup.Write(t.Context(), s, path))
	return path
}

// files has what is in a folder, but for the lock and for what SQLite keeps.
func files(dir string) map[string]string {
	all := map[string]string{}
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, _ error) error {
		if !entry.IsDir() && name != "lock" && !strings.HasPrefix(name, node.RecordsFile) {
			all[name] = string(must(os.ReadFile(filepath.Join(dir, name))))
		}
		return nil
	})
	return all
}

func restore(t *testing.T, s backup.Service, path string) error {
	_, err := backup.Restore(t.Context(), s, path)
	return err
}

func TestADamagedArchiveRestoresNothing(t *testing.T) {
	from, to := used(t, map[string]time.Duration{"ls-1": time.Hour}), empty(t)
	path := written(t, from)
	whole := must(os.ReadFile(path))
	bad := [][]byte{nil, []byte("text"), whole[:len(whole)/2], whole[:len(whole)-1]}
	for _, at := range []int{len(whole) / 4, len(whole) / 2, len(whole) - 6} {
		changed := bytes.Clone(whole)
		changed[at] ^= 0x55
		bad = append(bad, changed)
	}
	for _, name := range []string{"outputs/../escaped", "state/../escaped.key", "state/instances/x"} {
		var text bytes.Buffer
		zip := gzip.NewWriter(&text)
		archive, manifest := tar.NewWriter(zip), []byte(`{"format": 1}`)
		check(t, archive.WriteHeader(&tar.Header{Name: "warmpool-backup.json", Size: int64(len(manifest))}))
		must(archive.Write(manifest))
		check(t, archive.WriteHeader(&tar.Header{Name: name}), archive.Close(), zip.Close())
		bad = append(bad, text.Bytes())
	}
	for i, text := range bad {
		check(t, os.WriteFile(path, text, 0o600))
		err := restore(t, to, path)
		if _, missing := os.Stat(filepath.Join(to.StateDir, node.RecordsFile)); err == nil || missing == nil || len(files(to.StateDir)) > 0 {
			t.Fatalf("archive %d: %v, and the folder has %v", i, err, files(to.StateDir))
		}
	}
	check(t, os.WriteFile(path, whole, 0o600), restore(t, to, path))
	if !maps.Equal(files(from.StateDir), files(to.StateDir)) {
		t.Errorf("restored %v, of %v", files(to.StateDir), files(from.StateDir))
	}
}

func TestARestoreReplacesOnlyItsOwnServicesLostRecords(t *testing.T) {
	s, other := used(t, nil), used(t, nil)
	path, before := written(t, s), files(other.StateDir)
	wantError(t, "never replaces", restore(t, other, path))
	check(t, os.Remove(filepath.Join(other.StateDir, node.RecordsFile)))
	wantError(t, "another service's", restore(t, other, path))
	if !maps.Equal(before, files(other.StateDir)) {
		t.Error("the other service's folder has changed")
	}

	records := filepath.Join(s.StateDir, node.RecordsFile)
	check(t, os.Truncate(records, 5000), os.WriteFile(filepath.Join(s.StateDir, node.AdminKeyFile), []byte("rotated"), 0o600))
	done := must(backup.Restore(t.Context(), s, path))
	check(t, store.VerifySQLite(t.Context(), records))
	if size, key := must(os.Stat(done.Damaged)).Size(), files(s.StateDir)[node.AdminKeyFile]; size != 5000 || key != "rotated" {
		t.Errorf("%d bytes of the damaged records are kept, and the admin key is %q", size, key)
	}
}

func TestABackupThatFailsLeavesWhatWasThere(t *testing.T) {
	s := used(t, map[string]time.Duration{"ls-1": time.Hour})
	path := written(t, s)
	before, state := files(filepath.Dir(path)), files(s.StateDir)
	write := func(ctx context.Context, path string) error {
		_, err := backup.Write(ctx, s, path)
		return err
	}
	wantError(t, "is not replaced", write(t.Context(), filepath.Join(s.StateDir, node.SigningKeyFile)))
	wantError(t, "not a plain file", write(t.Context(), s.StateDir))
	if !maps.Equal(state, files(s.StateDir)) {
		t.Error("the state folder has changed")
	}
	output := filepath.Join(s.Outputs, "ls-1", "0")
	check(t, os.Remove(output), os.Symlink(output, output))
	wantError(t, "symbolic links", write(t.Context(), path))
	check(t, os.Truncate(filepath.Join(s.StateDir, node.RecordsFile), 0))
	wantError(t, "is empty", write(t.Context(), path))
	if after := files(filepath.Dir(path)); !maps.Equal(before, after) {
		t.Errorf("beside the archive: %v", slices.Collect(maps.Keys(after)))
	}
}

func TestAnOutputThatIsGoneIsReportedUnlessTheServiceRemovedIt(t *testing.T) {
	s, to := used(t, map[string]time.Duration{"ls-kept": time.Hour, "ls-lost": time.Hour, "ls-pruned": -time.Hour}), empty(t)
	check(t, os.RemoveAll(filepath.Join(s.Outputs, "ls-lost")), os.RemoveAll(filepath.Join(s.Outputs, "ls-pruned")))
	path := filepath.Join(t.TempDir(), "backup.tar.gz")
	if report := must(backup.Write(t.Context(), s, path)); report.Outputs != 1 || !slices.Equal(report.Missing, []string{"ls-lost/0"}) {
		t.Errorf("%+v", report)
	}
	earlier := must(os.Stat(path))
	if report := must(backup.Write(t.Context(), s, path)); report.Path != path+".incomplete" || !os.SameFile(earlier, must(os.Stat(path))) {
		t.Errorf("an archive that lacks an output replaced an earlier one: %+v", report)
	}
	check(t, restore(t, to, path))
	records := must(store.OpenSQLite(t.Context(), filepath.Join(to.StateDir, node.RecordsFile)))
	defer records.Close()
	if output := must(records.Get(t.Context(), "ls-pruned")).Lease.GetOutputs()[0]; output.GetState() != api.OutputDeleted {
		t.Errorf("the output that was pruned meanwhile: %v", output)
	}
}

func TestARestoreThatWasCutShortCanBeRepeated(t *testing.T) {
	for last, shared := range map[string]bool{node.RecordsFile: false, "node.id": true} {
		from, to := used(t, map[string]time.Duration{"ls-1": time.Hour}), empty(t)
		from.Shared = shared
		check(t, os.WriteFile(filepath.Join(from.StateDir, "node.id"), []byte("0000000a"), 0o600))
		path := written(t, from)
		check(t, restore(t, to, path))
		whole := files(to.StateDir)
		check(t, os.Remove(filepath.Join(to.StateDir, last)), os.RemoveAll(to.Outputs))
		check(t, restore(t, to, path))
		if !maps.Equal(whole, files(to.StateDir)) {
			t.Errorf("the second time: %v", files(to.StateDir))
		}
		wantError(t, "never replaces", restore(t, to, path))
	}
}

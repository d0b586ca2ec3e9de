package backup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/store"
)

// Service is where one service keeps its state.
type Service struct {
	StateDir string
	// Outputs is a folder, or empty if they are in a bucket.
	Outputs string
	// Shared is set where the records are in Redis.
	Shared bool
}

func (s Service) path(name string) string { return filepath.Join(s.StateDir, name) }

// Report is what Write put in an archive.
type Report struct {
	// Path is where the archive is.
	Path                     string
	Tenants, Leases, Outputs int
	// Missing lists the outputs that the records call stored, and that were not in the folder.
	Missing []string
}

// isKey matches a key, its public half, and one that a pool's has replaced.
func isKey(name string) bool {
	return filepath.Base(name) == name && !strings.HasPrefix(name, ".") && (strings.HasSuffix(name, ".key") || strings.Contains(name, ".key."))
}

// Write puts a whole archive at path, or leaves what was there. One that lacks outputs
// replaces no earlier archive, and is put beside it. The service may be running, in another process.
func Write(ctx context.Context, s Service, path string) (report Report, err error) {
	if err := cmp.Or(checkSource(ctx, s), checkTarget(ctx, path)); err != nil {
		return report, err
	}
	// Beside the archive, so that the service's disk needs no room.
	work, err := os.MkdirTemp(filepath.Dir(path), ".warmpool-backup-")
	if err != nil {
		return report, err
	}
	defer func() { _ = os.RemoveAll(work) }()
	file, err := os.CreateTemp(work, "archive")
	if err != nil {
		return report, err
	}
	defer func() { _ = file.Close() }()
	w, err := newWriter(ctx, file, Manifest{Format: format, Time: time.Now().UTC().Truncate(time.Second), Shared: s.Shared})
	if err != nil {
		return report, err
	}
	b := &copier{Service: s, to: w, work: work}
	if err := b.copyAll(ctx); err != nil {
		return report, err
	}
	if err := errors.Join(w.close(), file.Sync()); err != nil {
		return report, err
	}
	if earlier, err := os.Stat(path); err == nil && earlier.Size() > 0 && len(b.report.Missing) > 0 {
		path += ".incomplete"
	}
	b.report.Path = path
	if err := os.Rename(file.Name(), path); err != nil {
		return report, err
	}
	return b.report, withFile(filepath.Dir(path), (*os.File).Sync)
}

func checkSource(ctx context.Context, s Service) error {
	if _, err := os.Stat(s.path(node.SigningKeyFile)); err != nil {
		return fmt.Errorf("%s is not a service's state folder: set WARMPOOL_STATE_DIR, and run this as its user: %w", s.StateDir, err)
	}
	switch joined := exists(s.path(cluster.NodeFile)); {
	case s.Shared && !joined:
		return fmt.Errorf("the configuration names a Redis, but %s is not the folder of a node of a pool", s.StateDir)
	case s.Shared:
		return nil
	case joined && !exists(s.path(node.RecordsFile)):
		return fmt.Errorf("%s is the folder of a node of a pool: give its configuration with --config", s.StateDir)
	default:
		return store.CheckSQLite(ctx, s.path(node.RecordsFile))
	}
}

// checkTarget lets a backup replace an earlier one, or an empty file, and nothing else.
func checkTarget(ctx context.Context, path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case !info.Mode().IsRegular():
		return fmt.Errorf("%s is not a plain file: name the archive to make", path)
	case info.Size() == 0:
		return nil
	}
	return withFile(path, func(file *os.File) error {
		if _, err := newReader(ctx, file); err != nil {
			return fmt.Errorf("%s exists, and is not replaced: %w", path, err)
		}
		return nil
	})
}

// copier fills one archive.
type copier struct {
	Service
	to     *writer
	work   string
	report Report
}

func (b *copier) copyAll(ctx context.Context) error {
	entries, err := os.ReadDir(b.StateDir)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); isKey(name) || b.Shared && name == cluster.NodeFile {
			if err := b.to.add(statePrefix+name, b.path(name)); err != nil {
				return err
			}
		}
	}
	if b.Shared {
		return b.copyFolder()
	}
	const name = node.RecordsFile
	if err := b.withSnapshot(ctx, name, func(records store.Store) error { return b.copyOutputsOf(ctx, records) }); err != nil {
		return err
	}
	return b.to.add(statePrefix+name, filepath.Join(b.work, name))
}

// withSnapshot copies the records as they now are to a file in the work folder, and opens that.
func (b *copier) withSnapshot(ctx context.Context, name string, use func(store.Store) error) error {
	path := filepath.Join(b.work, name)
	if err := store.CopySQLite(ctx, b.path(node.RecordsFile), path); err != nil {
		return fmt.Errorf("copy the records: %w", err)
	}
	records, err := store.OpenSQLite(ctx, path)
	if err != nil {
		return err
	}
	return errors.Join(use(records), records.Close())
}

func (b *copier) copyOutput(location string) error {
	err := b.to.add(outputsPrefix+location, filepath.Join(b.Outputs, location))
	if err == nil {
		b.report.Outputs++
	}
	return err
}

// copyFolder takes every finished output, since the records that name them are not at hand.
func (b *copier) copyFolder() error {
	if b.Outputs == "" {
		return nil
	}
	return fs.WalkDir(os.DirFS(b.Outputs), ".", func(location string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && !strings.HasPrefix(entry.Name(), ".") {
			err = b.copyOutput(location)
		}
		if errors.Is(err, fs.ErrNotExist) {
			return nil // It was pruned meanwhile.
		}
		return err
	})
}

// copyOutputsOf takes the outputs that a snapshot names.
func (b *copier) copyOutputsOf(ctx context.Context, records store.Store) error {
	tenants, err := records.Tenants(ctx)
	if err != nil {
		return err
	}
	b.report.Tenants = len(tenants)
	missing := map[string][]string{}
	for filter := (store.Filter{Limit: 1000}); ; {
		var leases []*api.Lease
		if leases, filter.Before, err = records.Page(ctx, filter); err != nil {
			return err
		}
		b.report.Leases += len(leases)
		for _, lease := range leases {
			for _, output := range lease.GetOutputs() {
				if !isStored(output) || b.Outputs == "" {
					continue
				}
				if err := b.copyOutput(output.GetLocation()); errors.Is(err, fs.ErrNotExist) {
					missing[lease.GetId()] = append(missing[lease.GetId()], output.GetLocation())
				} else if err != nil {
					return err
				}
			}
		}
		if filter.Before == "" {
			return b.explain(ctx, records, missing)
		}
	}
}

func isStored(output *api.Output) bool { return output.GetState() == api.OutputStored }

// explain tells the snapshot of the outputs that the service has removed since, and reports the rest as missing.
func (b *copier) explain(ctx context.Context, snapshot store.Store, missing map[string][]string) error {
	if len(missing) == 0 {
		return nil
	}
	return b.withSnapshot(ctx, "later.db", func(later store.Store) error {
		for id, locations := range missing {
			record, err := later.Get(ctx, id)
			if err != nil && !errors.Is(err, store.ErrNotFound) {
				return err
			}
			expired := record.Lease.GetState() == api.StateEnded && record.RetainUntil.Before(time.Now())
			if slices.ContainsFunc(record.Lease.GetOutputs(), isStored) && !expired {
				b.report.Missing = append(b.report.Missing, locations...)
			} else if err := snapshot.DropOutputs(ctx, id, nil); err != nil && !errors.Is(err, store.ErrNotEnded) {
				return err
			}
		}
		slices.Sort(b.report.Missing)
		return nil
	})
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func withFile(path string, use func(*os.File) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(use(file), file.Close())
}

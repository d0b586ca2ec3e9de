package backup

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/store"
)

// stagingDir, in the state folder and in that of the outputs, holds an archive's files until all are verified.
const stagingDir = ".restore"

// Restored is what Restore did.
type Restored struct {
	Manifest
	// Damaged is where the records that it replaced now are, if there were any.
	Damaged string
	// Outputs is how many were put in the service's folder for them.
	Outputs int
}

// Restore fills a state folder that is new, or that has lost its records, from the archive at path.
// It changes nothing there until the whole archive is verified, and may be repeated if it is cut short.
func Restore(ctx context.Context, s Service, path string) (done Restored, err error) {
	file, err := os.Open(path)
	if err != nil {
		return done, err
	}
	defer func() { _ = file.Close() }()
	archive, err := newReader(ctx, file)
	if err != nil {
		return done, fmt.Errorf("%s: %w", path, err)
	}
	if info, err := os.Stat(s.StateDir); err == nil && int(info.Sys().(*syscall.Stat_t).Uid) != os.Geteuid() {
		return done, fmt.Errorf("%s is another user's, who could not read what this one restores: run this as the service's user", s.StateDir)
	}
	lock, err := node.LockFolder(s.StateDir)
	if err != nil {
		return done, err
	}
	defer func() { _ = lock.Close() }()
	s.Shared = archive.Shared
	r := &restorer{Service: s}
	if err := r.checkUnused(ctx); err != nil {
		return done, err
	}
	r.unstage()
	defer r.unstage()
	if err := r.stage(ctx, archive); err != nil {
		return done, fmt.Errorf("nothing was restored from %s: %w", path, err)
	}
	done.Manifest, done.Outputs = archive.Manifest, len(r.outputs)
	done.Damaged, err = r.install()
	return done, err
}

type restorer struct {
	Service
	// keys and outputs name what has been staged.
	keys, outputs []string
}

func (r *restorer) staged(name string) string { return filepath.Join(r.StateDir, stagingDir, name) }

// last is the file that makes the folder a service's. It goes in last.
func (r *restorer) last() string {
	if r.Shared {
		return cluster.NodeFile
	}
	return node.RecordsFile
}

func (r *restorer) checkUnused(ctx context.Context) error {
	inUse := fmt.Errorf("%s holds a service's state, which a restore never replaces: move it away, or set WARMPOOL_STATE_DIR to an empty folder", r.StateDir)
	if exists(r.path(cluster.NodeFile)) && (r.Shared || !node.HadRecords(r.StateDir)) {
		return inUse
	}
	err := store.VerifySQLite(ctx, r.path(node.RecordsFile))
	if _, damaged := errors.AsType[*store.DamageError](err); damaged {
		return nil
	}
	if err != nil {
		return err
	}
	return inUse
}

func (r *restorer) unstage() {
	_ = os.RemoveAll(r.staged(""))
	if r.Outputs != "" {
		_ = os.RemoveAll(filepath.Join(r.Outputs, stagingDir))
	}
}

func (r *restorer) stage(ctx context.Context, archive *reader) error {
	for {
		header, err := archive.next()
		if errors.Is(err, io.EOF) {
			return r.verify(ctx)
		}
		if err == nil {
			err = r.stageEntry(archive, header)
		}
		if _, local := errors.AsType[*fs.PathError](err); err != nil && !local && ctx.Err() == nil && !errors.Is(err, errNoFolder) {
			return fmt.Errorf("it is damaged or cut short: %w", err)
		}
		if err != nil {
			return err
		}
	}
}

var errNoFolder = errors.New("it holds outputs of a folder, and the configuration names a bucket")

func (r *restorer) stageEntry(archive *reader, header *tar.Header) error {
	name, isState := strings.CutPrefix(header.Name, statePrefix)
	location, isOutput := strings.CutPrefix(header.Name, outputsPrefix)
	path := r.staged(name)
	switch {
	case isState && name == r.last():
	case isState && isKey(name):
		r.keys = append(r.keys, name)
	case isOutput && r.Outputs == "":
		return errNoFolder
	case isOutput && filepath.IsLocal(location):
		path, r.outputs = filepath.Join(r.Outputs, stagingDir, location), append(r.outputs, location)
	default:
		return fmt.Errorf("%.100q does not belong in a backup", header.Name)
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	return archive.extract(header, path)
}

func (r *restorer) verify(ctx context.Context) error {
	for _, name := range []string{node.SigningKeyFile, r.last()} {
		if !exists(r.staged(name)) {
			return fmt.Errorf("it has no %s", name)
		}
	}
	for _, name := range r.keys {
		theirs, err := os.ReadFile(r.staged(name))
		if err != nil {
			return err
		}
		// The admin key may have been rotated since.
		if ours, err := os.ReadFile(r.path(name)); err == nil && !bytes.Equal(ours, theirs) && name != node.AdminKeyFile {
			return fmt.Errorf("%s is not the backup's, so the folder is another service's: restore into an empty one", r.path(name))
		}
	}
	if r.Shared {
		return nil
	}
	return store.VerifySQLite(ctx, r.staged(node.RecordsFile))
}

// install first makes the folder one that no service starts on without what goes in last.
func (r *restorer) install() (damaged string, err error) {
	if r.Shared {
		err = os.MkdirAll(r.path(node.InstancesDir), 0o700)
	} else {
		err = node.MarkUsed(r.StateDir)
	}
	for _, name := range r.keys {
		err = errors.Join(err, moveUnlessThere(r.staged(name), r.path(name)))
	}
	for i := 0; err == nil && i < len(r.outputs); i++ {
		err = moveUnlessThere(filepath.Join(r.Outputs, stagingDir, r.outputs[i]), filepath.Join(r.Outputs, r.outputs[i]))
	}
	if err == nil && len(r.outputs) > 0 {
		err = withFile(r.Outputs, syncFilesystem)
	}
	if err == nil {
		damaged, err = r.setRecordsAside()
	}
	if err != nil {
		return damaged, err
	}
	if err := withFile(r.StateDir, syncFilesystem); err != nil {
		return damaged, err
	}
	if err := os.Rename(r.staged(r.last()), r.path(r.last())); err != nil {
		return damaged, err
	}
	return damaged, withFile(r.StateDir, (*os.File).Sync)
}

// setRecordsAside keeps what is left of them. Their log would be taken for that of the restored ones.
func (r *restorer) setRecordsAside() (moved string, err error) {
	aside := fmt.Sprintf("%s.damaged-%d", r.path(node.RecordsFile), time.Now().UnixMilli())
	for _, suffix := range []string{"", "-wal", "-shm"} {
		if err := os.Rename(r.path(node.RecordsFile)+suffix, aside+suffix); errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return moved, err
		}
		moved = aside
	}
	return moved, nil
}

func moveUnlessThere(from, to string) error {
	if exists(to) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(to), 0o700); err != nil {
		return err
	}
	return os.Rename(from, to)
}

// syncFilesystem is one wait for the disk, where each file would be one.
func syncFilesystem(folder *os.File) error {
	return os.NewSyscallError("syncfs", unix.Syncfs(int(folder.Fd())))
}

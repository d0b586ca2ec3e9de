package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// adoptHang is how long one guest that does not answer may hold up the start. All are asked at once.
// Each adds adoptShare, so that their number alone loses none.
const (
	adoptHang  = 20 * time.Second
	adoptShare = 100 * time.Millisecond
)

var errNoDriver = errors.New("its driver does not open")

// hostFaults say nothing of a machine: this service lacks something, and no guest can cause them.
var hostFaults = []error{
	unix.EMFILE, unix.ENFILE, unix.ENOMEM, unix.ENOBUFS, unix.ENOSPC, unix.EDQUOT, unix.EROFS, unix.EIO, unix.EINTR, fs.ErrPermission,
}

// estate is the instances that the last service left. It implements service.Estate.
type estate struct {
	runDir string
	log    *slog.Logger
	// drivers is called by one at a time.
	drivers func(ctx context.Context, name string) (driver.Driver, error)
	// removed holds the incarnations whose folders were found and not adopted.
	removed map[string]bool
}

// driver prefers those of the templates, since Config.Drivers may be nil.
func (n *Node) driver(ctx context.Context, name string) (driver.Driver, error) {
	for _, t := range n.config.Templates {
		if t.Build.Driver.Info().Name == name {
			return t.Build.Driver, nil
		}
	}
	if n.config.Drivers == nil {
		return nil, fmt.Errorf("no template has driver %s", name)
	}
	return n.config.Drivers(ctx, name)
}

func (e *estate) Dir(incarnation string) string { return filepath.Join(e.runDir, incarnation) }

func (e *estate) Take(ctx context.Context, incarnations []string) (map[string]*template.Instance, error) {
	adopted, err := e.adopt(ctx, incarnations)
	if err == nil {
		err = e.sweep(ctx, adopted)
	}
	return adopted, err
}

// adopt fails only where the fault is this service's, so that the operator decides the leases' fate.
func (e *estate) adopt(ctx context.Context, incarnations []string) (map[string]*template.Instance, error) {
	bounded, cancel := context.WithTimeout(ctx, adoptHang+adoptShare*time.Duration(len(incarnations)))
	defer cancel()
	var mu sync.Mutex
	open := func(name string) (driver.Driver, error) {
		mu.Lock()
		defer mu.Unlock()
		d, err := e.drivers(ctx, name)
		if err != nil {
			err = fmt.Errorf("%w: %w", errNoDriver, err)
		}
		return d, err
	}
	adopted := map[string]*template.Instance{}
	var refusal error
	var all sync.WaitGroup
	for _, id := range incarnations {
		all.Go(func() {
			instance, err := template.Adopt(bounded, e.Dir(id), open)
			mu.Lock()
			defer mu.Unlock()
			switch {
			case err == nil:
				adopted[id] = instance
			case errors.Is(err, template.ErrIncompatible), errors.Is(err, errNoDriver):
				refusal = fmt.Errorf("leased instance %s: %w; drain under the release and user that started it, or end its lease with `warmpool sweep`", id, err)
			case slices.ContainsFunc(hostFaults, func(fault error) bool { return errors.Is(err, fault) }):
				refusal = fmt.Errorf("leased instance %s cannot be reached: %w; start again once that has passed, or end its lease with `warmpool sweep`", id, err)
			case !errors.Is(err, fs.ErrNotExist):
				e.log.WarnContext(ctx, "instance not adopted", "incarnation", id, "error", err)
			}
		})
	}
	all.Wait()
	return adopted, cmp.Or(context.Cause(ctx), refusal)
}

// sweep ends every other machine and removes its files. It fails unless all are gone: one may be running a tenant's code.
func (e *estate) sweep(ctx context.Context, keep map[string]*template.Instance) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	if err := os.MkdirAll(e.runDir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(e.runDir)
	if err != nil {
		return err
	}
	e.removed = map[string]bool{}
	errs := make([]error, len(entries))
	var all sync.WaitGroup
	for i, entry := range entries {
		if keep[entry.Name()] == nil {
			e.removed[entry.Name()] = true
			all.Go(func() { errs[i] = remove(ctx, e.Dir(entry.Name()), entry.IsDir()) })
		}
	}
	if all.Wait(); len(e.removed) > 0 {
		e.log.InfoContext(ctx, "cleared away the last run's instances", "count", len(e.removed))
	}
	return errors.Join(errs...)
}

func remove(ctx context.Context, dir string, isFolder bool) (err error) {
	if isFolder {
		err = errors.Join(process.KillRecorded(ctx, dir), cgroup.RemoveRecorded(ctx, dir))
	}
	// The folder names the process, so it stays as long as that does.
	if err == nil {
		err = os.RemoveAll(dir)
	}
	if err != nil {
		return fmt.Errorf("remove the instance that the last run left in %s: %w", dir, err)
	}
	return nil
}

func (e *estate) Removal(incarnation string) receipt.Evidence {
	saw := "it had no folder"
	if e.removed[incarnation] {
		saw = "its folder: the process recorded there was killed or had ended, and the folder was removed"
	}
	return receipt.Evidence{"leftovers": {
		Verdict: receipt.Pass, Witness: receipt.Host, Looked: "for " + incarnation + " among the instances, when the service next started", Saw: saw,
	}}
}

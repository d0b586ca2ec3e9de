package template

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"time"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

const (
	// bootDeadline detects a hang; a boot on a loaded emulator takes a tenth of it.
	bootDeadline = 2 * time.Minute
	bootAttempts = 2
)

func (t *Template) loadSnapshot(ctx context.Context) error {
	key := digestOf(t.Driver.Name, t.Driver.CacheKey, wire.Version, t.partsKey, t.Root.Digest, t.spec.Caps, t.spec.KernelArgs, t.Cell)
	dir, files, err := t.cached(ctx, snapshotsFolder, key, func(dir string) error { return t.makeSnapshot(ctx, dir) })
	if err != nil {
		return err
	}
	digests := map[string]string{}
	for _, file := range files {
		digests[filepath.Base(file.Path)] = file.Digest
	}
	t.SnapshotDigest, t.sources.snapshotDir = digestOf(key, digests), dir
	t.progress.BeginQuietly("Loading the snapshot", 0)
	loaded, err := t.Config.Driver.Load(ctx, t.spec, dir)
	if err != nil {
		return fmt.Errorf("load the snapshot: %w", err)
	}
	t.held, t.snapshot = append(t.held, loaded), checkedSnapshot{loaded, t}
	if t.RAM.Path = t.snapshot.RAM(); t.RAM.Path == "" {
		return nil
	}
	// Hashed as the VMMs will map it, which may be a copy of the cached file.
	if t.RAM.Digest, err = sparse.Digest(t.RAM.Path); err != nil {
		return err
	}
	for digest := range maps.Values(digests) {
		if digest == t.RAM.Digest {
			t.RAM.ID, err = Identify(t.RAM.Path)
			return err
		}
	}
	return fmt.Errorf("%w: the RAM that was loaded from %s does not have its digest", cachefile.ErrDamaged, dir)
}

func (t *Template) makeSnapshot(ctx context.Context, dir string) (err error) {
	t.progress.Begin("booting once on "+t.Driver.Name+", to make its snapshot", 0)
	instance, err := t.bootWithRetry(ctx)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, instance.Destroy(context.WithoutCancel(ctx))) }()
	ctx, cancel := context.WithTimeout(ctx, bootDeadline)
	defer cancel()
	// What the first command and survey read and allocate is then shared by all clones.
	if err := instance.rehearse(ctx); err != nil {
		return err
	}
	if _, err := instance.Guest.Survey(ctx); err != nil {
		return err
	}
	booted, _ := instance.Machine.(driver.Booted)
	if err := booted.Save(ctx, dir); err != nil {
		return fmt.Errorf("save the snapshot: %w", err)
	}
	// What the guest read from a changed file would be in every instance.
	return t.Check()
}

func (t *Template) bootWithRetry(ctx context.Context) (instance *Instance, err error) {
	for range bootAttempts {
		attempt, cancel := context.WithTimeout(ctx, bootDeadline)
		instance, err = t.Boot(attempt)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			break
		}
	}
	if err != nil {
		return nil, fmt.Errorf("boot on %s: %w", t.Driver.Name, err)
	}
	return instance, nil
}

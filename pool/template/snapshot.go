package template

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"time"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	manifestFile = "manifest.json"
	// bootDeadline detects a hang; a boot on a loaded emulator takes a tenth of it.
	bootDeadline = 2 * time.Minute
	bootAttempts = 2
)

var errDamaged = errors.New("the cached snapshot does not match its manifest")

func (t *Template) loadSnapshot(ctx context.Context) error {
	key := digestOf(t.Driver.Name, t.Driver.CacheKey, wire.Version, t.partsKey, t.Root.Digest, t.spec.Caps, t.spec.KernelArgs, t.Cell)
	dir, digests, err := t.checkedSnapshot(ctx, key)
	if errors.Is(err, errDamaged) {
		t.say("%v: making it again", err)
		if err := os.RemoveAll(dir); err != nil {
			return err
		}
		dir, digests, err = t.checkedSnapshot(ctx, key)
	}
	if err != nil {
		return err
	}
	t.SnapshotDigest = digestOf(key, digests)
	if t.snapshot, err = t.Config.Driver.Load(ctx, t.spec, dir); err != nil {
		return fmt.Errorf("load the snapshot: %w", err)
	}
	t.held = append(t.held, t.snapshot)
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
	return errDamaged
}

func (t *Template) checkedSnapshot(ctx context.Context, key string) (dir string, digests map[string]string, err error) {
	if dir, err = t.cached(ctx, snapshotsFolder, key, func(dir string) error { return t.makeSnapshot(ctx, dir) }); err != nil {
		return "", nil, err
	}
	var recorded map[string]string
	manifest, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err != nil || json.Unmarshal(manifest, &recorded) != nil {
		return dir, nil, errDamaged
	}
	if digests, err = digestFiles(dir); err == nil && !maps.Equal(digests, recorded) {
		err = errDamaged
	}
	return dir, digests, err
}

func digestFiles(dir string) (map[string]string, error) {
	files, err := os.ReadDir(dir)
	digests := map[string]string{}
	for _, file := range files {
		if err == nil && file.Name() != manifestFile {
			digests[file.Name()], err = sparse.Digest(filepath.Join(dir, file.Name()))
		}
	}
	return digests, err
}

func (t *Template) makeSnapshot(ctx context.Context, dir string) (err error) {
	t.say("booting once on %s, to make its snapshot", t.Driver.Name)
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
	digests, err := digestFiles(dir)
	if err != nil {
		return err
	}
	manifest, err := json.Marshal(digests)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, manifestFile), manifest, 0o600)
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

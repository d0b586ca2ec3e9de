package template

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

const (
	checkInterval = time.Second
	// Decay changes no stamp, so Watch hashes each file again at rehashAge. Templates spread that
	// over rehashSpread, and read a root disk at rehashRate bytes a second, so that leases do not notice.
	rehashAge    = 24 * time.Hour
	rehashSpread = time.Hour
	rehashRate   = 64 << 20
)

// sources are the cached files that a template's instances are made from.
type sources struct {
	// These three do not change once the template is built.
	root        cachefile.File
	others      []cachefile.File
	snapshotDir string

	// mu guards damage, which stays once it is set: what is back may have been read while it was wrong.
	mu     sync.Mutex
	damage error

	successor atomic.Pointer[Template]
}

// Check fails, from then on, once a file that the template is made from has gone or changed. No
// instance of it may then be handed out. It costs a stat for each of about seven files.
func (t *Template) Check() error {
	s := t.sources
	if s == nil {
		return nil
	}
	var err error
	if s.root.Path != "" {
		err = s.root.Check()
	}
	for _, file := range s.others {
		if err == nil {
			err = file.Check()
		}
	}
	return s.record(err)
}

// record keeps err if it is the first sign of damage, and returns that sign or else err.
func (s *sources) record(err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.damage == nil && errors.Is(err, cachefile.ErrDamaged) {
		s.damage = err
	}
	if s.damage != nil {
		return s.damage
	}
	return err
}

func (s *sources) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.damage = err
}

// Watch returns the damage to the template's files as soon as there is any, or nil when ctx ends.
func (t *Template) Watch(ctx context.Context) error {
	files := append(slices.Clone(t.sources.others), t.sources.root)
	check, rehash := time.Tick(checkInterval), time.Tick(rehashSpread/2+rand.N(rehashSpread/2))
	for {
		var err error
		select {
		case <-ctx.Done():
			return nil
		case <-check:
			err = t.Check()
		case <-rehash:
			err = t.rehash(ctx, files)
		}
		if errors.Is(err, cachefile.ErrDamaged) {
			return err
		}
	}
}

// rehash replaces each of files that is due by what hashing it finds.
func (t *Template) rehash(ctx context.Context, files []cachefile.File) error {
	pace := rate.NewLimiter(rehashRate, 1<<20)
	for i, file := range files {
		if !file.OlderThan(rehashAge) {
			continue
		}
		again, err := file.Rehash(func(n int) error { return errors.Join(pace.WaitN(ctx, n), t.Check()) })
		if err == nil {
			files[i] = again
			continue
		}
		if errors.Is(err, cachefile.ErrDamaged) && t.Check() == nil {
			// The snapshot may have been made after the decay, and hold some of it.
			_ = os.Remove(filepath.Join(t.sources.snapshotDir, cachefile.ManifestFile))
		}
		return t.sources.record(err)
	}
	return nil
}

// ReplaceBy has next, which was rebuilt from the same settings, start instances in place of a
// damaged t. The reset of a lease that outlives its files is then proved like any other.
func (t *Template) ReplaceBy(next *Template) { t.sources.successor.Store(next) }

// Latest is t, or the template that has replaced it.
func (t *Template) Latest() *Template {
	for t.sources != nil && t.sources.successor.Load() != nil {
		t = t.sources.successor.Load()
	}
	return t
}

// checkedSnapshot restores nothing from files that have changed.
type checkedSnapshot struct {
	driver.Snapshot
	template *Template
}

func (s checkedSnapshot) Restore(ctx context.Context, dir string) (driver.Machine, error) {
	if err := s.template.Check(); err != nil {
		return nil, err
	}
	return s.Snapshot.Restore(ctx, dir)
}

package image

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warmpool/warmpool/pool/template/internal/cachefile"
)

func (s *session) sayingRoot(word string) string { return saved(s, tarOf(file("says", word))) }

func TestAnUnchangedSourceIsNotReadAgainAndAChangedOneIs(t *testing.T) {
	s := newSession(t)
	folder, archive := t.TempDir(), s.sayingRoot("old")
	inFolder := filepath.Join(folder, "says")
	check(os.WriteFile(inFolder, []byte("old"), 0o600))
	for _, c := range []struct {
		ref, file string
		changed   []byte
	}{{folder, inFolder, []byte("new")}, {archive, archive, tarOf(file("says", "new"))}} {
		first := s.resolve(c.ref)
		if !s.built() || first.DiskDigest != must(cachefile.Digest(first.Disk)) {
			t.Errorf("first: %+v, saying %q", first, s.said)
		}
		if second := s.resolve(c.ref); s.said.Len() > 0 || second.Disk != first.Disk {
			t.Errorf("the second resolve did work: %q", s.said)
		}
		modified := must(os.Stat(c.file)).ModTime()
		check(errors.Join(os.WriteFile(c.file, c.changed, 0o600), os.Chtimes(c.file, modified, modified)))
		expectSays(t, s.resolve(c.ref), "new")
		expectSays(t, first, "old")
	}
}

func TestADamagedBuildIsMadeAgain(t *testing.T) {
	s := newSession(t)
	ref := s.sayingRoot("whole")
	for _, damage := range []func(disk string) error{
		os.Remove,
		func(disk string) error { return errors.Join(os.Chmod(disk, 0o600), os.Truncate(disk, 100)) },
		func(disk string) error { return os.Remove(filepath.Join(filepath.Dir(disk), recordFile)) },
	} {
		check(damage(s.resolve(ref).Disk))
		expectSays(t, s.resolve(ref), "whole")
	}
}

func TestAStoredRootKeepsItsBasesDefaultsAndIsFoundByBaseAndKey(t *testing.T) {
	s := newSession(t)
	base := &Image{Ref: "base:1", Digest: "sha256:1", Env: []string{"PATH=/p"}, User: "app", WorkDir: "/w"}
	stored := must(FromTar(t.Context(), base, "pip install", bytes.NewReader(tarOf(file("a", "1").owned(0o600, 1000, 5))), s.Options))
	defer stored.Close()
	expectDisk(t, stored, map[string]string{"/a": "600 1000:5 1", "/w": plainDir})
	found := must(Lookup(t.Context(), base, "pip install", s.Options))
	defer found.Close()
	want := *base
	want.Digest, want.Disk, want.DiskDigest, want.hold = stored.Digest, stored.Disk, stored.DiskDigest, found.hold
	want.Checked = found.Checked
	if !reflect.DeepEqual(*found, want) || stored.Digest == base.Digest {
		t.Errorf("found %+v, want %+v", found, want)
	}
	for key, other := range map[string]*Image{"npm install": base, "pip install": {Digest: "sha256:2"}} {
		if _, err := Lookup(t.Context(), other, key, s.Options); !errors.Is(err, ErrNotCached) {
			t.Errorf("%s on %s: %v", key, other.Digest, err)
		}
	}
}

func TestCollectRemovesOnlyWhatIsClosedIdleAndNotKept(t *testing.T) {
	s := newSession(t)
	images := map[string]*Image{}
	for _, word := range []string{"open", "recent", "kept", "unused"} {
		img := s.resolve(s.sayingRoot(word))
		images[word] = img
		if word != "open" {
			check(img.Close())
		}
		if word != "recent" {
			check(os.Chtimes(filepath.Dir(img.Disk), time.Time{}, time.Now().Add(-2*time.Hour)))
		}
	}
	c := must(openCache(s.Options))
	underWay, abandoned := must(c.startBuild()), c.tempName()
	defer underWay.close()
	check(os.MkdirAll(filepath.Join(abandoned, "half"), 0o755))

	if removed := must(Collect(s.CacheDir, time.Hour, images["kept"].Digest)); removed != 2 || exists(abandoned) || !exists(underWay.dir) {
		t.Errorf("removed %d, leaving %v", removed, s.builds())
	}
	for word, img := range images {
		if exists(img.Disk) != (word != "unused") {
			t.Errorf("%s: present is %v", word, exists(img.Disk))
		}
	}
	check(images["open"].Close())
	must(Collect(s.CacheDir, 0))
	if keys := must(os.ReadDir(c.keys)); len(keys) > 0 || len(s.builds()) != 1 {
		t.Errorf("left %v and %v", keys, s.builds())
	}
}

type buildCounter struct{ atomic.Int32 }

func (c *buildCounter) Write(line []byte) (int, error) {
	if strings.HasPrefix(string(line), "Writing") {
		c.Add(1)
	}
	return len(line), nil
}

func TestCallersOfOneSourceShareOneBuild(t *testing.T) {
	var builds buildCounter
	opts := Options{CacheDir: t.TempDir(), Progress: &builds}
	var callers sync.WaitGroup
	for range 6 {
		callers.Go(func() { check(must(Resolve(t.Context(), Busybox, opts)).Close()) })
	}
	if callers.Wait(); builds.Load() != 1 {
		t.Errorf("%d builds", builds.Load())
	}
}

// Each open of a folder has a flock of its own, so goroutines contend exactly as processes do.
func TestCollectNeverTakesADiskFromUnderItsUser(t *testing.T) {
	s := newSession(t)
	var users sync.WaitGroup
	var running atomic.Int32
	for range 3 {
		ref := s.sayingRoot("same") // three keys, one build
		running.Add(1)
		users.Go(func() {
			defer running.Add(-1)
			for range 15 {
				img, err := Resolve(t.Context(), ref, Options{CacheDir: s.CacheDir})
				if err != nil {
					t.Error(err)
					return
				}
				if digest, err := cachefile.Digest(img.Disk); digest != img.DiskDigest {
					t.Errorf("an open image lost its disk: %v", err)
				}
				check(img.Close())
			}
		})
	}
	removed := 0
	for last := false; !last; {
		last = running.Load() == 0
		removed += must(Collect(s.CacheDir, 0))
	}
	if users.Wait(); removed == 0 || len(s.builds()) > 0 {
		t.Errorf("removed %d, leaving %v", removed, s.builds())
	}
}

package image

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// overwrite replaces text in place, and leaves the file's size, mode and time of modification as they were.
func overwrite(path, old, text string) {
	info, at := must(os.Stat(path)), bytes.Index(must(os.ReadFile(path)), []byte(old))
	check(os.Chmod(path, 0o600))
	f := must(os.OpenFile(path, os.O_WRONLY, 0))
	must(f.WriteAt([]byte(text), int64(at)))
	check(errors.Join(f.Close(), os.Chmod(path, info.Mode()), os.Chtimes(path, info.ModTime(), info.ModTime())))
}

func recordOf(img *Image) string { return filepath.Join(filepath.Dir(img.Disk), recordFile) }

// asFirstReleased leaves a build with only what the first release wrote.
func asFirstReleased(img *Image) {
	old := must(json.Marshal(map[string]any{
		"Digest": img.Digest, "DiskDigest": img.DiskDigest, "Env": img.Env, "User": img.User, "WorkDir": img.WorkDir,
		"DiskSize": must(os.Stat(img.Disk)).Size(),
	}))
	for _, path := range must(filepath.Glob(filepath.Join(filepath.Dir(img.Disk), "*"))) {
		if path != img.Disk {
			check(os.Remove(path))
		}
	}
	check(os.WriteFile(recordOf(img), old, 0o444))
}

func TestADiskWithOneChangedByteIsMadeAgain(t *testing.T) {
	r, s := serveRegistry(t), newSession(t)
	for _, ref := range []string{s.sayingRoot("whole"), r.push("app:1", saying("whole"))} {
		for _, prepare := range []func(*Image){func(*Image) {}, asFirstReleased} {
			img := s.resolve(ref)
			prepare(img)
			overwrite(img.Disk, "whole", "whale")
			expectSays(t, s.resolve(ref), "whole")
		}
	}
}

func TestChangedDefaultsAreNotServed(t *testing.T) {
	s := newSession(t)
	layout := layoutOf(t, mutate.IndexAddendum{Add: imageOf(v1.Config{User: "1000"}, []item{file("a", "")})})
	for _, change := range [][2]string{{`"1000"`, `"0000"`}, {`"User"`, `"Usez"`}} {
		overwrite(recordOf(s.resolve(layout)), change[0], change[1])
		if got := s.resolve(layout).User; got != "1000" {
			t.Errorf("after %q the user is %q", change, got)
		}
	}
}

func TestASoundBuildOfTheFirstReleaseIsKeptWithoutItsRegistry(t *testing.T) {
	r, s := serveRegistry(t), newSession(t)
	ref := r.push("app:1", saying("whole"))
	asFirstReleased(s.resolve(ref))
	r.Close()
	expectSays(t, s.resolve(ref), "whole")
}

func TestBuildersThatFindOneDamagedDiskAllEndWithTheSameNewOne(t *testing.T) {
	s := newSession(t)
	refs := []string{s.sayingRoot("whole"), s.sayingRoot("whole"), s.sayingRoot("whole"), s.sayingRoot("whole")} // four keys, one build
	for _, ref := range refs {
		s.resolve(ref)
	}
	for range 10 {
		overwrite(s.resolve(refs[0]).Disk, "whole", "whale")
		images := make([]*Image, len(refs))
		var builders sync.WaitGroup
		for i, ref := range refs {
			builders.Go(func() { images[i] = must(Resolve(t.Context(), ref, Options{CacheDir: s.CacheDir})) })
		}
		builders.Wait()
		for _, img := range images {
			if !os.SameFile(must(img.hold.Stat()), must(os.Stat(filepath.Dir(img.Disk)))) {
				t.Error("one builder discarded what another had made")
			}
			check(img.Close())
		}
		if !bytes.Contains(must(os.ReadFile(images[0].Disk)), []byte("whole")) {
			t.Fatal("the damaged disk was kept")
		}
	}
}

func TestManyLayersAreReportedInFewLinesAndWithTotals(t *testing.T) {
	s := newSession(t)
	var layers [][]item
	for i := range 20 {
		layers = append(layers, []item{file(fmt.Sprint(i), "12345")})
	}
	s.resolve(layoutOf(t, mutate.IndexAddendum{Add: imageOf(v1.Config{}, layers...)}))
	if said := s.said.String(); strings.Count(said, "\n") > 5 || !strings.Contains(said, "Writing the root disk (100 B)") {
		t.Errorf("said %d lines: %.300q", strings.Count(said, "\n"), said)
	}
}

package image

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"testing/iotest"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

func TestLinksInAnArchiveNeverReachTheHost(t *testing.T) {
	outside := t.TempDir()
	victim := filepath.Join(outside, "victim")
	check(os.WriteFile(victim, []byte("the host's"), 0o600))
	s := newSession(t)
	img := s.layered(
		[]item{symlink("absolute", outside), symlink("relative", strings.Repeat("../", 20)+outside), symlink("direct", victim)},
		[]item{file("absolute/victim", "1"), file("relative/planted", "2"), file("direct", "3"), file("absolute/.wh.victim", "")},
	)
	if left := must(os.ReadDir(outside)); len(left) != 1 || string(must(os.ReadFile(victim))) != "the host's" {
		t.Errorf("the host's folder changed: %v", left)
	}
	if got := debugfs(img, "cat", outside+"/planted"); got != "2" {
		t.Errorf("the write did not land inside the image: %q", got)
	}
	s.refuses(saved(t, tarOf(symlink("out", outside), hardlink("stolen", "out/victim"))), "does not exist")
	s.refuses(saved(t, tarOf(hardlink("stolen", victim))), "does not exist")
}

func TestAnImageFolderCannotBorrowTheHostsFiles(t *testing.T) {
	img := saying("secret")
	folder := layoutOf(t, mutate.IndexAddendum{Add: img})
	blob := filepath.Join(folder, "blobs", "sha256", must(must(img.Layers())[0].Digest()).Hex)
	moved := filepath.Join(t.TempDir(), "elsewhere")
	check(os.Rename(blob, moved))
	check(os.Symlink(moved, blob))
	newSession(t).refuses(folder, "does not exist")
}

func TestBadArchivesAreRefusedWithTheCause(t *testing.T) {
	whole := tarOf(file("a", strings.Repeat("x", 2000)), file("b", "2"))
	var huge bytes.Buffer // a header alone: the refusal must not wait for the contents
	check(tar.NewWriter(&huge).WriteHeader(&tar.Header{Name: "huge", Size: maxBytes + 1}))
	for name, c := range map[string]struct {
		archive []byte
		want    string
	}{
		"dot-dot":              {tarOf(file("a/../../x", "")), `"a/../../x": the path leads out`},
		"hard link out":        {tarOf(hardlink("a", "../x")), "leads out"},
		"hard link to folder":  {tarOf(dir("d"), hardlink("d/a", "d")), "is a directory"},
		"symlink loop":         {tarOf(symlink("a", "b"), symlink("b", "a"), file("a/x", "")), "too many levels"},
		"symlink to nothing":   {tarOf(symlink("a", "")), "symlink to nothing"},
		"under a file":         {tarOf(file("a", ""), file("a/b", "")), "not a directory"},
		"root as a symlink":    {tarOf(symlink(".", "/x")), "root must be a folder"},
		"etc as a file":        {tarOf(file("etc", "")), `"/etc" must be a folder`},
		"unknown type":         {tarOf(special('Z', "a", "", 0)), "unknown entry type"},
		"control characters":   {tarOf(file("../\n\x1b[2J", "")), `"../\n\x1b[2J"`},
		"bad ACL":              {tarOf(file("a", "").with(map[string]string{"system.posix_acl_access": "x"})), "malformed access"},
		"long name":            {tarOf(file(strings.Repeat("n", 256), "")), "limit of 255 bytes in a name"},
		"long path":            {tarOf(file(strings.Repeat(strings.Repeat("n", 99)+"/", 41)+"x", "")), "limit of 4,095 bytes in a path"},
		"long link":            {tarOf(symlink("a", strings.Repeat("n", 4096))), "limit of 4,095 bytes in a path"},
		"deep path":            {tarOf(file(strings.Repeat("d/", 257)+"x", "")), "limit of 256 nested folders"},
		"large attributes":     {tarOf(file("a", "").with(map[string]string{"user.a": strings.Repeat("x", 4041)})), "extended attributes"},
		"large file":           {huge.Bytes(), "limit of 32 GiB"},
		"cut inside a file":    {whole[:1000], "cut short"},
		"cut between files":    {whole[:2560], "cut short"},
		"cut inside a header":  {whole[:2600], "cut short"},
		"empty file":           {nil, "it is empty"},
		"empty archive":        {tarOf(), "it is empty"},
		"a download's 404":     {[]byte("<html>Not Found</html>"), "not a tar archive"},
		"an old docker save":   {tarOf(file("repositories", "{}"), file("0abc/layer.tar", "")), "save it again"},
		"a layout of no image": {tarOf(file(layoutMarker, "{}"), file(layoutIndex, "{}")), "holds no image"},
		"a large index":        {tarOf(file(layoutMarker, "{}"), file(layoutIndex, strings.Repeat(" ", maxDocument+1))), "limit of 8.0 MiB"},
	} {
		t.Run(name, func(t *testing.T) { newSession(t).refuses(saved(t, c.archive), c.want) })
	}
}

func TestInputAtTheLimitsIsAccepted(t *testing.T) {
	name := strings.Repeat("n", maxName)
	img := newSession(t).resolve(saved(t, tarOf(
		file(name, "1").with(map[string]string{"user.a": strings.Repeat("x", 4040)}),
		file(strings.Repeat("d/", maxDepth)+"x", "2"), symlink("link", strings.Repeat("n", maxPath)), file("caf\xe9 \u65e5\u672c", "3"),
	)))
	expectSound(t, img)
	for name, want := range map[string]string{name: "1", strings.Repeat("d/", maxDepth) + "x": "2", "caf\xe9 \u65e5\u672c": "3"} {
		if got := debugfs(img, "cat", "/"+name); got != want {
			t.Errorf("%.20q holds %q", name, got)
		}
	}
}

func TestTotalsCountEverythingThatAnImageBrings(t *testing.T) {
	for name, c := range map[string]struct {
		used usage
		next item
	}{
		"files":           {usage{bytes: maxBytes - 1}, file("a", "12")},
		"entries":         {usage{entries: maxEntries}, file("a", "")},
		"whiteouts":       {usage{entries: maxEntries}, file(".wh.a", "")},
		"implied folders": {usage{entries: maxEntries - 2}, file("a/b/c", "")},
		"link targets":    {usage{metadata: maxMetadata - 5}, symlink("a", "12345")},
		"padding":         {usage{stream: maxStream - 2*tarBlock}, file("a", "")},
	} {
		tree := newTree(must(os.CreateTemp(t.TempDir(), "")))
		tree.used, tree.layer = c.used, 1
		if err := tree.addTar(t.Context(), bytes.NewReader(tarOf(c.next))); !errors.Is(err, ErrLimit) {
			t.Errorf("%s: got %v", name, err)
		}
		check(tree.spool.Close())
	}
}

func TestTooManyLayersAreRefusedBeforeAnyIsRead(t *testing.T) {
	layers := make([]string, maxLayers+1)
	for i := range layers {
		layers[i] = "layer.tar"
	}
	manifest := must(json.Marshal([]savedImage{{Config: "config.json", Layers: layers}}))
	archive := tarOf(file(savedManifest, string(manifest)), file("config.json", "{}"), file("layer.tar", "garbage"))
	newSession(t).refuses(saved(t, archive), "limit of 256 layers")
}

func TestAnArchiveCannotClaimAnotherImagesDigest(t *testing.T) {
	s, victim := newSession(t), saying("true")
	s.refuses(saved(t, tarOf(file(savedManifest, `[{"Config":"c"}]`), file("c", string(must(victim.RawManifest()))))), "it is empty")
	expectSays(t, s.resolve(layoutOf(t, mutate.IndexAddendum{Add: victim})), "true")
}

func TestBlobsThatDoNotMatchTheirDigestsAreRefused(t *testing.T) {
	img, other := imageOf(v1.Config{User: "a"}, []item{file("says", "true")}), imageOf(v1.Config{User: "b"}, []item{file("says", "fake")})
	fakeLayer := tarOf() // shorter than the true one, so that it is read whole
	for digest, forged := range map[v1.Hash][]byte{
		must(img.Digest()):                   must(other.RawManifest()),
		must(img.ConfigName()):               must(other.RawConfigFile()),
		must(must(img.Layers())[0].Digest()): compressed(t, "gzip", fakeLayer),
	} {
		folder := layoutOf(t, mutate.IndexAddendum{Add: img})
		check(os.WriteFile(filepath.Join(folder, "blobs", "sha256", digest.Hex), forged, 0o600))
		newSession(t).refuses(folder, "damaged: its contents hash to")
	}
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// oneFile streams a tar with a single file of this size.
func oneFile(size int64) io.Reader {
	var header bytes.Buffer
	check(tar.NewWriter(&header).WriteHeader(&tar.Header{Name: "big", Size: size}))
	return io.MultiReader(&header, io.LimitReader(zeros{}, size+2*tarBlock))
}

func TestMemoryDoesNotGrowWithTheSizeOfFiles(t *testing.T) {
	const size = 64 << 20
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	check(must(FromTar(t.Context(), &Image{}, "big", oneFile(size), newSession(t).Options)).Close())
	runtime.ReadMemStats(&after)
	if allocated := after.TotalAlloc - before.TotalAlloc; allocated > size/8 {
		t.Errorf("allocated %d bytes for a file of %d", allocated, size)
	}
}

func TestABuildThatIsCancelledOrLosesItsInputLeavesNothing(t *testing.T) {
	s := newSession(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	cancelling := watch(oneFile(1<<30), func(int) error { cancel(); return nil })
	if _, err := FromTar(ctx, &Image{}, "k", cancelling, s.Options); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled: %v", err)
	}
	lost := errors.New("the guest went away")
	failing := io.MultiReader(bytes.NewReader(tarOf(file("a", "1"))), iotest.ErrReader(lost))
	if _, err := FromTar(t.Context(), &Image{}, "k", failing, s.Options); !errors.Is(err, lost) {
		t.Errorf("failing input: %v", err)
	}
	if _, err := Lookup(t.Context(), &Image{}, "k", s.Options); !errors.Is(err, ErrNotCached) || len(s.builds()) > 0 {
		t.Errorf("lookup: %v; builds: %v", err, s.builds())
	}
}

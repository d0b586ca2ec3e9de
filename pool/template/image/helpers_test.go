package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// item is an entry of a test's archive.
type item struct {
	tar.Header
	body string
}

func file(name, body string) item {
	return item{tar.Header{Typeflag: tar.TypeReg, Name: name, Mode: 0o644, Size: int64(len(body))}, body}
}

func special(kind byte, name, target string, mode int64) item {
	return item{Header: tar.Header{Typeflag: kind, Name: name, Linkname: target, Mode: mode}}
}

func dir(name string) item              { return special(tar.TypeDir, name, "", 0o755) }
func symlink(name, target string) item  { return special(tar.TypeSymlink, name, target, 0o777) }
func hardlink(name, target string) item { return special(tar.TypeLink, name, target, 0o644) }

func (i item) owned(mode int64, uid, gid int) item {
	i.Mode, i.Uid, i.Gid = mode, uid, gid
	return i
}

func (i item) with(xattrs map[string]string) item {
	i.PAXRecords = map[string]string{}
	for name, value := range xattrs {
		i.PAXRecords[paxXattr+name] = value
	}
	return i
}

func tarOf(items ...item) []byte {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, i := range items {
		check(w.WriteHeader(&i.Header))
		must(io.WriteString(w, i.body))
	}
	check(w.Close())
	return buf.Bytes()
}

func saved(tb testing.TB, data []byte) string {
	name := filepath.Join(tb.TempDir(), "image.tar")
	check(os.WriteFile(name, data, 0o600))
	return name
}

func imageOf(config v1.Config, layers ...[]item) v1.Image {
	img := must(mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: "amd64", Config: config, RootFS: v1.RootFS{Type: "layers"},
	}))
	for _, items := range layers {
		data := tarOf(items...)
		img = must(mutate.AppendLayers(img, must(tarball.LayerFromOpener(func() (io.ReadCloser, error) {
			return io.NopCloser(bytes.NewReader(data)), nil
		}))))
	}
	return img
}

// saying is an image whose one file, /says, holds word.
func saying(word string) v1.Image { return imageOf(v1.Config{}, []item{file("says", word)}) }

func layoutOf(tb testing.TB, entries ...mutate.IndexAddendum) string {
	return string(must(layout.Write(tb.TempDir(), mutate.AppendManifests(empty.Index, entries...))))
}

// session is a cache and what was said while using it.
type session struct {
	testing.TB
	Options
	said *strings.Builder
}

func newSession(tb testing.TB) *session {
	said := &strings.Builder{}
	return &session{tb, Options{CacheDir: tb.TempDir(), Progress: said}, said}
}

func (s *session) resolve(ref string) *Image {
	s.Helper()
	s.said.Reset()
	img, err := Resolve(s.Context(), ref, s.Options)
	if err != nil {
		s.Fatal(err)
	}
	s.Cleanup(func() { check(img.Close()) })
	return img
}

func (s *session) built() bool { return strings.Contains(s.said.String(), "Writing the root disk") }

// refuses expects one line that holds want, and a cache with nothing added.
func (s *session) refuses(ref, want string) {
	s.Helper()
	before := len(s.builds())
	_, err := Resolve(s.Context(), ref, s.Options)
	if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "\n") {
		s.Errorf("got %v, want one line with %q", err, want)
	}
	if left := s.builds(); len(left) != before {
		s.Errorf("the refusal left %v", left)
	}
}

func (s *session) builds() []string {
	return must(filepath.Glob(filepath.Join(s.CacheDir, "images", "builds", "*")))
}

// e2fsprogs finds a tool that is not on an ordinary user's PATH.
func e2fsprogs(tool string, args ...string) *exec.Cmd {
	found, _ := exec.LookPath(tool)
	return exec.Command(cmp.Or(found, "/sbin/"+tool), args...)
}

func debugfs(img *Image, request, name string) string {
	return string(must(e2fsprogs("debugfs", "-R", request+` "`+name+`"`, img.Disk).Output()))
}

// inode is what debugfs lists of a name.
type inode struct {
	number         string
	mode, uid, gid int64
}

func list(img *Image, folder string) map[string]inode {
	found := map[string]inode{}
	for line := range strings.Lines(debugfs(img, "ls -p", folder)) {
		if f := strings.Split(line, "/"); len(f) > 5 && f[1] != "0" {
			number := func(i, base int) int64 { return must(strconv.ParseInt(f[i], base, 64)) }
			found[f[5]] = inode{f[1], number(2, 8), number(3, 10) - wire.CellIDBase, number(4, 10) - wire.CellIDBase}
		}
	}
	return found
}

var fastLink = regexp.MustCompile(`Fast link dest: "(.*)"`)

// describeDisk gives a line for each name under folder: its mode, its owner as the cell sees it,
// and its contents or target. The folders that every disk has are left out.
func describeDisk(img *Image, folder string, lines map[string]string) {
	for name, n := range list(img, folder) {
		full := path.Join(folder, name)
		if name == "." || name == ".." {
			continue
		}
		line := fmt.Sprintf("%o %d:%d", n.mode&0o7777, n.uid, n.gid)
		switch n.mode >> 12 {
		case 0o04:
			line = "dir " + line
			describeDisk(img, full, lines)
		case 0o10:
			line += " " + debugfs(img, "cat", full)
		case 0o12:
			if match := fastLink.FindStringSubmatch(debugfs(img, "stat", full)); match != nil {
				line = "-> " + match[1]
			} else {
				line = "-> " + debugfs(img, "cat", full)
			}
		default:
			line = fmt.Sprintf("type %o %s", n.mode>>12, line)
		}
		lines[full] = line
	}
}

const plainDir = "dir 755 0:0"

// expectDisk checks that the disk is a sound ext4 that holds the standard folders, want, and no more.
func expectDisk(tb testing.TB, img *Image, want map[string]string) {
	tb.Helper()
	expectSound(tb, img)
	all := map[string]string{
		"/dev": plainDir, "/proc": plainDir, "/sys": plainDir, "/etc": plainDir, "/lost+found": plainDir, "/tmp": "dir 1777 0:0",
	}
	maps.Copy(all, want)
	got := map[string]string{}
	describeDisk(img, "/", got)
	for name, line := range all {
		if got[name] != line {
			tb.Errorf("%s is %q, want %q", name, got[name], line)
		}
	}
	for name, line := range got {
		if _, ok := all[name]; !ok {
			tb.Errorf("unexpected %s: %q", name, line)
		}
	}
}

// expectSound allows e2fsck one remark: tar2ext4 leaves unset some bitmap padding that nothing reads.
func expectSound(tb testing.TB, img *Image) {
	tb.Helper()
	report, _ := e2fsprogs("e2fsck", "-fn", img.Disk).CombinedOutput()
	questions := bytes.Count(report, []byte("? no")) - bytes.Count(report, []byte("Padding at end of inode bitmap"))
	if questions != 0 || !bytes.Contains(report, []byte("Pass 5")) {
		tb.Errorf("e2fsck:\n%s", report)
	}
}

func expectSays(tb testing.TB, img *Image, word string) {
	tb.Helper()
	if got := debugfs(img, "cat", "/says"); got != word {
		tb.Errorf("the image says %q, want %q", got, word)
	}
}

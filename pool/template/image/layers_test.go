package image

import (
	"archive/tar"
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"pgregory.net/rapid"
)

func (s *session) layered(layers ...[]item) *Image {
	s.Helper()
	return s.resolve(layoutOf(s, mutate.IndexAddendum{Add: imageOf(v1.Config{}, layers...)}))
}

var longTarget = strings.Repeat("far/", 40) + "away"

var layerCases = map[string]struct {
	layers [][]item
	want   map[string]string
}{
	"a later file replaces an earlier one": {
		[][]item{{file("a", "old")}, {file("./a", "newer"), file("/a", "newest").owned(0o4750, 7, 8)}},
		map[string]string{"/a": "4750 7:8 newest"},
	},
	"a whiteout removes a file or a whole folder": {
		[][]item{{file("a", "1"), file("d/e/f", "2"), file("kept", "3")}, {file(".wh.a", ""), file(".wh.d", ""), file(".wh.never", "")}},
		map[string]string{"/kept": "644 0:0 3"},
	},
	"a folder made again after its whiteout starts empty": {
		[][]item{{file("d/old", "1")}, {file(".wh.d", "")}, {dir("d"), file("d/new", "2")}},
		map[string]string{"/d": plainDir, "/d/new": "644 0:0 2"},
	},
	"a whiteout spares its own layer": {
		[][]item{{file("a", "old")}, {file("a", "new"), file(".wh.a", "")}},
		map[string]string{"/a": "644 0:0 new"},
	},
	"an opaque whiteout hides lower layers wherever it stands in its own": {
		[][]item{
			{file("d/old", "1"), file("d/sub/old", "2"), file("beside", "3")},
			{dir("d"), dir("d/sub"), file("d/sub/before", "4"), file("d/.wh..wh..opq", ""), file("d/after", "5")},
		},
		map[string]string{"/d": plainDir, "/d/sub": plainDir, "/d/sub/before": "644 0:0 4", "/d/after": "644 0:0 5", "/beside": "644 0:0 3"},
	},
	"a folder named again keeps its contents and takes the new owner": {
		[][]item{{dir("d").owned(0o700, 1, 1), file("d/a", "1")}, {dir("d/").owned(0o2775, 2, 3)}},
		map[string]string{"/d": "dir 2775 2:3", "/d/a": "644 0:0 1"},
	},
	"implied folders are root's, and leave existing ones as they are": {
		[][]item{{dir("home").owned(0o700, 5, 5)}, {file("home/x/y", "1").owned(0o600, 5, 5)}},
		map[string]string{"/home": "dir 700 5:5", "/home/x": plainDir, "/home/x/y": "600 5:5 1"},
	},
	"files, folders and symlinks replace one another": {
		[][]item{{file("d/a", "1"), file("f", "2"), file("t/in", "3"), symlink("s", "t")}, {file("d", "4"), dir("f"), dir("s")}},
		map[string]string{"/d": "644 0:0 4", "/f": plainDir, "/s": plainDir, "/t": plainDir, "/t/in": "644 0:0 3"},
	},
	"writes and whiteouts pass through symlinked folders": {
		[][]item{
			{file("usr/lib/old", "1"), symlink("lib", "usr/lib"), symlink("usr/lib64", "/lib/")},
			{file("lib/a", "2"), file("usr/lib64/b", "3"), file("lib/.wh.old", "")},
		},
		map[string]string{
			"/usr": plainDir, "/usr/lib": plainDir, "/lib": "-> usr/lib", "/usr/lib64": "-> /lib/",
			"/usr/lib/a": "644 0:0 2", "/usr/lib/b": "644 0:0 3",
		},
	},
	"a file over a symlink replaces the link, and a whiteout removes only the link": {
		[][]item{{file("t", "1"), symlink("a", "t"), symlink("b", "t")}, {file("a", "2"), file(".wh.b", "")}},
		map[string]string{"/t": "644 0:0 1", "/a": "644 0:0 2"},
	},
	"symlinks keep their text": {
		[][]item{{symlink("up", "../../etc/passwd"), symlink("long", longTarget)}},
		map[string]string{"/up": "-> ../../etc/passwd", "/long": "-> " + longTarget},
	},
	"a hard link outlives the whiteout or the replacement of its target": {
		[][]item{{file("a", "1"), hardlink("a2", "a"), file("b", "2")}, {hardlink("b2", "/b")}, {file(".wh.a", ""), file("b", "3")}},
		map[string]string{"/a2": "644 0:0 1", "/b2": "644 0:0 2", "/b": "644 0:0 3"},
	},
	"IDs that the cell lacks become nobody's": {
		[][]item{{file("a", "1").owned(0o644, 65535, 65536), file("b", "2").owned(0o644, 1<<31-1, 0)}},
		map[string]string{"/a": "644 65535:65534 1", "/b": "644 65534:0 2"},
	},
	"pipes stay and devices go": {
		[][]item{{special(tar.TypeFifo, "p", "", 0o600), special(tar.TypeBlock, "vda", "", 0o666), special(tar.TypeChar, "c", "", 0), hardlink("c2", "c")}},
		map[string]string{"/p": "type 1 600 0:0"},
	},
	"mount points are empty folders whatever the image says": {
		[][]item{{symlink("proc", "/etc"), file("sys", "1"), file("dev/null", "2")}},
		nil,
	},
}

func TestLayersGiveTheTreeThatDockerWouldShow(t *testing.T) {
	for name, c := range layerCases {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			expectDisk(t, newSession(t).layered(c.layers...), c.want)
		})
	}
}

func TestHardLinksShareAnInodeAcrossLayers(t *testing.T) {
	img := newSession(t).layered([]item{file("z", "1"), symlink("here", ".")}, []item{hardlink("a", "here/z"), file("copy", "1")})
	if root := list(img, "/"); root["a"] != root["z"] || root["copy"].number == root["z"].number {
		t.Errorf("a %v, z %v, copy %v", root["a"], root["z"], root["copy"])
	}
	expectSound(t, img)
}

func TestTheRootBelongsToTheCellsRoot(t *testing.T) {
	img := newSession(t).resolve(saved(t, tarOf(dir("./").owned(0o700, 1000, 1000), file("a", ""))))
	if got, want := list(img, "/")["."], (inode{"2", 0o40755, 0, 0}); got != want {
		t.Errorf("the root is %+v, want %+v", got, want)
	}
}

// aclFor is an ACL, as getxattr gives it, that lets one more user read.
func aclFor(uid uint32) string {
	acl := binary.LittleEndian.AppendUint32(nil, 2)
	for _, e := range [][3]uint32{{1, 6, ^uint32(0)}, {2, 4, uid}, {4, 0, ^uint32(0)}, {0x10, 4, ^uint32(0)}, {0x20, 0, ^uint32(0)}} {
		acl = binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint32(acl, e[0]|e[1]<<16), e[2])
	}
	return string(acl)
}

func TestExtendedAttributesArriveInTheFormThatTheCellCanUse(t *testing.T) {
	netRaw := "\x00\x20\x00\x00" + strings.Repeat("\x00", 12)
	img := newSession(t).layered([]item{file("a", "1").with(map[string]string{
		"user.note": "bin\x00ary", "user.empty": "", "system.posix_acl_access": aclFor(1000),
		"security.capability": "\x01\x00\x00\x03" + netRaw + "\xa0\x86\x01\x00",
		"security.selinux":    "host_t", "trusted.overlay.redirect": "/x", "user.overlay.opaque": "y", "com.apple.quarantine": "1",
	})})
	want := map[string]string{
		"user.note": "bin\x00ary", "user.empty": "", "security.capability": "\x01\x00\x00\x02" + netRaw,
		"system.posix_acl_access": aclFor(0x70000000 + 1000),
	}
	if got := xattrNames(img, "/a"); !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(maps.Keys(want))) {
		t.Fatalf("attributes %q", got)
	}
	out := filepath.Join(t.TempDir(), "value")
	for name, value := range want {
		check(e2fsprogs("debugfs", "-R", fmt.Sprintf("ea_get -f %s /a %s", out, name), img.Disk).Run())
		got := string(must(os.ReadFile(out)))
		if name == "system.posix_acl_access" { // debugfs decodes ext4's form, and gives the other entries an ID of 0
			got, value = got[16:20], value[16:20]
		}
		if got != value {
			t.Errorf("%s is %q, want %q", name, got, value)
		}
	}
	expectSound(t, img)
}

func xattrNames(img *Image, name string) (names []string) {
	for _, match := range regexp.MustCompile(`(?m)^  (\S+) \(\d+\)`).FindAllStringSubmatch(debugfs(img, "ea_list", name), -1) {
		names = append(names, match[1])
	}
	return names
}

// manyXattrs gives more attributes than tar2ext4 sorts rightly, each too long to fit in the inode,
// and their names in the kernel's order.
func manyXattrs() (names []string, xattrs map[string]string) {
	xattrs = map[string]string{}
	for i := range 24 {
		name := fmt.Sprint("user.", i*7)
		names, xattrs[name] = append(names, name), strings.Repeat("x", 100)
	}
	return names, xattrs
}

func TestABlockOfAttributesIsInTheOrderThatTheKernelSearches(t *testing.T) {
	want, xattrs := manyXattrs()
	img := newSession(t).layered([]item{file("a", "").with(xattrs)})
	if got := xattrNames(img, "/a"); !slices.Equal(got, want) {
		t.Errorf("order %q, want %q", got, want)
	}
	expectSound(t, img)
}

// The model is the OCI specification's wording: a layer's whiteouts act first, on lower layers only.
func TestAnyLayersMatchAModelOfTheSpecification(t *testing.T) {
	spool := must(os.Create(filepath.Join(t.TempDir(), "spool")))
	defer spool.Close()
	folders := rapid.SampledFrom([]string{".", "a", "b", "a/a", "a/b", "a/a/a"})
	rapid.Check(t, func(t *rapid.T) {
		tree, model := newTree(spool), map[string]int{}
		hide := func(prefix string) {
			maps.DeleteFunc(model, func(name string, _ int) bool { return strings.HasPrefix(name+"/", prefix) })
		}
		for layer := range rapid.IntRange(1, 4).Draw(t, "layers") {
			var items []item
			written := map[string]int{}
			for range rapid.IntRange(0, 6).Draw(t, "entries") {
				folder := folders.Draw(t, "folder")
				base := rapid.SampledFrom([]string{"x", "y", ".wh.x", ".wh.a", ".wh.b", opaqueWhiteout}).Draw(t, "name")
				items = append(items, file(path.Join(folder, base), strings.Repeat("!", layer)))
				switch hidden, whiteout := strings.CutPrefix(base, whiteoutPrefix); {
				case base == opaqueWhiteout:
					hide(strings.TrimSuffix(path.Join("/", folder), "/") + "/")
				case whiteout:
					hide(path.Join("/", folder, hidden) + "/")
				default:
					written[path.Join("/", folder, base)] = layer
				}
			}
			maps.Copy(model, written)
			tree.layer = layer + 1
			check(tree.addTar(t.Context(), strings.NewReader(string(tarOf(items...)))))
		}
		got := map[string]int{}
		var visit func(string, *node)
		visit = func(name string, n *node) {
			if n.folder == nil {
				got[name] = int(n.size)
				return
			}
			for child, e := range n.children {
				visit(name+"/"+child, e.node)
			}
		}
		if visit("", tree.root); !maps.Equal(got, model) {
			t.Fatalf("files by layer: got %v, want %v", got, model)
		}
	})
}

package image

import (
	"bytes"
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"golang.org/x/sys/unix"
)

// compressed runs the tool that people would use.
func compressed(t *testing.T, tool string, data []byte) []byte {
	cmd := exec.Command(tool, "-c")
	if tool == "bzip2" {
		cmd = exec.Command(hostBusybox, tool, "-c")
	}
	cmd.Stdin = bytes.NewReader(data)
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v", tool, err)
	}
	return out
}

// packed is `tar -c` of what is in folder.
func packed(t *testing.T, folder string, args ...string) string {
	return saved(t, must(exec.Command("tar", append([]string{"-c", "-C", folder}, args...)...).Output()))
}

func TestBusyboxHasAShellUsersAndAWorkspace(t *testing.T) {
	img := newSession(t).resolve(Busybox)
	expectSound(t, img)
	if debugfs(img, "cat", "/bin/busybox") != string(must(os.ReadFile(hostBusybox))) {
		t.Error("/bin/busybox is not the host's")
	}
	for _, applet := range []string{"/bin/sh", "/usr/bin/env"} {
		if !strings.Contains(debugfs(img, "stat", applet), `dest: "busybox"`) {
			t.Errorf("%s does not lead to busybox", applet)
		}
	}
	if home := list(img, "/home")["user"]; home.uid != 1000 || !strings.Contains(debugfs(img, "cat", "/etc/passwd"), "user:x:1000:") {
		t.Errorf("no user 1000 with a home: %+v", home)
	}
	if root := list(img, "/"); img.WorkDir != "/workspace" || root["workspace"].mode != 0o41777 || root["tmp"].mode != 0o41777 {
		t.Errorf("WorkDir %q in %+v", img.WorkDir, root)
	}
	if mode := must(os.Stat(img.Disk)).Mode(); mode != 0o444 {
		t.Errorf("the disk's mode is %v", mode)
	}
	if again := newSession(t).resolve(Busybox); again.Digest != img.Digest || !bytes.Equal(must(os.ReadFile(again.Disk)), must(os.ReadFile(img.Disk))) {
		t.Error("a second build gave other bytes")
	}
}

func TestARootGivesTheSameImageHoweverItWasPacked(t *testing.T) {
	s := newSession(t)
	plain := tarOf(file("etc/motd", "hello"), file("bin/sh", "#"))
	want := s.resolve(saved(t, plain))
	forms := map[string][]byte{"in a top folder": tarOf(file("root/etc/motd", "hello"), file("root/bin/sh", "#"))}
	for _, tool := range []string{"gzip", "zstd", "xz", "bzip2"} {
		forms[tool] = compressed(t, tool, plain)
	}
	for form, data := range forms {
		if got := s.resolve(" " + saved(t, data) + "\r"); got.Digest != want.Digest {
			t.Errorf("%s: %s, want %s", form, got.Digest, want.Digest)
		}
	}
	if want.WorkDir != "/" || !slices.Equal(want.Env, []string{defaultPath}) {
		t.Errorf("defaults %q %q", want.WorkDir, want.Env)
	}
}

func TestSparseFilesKeepTheirContents(t *testing.T) {
	folder := t.TempDir()
	f := must(os.Create(filepath.Join(folder, "holes")))
	must(f.WriteAt([]byte("end"), 1<<20))
	check(f.Close())
	for _, format := range []string{"gnu", "pax"} {
		img := newSession(t).resolve(packed(t, folder, "--sparse", "--format="+format, "."))
		if debugfs(img, "cat", "/holes") != strings.Repeat("\x00", 1<<20)+"end" {
			t.Errorf("%s: the contents differ", format)
		}
	}
}

func TestAFoldersFilesBecomeRootsAndItsLinksStayLinks(t *testing.T) {
	folder := must(os.MkdirTemp("", "root"))
	defer os.RemoveAll(folder)
	t.Chdir(folder)
	check(errors.Join(
		os.MkdirAll("proc/1", 0o755), os.WriteFile("tool", []byte("1"), 0o600), os.Chmod("tool", 0o755), os.Link("tool", "twin"),
		os.Symlink("/etc/passwd", "link"), os.WriteFile(".wh.literal", nil, 0o600), unix.Mkfifo("pipe", 0o600),
		unix.Setxattr("tool", "user.note", []byte("x"), 0),
	))
	defer must(net.Listen("unix", "socket")).Close()
	alias := filepath.Join(t.TempDir(), "alias")
	check(os.Symlink(folder, alias))

	img := newSession(t).resolve(alias + "/")
	expectDisk(t, img, map[string]string{
		"/tool": "755 0:0 1", "/twin": "755 0:0 1", "/link": "-> /etc/passwd", "/.wh.literal": "600 0:0 ", "/pipe": "type 1 600 0:0",
	})
	if root := list(img, "/"); root["tool"] != root["twin"] || !slices.Equal(xattrNames(img, "/twin"), []string{"user.note"}) {
		t.Errorf("the hard link or the attribute was lost: %+v", root)
	}
}

func TestTheConfigurationGivesEnvUserAndWorkDir(t *testing.T) {
	s := newSession(t)
	resolve := func(config v1.Config) *Image {
		return s.resolve(layoutOf(t, mutate.IndexAddendum{Add: imageOf(config, []item{dir("srv").owned(0o750, 9, 9)})}))
	}
	img := resolve(v1.Config{Env: []string{"A=b=c", "PATH=/opt"}, User: "app:staff", WorkingDir: "srv/app/"})
	if !slices.Equal(img.Env, []string{"A=b=c", "PATH=/opt"}) || img.User != "app:staff" || img.WorkDir != "/srv/app" {
		t.Errorf("got %+v", img)
	}
	expectDisk(t, img, map[string]string{"/srv": "dir 750 9:9", "/srv/app": plainDir})
	if img := resolve(v1.Config{Env: []string{"A=1"}}); !slices.Equal(img.Env, []string{defaultPath, "A=1"}) || img.WorkDir != "/" {
		t.Errorf("got %+v", img)
	}
}

func TestALayoutResolvesToItsManifestAsAFolderOrAnArchive(t *testing.T) {
	img := saying("hello")
	folder := layoutOf(t, mutate.IndexAddendum{Add: img})
	for _, ref := range []string{folder, packed(t, folder, "."), packed(t, filepath.Dir(folder), "-z", filepath.Base(folder))} {
		got := newSession(t).resolve(ref)
		if expectSays(t, got, "hello"); got.Digest != must(img.Digest()).String() {
			t.Errorf("digest %s", got.Digest)
		}
	}
}

func dockerSave(images map[string]v1.Image) []byte {
	tagged := map[name.Reference]v1.Image{}
	for tag, img := range images {
		tagged[must(name.NewTag(tag))] = img
	}
	var buf bytes.Buffer
	check(tarball.MultiRefWrite(tagged, &buf))
	return buf.Bytes()
}

func TestADockerSaveArchiveResolvesToItsImageID(t *testing.T) {
	img := saying("hello")
	archive := dockerSave(map[string]v1.Image{"app:1": img, "app:latest": img})
	for _, data := range [][]byte{archive, compressed(t, "gzip", archive)} {
		got := newSession(t).resolve(saved(t, data))
		if expectSays(t, got, "hello"); got.Digest != must(img.ConfigName()).String() {
			t.Errorf("digest %s", got.Digest)
		}
	}
}

func TestDockerSaveMayNameARepeatedLayerThroughASymlink(t *testing.T) {
	layer := []item{file("says", "twice")}
	archive := tarOf(
		file("1/layer.tar", string(tarOf(layer...))), symlink("2/layer.tar", "../1/layer.tar"),
		file("c.json", string(must(imageOf(v1.Config{}, layer, layer).RawConfigFile()))),
		file(savedManifest, `[{"Config":"c.json","RepoTags":null,"Layers":["1/layer.tar","2/layer.tar"]}]`),
	)
	expectSays(t, newSession(t).resolve(saved(t, archive)), "twice")
}

func TestARootWithAManifestOfItsOwnIsStillARoot(t *testing.T) {
	expectSays(t, newSession(t).resolve(saved(t, tarOf(file(savedManifest, `{"name":"web app"}`), file("says", "root")))), "root")
}

func TestOneOfSeveralImagesMustBeNamed(t *testing.T) {
	named := func(word string) mutate.IndexAddendum {
		return mutate.IndexAddendum{Add: saying(word), Descriptor: v1.Descriptor{
			Annotations: map[string]string{"io.containerd.image.name": "docker.io/library/" + word + ":latest"},
		}}
	}
	s := newSession(t)
	for _, source := range []string{
		saved(t, dockerSave(map[string]v1.Image{"one:latest": saying("one"), "two:latest": saying("two")})),
		layoutOf(t, named("one"), named("two")),
	} {
		s.refuses(source, "name one of its images after a #")
		s.refuses(source+"#three", "two:latest")
		expectSays(t, s.resolve(source+"#two"), "two")
		expectSays(t, s.resolve(source+"#docker.io/library/one:latest"), "one")
	}
	s.refuses(saved(t, tarOf(file("a", "")))+"#one", "no images to pick among")
}

// forPlatforms is an index whose images say their platform.
func forPlatforms(platforms ...string) v1.ImageIndex {
	var entries []mutate.IndexAddendum
	for _, p := range platforms {
		entries = append(entries, mutate.IndexAddendum{Add: saying(p), Descriptor: v1.Descriptor{Platform: must(v1.ParsePlatform(p))}})
	}
	return mutate.AppendManifests(empty.Index, entries...)
}

func TestOnlyLinuxAmd64IsTaken(t *testing.T) {
	s := newSession(t)
	all := forPlatforms("linux/arm64", "unknown/unknown", "windows/amd64", "linux/amd64/v3", "linux/amd64")
	expectSays(t, s.resolve(layoutOf(t, mutate.IndexAddendum{Add: all})), "linux/amd64")
	s.refuses(layoutOf(t, mutate.IndexAddendum{Add: forPlatforms("linux/arm64", "unknown/unknown")}), `it is for "linux/arm64", and`)

	config := must(saying("arm").ConfigFile())
	config.Architecture = "arm64"
	s.refuses(saved(t, dockerSave(map[string]v1.Image{"arm:1": must(mutate.ConfigFile(saying("arm"), config))})), "--platform linux/amd64")

	for range maxIndexDepth {
		all = mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: all})
	}
	s.refuses(layoutOf(t, mutate.IndexAddendum{Add: all}), "nested indexes")
	s.refuses(layoutOf(t, mutate.IndexAddendum{Add: mutate.ConfigMediaType(saying("chart"), "application/vnd.cncf.helm.config.v1+json")}), "not a container image")
}

func TestAPathIsNeverMistakenForARegistryReference(t *testing.T) {
	home := t.TempDir()
	t.Chdir(home)
	t.Setenv("HOME", home)
	for _, folder := range []string{"node/src", "rootfs/etc", "rootfs/bin", "images/a#b"} {
		check(os.MkdirAll(folder, 0o755))
	}
	for ref, want := range map[string]string{
		"rootfs": "path rootfs", "./node": "path ./node", "images/a#b": "path images/a#b", "~/node": "path " + home + "/node",
		"python": "registry", "node:22": "registry", "org/app": "registry", "images/app:1": "registry", "localhost:5000/a.tar:1": "registry",
		"node": "ambiguous: write ./node", "images/rotfs": "the folder images has no such entry",
		"./typo": "there is no file or folder " + home + "/typo", "typo.tar.gz": "there is no file", "typo/": "there is no file", "typo#1": "there is no file",
	} {
		got := "registry"
		if path, _, err := localSource(ref); err != nil {
			got = err.Error()
		} else if path != "" {
			got = "path " + path
		}
		if !strings.HasPrefix(got, want) {
			t.Errorf("%s: %s, want %s", ref, got, want)
		}
	}
	s := newSession(t)
	s.refuses("", Busybox)
	s.refuses("builtin:alpine", Busybox)
	check(unix.Mkfifo("pipe", 0o600))
	s.refuses("./pipe", "neither a file nor a folder")
}

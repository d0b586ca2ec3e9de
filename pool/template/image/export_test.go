package image

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
)

// ShowcaseLayout is an image whose meaning only a real kernel can confirm. The tests that boot it
// stand outside the package, which templates import.
func ShowcaseLayout(t *testing.T) string {
	getxattr := filepath.Join(t.TempDir(), "getxattr")
	build := exec.Command("go", "build", "-trimpath", "-buildvcs=false", "-ldflags=-s", "-o", getxattr, "./testdata/getxattr")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	check(build.Run())
	program := func(name, from string) item { return file(name, string(must(os.ReadFile(from)))).owned(0o755, 0, 0) }
	names, notes := manyXattrs()
	netRaw := "\x01\x00\x00\x02\x00\x20\x00\x00" + strings.Repeat("\x00", 12)

	img := imageOf(v1.Config{User: "app", WorkingDir: "/srv/app", Env: []string{"GREETING=hello there"}},
		[]item{
			program("usr/bin/busybox", hostBusybox), symlink("bin", "usr/bin"), file("gone", ""),
			file("etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:4321::/home/app:/bin/sh\n"),
			file("etc/group", "root:x:0:\napp:x:4321:\n"),
		},
		[]item{
			hardlink("bin/sh", "bin/busybox").owned(0o755, 0, 0), program("bin/getxattr", getxattr), file(".wh.gone", ""),
			program("capable/grep", hostBusybox).with(map[string]string{"security.capability": netRaw}),
			file("shared", "by ACL").owned(0o640, 0, 0).with(map[string]string{"system.posix_acl_access": aclFor(1234)}),
			file("private", "").owned(0o640, 0, 0).with(map[string]string{"system.posix_acl_access": aclFor(1235)}),
			file("noted", "").owned(0o644, 1234, 7).with(notes), file("names", strings.Join(names, " ")),
		})
	return layoutOf(t, mutate.IndexAddendum{Add: img})
}

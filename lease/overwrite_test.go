package lease_test

import (
	"bytes"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

// unprivileged runs work on a thread that has lost root's rights to files, if it had any.
func unprivileged(work func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // For good: the thread ends with the goroutine.
		check(unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))
		work()
	}()
	<-done
}

func TestADownloadLeavesAFileAsCatWould(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	content := noise(4 << 20)
	clear(content[1<<20 : 2<<20])
	check(shared.Files().WriteFile(ctx, "/tmp/fresh/file", content, 0o600))
	check(os.WriteFile(dir+"/linked", noise(5 << 20)[7:], 0o640))
	host(t, dir, `ln linked other; mkdir shut fresh; echo old | tee lone sealed shut/file fresh/file; ln fresh/file outside
		chmod 640 lone; chmod 444 sealed; chmod 555 shut; ln -s absent dangling`)
	t.Cleanup(func() { host(t, dir, "chmod 755 shut") })
	names := []string{"linked", "lone", "shut/file", "fresh/file"}
	for _, name := range names {
		check(unix.Setxattr(dir+"/"+name, "user.colour", []byte("green"), 0))
	}
	// Only root can give a file away, and the source's mode goes to a file that is the caller's own.
	want := host(t, dir, "if chown 1234:5 linked lone 2>/dev/null; then echo 1234:5:640; else stat -c %u:%g:600 lone; fi")

	n, flaky := badNetwork(t, 0)
	n.cut(unlimited, 1<<19, 1<<19)
	before := host(t, dir, "cksum other shut/file; ls -AR")
	is(t, errOf(flaky.Lease(shared.ID()).Files().CopyOut(ctx, "/tmp/fresh/file", dir+"/linked")), lease.ErrUnavailable)
	unprivileged(func() {
		is(t, errOf(flaky.Lease(shared.ID()).Files().CopyOut(ctx, "/tmp/fresh/file", dir+"/shut/file")), lease.ErrUnavailable)
	})
	equal(t, "what a broken download left", host(t, dir, "cksum other shut/file; ls -AR"), before)

	for _, name := range []string{"linked", "lone", "dangling"} {
		must(shared.Files().CopyOut(ctx, "/tmp/fresh/file", dir+"/"+name))
	}
	must(shared.Files().CopyOut(ctx, "/tmp/fresh", dir))
	unprivileged(func() {
		is(t, errOf(shared.Files().CopyOut(ctx, "/tmp/fresh/file", dir+"/shut/file")), nil)
		is(t, errOf(shared.Files().CopyOut(ctx, "/tmp/fresh/file", dir+"/sealed")), nil)
		is(t, errOf(shared.Files().CopyOut(ctx, "/tmp/fresh/file", dir+"/shut/new")), fs.ErrPermission)
	})
	for _, name := range []string{"other", "lone", "absent", "shut/file", "sealed", "fresh/file"} {
		got, _ := os.ReadFile(dir + "/" + name)
		equal(t, name+" is the download", bytes.Equal(got, content), true)
	}
	for _, name := range names {
		is(t, errOf(unix.Getxattr(dir+"/"+name, "user.colour", nil)), nil)
	}
	equal(t, "owners, modes and links", host(t, dir, "echo $(stat -c %u:%g:%a:%h other lone)"), want+":2 "+want+":1")
	// A guest chooses the names in a folder, and must not reach through one.
	equal(t, "the file outside the copy", host(t, dir, "cat outside"), "old")
	equal(t, "a draft is left", strings.Contains(host(t, dir, "ls -AR"), ".warmpool"), false)
}

func TestWritingOverALinkedFileOnAFullDiskLosesNothing(t *testing.T) {
	ctx, files := t.Context(), shared.Files()
	old, larger := noise(1<<20), noise(3 << 20)[1:]
	check(files.WriteFile(ctx, "/tmp/tight", old, 0))
	shell(t, shared, "cd /tmp; ln tight tight-too; fallocate -l 4000000 room; fallocate -l 64M filler || rm room")
	defer shell(t, shared, "cd /tmp; rm tight tight-too filler")
	equal(t, "why more than fits fails", reasonOf(files.WriteFile(ctx, "/tmp/tight", noise(8<<20), 0)), api.ReasonDiskFull)
	equal(t, "it has its old content", bytes.Equal(must(files.ReadFile(ctx, "/tmp/tight-too")), old), true)
	// This fits once beside the old content, and not twice.
	is(t, files.WriteFile(ctx, "/tmp/tight", larger, 0), nil)
	equal(t, "it has its new content", bytes.Equal(must(files.ReadFile(ctx, "/tmp/tight-too")), larger), true)
}

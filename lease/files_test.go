package lease_test

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/warmpool/warmpool/lease"
)

// host runs a script in a folder of this machine, and returns its trimmed output.
func host(t *testing.T, dir, script string) string {
	t.Helper()
	command := exec.Command("sh", "-ec", "umask 022;"+script)
	command.Dir, command.Env = dir, append(os.Environ(), "LC_ALL=C")
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
	return strings.TrimSpace(string(output))
}

func TestFilesAreManagedWithTheirUsersRights(t *testing.T) {
	ctx, files := t.Context(), shared.Files().As("1000")
	check(files.WriteFile(ctx, "/tmp/own/a b?#%.txt", []byte("hello"), 0o640))
	check(files.Mkdir(ctx, "/tmp/own/x/y"))
	check(files.Move(ctx, "/tmp/own/a b?#%.txt", "/tmp/own/moved"))
	info := must(files.Stat(ctx, "/tmp/own/moved"))
	if info.GetType() != "file" || info.GetSizeBytes() != 5 || info.GetMode() != "0640" {
		t.Errorf("the file is %v", info)
	}
	equal(t, "the owners", shell(t, shared, "echo $(stat -c %u /tmp/own /tmp/own/moved /tmp/own/x/y)"), "1000 1000 1000")
	listed := must(files.List(ctx, "/tmp/own"))
	if len(listed) != 2 || listed[0].GetName() != "moved" || listed[1].GetType() != "folder" {
		t.Errorf("the folder holds %v", listed)
	}
	is(t, files.WriteFile(ctx, "/etc/new", noise(8<<20), 0), fs.ErrPermission)
	is(t, errOf(shared.Files().As("1001:1001").ReadFile(ctx, "/tmp/own/moved")), fs.ErrPermission)
	if err := files.Remove(ctx, "/tmp/own"); err == nil {
		t.Error("a folder that is not empty was removed")
	}
	is(t, files.RemoveAll(ctx, ""), lease.ErrInvalid)
	check(files.RemoveAll(ctx, "/tmp/own"))
	is(t, errOf(files.Stat(ctx, "/tmp/own")), fs.ErrNotExist)
	is(t, errOf(files.ReadFile(ctx, "/tmp/own")), fs.ErrNotExist)
}

func TestAFolderComesBackAsItWent(t *testing.T) {
	dir := t.TempDir()
	host(t, dir, `mkdir -p src/empty src/deep/er; cd src; : > zero; echo x > "$(printf 'not\377utf8')"; echo y > "deep/$(printf %0200d 0)"
		echo 'echo hi' > run; chmod 755 run; ln -s ../../run deep/er/link; mkfifo pipe; touch -d @1000000000 run deep`)
	check(os.WriteFile(filepath.Join(dir, "src/large"), noise(3<<20), 0o600))
	in := must(shared.Files().CopyIn(t.Context(), filepath.Join(dir, "src"), "/tmp/round"))
	equal(t, "what was left out", len(in.Skipped), 1)
	equal(t, "the script", shell(t, shared, "sh /tmp/round/deep/er/link"), "hi")
	must(shared.Files().CopyOut(t.Context(), "/tmp/round", filepath.Join(dir, "back")))
	equal(t, "modes and times", host(t, dir, "echo $(stat -c %a back/run back/large) $(stat -c %Y back/run back/deep)"), "755 600 1000000000 1000000000")
	host(t, dir, "diff -r --no-dereference -x pipe src back; echo changed > back/run")
	must(shared.Files().CopyOut(t.Context(), "/tmp/round/.", filepath.Join(dir, "back")))
	host(t, dir, "diff -r --no-dereference -x pipe src back")
}

func TestCopiesFollowDockersRules(t *testing.T) {
	const (
		start = "mkdir -p dir old; echo f > file; echo d > dir/inner; echo o > taken; ln -s old link; ln -s taken alias;"
		news  = "find . -type f ! -path ./file ! -path './dir/*' | sort | while read f; do echo $f=$(cat $f); done | grep -v '^./taken=o$' || true"
	)
	for _, c := range []struct{ from, to, want string }{
		{"file", "new", "./new=f"},
		{"file", "taken", "./taken=f"},
		{"file", "alias", "./taken=f"},
		{"file", "old", "./old/file=f"},
		{"file", "link", "./old/file=f"},
		{"alias", "new", "./new=o"},
		{"dir", "new", "./new/inner=d"},
		{"dir", "new/", "./new/inner=d"},
		{"dir/", "old", "./old/dir/inner=d"},
		{"dir/.", "old/", "./old/inner=d"},
		{"file", "new/", ""},
		{"dir", "taken", ""},
		{"absent", "new", ""},
	} {
		local := t.TempDir()
		host(t, local, start)
		shell(t, shared, "rm -rf /tmp/rules; mkdir /tmp/rules; cd /tmp/rules;"+start)
		_, err := shared.Files().CopyIn(t.Context(), local+"/"+c.from, "/tmp/rules/"+c.to)
		if got := shell(t, shared, "cd /tmp/rules;"+news); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("in, %s to %s: %q, %v; want %q", c.from, c.to, got, err, c.want)
		}
		shell(t, shared, "cd /tmp/rules; echo o > taken")
		_, err = shared.Files().CopyOut(t.Context(), "/tmp/rules/"+c.from, local+"/"+c.to)
		if got := host(t, local, news); got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("out, %s to %s: %q, %v; want %q", c.from, c.to, got, err, c.want)
		}
	}
}

func TestNoLinkOutOrSetIDBitLandsOnTheHost(t *testing.T) {
	dir := t.TempDir()
	shell(t, shared, "mkdir /tmp/traps; cd /tmp/traps; ln -s "+dir+" absolute; ln -s .. up; ln -s . here; ln -s here/.. sly; : > suid; chmod 6755 suid; ln suid hard")
	copied := must(shared.Files().CopyOut(t.Context(), "/tmp/traps", dir))
	equal(t, "what was left out", len(copied.Skipped), 3)
	equal(t, "what landed", host(t, dir, "echo $(stat -c %n:%a:%h traps/*)"), "traps/hard:755:1 traps/here:777:1 traps/suid:755:1")
}

func TestABrokenTransferIsAnErrorAndDestroysNothing(t *testing.T) {
	ctx, dir := t.Context(), t.TempDir()
	content, broken := noise(4<<20), errors.New("broken")
	check(shared.Files().WriteFile(ctx, "/tmp/whole/file", content, 0))
	host(t, dir, "mkdir whole; echo old > whole/file")
	n, flaky := badNetwork(t, 0)
	files := flaky.Lease(shared.ID()).Files()
	n.cut(unlimited, 1<<20, 1<<20)

	is(t, errOf(files.ReadFile(ctx, "/tmp/whole/file")), lease.ErrUnavailable)
	is(t, errOf(files.CopyOut(ctx, "/tmp/whole/file", dir+"/whole/file")), lease.ErrUnavailable)
	is(t, errOf(files.CopyOut(ctx, "/tmp/whole", dir)), lease.ErrUnavailable)
	is(t, errOf(files.CopyOut(ctx, "/tmp/whole/file", dir+"/whole/new")), lease.ErrUnavailable)
	equal(t, "the host's folder", host(t, dir, "ls -A whole; cat whole/file"), "file\nold")

	is(t, files.Write(ctx, "/tmp/whole/file", bytes.NewReader(make([]byte, 4<<20)), 0), lease.ErrUnavailable)
	is(t, shared.Files().Write(ctx, "/tmp/whole/file", io.MultiReader(strings.NewReader("half"), iotest.ErrReader(broken)), 0), broken)
	eventually(t, "the drafts are gone", func() bool { return shell(t, shared, "ls -A /tmp/whole") == "file" })
	equal(t, "the lease's file is unchanged", bytes.Equal(must(shared.Files().ReadFile(ctx, "/tmp/whole/file")), content), true)
}

package drivertest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"testing/iotest"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func (g guest) read(user, path string) ([]byte, error) {
	download, err := g.Guest.Files(user).Read(g.ctx(), path, false)
	if err != nil {
		return nil, err
	}
	defer func() { _ = download.Close() }()
	if _, err := download.Next(); err != nil {
		return nil, err
	}
	return io.ReadAll(download)
}

var fileChecks = slices.Concat(transferChecks, overwriteChecks)

var transferChecks = []check{
	{"FilesGoInAndOutWhole", func(g guest) {
		for _, size := range []int{0, 19_000, 9<<20 + wire.ChunkSize + 1} {
			content := noise(size)
			g.must(g.Guest.Files("user").WriteFile(g.ctx(), "/tmp/made/here", 0o640, bytes.NewReader(content)))
			if got, err := g.read("", "/tmp/made/here"); err != nil || !bytes.Equal(got, content) {
				g.t.Errorf("%d bytes came back as %d, %v", size, len(got), err)
			}
		}
		g.expect("stat -c '%U %a' /tmp/made /tmp/made/here; rm -r /tmp/made", "user 755\nuser 640")
	}},
	{"BrokenUploadKeepsTheOldFile", func(g guest) {
		g.sh("mkdir /tmp/kept; echo old >/tmp/kept/file")
		broken := io.MultiReader(bytes.NewReader(noise(1<<20)), iotest.ErrReader(io.ErrUnexpectedEOF))
		if err := g.Guest.Files("").WriteFile(g.ctx(), "/tmp/kept/file", 0, broken); err == nil {
			g.t.Error("a broken upload succeeded")
		}
		g.eventually(func() bool { return g.sh("ls -A /tmp/kept") == "file" })
		g.expect("cat /tmp/kept/file; rm -r /tmp/kept", "old")
	}},
	{"TreesKeepTheirShape", func(g guest) {
		files := g.Guest.Files("")
		upload, err := files.Write(g.ctx(), "tree")
		g.must(err)
		for _, entry := range []wire.Entry{
			{Name: ".", Mode: fs.ModeDir | 0o750},
			{Name: "link", Mode: fs.ModeSymlink, Link: "/etc/hosts"},
			{Name: "sub/run", Mode: 0o755, ModTime: 1e18},
		} {
			g.must(upload.WriteEntry(&entry))
		}
		g.must(upload.Commit())
		g.expect("stat -c '%n %a' tree; stat -c '%a %Y' tree/sub/run", "tree 750\n755 1000000000")

		download, err := files.Read(g.ctx(), "/workspace/tree", true)
		g.must(err)
		defer func() { _ = download.Close() }()
		var names []string
		for entry, err := download.Next(); !errors.Is(err, io.EOF); entry, err = download.Next() {
			g.must(err)
			names = append(names, entry.Name+entry.Link)
		}
		if got := strings.Join(names, " "); got != ". link/etc/hosts sub sub/run" {
			g.t.Errorf("the tree came back as %q", got)
		}
		moved, err := files.Move(g.ctx(), "tree", "/tmp/a/b")
		if err != nil || moved.Name != "/tmp/a/b" || moved.Owner != "root" {
			g.t.Errorf("moved to %+v, %v", moved, err)
		}
		if err := files.Remove(g.ctx(), "/tmp/a", false); !errors.Is(err, syscall.ENOTEMPTY) {
			g.t.Errorf("removing a full folder gave %v", err)
		}
		g.must(files.Remove(g.ctx(), "/tmp/a", true))
	}},
	{"PrivilegedWriteBelongsToItsUserAndKeepsAttributes", func(g guest) {
		files := g.Guest.Files("user")
		files.Privileged, files.Xattrs = true, true
		upload, err := files.Write(g.ctx(), "/etc/made/new")
		g.must(err)
		g.must(upload.WriteEntry(&wire.Entry{Name: ".", Xattrs: []string{"user.colour", "green"}}))
		g.must(upload.Commit())
		entry, err := files.Stat(g.ctx(), "/etc/made/new")
		if err != nil || entry.Owner != "user" || !strings.Contains(strings.Join(entry.Xattrs, "="), "user.colour=green") {
			g.t.Errorf("the file is %+v, %v", entry, err)
		}
		g.sh("rm -r /etc/made")
	}},
	{"WatchSeesEachChangeBelowAFolder", func(g guest) {
		g.sh("mkdir -p /tmp/watched/old; echo >/tmp/watched/kept")
		files := g.Guest.Files("")
		// Each step waits for its change, and the last ends the watch.
		steps := []struct {
			act  func()
			want wire.Change
		}{
			{nil, wire.Change{Kind: wire.Watching, Name: "."}},
			{func() { g.sh("mkdir -p /tmp/watched/a/b; echo >/tmp/watched/a/b/c") }, wire.Change{Kind: wire.Created, Name: "a/b/c"}},
			{func() { g.must(files.WriteFile(g.ctx(), "/tmp/watched/kept", 0, strings.NewReader("x"))) }, wire.Change{Kind: wire.Written, Name: "kept"}},
			{func() { g.sh("mv /tmp/watched/old /tmp/watched/new") }, wire.Change{Kind: wire.Renamed, Name: "old"}},
			{func() { g.sh("echo >/tmp/watched/new/f") }, wire.Change{Kind: wire.Created, Name: "new/f"}},
			{func() { g.sh("chmod 600 /tmp/watched/kept") }, wire.Change{Kind: wire.Relabelled, Name: "kept"}},
			{func() { g.sh("rm /tmp/watched/new/f") }, wire.Change{Kind: wire.Removed, Name: "new/f"}},
			{func() { g.sh("mv /tmp/watched /tmp/gone; rm -r /tmp/gone") }, wire.Change{Kind: wire.Renamed, Name: "."}},
		}
		ctx, cancel := context.WithTimeout(g.ctx(), time.Minute)
		defer cancel()
		err := files.Watch(ctx, "/tmp/watched", true, func(change wire.Change) error {
			if strings.Contains(change.Name, "upload") {
				g.t.Errorf("a draft was reported: %+v", change)
			}
			if len(steps) > 0 && change == steps[0].want {
				if steps = steps[1:]; len(steps) > 0 {
					steps[0].act()
				}
			}
			return nil
		})
		if err != nil || len(steps) > 0 {
			g.t.Errorf("the watch ended with %v, before %+v", err, steps)
		}
	}},
	{"UsageGrowsWithWork", func(g guest) {
		before, err := g.Guest.Usage(g.ctx())
		g.must(err)
		g.sh("dd if=/dev/urandom of=/tmp/big bs=1M count=8 2>&1; i=0; while [ $i -lt 40000 ]; do i=$((i+1)); done")
		after, err := g.Guest.Usage(g.ctx())
		g.must(err)
		if g.sh("rm /tmp/big"); after.CPU <= before.CPU || after.Disk < before.Disk+4<<20 {
			g.t.Errorf("usage went from %+v to %+v", before, after)
		}
	}},
	{"FileCallsHaveOnlyTheUsersRights", func(g guest) {
		g.sh("echo secret >/root/secret; ln -s /proc/1/mem /tmp/mem; ln -s /../../run/skeleton/etc/hosts /tmp/out; ln -s /proc/1/root/run /tmp/door")
		defer g.sh("rm /root/secret /tmp/mem /tmp/out /tmp/door")
		if _, err := g.read("user", "/root/secret"); !errors.Is(err, fs.ErrPermission) {
			g.t.Errorf("another user's file gave %v", err)
		}
		if err := g.Guest.Files("user").WriteFile(g.ctx(), "/etc/new", 0, strings.NewReader("x")); !errors.Is(err, fs.ErrPermission) {
			g.t.Errorf("a write to /etc gave %v", err)
		}
		for _, path := range []string{"/tmp/mem", "/tmp/out", "/tmp/door/skeleton/etc/hosts", "/dev/zero"} {
			if content, err := g.read("", path); err == nil {
				g.t.Errorf("%s gave %d bytes", path, len(content))
			}
		}
	}},
}

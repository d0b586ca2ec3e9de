package drivertest

import (
	"bytes"
	"errors"
	"hash/crc32"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"testing/iotest"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func (g guest) write(user, path string, mode fs.FileMode, content string) error {
	return g.Guest.Files(user).WriteFile(g.ctx(), path, mode, strings.NewReader(content))
}

func (g guest) expectContent(path string, want []byte) {
	g.t.Helper()
	if got, err := g.read("", path); err != nil || !bytes.Equal(got, want) {
		g.t.Errorf("%s has %d bytes that are not the %d wanted, %v", path, len(got), len(want), err)
	}
}

var overwriteChecks = []check{
	{"WritingOverAFileKeepsItsOwnerModeAndLinks", func(g guest) {
		g.sh(`mkdir /tmp/over; cd /tmp/over; echo old text >linked; ln linked other; echo old >lone; echo old >mine; ln mine too
			chown 1234:5 linked lone; chmod 640 linked lone; ln -s linked soft; ln -s absent dangling; mkfifo pipe`)
		defer g.sh("rm -r /tmp/over")
		for _, name := range []string{"soft", "lone", "mine", "dangling"} {
			g.must(g.write("", "/tmp/over/"+name, 0o700, "new\n"))
		}
		if err := g.write("", "/tmp/over/pipe", 0, "new\n"); !errors.Is(err, syscall.EINVAL) {
			g.t.Errorf("writing over a pipe gave %v", err)
		}
		g.expect("cd /tmp/over; echo $(stat -c %u:%g:%a:%h other lone too) $(cat other lone too absent) $(ls -AF)",
			"1234:5:640:2 1234:5:640:1 0:0:700:2 new new new new absent dangling@ linked lone mine other pipe| soft@ too") //nolint:dupword // Each file holds the word.
	}},
	{"WritingOverAFileNeedsTheRightToItAndNotToItsFolder", func(g guest) {
		g.sh(`mkdir /tmp/shut /tmp/open; echo old >/tmp/shut/file; chmod 666 /tmp/shut/file; chmod 555 /tmp/shut
			chmod 777 /tmp/open; cd /tmp/open; echo old >theirs; echo old >sealed; ln sealed too; chown user:user sealed; chmod 444 sealed`)
		defer g.sh("rm -r /tmp/shut /tmp/open")
		content := noise(1 << 20)
		broken := io.MultiReader(bytes.NewReader(content), iotest.ErrReader(io.ErrUnexpectedEOF))
		if err := g.Guest.Files("user").WriteFile(g.ctx(), "/tmp/shut/file", 0, broken); !errors.Is(err, io.ErrUnexpectedEOF) {
			g.t.Errorf("a broken upload gave %v", err)
		}
		g.expect("cat /tmp/shut/file", "old")
		g.must(g.write("user", "/tmp/shut/file", 0o600, string(content)))
		g.expectContent("/tmp/shut/file", content)
		if err := g.write("user", "/tmp/open/theirs", 0, "new"); !errors.Is(err, fs.ErrPermission) {
			g.t.Errorf("writing over another's file gave %v", err)
		}
		// As when a folder that holds git's objects is copied in twice.
		g.must(g.write("user", "/tmp/open/sealed", 0, "new\n"))
		g.expect("cd /tmp; echo $(stat -c %U:%a shut/file open/sealed) $(cat open/theirs open/sealed) $(ls -A shut open) $(ls -A / | grep upload)",
			"root:666 user:444 old new open: sealed theirs too shut: file")
	}},
	{"WritingOverAFileKeepsItsAttributesButNotItsLastUploads", func(g guest) {
		files := g.Guest.Files("")
		files.Xattrs = true
		defer g.sh("rm /tmp/noted /tmp/noted-too")
		for i, brought := range [][]string{{"user.colour", "green", "user.e2b.a", "1"}, {"user.e2b.b", "1"}, {"user.e2b.c", "1"}} {
			if i == 2 {
				g.sh("ln /tmp/noted /tmp/noted-too")
			}
			upload, err := files.Write(g.ctx(), "/tmp/noted")
			g.must(err)
			g.must(upload.WriteEntry(&wire.Entry{Name: ".", Xattrs: brought}))
			g.must(upload.Commit())
			entry, err := files.Stat(g.ctx(), "/tmp/noted")
			g.must(err)
			names := slices.DeleteFunc(entry.Xattrs, func(text string) bool { return !strings.HasPrefix(text, "user.") })
			if slices.Sort(names); !slices.Equal(names, []string{"user.colour", brought[len(brought)-2]}) {
				g.t.Errorf("after upload %d it has %v", i, names)
			}
		}
	}},
	{"WritingOverAFileKeepsHolesAsHoles", func(g guest) {
		g.sh("seq 200000 >/tmp/holed; ln /tmp/holed /tmp/holed-too")
		defer g.sh("rm /tmp/holed /tmp/holed-too")
		blank := make([]byte, 1<<20)
		// It is larger than the disk, and its first hole lies over the old content.
		content := func() io.Reader {
			parts := []io.Reader{strings.NewReader("first")}
			for range caps.Disk>>20 + 16 {
				parts = append(parts, bytes.NewReader(blank))
			}
			return io.MultiReader(append(parts, strings.NewReader("last"), bytes.NewReader(blank))...)
		}
		upload, err := g.Guest.Files("").Write(g.ctx(), "/tmp/holed")
		g.must(err)
		g.must(upload.WriteEntry(&wire.Entry{Name: "."}))
		g.must(upload.ReadSparse(content()))
		g.must(upload.Commit())

		download, err := g.Guest.Files("").Read(g.ctx(), "/tmp/holed-too", false)
		g.must(err)
		defer func() { _ = download.Close() }()
		_, err = download.Next()
		g.must(err)
		sum := func(from io.Reader) uint32 {
			hash := crc32.NewIEEE()
			_, err := io.Copy(hash, from)
			g.must(err)
			return hash.Sum32()
		}
		if sum(download) != sum(content()) {
			g.t.Error("it came back changed")
		}
	}},
	{"ABrokenUploadLeavesTheFileOfItsRetry", func(g guest) {
		first, err := g.Guest.Files("").Write(g.ctx(), "/tmp/retried")
		g.must(err)
		g.must(first.WriteEntry(&wire.Entry{Name: "."}))
		_, err = first.Write(noise(1 << 20))
		g.must(err)
		g.eventually(func() bool { return g.sh("ls /tmp | grep -c retried; true") == "1" })
		g.must(g.write("", "/tmp/retried", 0, "whole"))
		g.must(first.Close())
		g.must(g.Guest.Stop(g.ctx())) // It waits for the first to end.
		g.expect("cat /tmp/retried; rm -f /tmp/retried", "whole")
	}},
}

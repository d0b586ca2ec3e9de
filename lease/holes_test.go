package lease_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

// The lease's disk is 64 MiB.
func TestHolesStayHolesBothWays(t *testing.T) {
	ctx, dir, files := t.Context(), t.TempDir(), shared.Files()
	t.Cleanup(func() { _ = files.RemoveAll(context.Background(), "/tmp/holes") })
	host(t, dir, `mkdir -p src/deep; cd src; echo plain >plain; truncate -s 128M deep/void
		put() { echo $2 | dd of=$1 bs=1 seek=$2 conv=notrunc 2>/dev/null; }
		put deep/disk 0; put deep/disk 131070; put deep/disk 134217000; truncate -s +5 deep/disk
		for i in $(seq 600); do put comb $((i * 140000)); done`)
	must(files.CopyIn(ctx, dir+"/src", "/tmp/holes/folder"))
	must(files.CopyIn(ctx, dir+"/src/deep/disk", "/tmp/holes/disk"))
	shell(t, shared, "cd /tmp/holes; seq 100000 >linked; ln linked other")
	must(files.CopyIn(ctx, dir+"/src/comb", "/tmp/holes/linked"))
	host(t, dir, "tar -S --format=gnu -cf gnu.tar -C src deep; tar -S --format=pax -cf pax.tar -C src deep")
	for _, format := range []string{"gnu", "pax"} {
		check(files.WriteTar(ctx, "/tmp/holes/"+format, bytes.NewReader(must(os.ReadFile(dir+"/"+format+".tar")))))
	}

	// The connection breaks if the holes are spelt out.
	n, narrow := badNetwork(t, 0)
	n.cut(unlimited, 16<<20, 16<<20)
	must(narrow.Lease(shared.ID()).Files().CopyOut(ctx, "/tmp/holes", dir+"/back"))
	must(files.CopyOut(ctx, "/tmp/holes/disk", dir+"/back/lone"))
	if kib := must(strconv.Atoi(host(t, dir, "du -sk back | cut -f1"))); kib > 8<<10 {
		t.Fatalf("the copy takes %d KiB", kib)
	}
	// A sparse tar says all about a file, without reading its holes.
	const sum = `sum() { tar -S --format=gnu --mtime=@0 --mode=0 --transform='s/.*/f/' -cf - $1 | cksum; }; same() { [ "$(sum $1)" = "$(sum $2)" ] || echo $2; };`
	equal(t, "the files that differ", host(t, dir, sum+`
		for f in plain comb deep/void deep/disk; do same src/$f back/folder/$f; done; same src/comb back/other
		for f in disk lone gnu/deep/disk pax/deep/disk; do same src/deep/disk back/$f; done`), "")
}

func TestZerosThatWereWrittenStayWritten(t *testing.T) {
	dir := t.TempDir()
	host(t, dir, "head -c 1M /dev/zero >swap")
	must(shared.Files().CopyIn(t.Context(), dir+"/swap", "/tmp/swap"))
	equal(t, "its KiB", shell(t, shared, "du -k /tmp/swap | cut -f1; rm /tmp/swap"), "1024")
}

func reasonOf(err error) api.Reason {
	if failure, ok := errors.AsType[*lease.Error](err); ok {
		return failure.Reason
	}
	return ""
}

func TestAnAbsurdHoleIsRefusedUnread(t *testing.T) {
	n, narrow := badNetwork(t, 0)
	n.cut(unlimited, 16<<20, 16<<20)
	ctx, dir, files := t.Context(), t.TempDir(), narrow.Lease(shared.ID()).Files()
	host(t, dir, "mkdir src; truncate -s 5T src/void; tar -S -cf void.tar src")
	shell(t, shared, "truncate -s $((5 << 40)) /dev/shm/void")
	defer shell(t, shared, "rm -rf /dev/shm/void /tmp/void")
	for what, err := range map[string]error{
		"a file in":   errOf(files.CopyIn(ctx, dir+"/src/void", "/tmp/void/file")),
		"a folder in": errOf(files.CopyIn(ctx, dir+"/src", "/tmp/void/folder")),
		"a tar in":    files.WriteTar(ctx, "/tmp/void/tar", bytes.NewReader(must(os.ReadFile(dir+"/void.tar")))),
		"a file out":  errOf(files.CopyOut(ctx, "/dev/shm/void", dir)),
	} {
		if reasonOf(err) != api.ReasonTooLarge {
			t.Errorf("%s: %v", what, err)
		}
	}
}

func TestADamagedGzipIsNotTakenForWhole(t *testing.T) {
	var sent bytes.Buffer
	zipped := must(gzip.NewWriterLevel(&sent, gzip.NoCompression))
	archive := tar.NewWriter(zipped)
	check(archive.WriteHeader(&tar.Header{Name: "file", Size: 6}))
	must(io.WriteString(archive, "honest"))
	check(errors.Join(archive.Close(), errOf(zipped.Write(make([]byte, 8192))), zipped.Close()))
	// Some tars pad what they have zipped.
	check(shared.Files().WriteTar(t.Context(), "/tmp/zipped", strings.NewReader(sent.String()+strings.Repeat("\x00", 512))))
	is(t, shared.Files().WriteTar(t.Context(), "/tmp/zipped", strings.NewReader(strings.Replace(sent.String(), "honest", "hornet", 1))), lease.ErrInvalid)
}

func TestATarsHeadersCountAgainstItsTenant(t *testing.T) {
	var entry bytes.Buffer
	archive := tar.NewWriter(&entry)
	check(archive.WriteHeader(&tar.Header{Name: "file", PAXRecords: map[string]string{"comment": strings.Repeat("x", 512<<10)}}))
	preface := entry.String()[:entry.Len()-512]
	check(archive.Close())
	check(shared.Files().WriteTar(t.Context(), "/tmp/prefaced", strings.NewReader(entry.String())))
	err := shared.Files().WriteTar(t.Context(), "/tmp/prefaced", strings.NewReader(strings.Repeat(preface, 16)+entry.String()))
	if reason := reasonOf(err); reason != api.ReasonTooLarge {
		t.Errorf("8 MiB of headers gave %v", err)
	}
}

func TestAnOutputKeepsItsHolesAndHardLinks(t *testing.T) {
	l := acquire(t, client, lease.Request{Outputs: []string{"/tmp/out/void", "/tmp/out"}})
	shell(t, l, "mkdir /tmp/out; cd /tmp/out; truncate -s 128M void; seq 200000 >a; for i in $(seq 50); do ln a b$i; done")
	check(l.Close())
	must(l.Receipt(t.Context()))
	stored := host(t, svc.Config.StateDir, "du -sk $(find outputs -name "+l.ID()+") | cut -f1")
	if must(strconv.Atoi(stored)) > 2<<10 {
		t.Errorf("the outputs take %s KiB", stored)
	}
	for n, output := range must(l.Get(t.Context())).GetOutputs() {
		content, sum := must(l.OpenOutput(t.Context(), n)), sha256.New()
		size := must(io.Copy(sum, content))
		check(content.Close())
		if digest := fmt.Sprintf("sha256:%x", sum.Sum(nil)); digest != output.GetDigest() || size < 128<<20 {
			t.Errorf("%v gave %d bytes, with the digest %s", output, size, digest)
		}
	}
	equal(t, "a link's last line", host(t, t.TempDir(), "tar -xf $(find "+svc.Config.StateDir+"/outputs -path '*/"+l.ID()+"/1') --exclude void; tail -1 b50"), "200000")
}

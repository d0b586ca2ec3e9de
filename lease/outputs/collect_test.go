package outputs_test

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"net"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/johannesboyne/gofakes3"
	"github.com/johannesboyne/gofakes3/backend/s3mem"
	"github.com/minio/minio-go/v7"

	"github.com/warmpool/warmpool/lease/outputs"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// sending connects to an agent that answers every request with what send writes.
func sending(t *testing.T, send func(wire.TreeWriter)) *guest.Conn {
	hosts, guests := net.Pipe()
	go func() {
		if session, err := wire.NewLine(guests).Accept(); err == nil {
			_ = session.Serve(func(s *wire.Stream) { go send(wire.TreeWriter{Stream: s}) })
		}
	}()
	conn, err := guest.Connect(t.Context(), hosts, guest.Options{})
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// site is a store, and a way to see all that it holds, finished or not.
type site struct {
	outputs.Store
	holds func() string
}

func newBucket(t *testing.T) (site, minio.Core) {
	t.Setenv("AWS_ACCESS_KEY_ID", "test")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "test")
	backend := s3mem.New()
	check(t, backend.CreateBucket("results"))
	server := httptest.NewServer(gofakes3.New(backend).Server())
	t.Cleanup(server.Close)
	store, err := outputs.Open(outputs.Location{To: "s3://results", Endpoint: server.URL, Region: "us-east-1"})
	check(t, err)
	client, err := minio.NewCore(strings.TrimPrefix(server.URL, "http://"), &minio.Options{Region: "us-east-1"})
	check(t, err)
	return site{store, func() string {
		var names []string
		for object := range client.ListObjectsIter(t.Context(), "results", minio.ListObjectsOptions{Recursive: true}) {
			names = append(names, object.Key)
		}
		for upload := range client.ListIncompleteUploads(t.Context(), "results", "", true) {
			if upload.Err == nil { // The fake fails while it has never had one.
				names = append(names, "part of "+upload.Key)
			}
		}
		return strings.Join(names, ", ")
	}}, *client
}

func sites(t *testing.T) map[string]site {
	dir := t.TempDir()
	bucket, _ := newBucket(t)
	return map[string]site{"folder": {outputs.Folder(dir), func() string { return below(t, dir) }}, "bucket": bucket}
}

func TestRoomIsReservedAheadAndARefusalLeavesNothing(t *testing.T) {
	const size = 10 << 20
	conn := sending(t, func(tree wire.TreeWriter) {
		_ = tree.WriteEntry(&wire.Entry{Name: ".", Size: size})
		_, _ = tree.Write(bytes.Repeat([]byte{1}, size))
		_ = tree.Stream.CloseWrite()
	})
	for kind, store := range sites(t) {
		var reserved, quota int64 = 0, size - 1
		full := errors.New("over the quota")
		reserve := func(n int64) error {
			if reserved += n; reserved > quota || n > 1<<20 {
				return full
			}
			return nil
		}
		object, err := outputs.Collect(t.Context(), conn, "/out", store, "acme/ls-1/0", size, reserve)
		if !errors.Is(err, full) || !errors.Is(err, outputs.ErrUnfit) || errors.Is(err, outputs.ErrStore) || object.Stored != 0 || store.holds() != "" {
			t.Errorf("%s: %+v, %v; it holds %q", kind, object, err, store.holds())
		}
		reserved, quota = 0, 2*size
		object, err = outputs.Collect(t.Context(), conn, "/out", store, "acme/ls-1/0", size, reserve)
		if err != nil || object.Stored != reserved || reserved < size || reserved > size+64<<10 {
			t.Errorf("%s: %+v, %v; %d were reserved", kind, object, err, reserved)
		}
	}
}

func TestAnOutputThatFailsAtItsEndIsNotStored(t *testing.T) {
	const size = 1 << 20
	conn := sending(t, func(tree wire.TreeWriter) {
		_ = tree.WriteEntry(&wire.Entry{Name: ".", Size: size})
		_, _ = tree.Write(bytes.Repeat([]byte{1}, size))
		_ = tree.Stream.Finish(&wire.Failure{Message: "input/output error"})
	})
	for kind, store := range sites(t) {
		_, err := outputs.Collect(t.Context(), conn, "/out", store, "acme/ls-1/0", size, unlimited)
		// This is how a guest's death reads.
		pipe, dying := io.Pipe()
		dying.CloseWithError(io.ErrUnexpectedEOF)
		if cut := store.Put(t.Context(), "acme/ls-1/1", pipe, -1, unlimited); err == nil || cut == nil || store.holds() != "" {
			t.Errorf("%s: %v and %v; it holds %q", kind, err, cut, store.holds())
		}
	}
}

func TestAFileTooLargeForAFolderIsRefusedUnread(t *testing.T) {
	conn := sending(t, func(tree wire.TreeWriter) {
		_ = tree.WriteEntry(&wire.Entry{Name: ".", Mode: fs.ModeDir})
		err := tree.WriteEntry(&wire.Entry{Name: "huge", Size: 1 << 50})
		for zeros := make([]byte, wire.ChunkSize); err == nil; {
			_, err = tree.Write(zeros)
		}
	})
	object, err := outputs.Collect(t.Context(), conn, "/out", outputs.Folder(t.TempDir()), "acme/ls-1/0", 16<<20, unlimited)
	if !errors.Is(err, outputs.ErrUnfit) || object.Size > 0 {
		t.Errorf("after %d bytes: %v", object.Size, err)
	}
}

func TestAKilledUploadIsRemovedAndItsNeighboursStay(t *testing.T) {
	store, client := newBucket(t)
	for _, name := range []string{"acme/ls-1/1", "acme/ls-10/0", "acme/ls-2/0"} {
		_, err := client.NewMultipartUpload(t.Context(), "results", name, minio.PutObjectOptions{})
		check(t, err)
	}
	check(t, store.Put(t.Context(), "acme/ls-1/0", strings.NewReader("whole"), 5, unlimited))
	check(t, store.RemoveUnfinished(t.Context(), "acme/ls-1"))
	check(t, store.RemoveAll(t.Context(), "acme/ls-2"))
	if got := store.holds(); got != "acme/ls-1/0, part of acme/ls-10/0" {
		t.Errorf("the bucket holds %s", got)
	}
}

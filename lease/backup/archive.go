// Package backup copies a state folder to one archive, and back.
//
// An archive is a gzipped tar file: the manifest, then "state/" with the keys and
// the records, and "outputs/". Its checksum covers all of it.
package backup

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"syscall"
	"time"

	"github.com/klauspost/compress/gzip"

	"github.com/warmpool/warmpool/pool/driver/sparse"
)

const (
	format                     = 1
	manifestName               = "warmpool-backup.json"
	statePrefix, outputsPrefix = "state/", "outputs/"
	// sizeRecord gives the size of a file with holes. Its entry holds only its runs of data, each after a run header.
	sizeRecord = "WARMPOOL.size"
)

// Manifest says what an archive is of.
type Manifest struct {
	Format int       `json:"format"`
	Time   time.Time `json:"time"`
	// Shared is set for a node of a pool. Its records are in Redis, and not in the archive.
	Shared bool `json:"shared"`
}

type runHeader struct{ Offset, Length int64 }

// writer makes an archive.
type writer struct {
	zip *gzip.Writer
	tar *tar.Writer
}

func newWriter(ctx context.Context, to io.Writer, manifest Manifest) (*writer, error) {
	text, err := json.Marshal(manifest)
	if err != nil {
		return nil, err
	}
	zip, err := gzip.NewWriterLevel(to, gzip.BestSpeed)
	if err != nil {
		return nil, err
	}
	w := &writer{zip: zip, tar: tar.NewWriter(cancellable{ctx: ctx, Writer: zip})}
	if err := w.tar.WriteHeader(&tar.Header{Name: manifestName, Mode: 0o600, Size: int64(len(text)), ModTime: manifest.Time}); err != nil {
		return nil, err
	}
	_, err = w.tar.Write(text)
	return w, err
}

// add writes nothing if the file is missing. The file must not change meanwhile.
func (w *writer) add(name, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	header := &tar.Header{Name: name, Mode: 0o600, Size: info.Size(), ModTime: info.ModTime()}
	if info.Sys().(*syscall.Stat_t).Blocks*512 < info.Size() {
		return w.addRuns(header, file)
	}
	if err := w.tar.WriteHeader(header); err != nil {
		return err
	}
	_, err = io.Copy(w.tar, file)
	return err
}

// addRuns is for a file with holes, which archive/tar cannot write.
func (w *writer) addRuns(header *tar.Header, file *os.File) error {
	header.PAXRecords, header.Size = map[string]string{sizeRecord: strconv.FormatInt(header.Size, 10)}, 0
	err := sparse.Walk(file, func(_ int64, data []byte) error {
		header.Size += int64(binary.Size(runHeader{}) + len(data))
		return nil
	})
	if err != nil {
		return err
	}
	if err := w.tar.WriteHeader(header); err != nil {
		return err
	}
	return sparse.Walk(file, func(offset int64, data []byte) error {
		if err := binary.Write(w.tar, binary.BigEndian, runHeader{offset, int64(len(data))}); err != nil {
			return err
		}
		_, err := w.tar.Write(data)
		return err
	})
}

func (w *writer) close() error { return errors.Join(w.tar.Close(), w.zip.Close()) }

// reader takes an archive apart. Nothing that it gave may be trusted before next has returned io.EOF.
type reader struct {
	Manifest
	zip *gzip.Reader
	tar *tar.Reader
}

var errNotABackup = errors.New("it is not a warmpool backup")

func newReader(ctx context.Context, from io.Reader) (*reader, error) {
	zip, err := gzip.NewReader(from)
	if err != nil {
		return nil, errNotABackup
	}
	r := &reader{zip: zip, tar: tar.NewReader(cancellable{ctx: ctx, Reader: zip})}
	header, err := r.tar.Next()
	if err != nil || header.Name != manifestName || json.NewDecoder(io.LimitReader(r.tar, 1<<20)).Decode(&r.Manifest) != nil {
		return nil, cmp.Or(ctx.Err(), errNotABackup)
	}
	if r.Format != format {
		return nil, fmt.Errorf("it has format %d, and this warmpool reads %d: run the release that wrote it", r.Format, format)
	}
	return r, nil
}

func (r *reader) next() (*tar.Header, error) {
	header, err := r.tar.Next()
	if errors.Is(err, io.EOF) {
		// The checksum comes after the last entry.
		if _, err := io.Copy(io.Discard, r.zip); err != nil {
			return nil, err
		}
	}
	return header, err
}

// extract writes the present entry to a new file.
func (r *reader) extract(header *tar.Header, path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	if size, holes := header.PAXRecords[sizeRecord]; holes {
		err = r.extractRuns(size, file)
	} else {
		_, err = io.Copy(file, r.tar)
	}
	return errors.Join(err, file.Close())
}

func (r *reader) extractRuns(size string, file *os.File) error {
	bytes, err := strconv.ParseInt(size, 10, 64)
	if err != nil {
		return err
	}
	for {
		var run runHeader
		if err := binary.Read(r.tar, binary.BigEndian, &run); errors.Is(err, io.EOF) {
			return file.Truncate(bytes)
		} else if err != nil {
			return err
		}
		if _, err := io.CopyN(io.NewOffsetWriter(file, run.Offset), r.tar, run.Length); err != nil {
			return err
		}
	}
}

// cancellable ends a long copy with its context.
type cancellable struct {
	ctx context.Context
	io.Reader
	io.Writer
}

func (c cancellable) Read(p []byte) (int, error) {
	if c.ctx.Err() != nil {
		return 0, context.Cause(c.ctx)
	}
	return c.Reader.Read(p)
}

func (c cancellable) Write(p []byte) (int, error) {
	if c.ctx.Err() != nil {
		return 0, context.Cause(c.ctx)
	}
	return c.Writer.Write(p)
}

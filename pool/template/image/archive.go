package image

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template/internal/decompress"
)

const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"
	tarBlock       = 512
	nobody         = 65534
	// maxStream bounds a tar with its headers and padding, which the other limits do not count.
	maxStream = maxBytes + maxMetadata + maxEntries*2048
)

var (
	errCutShort = errors.New("the archive is cut short")
	errEmpty    = errors.New("it is empty")
)

// addArchive adds a tar, plain or compressed.
func (t *tree) addArchive(ctx context.Context, r io.Reader) error {
	plain, err := decompress.NewReader(r)
	if err != nil {
		return err
	}
	defer plain.Close()
	return t.addTar(ctx, plain)
}

// addTar adds a plain tar and reads r to its end, where checksums are verified.
func (t *tree) addTar(ctx context.Context, r io.Reader) error {
	r = watch(r, func(n int) error {
		if t.used.stream += int64(n); t.used.stream > maxStream {
			return overSize(maxBytes, "files")
		}
		return ctx.Err()
	})
	archive := tar.NewReader(r)
	for first := true; ; first = false {
		before := t.used.stream
		header, err := archive.Next()
		switch {
		case errors.Is(err, io.EOF) && t.layer == 0 && !first && t.used.stream-before < tarBlock:
			// No end marker. A layer may lack one, since its digest shows that it is whole.
			return errCutShort
		case errors.Is(err, io.EOF):
			_, err = io.Copy(io.Discard, r)
			return err
		case first && (errors.Is(err, tar.ErrHeader) || errors.Is(err, io.ErrUnexpectedEOF)):
			return errors.New("not a tar archive, plain or compressed with gzip, zstd, xz, bzip2 or lz4")
		case errors.Is(err, io.ErrUnexpectedEOF):
			return errCutShort
		case err != nil:
			return fmt.Errorf("read the archive: %w", err)
		}
		if err := t.add(header, archive); errors.Is(err, io.ErrUnexpectedEOF) {
			return errCutShort
		} else if err != nil {
			return fmt.Errorf("entry %s: %w", printable(header.Name), err)
		}
	}
}

// add applies one entry.
func (t *tree) add(header *tar.Header, body io.Reader) error {
	if header.Typeflag == tar.TypeXGlobalHeader {
		return t.used.count(0, 0)
	}
	name, err := confine(header.Name)
	if err != nil {
		return err
	}
	n, err := t.admit(header)
	if err != nil {
		return err
	}
	if t.layer > 0 && strings.Contains("/"+name, "/"+whiteoutPrefix) {
		return t.whiteout(name)
	}
	switch n.kind {
	case tar.TypeLink:
		shared, err := t.linkTarget(header.Linkname)
		if err != nil {
			return fmt.Errorf("hard link to %s: %w", printable(header.Linkname), err)
		}
		if t.layer > 0 { // Docker, unlike tar, applies a link's header to the file
			shared.mode, shared.uid, shared.gid = n.mode, n.uid, n.gid
		}
		n, shared.linked = shared, true
	case tar.TypeReg:
		if n.offset, err = t.spool.Seek(0, io.SeekCurrent); err != nil {
			return err
		}
		if _, err := io.CopyBuffer(struct{ io.Writer }{t.spool}, body, t.buf); err != nil {
			return err
		}
	}
	return t.put(name, n)
}

// admit counts an entry against the limits and returns its node, so far without contents.
func (t *tree) admit(header *tar.Header) (*node, error) {
	n := &node{kind: header.Typeflag}
	switch header.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		n.kind, n.size = tar.TypeReg, header.Size
	case tar.TypeDir:
		n = newFolder(0)
	case tar.TypeSymlink:
		if header.Linkname == "" {
			return nil, errors.New("a symlink to nothing")
		}
		if len(header.Linkname) > maxPath {
			return nil, overLimit(maxPath, "bytes in a path")
		}
		n.target = strings.Clone(header.Linkname)
	case tar.TypeLink, tar.TypeFifo, tar.TypeChar, tar.TypeBlock:
	default:
		return nil, fmt.Errorf("unknown entry type %q", header.Typeflag)
	}
	n.mode = uint16(header.Mode & 0o7777)
	n.uid, n.gid = cellID(int64(header.Uid)), cellID(int64(header.Gid))
	n.mtime, n.mtimeNs = header.ModTime.Unix(), int32(header.ModTime.Nanosecond())

	xattrBytes, err := n.setXattrs(header.PAXRecords)
	if err != nil {
		return nil, err
	}
	return n, t.used.count(n.size, len(path.Base(header.Name))+len(n.target)+xattrBytes)
}

func (t *tree) whiteout(name string) error {
	parent, base := path.Split(name)
	if strings.Contains("/"+parent, "/"+whiteoutPrefix) {
		return nil // AUFS bookkeeping, such as .wh..wh.plnk/…
	}
	dir, err := t.walk(parent, true)
	if err != nil {
		return err
	}
	if base == opaqueWhiteout {
		t.hideContents(dir)
	} else {
		t.hide(dir, strings.TrimPrefix(base, whiteoutPrefix))
	}
	return nil
}

// cellID returns id if the cell has it, and otherwise nobody's.
func cellID(id int64) uint16 {
	if id < 0 || id >= wire.CellIDs {
		return nobody
	}
	return uint16(id)
}

// watch reports the size of each read of r to seen, whose error ends the stream.
func watch(r io.Reader, seen func(n int) error) io.Reader { return &watched{r, seen} }

type watched struct {
	r    io.Reader
	seen func(n int) error
}

func (w *watched) Read(p []byte) (int, error) {
	n, err := w.r.Read(p)
	if stop := w.seen(n); stop != nil {
		return 0, stop
	}
	return n, err
}

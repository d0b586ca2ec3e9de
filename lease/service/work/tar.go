package work

import (
	"archive/tar"
	"bufio"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"path/filepath"
	"strings"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// tarBuffer gathers headers and small files, and is small enough for bulk data to pass it by.
const tarBuffer = wire.ChunkSize / 2

// ReadTar writes the file or folder at from as a tar, under its own name. With
// a trailing slash or dot, a folder is named "./". Devices, sockets and set-ID bits are left out.
func (f Files) ReadTar(ctx context.Context, from string, w io.Writer) error {
	root := from[strings.LastIndexByte(from, '/')+1:]
	if root == "" || root == ".." {
		root = "."
	}
	return f.do(ctx, func(ctx context.Context) error {
		download, err := f.guest.Read(ctx, from, true)
		if err != nil {
			return err
		}
		defer download.Close()
		buffered := bufio.NewWriterSize(w, tarBuffer)
		archive := tar.NewWriter(buffered)
		for room := int64(api.MaxCopy); ; {
			entry, err := download.Next()
			if errors.Is(err, io.EOF) {
				return errors.Join(archive.Close(), buffered.Flush())
			} else if err != nil {
				return err
			}
			if room -= download.Left(); room < 0 {
				return api.CopyTooLarge()
			}
			if err := (guest.Tar{Root: root}).WriteEntry(archive, entry, download); err != nil {
				return err
			}
		}
	}, from)
}

// WriteTar unpacks a tar, plain or gzipped, into a folder, which is made if need
// be. When it fails, the files before the failure stay, and each of them is whole.
func (f Files) WriteTar(ctx context.Context, folder string, content io.Reader) error {
	archive, err := openTar(content)
	if err != nil {
		return err
	}
	return f.upload(ctx, folder, func(upload *guest.Upload) error {
		charge := f.space.Charge()
		defer charge.Close()
		archive.stream.pay = func(size int) error { return charge.Add(ctx, size) }
		for count := 0; ; count++ {
			entry, err := nextEntry(archive)
			if err != nil && !errors.Is(err, io.EOF) {
				return err
			}
			if count == 0 && (entry == nil || entry.Name != ".") {
				if err := upload.WriteEntry(&wire.Entry{Name: ".", Mode: fs.ModeDir}); err != nil {
					return err
				}
			}
			if entry == nil {
				return nil
			}
			if count == guest.MaxTreeEntries {
				return guest.ErrTooManyEntries
			}
			if err := upload.WriteEntry(entry); err != nil {
				return err
			}
			if err := sendContent(upload, archive, archive.sparse || hasHoles(content)); err != nil {
				return err
			}
		}
	})
}

// tarUpload is a tar that a caller sends.
type tarUpload struct {
	*tar.Reader
	stream *tarStream
	// sparse is set if the current entry has holes.
	sparse bool
	// room is what is left of api.MaxCopy.
	room int64
}

func openTar(content io.Reader) (*tarUpload, error) {
	buffered := bufio.NewReaderSize(source{content}, tarBuffer)
	stream := &tarStream{reader: buffered, pay: func(int) error { return nil }}
	if magic, _ := buffered.Peek(2); string(magic) == "\x1f\x8b" {
		unzipped, err := gzip.NewReader(buffered)
		if err != nil {
			return nil, api.Errorf(api.ReasonInvalid, "the upload is not a tar: %v", err)
		}
		stream.reader = unzipped
	}
	return &tarUpload{Reader: tar.NewReader(stream), stream: stream, room: api.MaxCopy}, nil
}

// tarStream refuses to end. A whole tar is never read past its closing blocks,
// and one that was cut between two entries would otherwise pass for whole.
type tarStream struct {
	reader io.Reader
	// inHeader is set while an entry's headers are read, and header is how much of them has been.
	inHeader bool
	header   int
	// pay charges for the memory that headers take. paid is the longest that it covers, beyond freeHeader.
	pay  func(size int) error
	paid int
}

const (
	// freeHeader is room for the longest names, which an upload's own cost covers.
	freeHeader = 16 << 10
	// headerCost is the memory that a byte of a header may take, as a map of short records.
	headerCost = 10
)

func (s *tarStream) next(archive *tar.Reader) (*tar.Header, error) {
	s.inHeader, s.header = true, 0
	defer func() { s.inHeader = false }()
	return archive.Next()
}

// checkSum reads a gzipped tar past its padding, since the sum comes last. What follows the sum is ignored, as by tar.
func (s *tarStream) checkSum() error {
	const maxPadding = 16 << 20
	if _, zipped := s.reader.(*gzip.Reader); !zipped {
		return nil
	}
	if _, err := io.CopyN(io.Discard, s.reader, maxPadding); errors.Is(err, gzip.ErrChecksum) {
		return api.Errorf(api.ReasonInvalid, "the upload is damaged, and so may be the files that it wrote: %v", err)
	}
	return nil
}

func (s *tarStream) Read(p []byte) (int, error) {
	if owed := s.header + len(p) - freeHeader - s.paid; s.inHeader && owed > 0 {
		if err := s.pay(owed * headerCost); err != nil {
			return 0, err
		}
		s.paid += owed
	}
	n, err := s.reader.Read(p)
	s.header += n
	switch {
	case !errors.Is(err, io.EOF):
		return n, err
	case n > 0:
		return n, nil
	default:
		return 0, api.Errorf(api.ReasonInvalid, "the upload is not a tar, or was cut short")
	}
}

// nextEntry returns io.EOF at the end of a whole archive.
func nextEntry(archive *tarUpload) (*wire.Entry, error) {
	header, err := archive.stream.next(archive.Reader)
	for err == nil && header.Typeflag == tar.TypeXGlobalHeader { // As `git archive` writes.
		header, err = archive.stream.next(archive.Reader)
	}
	switch {
	case errors.Is(err, io.EOF):
		return nil, cmp.Or(archive.stream.checkSum(), err)
	case api.ReasonOf(err) != "":
		return nil, err
	case err != nil:
		return nil, api.Errorf(api.ReasonInvalid, "the upload is not a tar, plain or gzipped: %v", err)
	}
	if archive.room -= max(header.Size, 0); archive.room < 0 {
		return nil, api.CopyTooLarge()
	}
	archive.sparse = header.Typeflag == tar.TypeGNUSparse || header.PAXRecords["GNU.sparse.major"]+header.PAXRecords["GNU.sparse.map"] != ""
	header.Mode &= 0o7777 // The type is the flag's, whatever the mode's upper bits say.
	entry := &wire.Entry{Mode: header.FileInfo().Mode(), Size: header.Size, ModTime: nanoseconds(header.ModTime)}
	if entry.Name, err = localName(header.Name); err != nil {
		return nil, err
	}
	switch header.Typeflag {
	case tar.TypeDir:
		return entry, nil
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeFifo:
	case tar.TypeSymlink:
		entry.Link = header.Linkname
	case tar.TypeLink:
		entry.Link, err = localName(header.Linkname)
	default:
		err = api.Errorf(api.ReasonInvalid, "%.200q in the tar is a device or of an unknown type", header.Name)
	}
	if entry.Name == "." {
		err = api.Errorf(api.ReasonInvalid, "the tar holds a file with no name")
	}
	return entry, err
}

// localName drops a leading slash, as tar does.
func localName(name string) (string, error) {
	local := path.Clean(strings.TrimLeft(name, "/"))
	if !filepath.IsLocal(local) || len(local) > guest.MaxPathLength {
		return "", api.Errorf(api.ReasonInvalid, "%.200q in the tar leads out of its folder, or is too long", name)
	}
	return local, nil
}

package work

import (
	"archive/tar"
	"bufio"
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
		if err := (guest.Tar{Root: root}).Write(archive, download); err != nil {
			return err
		}
		return errors.Join(archive.Close(), buffered.Flush())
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
			if _, err := upload.ReadFrom(source{archive}); err != nil {
				return err
			}
		}
	})
}

func openTar(content io.Reader) (*tar.Reader, error) {
	buffered := bufio.NewReaderSize(source{content}, tarBuffer)
	if magic, _ := buffered.Peek(2); string(magic) != "\x1f\x8b" {
		return tar.NewReader(unending{buffered}), nil
	}
	unzipped, err := gzip.NewReader(buffered)
	if err != nil {
		return nil, api.Errorf(api.ReasonInvalid, "the upload is not a tar: %v", err)
	}
	return tar.NewReader(unending{unzipped}), nil
}

// unending refuses to end. A whole tar is never read past its closing blocks,
// and one that was cut between two entries would otherwise pass for whole.
type unending struct{ reader io.Reader }

func (u unending) Read(p []byte) (int, error) {
	n, err := u.reader.Read(p)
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
func nextEntry(archive *tar.Reader) (*wire.Entry, error) {
	header, err := archive.Next()
	for err == nil && header.Typeflag == tar.TypeXGlobalHeader { // As `git archive` writes.
		header, err = archive.Next()
	}
	if errors.Is(err, io.EOF) || api.ReasonOf(err) != "" {
		return nil, err
	} else if err != nil {
		return nil, api.Errorf(api.ReasonInvalid, "the upload is not a tar, plain or gzipped: %v", err)
	}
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

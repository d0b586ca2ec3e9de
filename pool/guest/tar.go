package guest

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"slices"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Tar turns a guest's entries into an archive's, leaving out sockets and devices.
// The zero value suits a tenant's files: no owners, set-ID bits or extended attributes.
type Tar struct {
	// Root, if set, is the name of the tree's root, and so the start of every other.
	Root string
	// Image keeps all that a root filesystem needs.
	Image bool
	// DataOnly leaves out named pipes too.
	DataOnly bool
}

// Write copies the rest of a tree into an archive.
func (t Tar) Write(w *tar.Writer, tree *Download) error {
	for {
		entry, err := tree.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := t.WriteEntry(w, entry, tree); err != nil {
			return err
		}
	}
}

// WriteEntry copies the entry that tree last gave, with its content.
func (t Tar) WriteEntry(w *tar.Writer, entry *wire.Entry, tree *Download) error {
	header := t.header(entry)
	if header == nil {
		return nil
	}
	if err := w.WriteHeader(header); err != nil {
		return err
	}
	_, err := tree.WriteTo(w)
	return err
}

func (t Tar) name(local string) string {
	switch {
	case t.Root == "":
		return local
	case local == ".":
		return t.Root
	default:
		return t.Root + "/" + local
	}
}

func (t Tar) header(entry *wire.Entry) *tar.Header {
	// Left to the writer, a time would be rounded, and half of all new files would lie in the future.
	header := &tar.Header{Name: t.name(entry.Name), Mode: int64(entry.Mode.Perm()), ModTime: time.Unix(0, entry.ModTime).Truncate(time.Second)}
	switch kind := entry.Mode.Type(); {
	case kind == fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
	case kind == fs.ModeSymlink:
		header.Typeflag, header.Linkname = tar.TypeSymlink, entry.Link
	case kind == fs.ModeNamedPipe && !t.DataOnly:
		header.Typeflag = tar.TypeFifo
	case kind != 0:
		return nil
	case entry.Link != "":
		header.Typeflag, header.Linkname = tar.TypeLink, t.name(entry.Link)
	default:
		header.Typeflag, header.Size = tar.TypeReg, entry.Size
	}
	if t.Image {
		header.Mode, header.Uid, header.Gid = int64(wire.UnixMode(entry.Mode)), entry.UID, entry.GID
		header.PAXRecords = map[string]string{}
		for pair := range slices.Chunk(entry.Xattrs, 2) {
			header.PAXRecords["SCHILY.xattr."+pair[0]] = pair[1]
		}
	}
	return header
}

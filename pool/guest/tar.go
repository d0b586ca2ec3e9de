package guest

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// WriteTar copies a tree into an archive, leaving out sockets and devices.
func WriteTar(w *tar.Writer, tree *Download) error {
	for {
		entry, err := tree.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		header := tarHeader(entry)
		if header == nil {
			continue
		}
		if err := w.WriteHeader(header); err != nil {
			return err
		}
		if _, err := tree.WriteTo(w); err != nil {
			return err
		}
	}
}

func tarHeader(entry *wire.Entry) *tar.Header {
	header := &tar.Header{
		Name: entry.Name, Linkname: entry.Link, Mode: int64(wire.UnixMode(entry.Mode)),
		Uid: entry.UID, Gid: entry.GID, ModTime: time.Unix(0, entry.ModTime).Truncate(time.Second),
	}
	switch kind := entry.Mode.Type(); {
	case kind == fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, entry.Name+"/"
	case kind == fs.ModeSymlink:
		header.Typeflag = tar.TypeSymlink
	case kind == fs.ModeNamedPipe:
		header.Typeflag = tar.TypeFifo
	case kind != 0:
		return nil
	case entry.Link != "":
		header.Typeflag = tar.TypeLink
	default:
		header.Typeflag, header.Size = tar.TypeReg, entry.Size
	}
	for i := 0; i < len(entry.Xattrs); i += 2 {
		if header.PAXRecords == nil {
			header.PAXRecords = map[string]string{}
		}
		header.PAXRecords["SCHILY.xattr."+entry.Xattrs[i]] = entry.Xattrs[i+1]
	}
	return header
}

package work

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"io/fs"
	"path/filepath"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
)

func FuzzAnUploadedTarIsWholeAndStaysInItsFolder(f *testing.F) {
	f.Add(byte(tar.TypeReg), "/a/../b", "", int64(0o644), uint16(0))
	f.Add(byte(tar.TypeLink), "a", "../b", int64(0), uint16(0))
	f.Add(byte(tar.TypeDir), "./", "", int64(0o755), uint16(1024))
	f.Add(byte(tar.TypeReg), "a", "", int64(0o60644), uint16(0))
	f.Fuzz(func(t *testing.T, kind byte, name, link string, mode int64, cut uint16) {
		var sent bytes.Buffer
		w := tar.NewWriter(&sent)
		if w.WriteHeader(&tar.Header{Typeflag: kind, Name: name, Linkname: link, Mode: mode}) != nil || w.Close() != nil {
			return
		}
		archive, err := openTar(io.LimitReader(&sent, int64(sent.Len())-int64(cut)))
		for err == nil {
			entry, failure := nextEntry(archive)
			if err = failure; err != nil {
				break
			}
			hardLink := entry.Link != "" && entry.Mode.Type() != fs.ModeSymlink
			if !filepath.IsLocal(entry.Name) || hardLink && !filepath.IsLocal(entry.Link) || entry.Mode&(fs.ModeDevice|fs.ModeSocket) != 0 {
				t.Errorf("it passes %+v", entry)
			}
		}
		if whole := errors.Is(err, io.EOF); whole && cut > 0 || !whole && api.ReasonOf(err) != api.ReasonInvalid {
			t.Errorf("less its last %d bytes, it ends with %v", cut, err)
		}
	})
}

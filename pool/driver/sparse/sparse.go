// Package sparse copies and hashes disks and RAM files in time that depends
// on what they hold, not on their size.
package sparse

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// PageSize is the smallest hole.
	PageSize  = 4096
	chunkSize = 256 * PageSize
)

// Walk calls visit with each run of pages that is not all zeros, in order. It
// moves f's offset but does not depend on it, so callers may share f.
func Walk(f *os.File, visit func(offset int64, data []byte) error) error {
	var chunk []byte
	for offset := int64(0); ; {
		start, err := f.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		} else if err != nil {
			return err
		}
		end, err := f.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		for offset = start &^ (PageSize - 1); offset < end; {
			size := int(min(chunkSize, (end-offset+PageSize-1)&^(PageSize-1)))
			if len(chunk) < size {
				chunk = make([]byte, size)
			}
			n, err := f.ReadAt(chunk[:size], offset)
			if err != nil && !errors.Is(err, io.EOF) {
				return err
			}
			if err := Runs(offset, chunk[:n], visit); err != nil {
				return err
			}
			offset += int64(size)
		}
	}
}

var zeroPage [PageSize]byte

// Runs calls visit with each run of data's pages that is not all zeros. Data starts at offset.
func Runs(offset int64, data []byte, visit func(int64, []byte) error) error {
	start := 0
	for at := 0; at < len(data); at += PageSize {
		page := data[at:min(at+PageSize, len(data))]
		if !bytes.Equal(page, zeroPage[:len(page)]) {
			continue
		}
		if start < at {
			if err := visit(offset+int64(start), data[start:at]); err != nil {
				return err
			}
		}
		start = at + PageSize
	}
	if start < len(data) {
		return visit(offset+int64(start), data[start:])
	}
	return nil
}

// Copy makes dst read as src does, giving back all the blocks that it had.
func Copy(dst, src *os.File) error {
	info, err := src.Stat()
	if err != nil {
		return err
	}
	if err := dst.Truncate(info.Size()); err != nil {
		return err
	}
	// Not a truncation to zero, after which ext4 flushes the file when it is closed.
	if err := unix.Fallocate(int(dst.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, info.Size()); err != nil {
		return &os.PathError{Op: "punch holes in", Path: dst.Name(), Err: err}
	}
	return Walk(src, func(offset int64, data []byte) error {
		_, err := dst.WriteAt(data, offset)
		return err
	})
}

// CopyFile is Copy by path. It creates dst, for its owner alone, unless it exists.
func CopyFile(dst, src string) error {
	from, err := os.Open(src)
	if err != nil {
		return err
	}
	defer func() { _ = from.Close() }()
	to, err := os.OpenFile(dst, os.O_WRONLY|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(Copy(to, from), to.Close())
}

// Digest hashes a file's size and the place and content of each page that is
// not all zeros, so that it does not depend on where the holes are.
func Digest(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return "", err
	}
	hash := sha256.New()
	hash.Write(binary.BigEndian.AppendUint64(nil, uint64(info.Size())))
	err = Walk(f, func(offset int64, data []byte) error {
		for at := 0; at < len(data); at += PageSize {
			hash.Write(binary.BigEndian.AppendUint64(nil, uint64(offset)+uint64(at)))
			hash.Write(data[at:min(at+PageSize, len(data))])
		}
		return nil
	})
	return "sha256:" + hex.EncodeToString(hash.Sum(nil)), err
}

package agent

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

var errShrank = errors.New("it shrank while it was read")

// extent is a part of a file. Its data is nil if it holds only zeros.
type extent struct {
	at, size int64
	data     []byte
}

// eachExtent visits the bytes of a file between two offsets in order, in time that does not depend on its holes.
func eachExtent(fd int, at, end int64, visit func(extent) error) error {
	chunk := wire.Chunk()
	defer wire.ReturnChunk(chunk)
	for at < end {
		n, err := unix.Pread(fd, chunk[:min(end-at, wire.ChunkSize)], at)
		if err != nil {
			return os.NewSyscallError("read", err)
		} else if n == 0 {
			return errShrank
		}
		for data := chunk[:n]; len(data) > 0; {
			length, zero := wire.FirstRun(data)
			part := extent{at: at, size: int64(length)}
			if !zero {
				part.data = data[:length]
			} else if length == wire.ChunkSize {
				part.size = min(nextData(fd, at+part.size), end) - at
			}
			if err := visit(part); err != nil {
				return err
			}
			at, data = at+part.size, data[length:]
		}
	}
	return nil
}

// nextData gives the end of the hole at an offset, or that offset if the filesystem knows of none.
func nextData(fd int, at int64) int64 {
	next, err := unix.Seek(fd, at, unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		next, err = unix.Seek(fd, 0, unix.SEEK_END)
	}
	if err != nil {
		return at
	}
	return max(next, at)
}

func punch(fd int, part extent) error {
	return unix.Fallocate(fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, part.at, part.size)
}

func writeAt(fd int, at int64, data []byte) error {
	if _, err := unix.Seek(fd, at, unix.SEEK_SET); err != nil {
		return err
	}
	return writeAll(fd, data)
}

// blank makes a part of a file zeros, and takes no new room for that.
func blank(fd int, part extent) error {
	if punch(fd, part) == nil {
		return nil
	}
	return eachExtent(fd, part.at, part.at+part.size, func(old extent) error {
		return writeAt(fd, old.at, wire.Zeros(int64(len(old.data))))
	})
}

package store

import (
	"os"

	"golang.org/x/sys/unix"
)

// logReserve is room for some thousands of writes beyond the log's usual 16 MiB.
const logReserve = 64 << 20

// reserve sets blocks aside for the log, which goes on taking writes when
// something else has filled the disk. Not every filesystem can.
func reserve(log *os.File) {
	_ = unix.Fallocate(int(log.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, logReserve)
}

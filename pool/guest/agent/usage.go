package agent

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// measure adds up the cell's processes, since under an OCI runtime the kernel's totals are the host's.
func (c *cell) measure(_ *wire.Measure, stream *wire.Stream) (wire.Message, error) {
	c.mu.Lock()
	if c.root == nil {
		c.mu.Unlock()
		return nil, errNoCell
	}
	root, done := c.root, c.track(stream)
	c.mu.Unlock()
	defer done()
	var usage wire.Usage
	return &usage, root.as(account{}, "/", func() error {
		var ended unix.Rusage
		var disk unix.Statfs_t
		processes, err := os.ReadDir("/proc")
		if err := errors.Join(err, unix.Getrusage(unix.RUSAGE_CHILDREN, &ended), unix.Statfs("/", &disk)); err != nil {
			return err
		}
		usage.CPU, usage.Disk = time.Duration(ended.Utime.Nano()+ended.Stime.Nano()), int64(disk.Blocks-disk.Bfree)*disk.Bsize
		for _, process := range processes {
			if _, err := strconv.Atoi(process.Name()); err != nil {
				continue
			}
			// Its own time and that of the children it has reaped, in hundredths of a second.
			if stat := numbersOf("/proc/" + process.Name() + "/stat"); len(stat) > 14 {
				usage.CPU += time.Duration(stat[11]+stat[12]+stat[13]+stat[14]) * 10 * time.Millisecond
			}
			if pages := numbersOf("/proc/" + process.Name() + "/statm"); len(pages) > 2 {
				usage.Memory += (pages[1] - pages[2]) * int64(os.Getpagesize())
			}
		}
		return nil
	})
}

// numbersOf reads the fields that follow a process's name, if the file has one. It gives none for a process that has gone.
func numbersOf(path string) (numbers []int64) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil
	}
	defer closeAll(fd)
	var buffer [1024]byte
	n, _ := unix.Read(fd, buffer[:])
	text := string(buffer[:max(n, 0)])
	for field := range strings.FieldsSeq(text[strings.LastIndexByte(text, ')')+1:]) {
		number, _ := strconv.ParseInt(field, 10, 64)
		numbers = append(numbers, number)
	}
	return numbers
}

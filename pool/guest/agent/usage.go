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

// measure adds up processes, since under an OCI runtime the kernel's totals are the host's.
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
	// The agent's own /proc also shows the helper that reaps commands, and so has the time of those that ended.
	err := eachProcess("stat", 15, func(stat []int64) {
		usage.CPU += time.Duration(stat[11]+stat[12]+stat[13]+stat[14]) * 10 * time.Millisecond
	})
	return &usage, errors.Join(err, root.as(account{}, "/", func() error {
		var disk unix.Statfs_t
		if err := unix.Statfs("/", &disk); err != nil {
			return err
		}
		usage.Disk = int64(disk.Blocks-disk.Bfree) * disk.Bsize
		return eachProcess("statm", 3, func(pages []int64) { usage.Memory += (pages[1] - pages[2]) * int64(os.Getpagesize()) })
	}))
}

// eachProcess gives visit the numbers in one file of each process, where there are at least count.
func eachProcess(file string, count int, visit func([]int64)) error {
	processes, err := os.ReadDir("/proc")
	for _, process := range processes {
		if _, err := strconv.Atoi(process.Name()); err != nil {
			continue
		}
		if numbers := numbersOf("/proc/" + process.Name() + "/" + file); len(numbers) >= count {
			visit(numbers)
		}
	}
	return err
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

package firecracker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver/sparse"
)

const (
	// The VMM writes a line of some kilobytes each minute. The pipe holds those of a service that is down for an hour.
	metricsPipeSize = 1 << 20
	metricsInterval = time.Minute
	maxMetricsLine  = 64 << 10
	// gapFile, in the jail, tells a later service too that some lines were missed.
	gapFile = "metrics.gap"
)

var (
	errNoMetrics  = errors.New("the VMM was started without metrics, so it cannot tell of failed writes")
	errMetricsGap = errors.New("some of the VMM's metrics were missed, so a write may have failed unseen")
)

// metrics reads the VMM's pipe. Each line counts only what has happened since
// the one before, so a failure is marked on the disk as soon as it is read.
type metrics struct {
	disk string
	jail *jail

	// mu guards the rest.
	mu sync.Mutex
	// pipe does not block, and is negative once closed.
	pipe  int
	timer *time.Timer
	// partial is a line whose end has not come.
	partial []byte
	reading
}

// openMetrics leaves m.metrics nil if the jail has no pipe.
func (m *machine) openMetrics() error {
	pipe, err := m.jail.open(metricsPipe, unix.O_RDONLY|unix.O_NONBLOCK)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	// Anything but a pipe is refused. A host may also refuse the size, which only shortens the hour.
	if _, err := unix.FcntlInt(uintptr(pipe), unix.F_SETPIPE_SZ, metricsPipeSize); err != nil && !errors.Is(err, unix.EPERM) {
		return errors.Join(fmt.Errorf("size the VMM's pipe for metrics: %w", err), unix.Close(pipe))
	}
	r := &metrics{disk: m.ScratchFile(), jail: m.jail, pipe: pipe}
	if gap, err := m.jail.open(gapFile, unix.O_PATH); err == nil {
		r.gap = true
		_ = unix.Close(gap)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	m.metrics, r.timer = r, time.AfterFunc(metricsInterval, func() { r.drain() })
	return nil
}

// LostWrites has the VMM write a line now.
func (m *machine) LostWrites(ctx context.Context) (bool, error) {
	if m.metrics == nil {
		return false, errNoMetrics
	}
	before := m.metrics.drain()
	flushed := m.api.flushMetrics(ctx)
	after := m.metrics.drain()
	marked, err := sparse.Lost(m.ScratchFile())
	switch {
	case after.lost || marked:
		return true, nil
	case flushed == nil && (after.gap || after.lines == before.lines):
		return false, errMetricsGap
	}
	return false, errors.Join(flushed, err)
}

// reading is what the lines so far have told.
type reading struct {
	// lines counts those that told of the scratch disk.
	lines     int
	lost, gap bool
}

// drain reads what the pipe holds, and no more however fast the VMM writes.
func (r *metrics) drain() reading {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pipe < 0 {
		return r.reading
	}
	r.timer.Reset(metricsInterval)
	chunk := make([]byte, 16<<10)
	for total := 0; total <= metricsPipeSize; {
		n, _ := unix.Read(r.pipe, chunk)
		if n <= 0 {
			break
		}
		total += n
		lines := bytes.Split(append(r.partial, chunk[:n]...), []byte("\n"))
		for _, line := range lines[:len(lines)-1] {
			r.take(line)
		}
		if r.partial = bytes.Clone(lines[len(lines)-1]); len(r.partial) > maxMetricsLine {
			r.partial = nil
			r.markGap()
		}
	}
	return r.reading
}

func (r *metrics) take(line []byte) {
	var counts struct {
		Scratch *struct {
			// Failed counts, despite its name, the requests that the host failed.
			Failed uint64 `json:"invalid_reqs_count"`
		} `json:"block_scratch"`
		Logger struct {
			Missed uint64 `json:"missed_metrics_count"`
		} `json:"logger"`
	}
	if err := json.Unmarshal(line, &counts); err != nil || counts.Logger.Missed > 0 {
		r.markGap()
	}
	if counts.Scratch == nil {
		return
	}
	r.lines++
	if counts.Scratch.Failed > 0 {
		r.lost = true
		_ = sparse.MarkLost(r.disk) // Only a later service needs it.
	}
}

func (r *metrics) markGap() {
	r.gap = true
	if gap, err := r.jail.open(gapFile, unix.O_CREAT|unix.O_EXCL); err == nil {
		_ = unix.Close(gap)
	}
}

func (r *metrics) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pipe >= 0 {
		r.timer.Stop()
		_ = unix.Close(r.pipe)
		r.pipe = -1
	}
}

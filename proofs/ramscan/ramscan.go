// Package ramscan searches the pages that another process has dirtied in a
// private mapping: all that a guest has written to its RAM since its restore.
// It needs the right to trace that process, and never stops it.
package ramscan

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	pageSize = 4096
	// batchPages are read at once: few enough to be searched while still in the CPU's cache.
	batchPages = 64

	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

var buffers = sync.Pool{New: func() any { return new([batchPages * pageSize]byte) }}

// Region is a range of a process's addresses, in whole pages.
type Region struct{ Start, End uintptr }

// Pages are the dirty pages of some regions, as they were when listed.
type Pages struct {
	pid     int
	regions []Region
	dirty   []uintptr
}

// Dirty lists the pages that the process has a copy of its own of, in memory or in swap.
func Dirty(pid int, regions []Region) (*Pages, error) {
	pagemap, err := os.Open(fmt.Sprintf("/proc/%d/pagemap", pid))
	if err != nil {
		return nil, err
	}
	defer func() { _ = pagemap.Close() }()
	buffer := buffers.Get().(*[batchPages * pageSize]byte) //nolint:forcetypeassert // the pool holds nothing else
	defer buffers.Put(buffer)
	p := &Pages{pid: pid, regions: regions}
	for _, region := range regions {
		for page := region.Start; page < region.End; {
			entries := buffer[:min(uintptr(len(buffer)), (region.End-page)/pageSize*8)]
			if _, err := pagemap.ReadAt(entries, int64(page/pageSize*8)); err != nil {
				return nil, fmt.Errorf("read the page table: %w", err)
			}
			for ; len(entries) > 0; entries, page = entries[8:], page+pageSize {
				if isDirty(binary.NativeEndian.Uint64(entries)) {
					p.dirty = append(p.dirty, page)
				}
			}
		}
	}
	return p, nil
}

func isDirty(entry uint64) bool {
	return entry&(pagePresent|pageSwapped) != 0 && entry&pageOfFile == 0
}

// Bytes is how much Find reads at most.
func (p *Pages) Bytes() int64 { return int64(len(p.dirty)) * pageSize }

// Find reports which needles touch a dirty page. Pages that are neighbours for
// a guest's program need not be neighbours in its RAM, so a needle is also
// found where half of it ends or starts a page: use long, random needles.
func (p *Pages) Find(ctx context.Context, needles ...[]byte) ([]bool, error) {
	buffer := buffers.Get().(*[batchPages * pageSize]byte) //nolint:forcetypeassert // the pool holds nothing else
	defer buffers.Put(buffer)
	// Tenants' data does not stay in the service's heap.
	defer clear(buffer[:])
	found := make([]bool, len(needles))
	for batch := range slices.Chunk(p.dirty, batchPages) {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if !slices.Contains(found, false) {
			break
		}
		if err := p.read(buffer[:len(batch)*pageSize], runs(batch)); err != nil {
			return nil, err
		}
		for i, needle := range needles {
			for j := 0; j < len(batch) && !found[i]; j++ {
				var err error
				if found[i], err = p.touches(batch[j], buffer[j*pageSize:][:pageSize], needle); err != nil {
					return nil, err
				}
			}
		}
	}
	return found, nil
}

func runs(pages []uintptr) []unix.RemoteIovec {
	runs := make([]unix.RemoteIovec, 0, len(pages))
	for _, page := range pages {
		if last := len(runs) - 1; last >= 0 && runs[last].Base+uintptr(runs[last].Len) == page {
			runs[last].Len += pageSize
		} else {
			runs = append(runs, unix.RemoteIovec{Base: page, Len: pageSize})
		}
	}
	return runs
}

func (p *Pages) read(dst []byte, from []unix.RemoteIovec) error {
	local := unix.Iovec{Base: &dst[0]}
	local.SetLen(len(dst))
	n, err := unix.ProcessVMReadv(p.pid, []unix.Iovec{local}, from, 0)
	if err == nil && n < len(dst) {
		err = unix.EFAULT
	}
	if err != nil {
		return fmt.Errorf("read the memory of process %d: %w", p.pid, err)
	}
	return nil
}

// touches reports whether the needle lies in a page or across one of its edges.
func (p *Pages) touches(addr uintptr, page, needle []byte) (bool, error) {
	if bytes.Contains(page, needle) {
		return true, nil
	}
	first, last := page[0], page[pageSize-1]
	for split := 1; split < len(needle); split++ {
		head, tail := needle[:split], needle[split:]
		var found bool
		var err error
		if head[split-1] == last && bytes.HasSuffix(page, head) {
			found, err = p.completes(head, addr+pageSize, tail)
		}
		if !found && err == nil && tail[0] == first && bytes.HasPrefix(page, tail) {
			found, err = p.completes(tail, addr-uintptr(split), head)
		}
		if found || err != nil {
			return found, err
		}
	}
	return false, nil
}

// completes reports whether a part of a needle counts: it is at least half, or
// the rest lies at addr. That page may be clean, and reading it costs a fault,
// which is why neighbours are read only after such a partial match.
func (p *Pages) completes(part []byte, addr uintptr, rest []byte) (bool, error) {
	if len(part) >= len(rest) {
		return true, nil
	}
	if !slices.ContainsFunc(p.regions, func(r Region) bool { return r.Start <= addr && addr < r.End }) {
		return false, nil
	}
	there := make([]byte, len(rest))
	err := p.read(there, []unix.RemoteIovec{{Base: addr, Len: len(rest)}})
	return err == nil && bytes.Equal(there, rest), err
}

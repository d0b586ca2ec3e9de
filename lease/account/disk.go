package account

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/dustin/go-humanize"
)

// lookAgain is how often a lease that waits for space looks whether another program has freed some.
const lookAgain = 250 * time.Millisecond

// Disk keeps track of the space on one filesystem that leases were promised
// and have not yet written. It is safe for concurrent use.
type Disk struct {
	// free is the space that the filesystem has now.
	free func() int64
	// budget, if it is set, is what promises may add up to, whatever is free.
	budget int64

	mu       sync.Mutex
	promises map[*Promise]struct{}
	total    int64
	byTenant map[string]int64
	// waiting counts the leases that wait, by their need.
	waiting map[Need]int
	// returned is closed, and replaced, when a promise ends or a lease stops waiting.
	returned chan struct{}
}

// NewDisk returns a disk whose promises may add up to budget or, if that is zero, to what is really there.
func NewDisk(free func() int64, budget int64) *Disk {
	return &Disk{
		free: free, budget: budget, promises: map[*Promise]struct{}{}, byTenant: map[string]int64{},
		waiting: map[Need]int{}, returned: make(chan struct{}),
	}
}

// Need is the space that one lease may come to write.
type Need struct {
	Tenant string
	Bytes  int64
	// Shared is set where the tenant's further leases must leave a quarter of the space to the others.
	Shared bool
}

// NoRoomError says that a disk cannot meet a need.
type NoRoomError struct {
	// Room is what is not promised, and Promised what is.
	Needed, Room, Promised int64
	// Share is set if the room is there, and is the other tenants'.
	Share bool
	// Lasting is set if it would not be there even after every lease had ended.
	Lasting bool
}

func (e *NoRoomError) Error() string {
	return fmt.Sprintf("it needs %s, and %s are left beside the %s that other leases were promised",
		humanize.IBytes(uint64(e.Needed)), humanize.IBytes(uint64(max(e.Room, 0))), humanize.IBytes(uint64(e.Promised)))
}

// Promise is space that is kept for one lease. Its fields are guarded by its disk's lock.
type Promise struct {
	disk   *Disk
	tenant string
	bytes  int64
	// written is how much of it the filesystem already counts as used, or nil.
	written func() int64
}

// Free is the space that is really there, less the margin.
func (d *Disk) Free() int64 { return d.free() - DiskMargin }

// room is what is left to promise. It asks what leases have written only if the answer would be below enough without that.
func (d *Disk) room(enough int64) int64 {
	if d.budget > 0 {
		return d.budget - d.total
	}
	// A hundredth is for the filesystem's own maps of the leases' files.
	promised := d.total + d.total/100
	if room := d.Free() - promised; room >= enough {
		return room
	}
	// Read before the free space, so that what is written meanwhile counts twice and never not at all.
	promised -= d.written()
	return d.Free() - promised
}

func (d *Disk) written() (sum int64) {
	for p := range d.promises {
		if p.written != nil {
			sum += min(p.written(), p.bytes)
		}
	}
	return sum
}

func (d *Disk) check(need Need) error {
	enough := need.Bytes
	if held := d.byTenant[need.Tenant]; need.Shared && held > 0 {
		// The others are left a third of what this tenant will hold, and at least as much as it takes now.
		enough += max((held+need.Bytes)/3, need.Bytes)
	}
	room := d.room(enough)
	if room >= enough {
		return nil
	}
	return &NoRoomError{Needed: need.Bytes, Room: room, Promised: d.total, Share: room >= need.Bytes, Lasting: !d.holds(need.Bytes)}
}

// Check returns a *NoRoomError if Promise would not succeed at once.
func (d *Disk) Check(need Need) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.check(need)
}

// Holds reports whether there would be this much room after every lease had ended.
func (d *Disk) Holds(bytes int64) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.holds(bytes)
}

func (d *Disk) holds(bytes int64) bool {
	if d.budget > 0 {
		return d.budget >= bytes
	}
	free := d.Free()
	return free >= bytes || free+d.written() >= bytes
}

// Promise keeps space for a lease. While the end of another lease could make room it waits, until
// ctx ends. Space goes first to the waiting tenant that has the least. Its error is a *NoRoomError.
func (d *Disk) Promise(ctx context.Context, need Need) (*Promise, error) {
	p, returned, err := d.try(need)
	if err == nil {
		return p, nil
	}
	d.countWaiting(need, 1)
	defer d.countWaiting(need, -1)
	for {
		if noRoom, _ := errors.AsType[*NoRoomError](err); noRoom == nil || noRoom.Lasting {
			return p, err
		}
		select {
		case <-returned:
		case <-time.After(lookAgain):
		case <-ctx.Done():
			return nil, err
		}
		p, returned, err = d.try(need)
	}
}

func (d *Disk) countWaiting(need Need, change int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.waiting[need] += change
	if d.waiting[need] == 0 {
		delete(d.waiting, need)
		d.wake()
	}
}

func (d *Disk) wake() {
	close(d.returned)
	d.returned = make(chan struct{})
}

func (d *Disk) try(need Need) (*Promise, <-chan struct{}, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := d.check(need); err != nil {
		return nil, d.returned, err
	}
	// Only a need that fits now goes first, so that none can hold the disk idle.
	for other := range d.waiting {
		if d.byTenant[other.Tenant] < d.byTenant[need.Tenant] && d.check(other) == nil {
			return nil, d.returned, &NoRoomError{Needed: need.Bytes, Promised: d.total}
		}
	}
	return d.add(need), nil, nil
}

// Budgeted reports whether promises may be for space that is not there.
func (d *Disk) Budgeted() bool { return d.budget > 0 }

// Keep counts a promise that an earlier service made, whatever room there is now.
func (d *Disk) Keep(need Need) *Promise {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.add(need)
}

func (d *Disk) add(need Need) *Promise {
	p := &Promise{disk: d, tenant: need.Tenant}
	d.promises[p] = struct{}{}
	p.grow(need.Bytes)
	return p
}

func (p *Promise) grow(bytes int64) {
	p.bytes += bytes
	p.disk.total += bytes
	p.disk.byTenant[p.tenant] += bytes
}

// Track corrects the promise by a difference that became known with the
// lease's instance, and tells it how to learn what the lease has written.
func (p *Promise) Track(difference int64, written func() int64) {
	p.disk.mu.Lock()
	defer p.disk.mu.Unlock()
	p.grow(difference)
	p.written = written
}

// Extend adds to the promise, if the space is there and is not another's. Its error is a *NoRoomError.
func (p *Promise) Extend(bytes int64) error {
	d := p.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	if room := min(d.room(bytes), d.Free()); room < bytes {
		return &NoRoomError{Needed: bytes, Room: room, Promised: d.total}
	}
	p.grow(bytes)
	return nil
}

// End gives the space back. It may be repeated.
func (p *Promise) End() {
	d := p.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.promises, p)
	p.grow(-p.bytes)
	d.wake()
}

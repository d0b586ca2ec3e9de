package account

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.nofailfile", "true")); err != nil {
		panic(err)
	}
	m.Run()
}

func TestAShareLeavesAQuarterRoundedUp(t *testing.T) {
	if got := fmt.Sprint(Share(1), Share(2), Share(4), Share(5), Share(8)); got != "0 1 3 3 6" {
		t.Error(got)
	}
}

func TestClaimsPastAShareWaitInOrderAndMayLeave(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var shares Shares
		claim := Claim{Tenant: "acme", Template: "a", Memory: 4, MaxLeases: 1, MaxMemory: 6}
		free, _ := shares.Take(t.Context(), claim)
		var order []int
		for n, patience := range []time.Duration{time.Hour, time.Second, time.Hour} {
			go func() {
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				if free, err := shares.Take(ctx, claim); err == nil {
					order = append(order, n)
					free()
				}
			}()
			synctest.Wait()
		}
		small, large, others := claim, claim, claim
		small.Template, small.Memory, large.Template, others.Tenant, others.Memory = "b", 2, "b", "other", 100
		if !shares.Fits(small) || shares.Fits(large) || !shares.Fits(others) {
			t.Error("memory is not shared across templates, or a first lease does not fit")
		}
		time.Sleep(time.Minute)
		free()
		free()
		synctest.Wait()
		if !slices.Equal(order, []int{0, 2}) || shares.Leases("acme") != 0 {
			t.Errorf("served %v, and %d are held", order, shares.Leases("acme"))
		}
	})
}

func gone() context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	return ctx
}

func TestEveryLeaseCanWriteAllThatItWasPromised(t *testing.T) {
	type lease struct {
		*Promise
		size, written int64
	}
	rapid.Check(t, func(t *rapid.T) {
		free := rapid.Int64Range(0, 1000).Draw(t, "free") * mib
		disk := NewDisk(func() int64 { return free }, 0)
		var leases []*lease
		pick := func(t *rapid.T) int {
			if len(leases) == 0 {
				t.Skip("no lease") // This has rapid draw another action.
			}
			return rapid.IntRange(0, len(leases)-1).Draw(t, "lease")
		}
		owed := func() (sum int64) {
			for _, l := range leases {
				sum += l.size - l.written
			}
			return sum
		}
		t.Repeat(map[string]func(*rapid.T){
			"admit": func(t *rapid.T) {
				l := &lease{size: rapid.Int64Range(1, 300).Draw(t, "size") * mib}
				var err error
				if l.Promise, err = disk.Promise(gone(), Need{Bytes: l.size}); err == nil {
					l.Track(0, func() int64 { return l.written })
					leases = append(leases, l)
				} else if free-owed()-DiskMargin-10*mib >= l.size {
					t.Fatalf("refused though there is room: %v", err)
				}
			},
			"write": func(t *rapid.T) {
				l := leases[pick(t)]
				n := rapid.Int64Range(-l.written, l.size-l.written).Draw(t, "bytes")
				l.written, free = l.written+n, free-n
			},
			"extend": func(t *rapid.T) {
				l, n := leases[pick(t)], rapid.Int64Range(1, 300).Draw(t, "more")*mib
				if l.Extend(n) == nil {
					l.size += n
				}
			},
			"end": func(t *rapid.T) {
				i := pick(t)
				leases[i].End()
				free += leases[i].written
				leases = slices.Delete(leases, i, i+1)
			},
			"": func(t *rapid.T) {
				if len(leases) > 0 && owed() > free-DiskMargin {
					t.Fatalf("%d bytes are owed, and %d free", owed(), free)
				}
			},
		})
	})
}

func TestALeaseWaitsForSpaceOnlyWhileSomeCouldCome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var free atomic.Int64
		free.Store(DiskMargin + 150*mib)
		disk, need := NewDisk(free.Load, 0), Need{Tenant: "acme", Bytes: 100 * mib}
		first, _ := disk.Promise(t.Context(), need)
		_, err := disk.Promise(t.Context(), Need{Bytes: 200 * mib})
		if noRoom, _ := errors.AsType[*NoRoomError](err); noRoom == nil || !noRoom.Lasting {
			t.Errorf("more than the disk has: %v", err)
		}
		for _, makeRoom := range []func(){first.End, func() { free.Add(100 * mib) }} {
			began := time.Now()
			time.AfterFunc(time.Minute, makeRoom)
			if _, err := disk.Promise(t.Context(), need); err != nil || time.Since(began).Truncate(time.Second) != time.Minute {
				t.Errorf("after %s: %v", time.Since(began), err)
			}
		}
	})
}

func TestABudgetOvercommitsAndATenantLeavesAQuarterOfIt(t *testing.T) {
	disk := NewDisk(func() int64 { return DiskMargin + mib }, 800*mib)
	taken := func(need Need) (n int, last *NoRoomError) {
		for ; ; n++ {
			if _, err := disk.Promise(gone(), need); errors.As(err, &last) {
				return n, last
			}
		}
	}
	if n, last := taken(Need{Tenant: "greedy", Bytes: 100 * mib, Shared: true}); n != 6 || !last.Share {
		t.Errorf("a tenant with no limit took %d: %+v", n, last)
	}
	if n, last := taken(Need{Tenant: "other", Bytes: 100 * mib}); n != 2 || last.Share || last.Lasting {
		t.Errorf("the next took %d: %+v", n, last)
	}
	if err := NewDisk(func() int64 { return DiskMargin + mib }, 800*mib).Keep(Need{}).Extend(2 * mib); err == nil {
		t.Error("an output was promised space that is not there")
	}
}

func TestFreedSpaceGoesToTheTenantThatHasTheLeast(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		disk, busy := NewDisk(func() int64 { return 1 << 40 }, 2*mib), Need{Tenant: "busy", Bytes: mib}
		disk.Keep(busy)
		ending, served := disk.Keep(busy), make(chan string, 100)
		for _, need := range slices.Insert(slices.Repeat([]Need{busy}, 60), 30, Need{Tenant: "other", Bytes: mib}) {
			go func() {
				if _, err := disk.Promise(t.Context(), need); err == nil {
					served <- need.Tenant
				}
			}()
			synctest.Wait()
		}
		ending.End()
		if first := <-served; first != "other" {
			t.Errorf("it went to %s", first)
		}
	})
}

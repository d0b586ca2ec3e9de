package store_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

// times runs f for each number below n, many at a time, so that their writes share commits.
func times(n int, f func(i int)) {
	const workers = 64
	var all sync.WaitGroup
	for w := range workers {
		all.Go(func() {
			for i := w; i < n; i += workers {
				f(i)
			}
		})
	}
	all.Wait()
}

func noError(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Error(err)
	}
}

func aFloodOfEventsPushesOutOnlyItsOwnKind(t *testing.T, s store.Store) {
	ctx := t.Context()
	store.SetBounds(s, 100, 5, account.UsageRows)
	times(90, func(i int) { noError(t, s.Audit(ctx, eventOf(active(i, "a")))) })
	for i := range int64(9) {
		check(t, s.PutTenant(ctx, store.Tenant{Name: "b", Version: 2 + i}, &api.AuditEvent{Time: timestamppb.New(noon), Tenant: "b", Action: "key.rotate"}))
	}
	times(700, func(i int) { noError(t, s.Audit(ctx, eventOf(active(i, "b")))) })
	check(t, s.Audit(ctx, eventOf(active(999, "b"))))
	check(t, s.Prune(ctx, noon, nil))
	quiet, _, _ := s.Events(ctx, "a", 0, 1000)
	busy, _, _ := s.Events(ctx, "b", 0, 1000)
	if len(quiet) != 90 || len(busy) != 105 || busy[0].GetLease() != active(999, "b").Lease.GetId() {
		t.Errorf("the quiet tenant has %d of its 90 events, and the busy one %d, from %v", len(quiet), len(busy), busy[0])
	}
}

// bill gives a tenant one lease of a second for each of n subjects, some days after noon.
func bill(tb testing.TB, s store.Store, tenant string, days, n int, padding string) {
	times(n, func(i int) {
		record := active(days*100_000+i, tenant)
		record.Lease.Id = strings.Replace(record.Lease.GetId(), "ls-", "ls-"+tenant, 1)
		record.Lease.Contract.Subject = fmt.Sprint("subject ", days, " ", i, padding)
		last := ended(record, time.Duration(days)*24*time.Hour+time.Second, time.Hour)
		last.Lease.AcquiredAt, last.Receipt = timestamppb.New(last.SeenAt.Add(-time.Second)), nil
		noError(tb, s.Create(tb.Context(), record, nil))
		noError(tb, s.Update(tb.Context(), last, nil))
	})
}

// totals gives the rows that name a subject, and the leases and seconds of all.
func totals(usage []*api.Usage) (sums [3]int) {
	for _, row := range usage {
		if row.GetSubject() != store.OtherSubjects {
			sums[0]++
		}
		sums[1], sums[2] = sums[1]+int(row.GetLeases()), sums[2]+int(row.GetLeaseSeconds())
	}
	return sums
}

func usageIsBoundedByTenantAndKeepsItsTotals(t *testing.T, s store.Store) {
	store.SetBounds(s, account.LeaseEvents, account.TenantEvents, 50)
	bill(t, s, "a", 0, 40, "")
	bill(t, s, "b", 0, 600, "")
	bill(t, s, "b", 1, 30, "")
	for range 2 {
		check(t, s.Prune(t.Context(), noon, nil))
	}
	if got := totals(must(s.Usage(t.Context(), "a", "", ""))); got != [3]int{40, 40, 40} {
		t.Errorf("the small tenant: %v", got)
	}
	if got := totals(must(s.Usage(t.Context(), "b", "2027-01-03", ""))); got != [3]int{30, 30, 30} {
		t.Errorf("the large tenant's last day: %v", got)
	}
	if got := totals(must(s.Usage(t.Context(), "b", "", "2027-01-02"))); got[0] > 20 || got[0] < 19 || got[1] != 600 || got[2] != 600 {
		t.Errorf("its first day: %v", got)
	}
}

func aReportOfUsageIsBoundedAndKeepsItsTotals(t *testing.T, s store.Store) {
	const size = 512 << 10
	bill(t, s, "a", 0, 20, strings.Repeat("x", size))
	bill(t, s, "b", 0, 3, "")
	if got := totals(must(s.Usage(t.Context(), "", "", ""))); got != [3]int{account.UsageBytes/size + 3, 23, 23} {
		t.Errorf("subjects, leases and seconds: %v", got)
	}
}

func pagesAreBoundedInBytesAndWorkAndLeaveNoGap(t *testing.T, s store.Store) {
	const size, count = 1 << 20, account.PageWork>>20 + 2
	for i := 1; i <= count; i++ {
		record := active(i, "a")
		record.Lease.Contract.Labels = map[string]string{"n": fmt.Sprint(i), "padding": strings.Repeat("x", size)}
		check(t, s.Create(t.Context(), record, nil))
	}
	pages := func(filter store.Filter) (all []string) {
		for more := true; more; more = filter.Before != "" {
			leases, next, err := s.Page(t.Context(), filter)
			check(t, err)
			all, filter.Before = append(all, numbers(leases)), next
		}
		return all
	}
	if got := strings.Join(pages(store.Filter{Tenant: "a", Before: "ls-00000006", Limit: 1000}), ","); got != "5 4,3 2,1" {
		t.Errorf("pages of large leases: %s", got)
	}
	if got := strings.Join(pages(store.Filter{Tenant: "a", Labels: map[string]string{"n": "1"}, Limit: 1000}), ","); got != ",1" {
		t.Errorf("pages of a long search: %s", got)
	}
	if got := numbers(must(s.List(t.Context(), store.Filter{Before: "ls-00000007", Limit: 5}))); got != "6 5 4 3 2" {
		t.Errorf("the joined pages: %s", got)
	}
}

// These move many megabytes, so they are not in the suite that runs on each kind of Redis.
func TestOneReadIsBounded(t *testing.T) {
	server := redistest.Start(t, "appendonly no")
	for name, open := range map[string]func(testing.TB) store.Store{"SQLite": open, "Redis": emptied(server.URL(), server)} {
		t.Run(name+"/Usage", func(t *testing.T) { aReportOfUsageIsBoundedAndKeepsItsTotals(t, withTenants(t, open(t))) })
		t.Run(name+"/Pages", func(t *testing.T) { pagesAreBoundedInBytesAndWorkAndLeaveNoGap(t, withTenants(t, open(t))) })
	}
}

func TestAReceiptWaitsForTheDiskAndNoOtherWriteDoes(t *testing.T) {
	ctx, s := t.Context(), open(t).(*store.SQLite)
	var syncs atomic.Int32
	disk := make(chan struct{})
	s.BeforeSync(func() { syncs.Add(1); <-disk })
	const receipts = 20
	var ending sync.WaitGroup
	var returned atomic.Int32
	for i := range receipts {
		check(t, s.Create(ctx, active(i, "a"), nil))
		ending.Go(func() {
			noError(t, s.Update(ctx, ended(active(i, "a"), 0, time.Hour), nil))
			returned.Add(1)
		})
	}
	redistest.Eventually(t, "the receipts are committed", func() bool {
		return len(must(s.List(ctx, store.Filter{State: api.StateEnded, Limit: receipts}))) == receipts
	})
	check(t, errors.Join(s.Create(ctx, active(99, "a"), nil), s.Update(ctx, active(99, "a"), nil)))
	if n := returned.Load(); n != 0 {
		t.Errorf("%d receipts were given out before they were on the disk", n)
	}
	close(disk)
	ending.Wait()
	if n := syncs.Load(); n > receipts/2 {
		t.Errorf("%d syncs for %d receipts that came together", n, receipts)
	}
}

package store_test

import (
	"bufio"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

var noon = time.Date(2027, 1, 2, 12, 0, 0, 0, time.UTC)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func openAt(tb testing.TB, path string) store.Store {
	tb.Helper()
	s, err := store.OpenSQLite(tb.Context(), path)
	check(tb, err)
	tb.Cleanup(func() { check(tb, s.Close()) })
	return s
}

// open uses a name that would break a URL that was not escaped.
func open(tb testing.TB) store.Store { return openAt(tb, filepath.Join(tb.TempDir(), "100% a?b#c.db")) }

func active(number int, tenant string) store.Record {
	return store.Record{SeenAt: noon, Lease: &api.Lease{
		Id: fmt.Sprintf("ls-%08d", number) + store.Address(nodeA, tenant), State: api.StateActive, AcquiredAt: timestamppb.New(noon),
		Contract: &api.Contract{Tenant: tenant, Template: "default"},
	}}
}

func ended(record store.Record, held, retention time.Duration) store.Record {
	record.Lease = proto.CloneOf(record.Lease)
	record.Lease.State, record.Receipt = api.StateEnded, []byte(strings.Repeat("r", 10_000))
	record.SeenAt, record.RetainUntil = noon.Add(held), noon.Add(held+retention)
	return record
}

func eventOf(record store.Record) *api.AuditEvent {
	return &api.AuditEvent{Time: timestamppb.New(noon), Action: "lease.acquire", Tenant: record.Lease.GetContract().GetTenant(), Lease: record.Lease.GetId()}
}

func whole(tb testing.TB, s store.Store, record store.Record, held, retention time.Duration) {
	tb.Helper()
	check(tb, s.Create(tb.Context(), record, eventOf(record)))
	check(tb, s.Update(tb.Context(), ended(record, held, retention), nil))
}

func numbers(leases []*api.Lease) string {
	var ids []string
	for _, lease := range leases {
		ids = append(ids, strings.TrimLeft(lease.GetId()[:len("ls-00000000")], "ls-0"))
	}
	return strings.Join(ids, " ")
}

// suite is what every Store must do. open returns an empty one.
func suite(t *testing.T, open func(testing.TB) store.Store) {
	for name, test := range map[string]func(*testing.T, store.Store){
		"AnIdempotencyKeyIsTakenOncePerTenant":               anIdempotencyKeyIsTakenOncePerTenant,
		"AnEndedLeaseIsBilledOnceAndNeverChanges":            anEndedLeaseIsBilledOnceAndNeverChanges,
		"ALeaseThatEndedWithoutAReceiptReadsBackWithNone":    aLeaseThatEndedWithoutAReceiptReadsBackWithNone,
		"ListingsFilterAndPage":                              listingsFilterAndPage,
		"RecordsAreBoundedByAgeAndBytesAndUsageOutlivesThem": recordsAreBoundedByAgeAndBytesAndUsageOutlivesThem,
		"TheAuditLogPagesWithoutGapsOrRepeats":               theAuditLogPagesWithoutGapsOrRepeats,
		"HoldingsFollowStoredOutputs":                        holdingsFollowStoredOutputs,
		"ARecordWithNoStoredOutputCountsLikeAnyOther":        aRecordWithNoStoredOutputCountsLikeAnyOther,
		"TheHeaviestTenantsRecordsGoFirst":                   theHeaviestTenantsRecordsGoFirst,
		"AFloodOfEventsPushesOutOnlyItsOwnKind":              aFloodOfEventsPushesOutOnlyItsOwnKind,
		"UsageIsBoundedByTenantAndKeepsItsTotals":            usageIsBoundedByTenantAndKeepsItsTotals,
	} {
		t.Run(name, func(t *testing.T) { test(t, withTenants(t, open(t))) })
	}
}

func withTenants[S store.Store](tb testing.TB, s S) S {
	for _, name := range []string{"a", "b"} {
		check(tb, s.PutTenant(tb.Context(), store.Tenant{Name: name, Version: 1}, nil))
	}
	return s
}

func TestSQLite(t *testing.T) { suite(t, open) }

func anIdempotencyKeyIsTakenOncePerTenant(t *testing.T, s store.Store) {
	for i, c := range []struct {
		tenant, key string
		want        error
	}{{"a", "k", nil}, {"a", "k", store.ErrDuplicate}, {"b", "k", nil}, {"a", "", nil}, {"a", "", nil}} {
		record := active(i+1, c.tenant)
		record.IdempotencyKey = c.key
		if err := s.Create(t.Context(), record, eventOf(record)); !errors.Is(err, c.want) {
			t.Errorf("record %d: %v, want %v", i+1, err, c.want)
		}
	}
	if got := must(s.GetByKey(t.Context(), "b", "k")).Lease.GetId(); got != active(3, "b").Lease.GetId() {
		t.Errorf("b's key finds %s", got)
	}
	if _, err := s.GetByKey(t.Context(), "a", ""); !errors.Is(err, store.ErrNotFound) {
		t.Errorf("the empty key: %v", err)
	}
	if events, _, _ := s.Events(t.Context(), "", 0, 10); len(events) != 4 {
		t.Errorf("%d audit events for 4 leases", len(events))
	}
}

func anEndedLeaseIsBilledOnceAndNeverChanges(t *testing.T, s store.Store) {
	record := active(1, "a")
	whole(t, s, record, 90*time.Second, time.Hour)
	for _, again := range []store.Record{record, ended(record, time.Hour, time.Hour)} {
		if err := s.Update(t.Context(), again, nil); !errors.Is(err, store.ErrEnded) {
			t.Errorf("updated after its end: %v", err)
		}
	}
	if usage := must(s.Usage(t.Context(), "a", "", "")); len(usage) != 1 || usage[0].GetLeases() != 1 || usage[0].GetLeaseSeconds() != 90 {
		t.Errorf("usage: %v", usage)
	}
}

func aLeaseThatEndedWithoutAReceiptReadsBackWithNone(t *testing.T, s store.Store) {
	check(t, s.Create(t.Context(), active(1, "a"), nil))
	last := ended(active(1, "a"), time.Minute, time.Hour)
	last.Receipt = nil
	check(t, s.Update(t.Context(), last, nil))
	if got := must(s.Get(t.Context(), last.Lease.GetId())); got.Receipt != nil || !got.RetainUntil.Equal(last.RetainUntil) {
		t.Errorf("its receipt is %#v, kept until %s", got.Receipt, got.RetainUntil)
	}
}

func listingsFilterAndPage(t *testing.T, s store.Store) {
	for i := 1; i <= 6; i++ {
		record := active(i, []string{"a", "b"}[i%2])
		record.Lease.Contract.Labels = map[string]string{`o'dd."key`: fmt.Sprint(i % 3)}
		check(t, s.Create(t.Context(), record, nil))
		if i <= 2 {
			check(t, s.Update(t.Context(), ended(record, 0, time.Hour), nil))
		}
	}
	for want, filter := range map[string]store.Filter{
		"6 4 2": {Tenant: "a", Limit: 9},
		"5 3":   {Tenant: "b", State: api.StateActive, Limit: 9},
		"2 1":   {State: api.StateEnded, Limit: 9},
		"4 3":   {Before: "ls-00000005", Limit: 2},
		"4 1":   {Labels: map[string]string{`o'dd."key`: "1"}, Limit: 9},
		"":      {Subject: "' OR 1=1 --", Limit: 9},
	} {
		if got := numbers(must(s.List(t.Context(), filter))); got != want {
			t.Errorf("%+v lists %q, want %q", filter, got, want)
		}
	}
}

func prune(tb testing.TB, s store.Store, now time.Time, maxBytes int64) (left string) {
	tb.Helper()
	for {
		var ids []string
		for _, lease := range must(s.Prunable(tb.Context(), now, maxBytes)) {
			ids = append(ids, lease.GetId())
		}
		check(tb, s.Prune(tb.Context(), now, ids))
		if ids == nil {
			return numbers(must(s.List(tb.Context(), store.Filter{Limit: 100})))
		}
	}
}

func recordsAreBoundedByAgeAndBytesAndUsageOutlivesThem(t *testing.T, s store.Store) {
	check(t, s.Create(t.Context(), active(9, "a"), nil))
	for i := 1; i <= 5; i++ {
		record := active(i, "a")
		if i == 2 {
			record.Lease.Outputs = []*api.Output{{Path: "/out", State: api.OutputStored}}
		}
		whole(t, s, record, time.Second, time.Duration(i)*time.Hour)
	}
	if left := prune(t, s, noon.Add(90*time.Minute), 1<<30); left != "9 5 4 3 2" {
		t.Errorf("by age, %s are left", left)
	}
	if left := prune(t, s, noon, 25_000); left != "9 5 4 2" {
		t.Errorf("by bytes, %s are left: the one with outputs does not count", left)
	}
	if left := prune(t, s, noon, 1); left != "9 2" {
		t.Errorf("%s are left: neither an active lease nor outputs go for room", left)
	}
	if left := prune(t, s, noon.Add(3*time.Hour), 1); left != "9" {
		t.Errorf("past their retention, %s are left", left)
	}
	if usage := must(s.Usage(t.Context(), "", "2027-01-02", "2027-01-02")); len(usage) != 1 || usage[0].GetLeaseSeconds() != 5 {
		t.Errorf("usage: %v", usage)
	}
	if usage := must(s.Usage(t.Context(), "", "2027-01-03", "")); len(usage) != 0 {
		t.Errorf("the next day's usage: %v", usage)
	}
	prune(t, s, noon.Add(account.HistoryAge+48*time.Hour), 1)
	events, _, _ := s.Events(t.Context(), "", 0, 10)
	if usage := must(s.Usage(t.Context(), "", "", "")); len(usage)+len(events) != 0 {
		t.Errorf("past their age: %v and %v", usage, events)
	}
}

func theAuditLogPagesWithoutGapsOrRepeats(t *testing.T, s store.Store) {
	for i := range 9 {
		check(t, s.Audit(t.Context(), &api.AuditEvent{Tenant: []string{"a", "b"}[i%2], Detail: fmt.Sprint(i)}))
	}
	var seen []string
	for cursor := int64(0); ; {
		events, next, err := s.Events(t.Context(), "a", cursor, 2)
		check(t, err)
		for _, event := range events {
			seen = append(seen, event.GetDetail())
		}
		if cursor = next; next == 0 {
			break
		}
	}
	if !slices.Equal(seen, []string{"8", "6", "4", "2", "0"}) {
		t.Errorf("saw %v", seen)
	}
}

func TestEveryAcknowledgedRecordSurvivesSIGKILL(t *testing.T) {
	if path := os.Getenv("STORE_TEST_WRITER"); path != "" {
		s := openAt(t, path)
		for i := range 100_000 {
			record := active(i, "a")
			check(t, s.Create(t.Context(), record, eventOf(record)))
			fmt.Println(record.Lease.GetId())
		}
		return
	}
	path := filepath.Join(t.TempDir(), "records.db")
	writer := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	writer.Env = append(os.Environ(), "STORE_TEST_WRITER="+path)
	lines := bufio.NewScanner(must(writer.StdoutPipe()))
	check(t, writer.Start())
	var acknowledged []string
	for lines.Scan() {
		if acknowledged = append(acknowledged, lines.Text()); len(acknowledged) == 100 {
			check(t, writer.Process.Kill())
		}
	}
	if err := writer.Wait(); err == nil || len(acknowledged) < 100 {
		t.Fatalf("the writer was not killed at work: %v, after %q", err, acknowledged)
	}
	s := openAt(t, path)
	for _, id := range acknowledged {
		if _, err := s.Get(t.Context(), id); err != nil {
			t.Fatalf("%s: %v", id, err)
		}
	}
}

func TestAWriteThatFailsLeavesNothingAndSparesThoseThatShareItsCommit(t *testing.T) {
	const writers, each = 16, 80
	s := openAt(t, fromSQL(t, string(must(os.ReadFile("testdata/format-2.sql")))+
		"CREATE TRIGGER broken BEFORE INSERT ON audit WHEN new.tenant = 'bad' BEGIN SELECT RAISE(FAIL, 'no room'); END"))
	var all sync.WaitGroup
	for w := range writers {
		all.Go(func() {
			for i := range each {
				record := active(100+w*each+i, []string{"good", "good", "good", "bad"}[(w+i)%4])
				err := s.Create(t.Context(), record, eventOf(record))
				_, missing := s.Get(t.Context(), record.Lease.GetId())
				if bad := record.Lease.GetContract().GetTenant() == "bad"; (err != nil) != bad || (missing != nil) != bad {
					t.Errorf("%v: %v, and then %v", record.Lease, err, missing)
				}
			}
		})
	}
	all.Wait()
	if events, _, _ := s.Events(t.Context(), "good", 0, writers*each); len(events) != writers*each*3/4 {
		t.Errorf("%d audit events", len(events))
	}
}

func fromSQL(tb testing.TB, script string) string {
	path := filepath.Join(tb.TempDir(), "records.db")
	db := must(sql.Open("sqlite", path))
	must(db.Exec(script))
	check(tb, db.Close())
	return path
}

func TestFormatTwoIsStillRead(t *testing.T) {
	s := openAt(t, fromSQL(t, string(must(os.ReadFile("testdata/format-2.sql")))))
	record := must(s.GetByKey(t.Context(), "acme", "job-7"))
	if record.Lease.GetContract().GetSubject() != "alice" || record.Lease.GetEndReason() != api.EndReleased ||
		string(record.Receipt) != "{}" || string(record.Resume) != "\x03\x04" || !record.RetainUntil.Equal(noon.Add(time.Hour+time.Minute)) {
		t.Errorf("the lease: %+v", record)
	}
	if tenants := must(s.Tenants(t.Context())); len(tenants) != 1 || tenants[0].MaxLeases != 3 || tenants[0].Keys[0].SHA256 != "00ff" {
		t.Errorf("the tenants: %+v", tenants)
	}
	if usage := must(s.Usage(t.Context(), "acme", "", "")); len(usage) != 1 || usage[0].GetLeaseSeconds() != 60 {
		t.Errorf("the usage: %v", usage)
	}
	if events, _, _ := s.Events(t.Context(), "acme", 0, 9); len(events) != 1 || events[0].GetAction() != "lease.acquire" {
		t.Errorf("the audit log: %v", events)
	}
	whole(t, s, active(2, "acme"), 0, 0)
}

func TestWhatIsNotOurFormatIsRefusedByName(t *testing.T) {
	garbage := filepath.Join(t.TempDir(), "records.db")
	check(t, os.WriteFile(garbage, []byte(strings.Repeat("garbage ", 1000)), 0o600))
	for path, want := range map[string]string{fromSQL(t, "PRAGMA user_version = 99"): "format 99", garbage: "not a database"} {
		if _, err := store.OpenSQLite(t.Context(), path); err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), path) {
			t.Errorf("got %v, want %q and the path", err, want)
		}
	}
}

func BenchmarkCreate(b *testing.B) {
	s, i := open(b), 0
	for b.Loop() {
		i++
		record := active(i, "a")
		record.IdempotencyKey, record.Lease.EndDetail = fmt.Sprint(i*7919%100_003, i), strings.Repeat("x", 700)
		check(b, s.Create(b.Context(), record, eventOf(record)))
	}
}

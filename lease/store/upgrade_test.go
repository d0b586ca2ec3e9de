package store_test

import (
	"database/sql"
	"fmt"
	"os"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

// wantOldRecordsWeighed has end store leases as a release that kept no holdings did, before and after a store has been opened on them.
func wantOldRecordsWeighed(t *testing.T, end func(store.Record), open func() store.Store) {
	end(ended(withOutputs(active(1, "a"), stored(100), stored(20)), 0, time.Hour))
	end(ended(withOutputs(active(2, "a"), &api.Output{State: api.OutputMissing}), 0, time.Hour))
	end(ended(active(3, "a"), 0, 2*time.Hour))
	holds(t, open(), "a", 120, 1)

	end(ended(withOutputs(active(4, "a"), stored(3)), 0, 3*time.Hour))
	s := open()
	holds(t, s, "a", 123, 2)
	if left := prune(t, s, noon, 15_000); left != "4 3 1" {
		t.Errorf("with room for one, %s are left", left)
	}
	check(t, s.DropOutputs(t.Context(), active(4, "a").Lease.GetId(), nil))
	holds(t, s, "a", 120, 1)
	if left := prune(t, s, noon.Add(90*time.Minute), 15_000); left != "4" {
		t.Errorf("later, %s are left", left)
	}
	holds(t, s, "a", 0, 0)
}

func TestSQLiteWeighsWhatAnEarlierReleaseStored(t *testing.T) {
	path := fromSQL(t, string(must(os.ReadFile("testdata/format-2.sql")))+"DELETE FROM leases")
	db := must(sql.Open("sqlite", path))
	defer db.Close()
	wantOldRecordsWeighed(t, func(r store.Record) {
		id, body := r.Lease.GetId(), must(proto.Marshal(r.Lease))
		must(db.Exec(`INSERT INTO leases (id, tenant, state, template, subject, run_id, labels, has_outputs, idempotency_key, seen_at, lease)
			VALUES (?, 'a', 'active', 'default', '', '', 'null', ?, '', 0, x'')`, id, len(r.Lease.GetOutputs()) > 0))
		must(db.Exec(`UPDATE leases SET state = 'ended', retain_until = ?, bytes = ?, lease = ?, receipt = ? WHERE id = ?`,
			r.RetainUntil.UnixNano(), 512+len(body)+len(r.Receipt), body, r.Receipt, id))
	}, func() store.Store { return openAt(t, path) })
	var format int
	if err := db.QueryRow("PRAGMA user_version").Scan(&format); format != 2 {
		t.Errorf("the earlier release would refuse format %d: %v", format, err)
	}
}

func TestRedisWeighsWhatNodesOfAnEarlierReleaseStore(t *testing.T) {
	server := redistest.Start(t)
	s := withTenants(t, join(t, configFor(t, server.URL(), nodeA)))
	const shard = "warmpool:{ca9781}:"
	wantOldRecordsWeighed(t, func(r store.Record) {
		id, body := r.Lease.GetId(), must(proto.Marshal(r.Lease))
		index, bytes := "ended", 512+len(body)+len(r.Receipt)
		if len(r.Lease.GetOutputs()) > 0 {
			index, bytes = "ended-with-outputs", 0
		}
		server.Do("hset", shard+"/"+id, "state", "ended", "stamp", fmt.Sprintf("%032d", 1), "lease", body, "key", "", "seen", 0,
			"receipt", r.Receipt, "retain", r.RetainUntil.UnixNano(), "bytes", bytes, "billed", 0)
		server.Do("zadd", shard+"a:all", 0, id)
		server.Do("zadd", shard+"a:"+index, r.RetainUntil.UnixMicro(), id)
		server.Do("hincrby", shard+"a:meta", "bytes", bytes)
	}, func() store.Store { return s })
}

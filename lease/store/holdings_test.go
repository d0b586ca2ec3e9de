package store_test

import (
	"bytes"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

func withOutputs(record store.Record, outputs ...*api.Output) store.Record {
	record.Lease.Outputs = outputs
	return record
}

func stored(size uint64) *api.Output { return &api.Output{State: api.OutputStored, SizeBytes: size} }

// holds takes each record for about 10,500 bytes, as ended makes them.
func holds(tb testing.TB, s store.Store, tenant string, outputBytes, records int64) {
	tb.Helper()
	got := must(s.Holdings(tb.Context(), tenant))
	if got.OutputBytes != outputBytes || got.KeptRecordBytes < records*10_500 || got.KeptRecordBytes > records*11_000 {
		tb.Errorf("%s holds %+v, want %d bytes of outputs and %d records", tenant, got, outputBytes, records)
	}
}

func holdingsFollowStoredOutputs(t *testing.T, s store.Store) {
	ctx, holes := t.Context(), stored(15<<30)
	holes.StoredBytes = new(uint64(0))
	first := withOutputs(active(1, "a"), stored(5<<30), holes, &api.Output{State: api.OutputFailed, SizeBytes: 9})
	whole(t, s, first, 0, time.Hour)
	whole(t, s, withOutputs(active(2, "a"), stored(7)), 0, 2*time.Hour)
	whole(t, s, active(3, "a"), 0, time.Hour)
	running := withOutputs(active(4, "a"), stored(100))
	check(t, s.Create(ctx, running, nil))
	holds(t, s, "a", 5<<30+7, 2)
	holds(t, s, "b", 0, 0)

	want(t, "a running lease", s.DropOutputs(ctx, running.Lease.GetId(), nil), store.ErrNotEnded)
	want(t, "no lease", s.DropOutputs(ctx, active(5, "a").Lease.GetId(), nil), store.ErrNotFound)
	for range 2 {
		check(t, s.DropOutputs(ctx, first.Lease.GetId(), eventOf(first)))
		holds(t, s, "a", 7, 1)
	}
	got := must(s.Get(ctx, first.Lease.GetId()))
	if outputs := got.Lease.GetOutputs(); outputs[0].GetState() != api.OutputDeleted || outputs[1].GetState() != api.OutputDeleted ||
		outputs[2].GetState() != api.OutputFailed || !bytes.Equal(got.Receipt, ended(first, 0, 0).Receipt) {
		t.Errorf("its outputs are %v, and its receipt has %d bytes", outputs, len(got.Receipt))
	}
	if events, _, _ := s.Events(ctx, "a", 0, 10); len(events) != 4 {
		t.Errorf("%d events for three acquires and one deletion", len(events))
	}
	if left := prune(t, s, noon, 1); left != "4 2" {
		t.Errorf("with no room, %s are left", left)
	}
	prune(t, s, noon.Add(3*time.Hour), 1)
	holds(t, s, "a", 0, 0)
}

func aRecordWithNoStoredOutputCountsLikeAnyOther(t *testing.T, s store.Store) {
	for i, state := range []string{api.OutputMissing, api.OutputFailed, api.OutputStored, api.OutputMissing} {
		whole(t, s, withOutputs(active(i+1, "a"), &api.Output{State: state}), 0, time.Duration(i+1)*time.Hour)
	}
	if left := prune(t, s, noon, 15_000); left != "4 3" {
		t.Errorf("%s are left", left)
	}
}

func theHeaviestTenantsRecordsGoFirst(t *testing.T, s store.Store) {
	for i := 1; i <= 12; i++ {
		tenant := "b"
		if i <= 3 {
			tenant = "a"
		}
		whole(t, s, active(i, tenant), 0, time.Duration(i)*time.Hour)
	}
	if left := prune(t, s, noon, 76_000); left != "12 11 10 9 3 2 1" {
		t.Errorf("with room for seven, %s are left", left)
	}
	if left := prune(t, s, noon, 44_000); left != "12 11 3 2" {
		t.Errorf("with room for four, %s are left", left)
	}
}

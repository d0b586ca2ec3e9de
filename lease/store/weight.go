package store

import (
	"maps"
	"math"
	"slices"

	"github.com/warmpool/warmpool/lease/api"
)

// rowOverhead stands for a record's small columns and index entries.
const rowOverhead = 512

// Holdings is what a tenant's ended leases keep until their retention is over.
type Holdings struct {
	// OutputBytes is the room that their stored outputs take.
	OutputBytes int64
	// KeptRecordBytes is the size of the records that have stored outputs, and so are not pruned early.
	KeptRecordBytes int64
}

// storedOutputs returns the room that a lease's outputs take, and whether any is stored.
func storedOutputs(lease *api.Lease) (bytes int64, kept bool) {
	for _, output := range lease.GetOutputs() {
		if output.GetState() != api.OutputStored {
			continue
		}
		size := output.GetSizeBytes()
		if output.StoredBytes != nil {
			size = output.GetStoredBytes()
		}
		bytes, kept = bytes+int64(size), true
	}
	return bytes, kept
}

// dropOutputs reports whether the lease had a stored output.
func dropOutputs(lease *api.Lease) (changed bool) {
	for _, output := range lease.GetOutputs() {
		if output.GetState() == api.OutputStored {
			output.State, changed = api.OutputDeleted, true
		}
	}
	return changed
}

// fairShare is the size to which the largest of sizes must be cut for all to fit in room.
func fairShare(sizes []int64, room int64) int64 {
	for i, size := range slices.Sorted(slices.Values(sizes)) {
		if share := room / int64(len(sizes)-i); size > share {
			return share
		}
		room -= size
	}
	return math.MaxInt64
}

// heaviest names the tenant whose records go next for all to fit in room, and how many bytes of them. That is 0 if they fit.
func heaviest(weights map[string]int64, room int64) (tenant string, excess int64) {
	var most, total int64
	for _, name := range slices.Sorted(maps.Keys(weights)) {
		total += weights[name]
		if weights[name] > most {
			tenant, most = name, weights[name]
		}
	}
	return tenant, max(min(total-room, most-fairShare(slices.Collect(maps.Values(weights)), room)), 0)
}

package store

import (
	"maps"
	"slices"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

// OtherSubjects is the subject under which usage is summed where there is no room to keep its subjects apart.
const OtherSubjects = "(other)"

// usageOverhead stands for a row of usage in memory, without its names.
const usageOverhead = 128

func day(t time.Time) string { return t.UTC().Format(time.DateOnly) }

// usageSums adds up rows of usage, in any order. A subject is kept apart from its first
// row on or not at all, so every sum is whole.
type usageSums struct {
	// sums has leases and microseconds by tenant, subject and template, and bytes their size by tenant.
	sums  map[[3]string][2]int64
	bytes map[string]int
}

func newUsageSums() *usageSums {
	return &usageSums{sums: map[[3]string][2]int64{}, bytes: map[string]int{}}
}

func (u *usageSums) add(tenant, subject, template string, leases, microseconds int64) {
	key := [3]string{tenant, subject, template}
	sum, known := u.sums[key]
	switch {
	case known:
	case u.bytes[tenant] < account.UsageBytes:
		u.bytes[tenant] += usageOverhead + len(subject) + len(template)
	default:
		key[1] = OtherSubjects
		sum = u.sums[key]
	}
	u.sums[key] = [2]int64{sum[0] + leases, sum[1] + microseconds}
}

func (u *usageSums) rows() (usage []*api.Usage) {
	for _, key := range slices.SortedFunc(maps.Keys(u.sums), func(a, b [3]string) int { return slices.Compare(a[:], b[:]) }) {
		sum := u.sums[key]
		usage = append(usage, &api.Usage{Tenant: key[0], Subject: key[1], Template: key[2], Leases: uint32(sum[0]), LeaseSeconds: float64(sum[1]) / 1e6})
	}
	return usage
}

package store

import (
	"context"
	"hash/maphash"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"

	"github.com/warmpool/warmpool/lease/api"
)

var foldScript = script("fold")

// billedDay is one hash of usage. A field is "n" for the count or "t" for the time, then the template, whose name has no space, and the subject.
type billedDay struct{ tenant, day string }

func (d billedDay) key() string { return tenantKey(d.tenant) + "usage:" + d.day }

// billedDays returns each tenant's days in order.
func (r *Redis) billedDays(ctx context.Context, tenants []string, wanted func(day string) bool) (days []billedDay, err error) {
	sets, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.StringSliceCmd {
		return p.SMembers(ctx, tenantKey(tenant)+"days")
	})
	for i, set := range sets {
		for _, day := range slices.Sorted(slices.Values(set.Val())) {
			if wanted(day) {
				days = append(days, billedDay{tenants[i], day})
			}
		}
	}
	return days, err
}

// Usage implements Store.
func (r *Redis) Usage(ctx context.Context, tenant, from, to string) (usage []*api.Usage, err error) {
	done, err := r.turns.take(ctx, tenant)
	if err != nil {
		return nil, err
	}
	defer done()
	tenants, err := r.names(ctx, tenant)
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(slices.Values(tenants)) {
		rows, err := r.usageOf(ctx, name, func(day string) bool { return day >= from && (to == "" || day <= to) })
		if err != nil {
			return nil, err
		}
		usage = append(usage, rows...)
	}
	return usage, nil
}

// usageOf reads again if rows were folded meanwhile, since it may have counted those twice, or not at all.
func (r *Redis) usageOf(ctx context.Context, tenant string, wanted func(day string) bool) ([]*api.Usage, error) {
	var sums *usageSums
	for before := ""; ; {
		folds, err := ask(ctx, r, func(p redis.Pipeliner) *redis.StringCmd { return p.HGet(ctx, tenantKey(tenant)+"meta", "folds") })
		if err != nil {
			return nil, err
		}
		if sums != nil && folds.Val() == before {
			return sums.rows(), nil
		}
		sums, before = newUsageSums(), folds.Val()
		days, err := r.billedDays(ctx, []string{tenant}, wanted)
		if err != nil {
			return nil, err
		}
		const daysAtOnce = 16
		for some := range slices.Chunk(days, daysAtOnce) {
			if err := r.sumDays(ctx, some, sums); err != nil {
				return nil, err
			}
		}
	}
}

func (r *Redis) sumDays(ctx context.Context, days []billedDay, sums *usageSums) error {
	// A scan may return a field twice.
	seed, seen, cursors := maphash.MakeSeed(), map[uint64]bool{}, map[billedDay]uint64{}
	for len(days) > 0 {
		pages, err := gather(ctx, r, days, func(p redis.Pipeliner, d billedDay) *redis.ScanCmd {
			return p.HScan(ctx, d.key(), cursors[d], "", scanBatch)
		})
		if err != nil {
			return err
		}
		var more []billedDay
		for i, page := range pages {
			d := days[i]
			pairs, cursor := page.Val()
			for pair := range slices.Chunk(pairs, 2) {
				id := maphash.Comparable(seed, [2]string{d.day, pair[0]})
				if seen[id] {
					continue
				}
				seen[id] = true
				template, subject, _ := strings.Cut(pair[0][1:], " ")
				value, _ := strconv.ParseInt(pair[1], 10, 64)
				if pair[0][0] == 'n' {
					sums.add(d.tenant, subject, template, value, 0)
				} else {
					sums.add(d.tenant, subject, template, 0, value)
				}
			}
			if cursor != 0 {
				more, cursors[d] = append(more, d), cursor
			}
		}
		days = more
	}
	return nil
}

// pruneUsage deletes the days before first, and folds each tenant's oldest rows until it is within its bound.
func (r *Redis) pruneUsage(ctx context.Context, tenants []string, first string) error {
	days, err := r.billedDays(ctx, tenants, func(string) bool { return true })
	if err != nil {
		return err
	}
	fields, err := gather(ctx, r, days, func(p redis.Pipeliner, d billedDay) *redis.IntCmd {
		if d.day < first {
			p.Unlink(ctx, d.key())
			p.SRem(ctx, tenantKey(d.tenant)+"days", d.day)
		}
		return p.HLen(ctx, d.key())
	})
	if err != nil {
		return err
	}
	rows := map[string]int64{}
	for i, count := range fields {
		rows[days[i].tenant] += count.Val() / 2
	}
	bound := min(r.bounds.usageRows, r.shareOfMemory(slices.Collect(maps.Values(rows)), usageRowMemory))
	for _, d := range days {
		for cursor := "0"; rows[d.tenant] > bound; {
			answer, err := foldScript.Run(ctx, r.client, []string{d.key(), tenantKey(d.tenant) + "meta"}, cursor, OtherSubjects, rows[d.tenant]-bound).StringSlice()
			if err != nil {
				return unreachable(err)
			}
			folded, _ := strconv.ParseInt(answer[1], 10, 64)
			rows[d.tenant] -= folded
			cursor = answer[0]
			if cursor == "0" {
				break
			}
		}
	}
	return nil
}

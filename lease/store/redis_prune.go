package store

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/warmpool/warmpool/lease/api"
)

var pruneScript = script("prune")

// Prunable implements Store. A lease with outputs is left to its own node, which may have them on its disk, while that is in the pool.
func (r *Redis) Prunable(ctx context.Context, now time.Time, maxBytes int64) ([]*api.Lease, error) {
	tenants, err := r.names(ctx, "")
	if err != nil {
		return nil, err
	}
	plain, err := r.oldest(ctx, tenants, false)
	if err != nil {
		return nil, err
	}
	withOutputs, err := r.oldest(ctx, tenants, true)
	if err != nil {
		return nil, err
	}
	nodes, err := ask(ctx, r, func(p redis.Pipeliner) *redis.StringSliceCmd { return p.HKeys(ctx, poolKey+"nodes") })
	if err != nil {
		return nil, err
	}
	theirs := func(id string) bool { return NodeOf(id) != r.node && slices.Contains(nodes.Val(), NodeOf(id)) }
	var spare, old []string
	for i, z := range slices.Concat(plain, withOutputs) {
		id, _ := z.Member.(string)
		if i < len(plain) {
			spare = append(spare, id)
		} else if theirs(id) {
			continue
		}
		if int64(z.Score) <= now.UnixMicro() {
			old = append(old, id)
		}
	}
	if len(old) == 0 {
		if old, err = r.excess(ctx, tenants, spare, maxBytes); err != nil {
			return nil, err
		}
	}
	return r.leases(ctx, old)
}

func (r *Redis) oldest(ctx context.Context, tenants []string, outputs bool) (oldest []redis.Z, err error) {
	pages, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.ZSliceCmd {
		return p.ZRangeWithScores(ctx, endedKey(tenant, outputs), 0, pruneBatch-1)
	})
	for _, page := range pages {
		oldest = append(oldest, page.Val()...)
	}
	slices.SortFunc(oldest, func(a, b redis.Z) int { return cmp.Compare(a.Score, b.Score) })
	return oldest[:min(len(oldest), pruneBatch)], err
}

// excess returns as many of ids, from the first, as take all records above maxBytes.
func (r *Redis) excess(ctx context.Context, tenants, ids []string, maxBytes int64) ([]string, error) {
	var keys []string
	for _, tenant := range tenants {
		keys = append(keys, tenantKey(tenant)+"meta")
	}
	for _, id := range ids {
		keys = append(keys, leaseKey(id))
	}
	sizes, err := gather(ctx, r, keys, func(p redis.Pipeliner, key string) *redis.StringCmd { return p.HGet(ctx, key, "bytes") })
	over := -maxBytes
	for i, size := range sizes {
		bytes, _ := size.Int64()
		switch {
		case i < len(tenants):
			over += bytes
		case over <= 0:
			return ids[:i-len(tenants)], nil
		default:
			over -= bytes
		}
	}
	return ids, err
}

// Prune implements Store.
func (r *Redis) Prune(ctx context.Context, now time.Time, ids []string) error {
	leases, err := r.leases(ctx, ids)
	if err != nil {
		return err
	}
	if len(ids) == 0 {
		return r.pruneHistory(ctx, now.Add(-HistoryAge))
	}
	byTenant := map[string][]string{}
	for _, lease := range leases {
		tenant := lease.GetContract().GetTenant()
		byTenant[tenant] = append(byTenant[tenant], lease.GetId())
	}
	for tenant, ids := range byTenant {
		prefix := tenantKey(tenant)
		keys := []string{prefix + "meta", prefix + "all", prefix + "keys", endedKey(tenant, false), endedKey(tenant, true)}
		var args []any
		for _, id := range ids {
			keys, args = append(keys, leaseKey(id)), append(args, id)
		}
		if _, err := r.run(ctx, pruneScript, keys, args...); err != nil {
			return err
		}
	}
	return nil
}

func (r *Redis) pruneHistory(ctx context.Context, horizon time.Time) error {
	tenants, err := r.names(ctx, "")
	if err != nil {
		return err
	}
	days, err := r.billedDays(ctx, tenants, func(billed string) bool { return billed < day(horizon) })
	if err != nil {
		return err
	}
	if _, err := gather(ctx, r, days, func(p redis.Pipeliner, d billedDay) *redis.IntCmd {
		p.Del(ctx, d.key())
		return p.SRem(ctx, tenantKey(d.tenant)+"days", d.day)
	}); err != nil {
		return err
	}
	first := strconv.FormatInt(max(horizon.UnixMicro(), 0), 10)
	lengths, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.IntCmd {
		p.XTrimMinID(ctx, changesKey(tenant), first)
		p.XTrimMinID(ctx, tenantKey(tenant)+"audit", first)
		return p.XLen(ctx, tenantKey(tenant)+"audit")
	})
	if err != nil {
		return err
	}
	// The longest logs are cut to one length, so that a busy tenant does not push out a quiet one's.
	slices.SortFunc(lengths, func(a, b *redis.IntCmd) int { return cmp.Compare(a.Val(), b.Val()) })
	room := int64(MaxLeaseEvents)
	for i, length := range lengths {
		if share := room / int64(len(lengths)-i); length.Val() > share {
			_, err = gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.IntCmd {
				return p.XTrimMaxLen(ctx, tenantKey(tenant)+"audit", share)
			})
			break
		}
		room -= length.Val()
	}
	return err
}

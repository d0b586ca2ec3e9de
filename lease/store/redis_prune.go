package store

import (
	"context"
	"errors"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

var pruneScript = script("prune")

// Prunable implements Store.
func (r *Redis) Prunable(ctx context.Context, now time.Time, maxBytes int64) (leases []*api.Lease, err error) {
	tenants, err := r.names(ctx, "")
	if err != nil {
		return nil, err
	}
	if err := r.weighOld(ctx, tenants); err != nil {
		return nil, err
	}
	ids, err := r.expired(ctx, tenants, now)
	if err == nil && len(ids) == 0 {
		ids, err = r.excess(ctx, tenants, maxBytes)
	}
	if err != nil {
		return nil, err
	}
	bytes := 0
	err = r.visitLeases(ctx, ids, func(lease *api.Lease, size int) bool {
		if lease.GetState() == api.StateEnded {
			leases, bytes = append(leases, lease), bytes+size
		}
		return len(leases) < pruneBatch && bytes < account.PageBytes
	})
	return leases, err
}

// expired returns some leases that are past their retention. One with stored outputs is
// left to its own node, which may have them on its disk, while that is in the pool.
func (r *Redis) expired(ctx context.Context, tenants []string, now time.Time) (ids []string, err error) {
	nodes, err := ask(ctx, r, func(p redis.Pipeliner) *redis.StringSliceCmd { return p.HKeys(ctx, poolKey+"nodes") })
	if err != nil {
		return nil, err
	}
	theirs := func(id string) bool { return NodeOf(id) != r.node && slices.Contains(nodes.Val(), NodeOf(id)) }
	for _, index := range []string{plainIndex, keptIndex} {
		for offset, full := int64(0), true; full && (offset == 0 || len(ids) == 0); offset += pruneBatch {
			pages, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.StringSliceCmd {
				return p.ZRangeByScore(ctx, tenantKey(tenant)+index,
					&redis.ZRangeBy{Min: "-inf", Max: strconv.FormatInt(now.UnixMicro(), 10), Offset: offset, Count: pruneBatch})
			})
			if err != nil {
				return nil, err
			}
			full = false
			for _, page := range pages {
				full = full || len(page.Val()) == pruneBatch
				ids = append(ids, slices.DeleteFunc(page.Val(), func(id string) bool { return index == keptIndex && theirs(id) })...)
			}
		}
	}
	return ids, nil
}

// excess returns some of the heaviest tenant's leases, if all records are above maxBytes.
func (r *Redis) excess(ctx context.Context, tenants []string, maxBytes int64) ([]string, error) {
	sums, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.StringCmd {
		return p.HGet(ctx, tenantKey(tenant)+"meta", "bytes")
	})
	weights := map[string]int64{}
	for i, sum := range sums {
		weights[tenants[i]], _ = sum.Int64()
	}
	tenant, excess := heaviest(weights, maxBytes)
	if err != nil || excess == 0 {
		return nil, err
	}
	oldest, err := ask(ctx, r, func(p redis.Pipeliner) *redis.StringSliceCmd {
		return p.ZRange(ctx, tenantKey(tenant)+plainIndex, 0, pruneBatch-1)
	})
	if err != nil {
		return nil, err
	}
	ids := oldest.Val()
	sizes, err := gather(ctx, r, ids, func(p redis.Pipeliner, id string) *redis.StringCmd { return p.HGet(ctx, leaseKey(id), "bytes") })
	for i, size := range sizes {
		if excess <= 0 {
			return ids[:i], nil
		}
		bytes, _ := size.Int64()
		excess -= bytes
	}
	return ids, err
}

// Prune implements Store.
func (r *Redis) Prune(ctx context.Context, now time.Time, ids []string) error {
	if len(ids) == 0 {
		return r.pruneHistory(ctx, now.Add(-account.HistoryAge))
	}
	byTenant := map[string][]string{}
	err := r.visitLeases(ctx, ids, func(lease *api.Lease, _ int) bool {
		tenant := lease.GetContract().GetTenant()
		byTenant[tenant] = append(byTenant[tenant], lease.GetId())
		return true
	})
	if err != nil {
		return err
	}
	for tenant, ids := range byTenant {
		prefix := tenantKey(tenant)
		keys := []string{prefix + "meta", prefix + "all", prefix + "keys", prefix + plainIndex, prefix + keptIndex, prefix + unweighedIndex}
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
	return errors.Join(r.pruneUsage(ctx, tenants, day(horizon)), r.pruneEvents(ctx, tenants, horizon))
}

func (r *Redis) pruneEvents(ctx context.Context, tenants []string, horizon time.Time) error {
	var streams []string
	bounds := map[string]int64{}
	for _, tenant := range tenants {
		leases, changes := tenantKey(tenant)+"audit", changesKey(tenant)
		streams, bounds[leases], bounds[changes] = append(streams, leases, changes), r.bounds.leaseEvents, r.bounds.tenantEvents
	}
	first := strconv.FormatInt(max(horizon.UnixMicro(), 0), 10)
	counts, err := gather(ctx, r, streams, func(p redis.Pipeliner, stream string) *redis.IntCmd {
		p.XTrimMinID(ctx, stream, first)
		p.XTrimMaxLen(ctx, stream, bounds[stream])
		return p.XLen(ctx, stream)
	})
	var lengths []int64
	for _, count := range counts {
		lengths = append(lengths, count.Val())
	}
	if share := r.shareOfMemory(lengths, eventMemory); share < math.MaxInt64 {
		_, err = gather(ctx, r, streams, func(p redis.Pipeliner, stream string) *redis.IntCmd { return p.XTrimMaxLen(ctx, stream, share) })
	}
	return err
}

// What an audit event and a row of usage take in Redis, at a guess that is above the usual.
const eventMemory, usageRowMemory = 128, 512

// shareOfMemory is the length to which the longest of the tenants' events or usage are cut, so
// that all take a quarter of maxBytes. It binds only a Redis that they could otherwise fill for good.
func (r *Redis) shareOfMemory(lengths []int64, each int64) int64 {
	const least = 5000
	if !r.limited {
		return math.MaxInt64
	}
	return fairShare(lengths, max(r.maxBytes/4/each, least))
}

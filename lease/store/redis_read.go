package store

import (
	"cmp"
	"context"
	"slices"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

// scanBatch is how many items one round trip asks for, so that Redis never runs long.
const scanBatch = 500

// Get implements Store. It knows of what waits in the outbox.
func (r *Redis) Get(ctx context.Context, id string) (Record, error) {
	w := r.outbox.newest(id)
	switch {
	case NodeOf(id) == "":
		return Record{}, ErrNotFound
	case w != nil && w.Op != "void":
		return recordOf(w.Fields)
	}
	fields, err := ask(ctx, r, func(p redis.Pipeliner) *redis.MapStringStringCmd { return p.HGetAll(ctx, leaseKey(id)) })
	if err != nil {
		return Record{}, err
	}
	record, err := recordOf(fields.Val())
	// A record that waits to be taken back is none, unless the pool has ended it first. Then it stays.
	if err == nil && w != nil && record.Lease.GetState() != api.StateEnded {
		return Record{}, ErrNotFound
	}
	return record, err
}

// GetByKey implements Store.
func (r *Redis) GetByKey(ctx context.Context, tenant, idempotencyKey string) (Record, error) {
	id, err := ask(ctx, r, func(p redis.Pipeliner) *redis.StringCmd { return p.HGet(ctx, tenantKey(tenant)+"keys", idempotencyKey) })
	if err != nil {
		return Record{}, err
	}
	return r.Get(ctx, id.Val())
}

// names is the one tenant or, for "", all.
func (r *Redis) names(ctx context.Context, tenant string) ([]string, error) {
	if tenant != "" {
		return []string{tenant}, nil
	}
	names, err := ask(ctx, r, func(p redis.Pipeliner) *redis.StringSliceCmd { return p.HKeys(ctx, poolKey+"tenants") })
	if err != nil {
		return nil, err
	}
	return names.Val(), nil
}

// List implements Store.
func (r *Redis) List(ctx context.Context, filter Filter) ([]*api.Lease, error) {
	return list(ctx, r, filter)
}

// Page implements Store. It merges the tenants' indexes a batch at a time, and filters here.
func (r *Redis) Page(ctx context.Context, filter Filter) ([]*api.Lease, string, error) {
	done, err := r.turns.take(ctx, filter.Tenant)
	if err != nil {
		return nil, "", err
	}
	defer done()
	tenants, err := r.names(ctx, filter.Tenant)
	if err != nil {
		return nil, "", err
	}
	index := "all"
	if filter.unfinished() {
		index = "unfinished"
	}
	p := &page{Filter: filter}
	for before, batch := filter.Before, min(filter.Limit, scanBatch)+1; len(tenants) > 0 && p.next == ""; batch = scanBatch {
		var ids []string
		if ids, tenants, err = r.idsBelow(ctx, tenants, index, before, batch); err != nil || len(ids) == 0 {
			return p.leases, "", err
		}
		before = ids[len(ids)-1]
		ids = slices.DeleteFunc(ids, func(id string) bool { return filter.Node != "" && NodeOf(id) != filter.Node })
		if err := r.visitLeases(ctx, ids, func(lease *api.Lease, size int) bool { return p.examine(lease.GetId(), lease, size) }); err != nil {
			return nil, "", err
		}
	}
	return p.leases, p.next, nil
}

// idsBelow returns the highest IDs of an index, and the tenants that may have more.
func (r *Redis) idsBelow(ctx context.Context, tenants []string, index, before string, count int) (ids, more []string, err error) {
	bound := "+"
	if before != "" {
		bound = "(" + before
	}
	pages, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.StringSliceCmd {
		return p.ZRevRangeByLex(ctx, tenantKey(tenant)+index, &redis.ZRangeBy{Min: "-", Max: bound, Count: int64(count)})
	})
	for i, page := range pages {
		if len(page.Val()) > 0 {
			ids, more = append(ids, page.Val()...), append(more, tenants[i])
		}
	}
	slices.SortFunc(ids, func(a, b string) int { return cmp.Compare(b, a) })
	if len(ids) < count {
		return ids, nil, err
	}
	return ids[:count], more, err
}

// visitLeases reads leases in order, about account.PageBytes at a time, for as long as visit wants more. It leaves out those that were pruned meanwhile.
func (r *Redis) visitLeases(ctx context.Context, ids []string, visit func(lease *api.Lease, size int) (more bool)) error {
	for ids := range slices.Chunk(ids, scanBatch) {
		sizes, err := gather(ctx, r, ids, func(p redis.Pipeliner, id string) *redis.IntCmd { return p.HStrLen(ctx, leaseKey(id), "lease") })
		if err != nil {
			return err
		}
		for start, end := 0, 0; start < len(ids); start = end {
			for bytes := int64(0); end < len(ids) && bytes < account.PageBytes; end++ {
				bytes += sizes[end].Val()
			}
			bodies, err := gather(ctx, r, ids[start:end], func(p redis.Pipeliner, id string) *redis.StringCmd { return p.HGet(ctx, leaseKey(id), "lease") })
			if err != nil {
				return err
			}
			for _, body := range bodies {
				text, missing := body.Bytes()
				if missing != nil {
					continue
				}
				lease := &api.Lease{}
				if err := proto.Unmarshal(text, lease); err != nil || !visit(lease, len(text)) {
					return err
				}
			}
		}
	}
	return nil
}

// Held counts each tenant's leases against its quota, over all nodes.
func (r *Redis) Held(ctx context.Context, tenants []string) (counts []uint32, err error) {
	sizes, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.IntCmd { return p.SCard(ctx, tenantKey(tenant)+"held") })
	for _, size := range sizes {
		counts = append(counts, uint32(size.Val()))
	}
	return counts, err
}

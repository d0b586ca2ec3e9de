package store

import (
	"context"
	"errors"
	"strconv"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

var reweighScript = script("reweigh")

// A tenant's indexes of ended leases, by their retention. common.lua says what each holds.
const plainIndex, keptIndex, unweighedIndex = "ended", "kept", "ended-with-outputs"

// weightOf is the last two arguments of weigh in common.lua.
func weightOf(record Record, body []byte) (bytes int, outputBytes string) {
	if size, kept := storedOutputs(record.Lease); kept {
		outputBytes = strconv.FormatInt(size, 10)
	}
	return rowOverhead + len(body) + len(record.Receipt), outputBytes
}

// Holdings implements Store.
func (r *Redis) Holdings(ctx context.Context, tenant string) (Holdings, error) {
	for {
		var sums *redis.SliceCmd
		unweighed, err := ask(ctx, r, func(p redis.Pipeliner) *redis.IntCmd {
			sums = p.HMGet(ctx, tenantKey(tenant)+"meta", "output_bytes", "kept_bytes")
			return p.ZCard(ctx, tenantKey(tenant)+unweighedIndex)
		})
		if err != nil {
			return Holdings{}, err
		}
		if unweighed.Val() == 0 {
			var held struct {
				OutputBytes     int64 `redis:"output_bytes"`
				KeptRecordBytes int64 `redis:"kept_bytes"`
			}
			err := sums.Scan(&held)
			return Holdings(held), unreachable(err)
		}
		if err := r.weighOld(ctx, []string{tenant}); err != nil {
			return Holdings{}, err
		}
	}
}

// weighOld counts the outputs of the leases that ended under a release which kept no such sums. Its nodes may still be running.
func (r *Redis) weighOld(ctx context.Context, tenants []string) error {
	for len(tenants) > 0 {
		pages, err := gather(ctx, r, tenants, func(p redis.Pipeliner, tenant string) *redis.StringSliceCmd {
			return p.ZRange(ctx, tenantKey(tenant)+unweighedIndex, 0, pruneBatch-1)
		})
		if err != nil {
			return err
		}
		var more []string
		for i, page := range pages {
			for _, id := range page.Val() {
				if err := r.reweigh(ctx, tenants[i], id, false, nil); err != nil {
					return err
				}
			}
			if len(page.Val()) == pruneBatch {
				more = append(more, tenants[i])
			}
		}
		tenants = more
	}
	return nil
}

// DropOutputs implements Store.
func (r *Redis) DropOutputs(ctx context.Context, id string, event *api.AuditEvent) error {
	if r.outbox.newest(id) != nil {
		if err := r.Flush(ctx); r.outbox.newest(id) != nil {
			return errors.Join(ErrUnreachable, err)
		}
	}
	record, err := r.Get(ctx, id)
	if err != nil {
		return err
	}
	if record.Lease.GetState() != api.StateEnded {
		return ErrNotEnded
	}
	return r.reweigh(ctx, record.Lease.GetContract().GetTenant(), id, true, event)
}

// reweigh counts an ended lease anew, after it has dropped its outputs if asked to.
func (r *Redis) reweigh(ctx context.Context, tenant, id string, drop bool, event *api.AuditEvent) error {
	time, eventBody, err := eventFields(event)
	if err != nil {
		return err
	}
	prefix := tenantKey(tenant)
	keys := []string{leaseKey(id), prefix + "meta", prefix + plainIndex, prefix + keptIndex, prefix + unweighedIndex, prefix + "audit"}
	for {
		fields, err := ask(ctx, r, func(p redis.Pipeliner) *redis.MapStringStringCmd { return p.HGetAll(ctx, leaseKey(id)) })
		if err != nil {
			return err
		}
		// The script takes a lease that has no record out of the index.
		record, err := recordOf(fields.Val())
		if err != nil && !errors.Is(err, ErrNotFound) {
			return err
		}
		if drop && !dropOutputs(record.Lease) {
			return nil
		}
		body, err := proto.Marshal(record.Lease)
		if err != nil {
			return err
		}
		bytes, outputBytes := weightOf(record, body)
		answer, err := r.run(ctx, reweighScript, keys, id, fields.Val()["lease"], body, record.RetainUntil.UnixMicro(), bytes, outputBytes, time, eventBody)
		if answer != "changed" {
			return err
		}
	}
}

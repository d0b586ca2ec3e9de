package store

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

var tenantScript = script("tenant")

// changesKey is of the audit events about a tenant and its keys, which those about its leases never push out.
func changesKey(tenant string) string { return poolKey + "audit:" + tenant }

// Tenants implements Store.
func (r *Redis) Tenants(ctx context.Context) ([]Tenant, error) {
	bodies, err := ask(ctx, r, func(p redis.Pipeliner) *redis.StringSliceCmd { return p.HVals(ctx, poolKey+"tenants") })
	if err != nil {
		return nil, err
	}
	tenants := make([]Tenant, len(bodies.Val()))
	for i, body := range bodies.Val() {
		if err := json.Unmarshal([]byte(body), &tenants[i]); err != nil {
			return nil, err
		}
	}
	slices.SortFunc(tenants, func(a, b Tenant) int { return cmp.Compare(a.Name, b.Name) })
	return tenants, nil
}

// PutTenant implements Store, as durably as Redis is set to.
func (r *Redis) PutTenant(ctx context.Context, tenant Tenant, event *api.AuditEvent) error {
	body, err := json.Marshal(tenant)
	if err != nil {
		return err
	}
	time, eventBody, err := eventFields(event)
	if err != nil {
		return err
	}
	keys := []string{poolKey + "tenants", poolKey + "meta", changesKey(tenant.Name)}
	answer, err := r.run(ctx, tenantScript, keys, tenant.Name, tenant.Version, body, time, eventBody)
	if answer == "conflict" {
		return ErrConflict
	}
	return err
}

// Events implements Store. A cursor is a time, so a page takes in the few events of other tenants that tie with its last.
func (r *Redis) Events(ctx context.Context, tenant string, cursor int64, limit int) (events []*api.AuditEvent, next int64, err error) {
	done, err := r.turns.take(ctx, tenant)
	if err != nil {
		return nil, 0, err
	}
	defer done()
	tenants, err := r.names(ctx, tenant)
	if err != nil || cursor < 0 {
		return nil, 0, err
	}
	var streams []string
	for _, name := range tenants {
		streams = append(streams, changesKey(name), tenantKey(name)+"audit")
	}
	bound := "+"
	if cursor > 0 {
		bound = strconv.FormatInt(cursor-1, 10)
	}
	pages, err := gather(ctx, r, streams, func(p redis.Pipeliner, stream string) *redis.XMessageSliceCmd {
		return p.XRevRangeN(ctx, stream, bound, "-", int64(limit+1))
	})
	var all []redis.XMessage
	for _, page := range pages {
		all = append(all, page.Val()...)
	}
	timeOf := func(m redis.XMessage) int64 {
		time, _ := strconv.ParseInt(strings.TrimSuffix(m.ID, "-0"), 10, 64)
		return time
	}
	slices.SortStableFunc(all, func(a, b redis.XMessage) int { return cmp.Compare(timeOf(b), timeOf(a)) })
	for i, message := range all {
		if i >= limit && timeOf(message) != timeOf(all[i-1]) {
			return events, timeOf(all[i-1]), nil
		}
		body, _ := message.Values["event"].(string)
		event := &api.AuditEvent{}
		if err := proto.Unmarshal([]byte(body), event); err != nil {
			return nil, 0, err
		}
		events = append(events, event)
	}
	return events, 0, err
}

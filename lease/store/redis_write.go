package store

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
)

var writeScript = script("write")

// write is one call of write.lua, in a form that can wait in the outbox.
type write struct {
	Op    string `json:"op"`
	Epoch int64  `json:"epoch"`
	Stamp string `json:"stamp"`
	// Fields are the record's, as its hash holds them.
	Fields map[string][]byte `json:"fields"`
	Event  []byte            `json:"event"`
	// Time is the event's, in microseconds.
	Time int64 `json:"time"`

	record Record
}

func stampOf(epoch, count int64) string { return fmt.Sprintf("%016d%016d", epoch, count) }

func (r *Redis) newWrite(op string, record Record, event *api.AuditEvent) (*write, error) {
	epoch := r.epoch.Load()
	w := &write{Op: op, Epoch: epoch, Stamp: stampOf(epoch, r.writes.Add(1)), record: record}
	body, err := proto.Marshal(record.Lease)
	if err != nil {
		return nil, err
	}
	w.Fields = map[string][]byte{
		"lease": body, "key": []byte(record.IdempotencyKey), "mac": record.RequestMAC, "seen": strconv.AppendInt(nil, record.SeenAt.UnixNano(), 10),
		"resume": record.Resume,
	}
	if record.Lease.GetState() == api.StateEnded {
		w.Fields["receipt"], w.Fields["retain"] = record.Receipt, strconv.AppendInt(nil, record.RetainUntil.UnixNano(), 10)
	}
	w.Time, w.Event, err = eventFields(event)
	return w, err
}

func eventFields(event *api.AuditEvent) (microseconds int64, body []byte, err error) {
	if event == nil {
		return 0, nil, nil
	}
	body, err = proto.Marshal(event)
	return event.GetTime().AsTime().UnixMicro(), body, err
}

func recordOf[Text string | []byte](fields map[string]Text) (Record, error) {
	if len(fields["lease"]) == 0 {
		return Record{}, ErrNotFound
	}
	record := Record{Lease: &api.Lease{}, IdempotencyKey: string(fields["key"]), RequestMAC: []byte(fields["mac"])}
	if len(fields["resume"]) > 0 {
		record.Resume = []byte(fields["resume"])
	}
	if len(fields["receipt"]) > 0 {
		record.Receipt = []byte(fields["receipt"])
	}
	seen, _ := strconv.ParseInt(string(fields["seen"]), 10, 64)
	record.SeenAt = time.Unix(0, seen)
	if retain, err := strconv.ParseInt(string(fields["retain"]), 10, 64); err == nil {
		record.RetainUntil = time.Unix(0, retain)
	}
	return record, proto.Unmarshal([]byte(fields["lease"]), record.Lease)
}

// holdsQuota is true while a lease is active, and while its instance is held for its outputs.
func holdsQuota(lease *api.Lease) bool {
	return lease.GetState() == api.StateActive || lease.GetState() == api.StateEnding && slices.ContainsFunc(lease.GetOutputs(), (*api.Output).Pending)
}

func (r *Redis) send(w *write) error {
	record, lease, contract := w.record, w.record.Lease, w.record.Lease.GetContract()
	prefix, today := tenantKey(contract.GetTenant()), day(record.SeenAt)
	keys := []string{
		leaseKey(lease.GetId()), prefix + "meta", prefix + "all", prefix + "unfinished", prefix + "held", prefix + "keys", prefix + "audit",
		prefix + "usage:" + today, prefix + "days", prefix + plainIndex, prefix + keptIndex, prefix + unweighedIndex,
	}
	bytes, outputBytes := weightOf(record, w.Fields["lease"])
	args := append(make([]any, 0, 32),
		w.Op, lease.GetId(), r.node, w.Epoch, w.Stamp, lease.GetState(), holdsQuota(lease), record.IdempotencyKey,
		record.Quota.MaxLeases, record.Quota.Rate, w.Time, w.Event,
		record.RetainUntil.UnixMicro(), bytes, outputBytes,
		today, contract.GetTemplate()+" "+contract.GetSubject(), record.held().Microseconds())
	for name, value := range w.Fields {
		args = append(args, name, value)
	}
	call := &scriptCall{keys: keys, args: args}
	r.batcherOf(contract.GetTenant()).do(call)
	switch word, number, _ := strings.Cut(call.answer, " "); word {
	case "duplicate":
		return ErrDuplicate
	case "ended":
		return ErrEnded
	case "fenced":
		return ErrCutOff
	case "full":
		r.fullFor.Store(new(contract.GetTenant()))
		return ErrFull
	case "quota":
		return ErrQuota
	case "rate":
		wait, _ := strconv.ParseInt(number, 10, 64)
		return &RateError{time.Duration(wait) * time.Microsecond}
	default:
		return call.err
	}
}

// scriptCall is one run of write.lua.
type scriptCall struct {
	keys   []string
	args   []any
	answer string
	err    error
}

func (r *Redis) batcherOf(tenant string) *batcher[*scriptCall] {
	b, known := r.batchers.Load(tenant)
	if !known {
		b, _ = r.batchers.LoadOrStore(tenant, &batcher[*scriptCall]{run: r.runWrites})
	}
	return b.(*batcher[*scriptCall])
}

// runWrites has no context, so that a caller knows whether its write took place as often as it can.
func (r *Redis) runWrites(calls []*scriptCall) {
	ctx := context.Background()
	if !r.inContact.Load() {
		for _, call := range calls {
			call.err = ErrCutOff
		}
		return
	}
	commands, pipe := make([]*redis.Cmd, len(calls)), r.client.Pipeline()
	for i, call := range calls {
		commands[i] = writeScript.EvalSha(ctx, pipe, call.keys, call.args...)
	}
	_, _ = pipe.Exec(ctx) // Each command has its own error.
	for i, call := range calls {
		if answer, err := commands[i].Text(); redis.HasErrorPrefix(err, "NOSCRIPT") {
			call.answer, call.err = r.run(ctx, writeScript, call.keys, call.args...)
		} else {
			call.answer, call.err = answer, unreachable(err)
		}
	}
}

func (r *Redis) sendNew(op string, record Record, event *api.AuditEvent) error {
	w, err := r.newWrite(op, record, event)
	if err != nil {
		return err
	}
	return r.send(w)
}

// Create implements Store, and applies the record's Quota in the same step.
// A record that may or may not have been stored is taken back at the next Flush.
func (r *Redis) Create(_ context.Context, record Record, event *api.AuditEvent) error {
	err := r.sendNew("create", record, event)
	if !errors.Is(err, ErrUnreachable) || errors.Is(err, ErrCutOff) {
		return err
	}
	void, voidErr := r.newWrite("void", record, &api.AuditEvent{
		Time: timestamppb.New(record.SeenAt), Action: "lease.void", Tenant: record.Lease.GetContract().GetTenant(), Lease: record.Lease.GetId(),
	})
	if voidErr == nil {
		voidErr = r.outbox.add(void)
	}
	return errors.Join(err, voidErr)
}

// about is a record that stands for its tenant alone.
func (r *Redis) about(tenant string) Record {
	return Record{Lease: &api.Lease{Id: Address(r.node, tenant), Contract: &api.Contract{Tenant: tenant}}}
}

// Admits returns what Create would now, and changes nothing.
func (r *Redis) Admits(_ context.Context, tenant, idempotencyKey string, quota Quota) error {
	record := r.about(tenant)
	record.IdempotencyKey, record.Quota = idempotencyKey, quota
	return r.sendNew("check", record, nil)
}

// Audit implements Store.
func (r *Redis) Audit(_ context.Context, event *api.AuditEvent) error {
	return r.sendNew("audit", r.about(event.GetTenant()), event)
}

// Update implements Store. A receipt from the lease's own node replaces one from Lose.
func (r *Redis) Update(ctx context.Context, record Record, event *api.AuditEvent) error {
	w, err := r.newWrite("update", record, event)
	if err != nil {
		return err
	}
	if record.Lease.GetState() == api.StateActive {
		return r.send(w)
	}
	if r.outbox.newest(record.Lease.GetId()) == nil {
		if err := r.sendEnd(ctx, w); !errors.Is(err, ErrUnreachable) {
			return err
		}
	}
	return r.outbox.add(w)
}

// sendEnd sends a step of a lease's end, and keeps its receipt in the journal.
func (r *Redis) sendEnd(ctx context.Context, w *write) error {
	if err := r.send(w); err != nil || w.record.Lease.GetState() != api.StateEnded {
		return err
	}
	// Redis has the receipt, so to fail the write would be false.
	if err := r.journal.add(w); err != nil {
		r.log.ErrorContext(ctx, "a receipt is in Redis, but not on this node's disk", "lease", w.record.Lease.GetId(), "error", err)
	}
	return nil
}

// Resend puts back those of this node's latest receipts that Redis has lost.
func (r *Redis) Resend() error {
	return r.journal.each(func(w *write) error {
		w.Op = "again"
		if err := r.send(w); !errors.Is(err, ErrEnded) {
			return err
		}
		return nil
	})
}

// Lose is Update for the lease of a node that was condemned in this epoch. It
// returns ErrEnded if the lease has its receipt, or its node has written it in a later epoch.
func (r *Redis) Lose(_ context.Context, epoch int64, record Record, event *api.AuditEvent) error {
	w, err := r.newWrite("lose", record, event)
	if err != nil {
		return err
	}
	w.Stamp = stampOf(epoch+1, 0)
	return r.send(w)
}

// Flush sends what waits in the outbox, in order, and learns whether a server that was full has room.
func (r *Redis) Flush(ctx context.Context) error {
	r.askAgainForRoom(ctx)
	return r.outbox.drain(func(w *write) error {
		if err := r.sendEnd(ctx, w); !errors.Is(err, ErrEnded) {
			return err
		}
		return nil
	})
}

// Unsent counts the writes in the outbox.
func (r *Redis) Unsent() int { return r.outbox.len() }

// Freed lists, by tenant, the leases whose quota a write in the outbox gives back.
func (r *Redis) Freed() map[string][]string {
	freed := map[string][]string{}
	for _, w := range r.outbox.latest() {
		if lease := w.record.Lease; w.Op == "void" || !holdsQuota(lease) {
			tenant := lease.GetContract().GetTenant()
			freed[tenant] = append(freed[tenant], lease.GetId())
		}
	}
	return freed
}

// Free gives back the quota of what another node has Freed, ahead of that node's own writes.
func (r *Redis) Free(ctx context.Context, freed map[string][]string) error {
	_, err := gather(ctx, r, slices.Collect(maps.Keys(freed)), func(p redis.Pipeliner, tenant string) *redis.IntCmd {
		return p.SRem(ctx, tenantKey(tenant)+"held", freed[tenant])
	})
	return err
}

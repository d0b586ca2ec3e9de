package service

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/reset"
)

func (a *acquisition) allocate(ctx context.Context) (_ *api.Lease, err error) {
	template := a.config.Templates()[a.template]
	if template == nil {
		return nil, a.unknownTemplate()
	}
	done, err := a.admit()
	if err != nil {
		return nil, err
	}
	defer done()
	free, err := a.config.Tenants.Admit(a.who.tenant, a.template)
	if err != nil {
		return nil, err
	}
	a.config.Pace.Acquiring(a.who.tenant)
	options := []trace.SpanStartOption{trace.WithNewRoot(), trace.WithAttributes(
		attribute.String("warmpool.template", a.template), attribute.String("warmpool.tenant", a.who.tenant))}
	if link := trace.LinkFromContext(ctx); link.SpanContext.IsValid() {
		options = append(options, trace.WithLinks(link))
	}
	ctx, span := a.config.Tracer.Start(ctx, "lease", options...)
	defer func() {
		if err != nil {
			free()
			span.SetStatus(codes.Error, string(api.ReasonOf(err)))
			span.End()
		}
	}()
	_, acquiring := a.config.Tracer.Start(ctx, "acquire")
	defer acquiring.End()

	if a.limits, err = template.Limits.narrowed(a.request, a.config.MinRetention); err != nil {
		return nil, err
	}
	if a.authority, err = a.authorityFor(template.Terms); err != nil {
		return nil, err
	}
	if err := a.await(ctx, template.Tried); err != nil {
		return nil, err
	}
	room, err := a.takeRoom(ctx, template.Caps)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			room.free()
		}
	}()
	if len(a.request.GetOutputs()) > 0 {
		if err := a.checkStorage(ctx, a.who.tenant, a.outputsAdmitted(room)); err != nil {
			return nil, err
		}
	}
	claim, err := a.config.Pool.Acquire(ctx, pool.Request{
		Template: a.template, Tenant: a.who.tenant, Subject: a.request.GetSubject(), Wait: max(time.Until(a.demand.Until), 0),
		RefillLater: true,
	})
	if err != nil {
		return nil, a.explain(err)
	}
	a.waking.hold()
	defer afterReply(ctx, func() {
		a.waking.release()
		claim.Refill()
	})
	acquiring.SetAttributes(attribute.Bool("warmpool.warm", claim.Warm))
	now := a.clock.Now()
	id := a.newID(now) + a.address(a.who.tenant)
	a.creating.Store(id, nil)
	defer a.creating.Delete(id)
	live, err := a.record(ctx, claim, id, now)
	if refusedByStore(err) || err != nil && errors.Is(context.Cause(ctx), ErrMoved) && errors.Is(err, context.Canceled) {
		claim.Return()
		return nil, err
	}
	if err != nil {
		a.work.Go(func() { a.giveBack(ctx, claim) })
		return nil, err
	}
	live.freeQuota, live.room = free, room
	room.track(live.instance, live.instance.Template.Config.Caps)
	return a.start(live), nil
}

func (a *acquisition) unknownTemplate() error {
	names := slices.DeleteFunc(slices.Sorted(maps.Keys(a.config.Templates())), func(name string) bool {
		return !a.config.Tenants.Allows(a.who.tenant, name)
	})
	return api.Errorf(api.ReasonUnknownTemplate, "unknown template %.64q: use one of %s", a.template, cmp.Or(strings.Join(names, ", "), "(none)"))
}

// explain turns the pool's refusal into the API's. Causes may name host paths, so only the operator gets them.
func (a *acquisition) explain(err error) error {
	because := func(cause error) string {
		if cause == nil || !a.who.operator() {
			return ""
		}
		return fmt.Sprintf(" (%v)", cause)
	}
	exhausted, isExhausted := errors.AsType[*pool.ExhaustedError](err)
	template := a.config.Templates()[a.template]
	switch {
	case isExhausted:
		return api.Retryf(api.ReasonPoolExhausted, exhausted.RetryAfter, "%v%s", exhausted, because(exhausted.Cause))
	case errors.Is(err, pool.ErrClosed):
		return shuttingDown()
	case !errors.Is(err, pool.ErrUnknownTemplate):
		return err
	case template == nil:
		return a.unknownTemplate()
	default:
		return api.Retryf(api.ReasonTemplateUnavailable, max(time.Until(template.RetryAt), time.Second),
			"template %s could not be built%s; the operator's status has the cause", a.template, because(template.Failure))
	}
}

// record makes a claim a lease, in the broker and in the store. After an error neither knows of it.
func (a *acquisition) record(ctx context.Context, claim *reset.Claim, id string, now time.Time) (*Live, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	instance, live := claim.Instance.Current(), newLive(ctx, a.Service, id, claim)
	terms := a.authority
	terms.ID, terms.Tenant, terms.Subject, terms.Template = live.id, a.who.tenant, a.request.GetSubject(), a.template
	live.env = environ(a.request.GetEnv())
	terms.RunID, terms.Until, terms.Env = a.request.GetRunId(), now.Add(a.limits.Authority), slices.Concat(instance.Template.Cell.Env, live.env)
	terms.Changed = live.saveOrLog
	live.saving.Lock()
	defer live.saving.Unlock()
	var err error
	if live.grant, err = a.config.Broker.Open(instance.Guest, terms); err != nil {
		return nil, refusedByBroker(err)
	}

	lease := &api.Lease{
		Id: live.id, State: api.StateActive, Instance: instance.ID, Node: a.node(), Warm: claim.Warm, Verdicts: verdictsOf(live.earned),
		AcquiredAt: timestamppb.New(now), ExpiresAt: timestamppb.New(now.Add(a.limits.TTL)),
		Contract: a.contract(instance.Template, live.grant.Terms(), now),
	}
	if span := trace.SpanContextFromContext(ctx); span.IsSampled() {
		lease.TraceId = span.TraceID().String()
	}
	for _, path := range a.request.GetOutputs() {
		lease.Outputs = append(lease.Outputs, &api.Output{Path: path, State: api.OutputDeclared})
	}
	live.limits, live.acquired, live.expires, live.lastActive = a.limits, now, now.Add(a.limits.TTL), now
	live.record = store.Record{Lease: lease, IdempotencyKey: a.request.GetIdempotencyKey(), RequestMAC: a.requestMAC, SeenAt: now}
	live.marked = watermark(lease, 0)
	live.record.Quota = a.config.Tenants.Quota(a.who.tenant)
	if err = live.remember(); err == nil {
		err = a.config.Store.Create(ctx, live.current(), live.event("lease.acquire", a.who.keyID, "template="+a.template))
	}
	if err != nil {
		live.grant.Revoke()
		if refusedByStore(err) {
			return nil, err
		}
		return nil, a.unrecorded(ctx, err)
	}
	return live, nil
}

// newID returns an ID above all earlier ones, so that listings need no other order.
func (s *Service) newID(now time.Time) string {
	s.mu.Lock()
	s.lastStamp = max(s.lastStamp+1, now.UnixMicro())
	stamp := s.lastStamp
	s.mu.Unlock()
	var random [4]byte
	_, _ = rand.Read(random[:])
	return fmt.Sprintf("%s%014x%x", idPrefix, stamp, random)
}

const idPrefix = "ls-"

// giveBack returns an instance that became no lease. No receipt is owed, so its chain is left as it is.
func (s *Service) giveBack(ctx context.Context, claim *reset.Claim) {
	err := claim.Release(ctx, func(ctx context.Context, job pool.Job) (bool, error) {
		return false, claim.Instance.Restore(ctx, job)
	})
	if err != nil && !errors.Is(err, pool.ErrClosed) {
		s.log.WarnContext(ctx, "unused instance not restored", "error", err)
	}
}

package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// Cluster is the other nodes of a pool whose store is shared.
type Cluster interface {
	// Node is this node's ID, and Records the service's Store.
	Node() string
	Records() *store.Redis
	// Acquire chooses a node, and has it AcquireHere.
	Acquire(context.Context, *api.AcquireRequest, Demand) (*api.AcquireResponse, error)
	// Redirect reports whether the HTTP request in ctx will be sent to node, whatever its handler answers.
	Redirect(ctx context.Context, node string) bool
	Denials(ctx context.Context, node string, request *api.ListDenialsRequest) (*api.ListDenialsResponse, error)
	AddStatus(context.Context, *api.GetStatusResponse)
}

// Demand is what placement needs of an acquire that is well formed.
type Demand struct {
	Template, Tenant, Subject string
	// Since is when it came, and Until when it stops waiting for an instance, in the pool's real time.
	Since, Until time.Time
}

// ErrMoved is the cause with which a Cluster takes a waiting acquire to another node.
var ErrMoved = errors.New("another node has an instance ready")

// RepeatedError is returned by AcquireHere for an idempotency key whose lease another node runs.
type RepeatedError struct{ Node string }

func (e *RepeatedError) Error() string { return "the key's lease is on node " + e.Node }

// NodeAway is what a caller is told of a lease whose node does not answer.
func NodeAway(node string) error {
	return api.Retryf(api.ReasonUnavailable, time.Second,
		"the lease runs on node %s, which cannot be reached: it will be back, or the lease will end as lost", node)
}

var errCutOff = api.Retryf(api.ReasonUnavailable, time.Second, "this node cannot reach the pool's store")

// node is "" unless the service is in a cluster.
func (s *Service) node() string {
	if s.config.Cluster == nil {
		return ""
	}
	return s.config.Cluster.Node()
}

// address ends the IDs of a tenant's leases.
func (s *Service) address(tenant string) string {
	if s.config.Cluster == nil {
		return ""
	}
	return store.Address(s.node(), tenant)
}

// Draining reports whether this node would refuse any new lease.
func (s *Service) Draining() bool { return s.closing.Err() != nil || s.Refusal() != "" }

// otherNode is the node that a lease's ID names, unless that is this one.
func (s *Service) otherNode(id string) string {
	if node := store.NodeOf(id); s.config.Cluster != nil && node != s.node() {
		return node
	}
	return ""
}

// findElsewhere is find for another node's lease. With NodeAway it also returns what that node last recorded.
func (s *Service) findElsewhere(ctx context.Context, node, id string) (store.Record, error) {
	if s.config.Cluster.Redirect(ctx, node) {
		return store.Record{}, NodeAway(node)
	}
	record, err := s.config.Store.Get(ctx, id)
	ended := record.Lease.GetState() == api.StateEnded
	switch {
	case err != nil && !errors.Is(err, store.ErrNotFound):
		return store.Record{}, err
	case err != nil || !callerOf(ctx).oversees(record.Lease) || ended && !s.clock.Now().Before(record.RetainUntil):
		return store.Record{}, leaseNotFound(id)
	case !ended:
		return record, NodeAway(node)
	default:
		return record, nil
	}
}

// Offer is false where this node would refuse the template.
func (s *Service) Offer(demand Demand) (pool.Offer, bool) {
	if s.Draining() {
		return pool.Offer{}, false
	}
	offer, serves := s.config.Pool.Offer(demand.Template, demand.Tenant, demand.Subject)
	if serves && !s.hasRoom(demand.Tenant, demand.Template) {
		// As if one acquire were already waiting in vain.
		offer = pool.Offer{Room: -1}
	}
	return offer, serves
}

// Offers is what anyone could have of each template.
func (s *Service) Offers() map[string]pool.Offer {
	offers := map[string]pool.Offer{}
	for name := range s.config.Templates() {
		offers[name], _ = s.Offer(Demand{Template: name})
	}
	return offers
}

// runShared makes one round trip to the store where an instance is ready: it
// claims that, and hands it back untouched if the record is refused. An acquire
// that would wait, or is likely to be refused, asks first.
func (a *acquisition) runShared(ctx context.Context) (lease *api.Lease, repeated bool, err error) {
	key, quota := a.request.GetIdempotencyKey(), a.config.Tenants.Quota(a.who.tenant)
	if offer, _ := a.Offer(a.demand); (offer.Ready == 0 || a.latelyRefused()) && (key != "" || quota != store.Quota{}) {
		err = a.config.Cluster.Records().Admits(ctx, a.who.tenant, key, quota)
	}
	if err == nil {
		if lease, err = a.allocate(ctx); err == nil || ctx.Err() != nil {
			return lease, false, err
		}
	}
	if refusal := a.config.Tenants.Refusal(a.who.tenant, err); refusal != nil {
		a.noteRefusal()
		return nil, false, refusal
	}
	if errors.Is(err, store.ErrUnreachable) {
		return nil, false, errCutOff
	}
	// Whatever else stood in the way of a new lease, a repeat needs none.
	if lease, failure := a.earlier(ctx); lease != nil || failure != nil {
		return lease, lease != nil, failure
	}
	if errors.Is(err, store.ErrFull) {
		err = api.Retryf(api.ReasonUnavailable, time.Second, "%s", store.ErrFull)
	}
	if errors.Is(err, store.ErrDuplicate) {
		err = api.Retryf(api.ReasonUnavailable, 250*time.Millisecond, "an earlier acquire with this key failed, and is being taken back")
	}
	return nil, false, err
}

// refusedByStore reports whether a record has surely not been stored, by a store that works.
func refusedByStore(err error) bool {
	_, tooFast := errors.AsType[*store.RateError](err)
	return tooFast || errors.Is(err, store.ErrQuota) || errors.Is(err, store.ErrDuplicate) ||
		errors.Is(err, store.ErrCutOff) || errors.Is(err, store.ErrFull)
}

// Confirm makes the store agree with this node, after a time out of the pool's hearing. It ends the records
// whose end the store has lost, writes every active lease again, and ends those that the pool gave up.
func (s *Service) Confirm(ctx context.Context) error {
	// First, since an active lease may have the same instance as one of those.
	failure := s.endStale(ctx)
	s.mu.Lock()
	leases := slices.Collect(maps.Values(s.leases))
	s.mu.Unlock()
	for _, live := range leases {
		if live.check() != nil {
			continue
		}
		if err := live.save(nil); errors.Is(err, store.ErrEnded) {
			live.endAsGivenUp()
		} else {
			failure = cmp.Or(failure, err)
		}
	}
	return failure
}

// endStale ends the unfinished records of leases that this node no longer
// runs. They would hold their quota, and a restart would revive them.
func (s *Service) endStale(ctx context.Context) error {
	return s.eachUnfinished(ctx, s.node(), func(id string) error {
		// In the order of a lease's life, so that none is missed as it moves on.
		if _, creating := s.creating.Load(id); creating || s.inMemory(id) != nil {
			return nil
		}
		return s.endRolledBack(ctx, id)
	})
}

func (s *Service) endRolledBack(ctx context.Context, id string) error {
	return s.giveUp(ctx, id, "the store lost its latest record", "the store lost the record of it", s.config.Store.Update)
}

func (l *Live) endAsGivenUp() {
	l.end(api.EndLost, "its node was out of reach for so long that the pool gave the lease up", "")
}

// EndLeasesOf gives a receipt to each lease of a node that was condemned. Nobody has seen what became of their instances.
func (s *Service) EndLeasesOf(ctx context.Context, node store.Member, lastHeard time.Time) error {
	cause := fmt.Sprintf("node %s fell silent at %s", node.ID, lastHeard.UTC().Format(time.RFC3339))
	lose := func(ctx context.Context, record store.Record, event *api.AuditEvent) error {
		return s.config.Cluster.Records().Lose(ctx, node.Epoch, record, event)
	}
	return s.eachUnfinished(ctx, node.ID, func(id string) error { return s.giveUp(ctx, id, cause, "its node was lost", lose) })
}

// eachUnfinished passes over a lease that turns out to have ended, or never to have begun.
func (s *Service) eachUnfinished(ctx context.Context, node string, visit func(id string) error) error {
	for _, state := range []string{api.StateActive, api.StateEnding} {
		for before := ""; ; {
			leases, err := s.config.Store.List(ctx, store.Filter{Node: node, State: state, Before: before, Limit: maxPage})
			if err != nil {
				return err
			}
			if len(leases) == 0 {
				break
			}
			for _, lease := range leases {
				before = lease.GetId()
				if err := visit(before); err != nil && !errors.Is(err, store.ErrEnded) && !errors.Is(err, store.ErrNotFound) {
					return fmt.Errorf("%s: %w", before, err)
				}
			}
		}
	}
	return nil
}

func (s *Service) giveUp(
	ctx context.Context, id, cause, outputsCause string, write func(context.Context, store.Record, *api.AuditEvent) error,
) error {
	record, err := s.config.Store.Get(ctx, id)
	if err != nil || record.Lease.GetState() == api.StateEnded {
		return err
	}
	b := bequest{Record: record}
	if m, err := s.sealer.open(id, record.Resume); err == nil {
		b.memo = m
	}
	failUncollected(b.Lease, outputsCause)
	return s.recordLoss(ctx, b, cause, receipt.Cleanup{ReusableBy: receipt.ReuseUnknown}, write)
}

// countLeases replaces this node's counts with the pool's, while the store can say.
func (s *Service) countLeases(ctx context.Context, tenants ...*api.Tenant) {
	if s.config.Cluster == nil {
		return
	}
	counts, _ := s.config.Cluster.Records().Held(ctx, each(tenants, (*api.Tenant).GetName))
	for i, count := range counts {
		tenants[i].Leases = count
	}
}

package service

import (
	"context"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/trace"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset"
)

// Live is a lease that this service runs. It is safe for concurrent use.
type Live struct {
	service *Service
	id      string
	claim   *reset.Claim
	// instance and earned are as they were at the claim.
	instance *template.Instance
	earned   receipt.Proofs
	grant    *broker.Grant
	origin   reset.Memo
	// adopted is when restarted services took the lease over.
	adopted   []time.Time
	limits    Limits
	acquired  time.Time
	freeQuota func()
	room      *room
	// secretChanges bounds the audit events that they cause.
	secretChanges *rate.Limiter
	// traced carries the lease's span, and never ends. ctx is the same, and ends after the revocation.
	traced, ctx context.Context
	cancel      context.CancelCauseFunc
	// Each of these is closed once: the guest is ready for commands, or never
	// will be; the authority has run out; the lease has ended; its authority
	// and quota are gone; it has its receipt.
	begun, unauthorised, ending, revoked, finished chan struct{}
	// left is closed in place of ending, when the lease is left for the next service.
	left chan struct{}
	// needed is closed, by need, when something waits for begun.
	needed chan struct{}
	need   func()
	next   appointment

	// tightening is held while the policy changes, and is taken before saving.
	tightening sync.Mutex
	// saving is held from reading the record until it is stored, and is taken before mu.
	saving sync.Mutex
	// handedOn, which saving guards, is set once the record is another's to write, or is the last.
	handedOn bool
	// revision counts the changes to its authority, and marked is its last watermark. saving guards both.
	revision uint32
	marked   string
	// tokenKeys, which saving guards, are the IDs of the keys whose token is in the audit log.
	tokenKeys []string
	// mu guards all below, and is never held while waiting.
	mu sync.Mutex
	// record.Lease is replaced and never changed, so it may be read after unlocking.
	record              store.Record
	expires, lastActive time.Time
	busy                int
	authorityOver       bool
	endedBy             string
	revokedAt           time.Time
	// env is forgotten once the guest has it.
	env    []string
	values map[any]any
}

func newLive(ctx context.Context, s *Service, id string, claim *reset.Claim) *Live {
	l := &Live{
		service: s, id: id, claim: claim, instance: claim.Instance.Current(), earned: claim.Instance.Earned(),
		origin: claim.Instance.Memo(), left: make(chan struct{}), needed: make(chan struct{}),
		traced: trace.ContextWithSpan(context.Background(), trace.SpanFromContext(ctx)),
		begun:  make(chan struct{}), unauthorised: make(chan struct{}),
		ending: make(chan struct{}), revoked: make(chan struct{}), finished: make(chan struct{}),
		secretChanges: rate.NewLimiter(1, account.SecretChanges),
	}
	l.need = sync.OnceFunc(func() { close(l.needed) })
	l.ctx, l.cancel = context.WithCancelCause(l.traced)
	return l
}

// start sets a stored lease going.
func (s *Service) start(l *Live) *api.Lease {
	lease := l.current().Lease
	trace.SpanFromContext(l.traced).SetAttributes(
		attribute.String("warmpool.lease", l.id), attribute.String("warmpool.incarnation", l.instance.ID))
	s.metrics.active.WithLabelValues(lease.GetContract().GetTemplate()).Inc()
	// A counter that begins at one shows no increase.
	s.metrics.lostWrites.WithLabelValues(lease.GetContract().GetTemplate())
	s.mu.Lock()
	s.leases[l.id] = l
	closing := s.closing.Err() != nil
	s.mu.Unlock()
	if closing && s.leaving.Load() {
		l.letGo()
	} else if closing {
		l.end(api.EndShutdown, "", "")
	}
	l.review()
	s.work.Go(l.run)
	return lease
}

// Live returns the caller's active lease, once its guest is ready for commands.
func (s *Service) Live(ctx context.Context, id string) (*Live, error) {
	l, err := s.active(ctx, id)
	if err != nil {
		return nil, err
	}
	if err := callerOf(ctx).enter(l.current().Lease); err != nil {
		return nil, err
	}
	l.need()
	select {
	case <-l.begun:
	case <-l.ending:
	case <-l.left:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	return l, l.check()
}

// ID is the lease's.
func (l *Live) ID() string { return l.id }

// Tenant is whose lease it is.
func (l *Live) Tenant() string { return l.current().Lease.GetContract().GetTenant() }

// Guest is the connection to the lease's guest. An instance that is reset in
// place keeps it, so use it only while Busy, with contexts that end with Context.
func (l *Live) Guest() *guest.Conn { return l.instance.Guest }

// Template is the version that the lease's instance was made from.
func (l *Live) Template() *template.Template { return l.instance.Template }

// Context ends with the lease, once it is revoked, with a cause that says why in the API's words.
func (l *Live) Context() context.Context { return l.ctx }

// Busy keeps the lease from being idle until done is called, which may be repeated.
func (l *Live) Busy() (done func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.busy++
	return sync.OnceFunc(func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.busy--
		l.lastActive = l.service.clock.Now()
	})
}

// Value returns what the lease holds under key, which create makes the first time. create must not call l.
func (l *Live) Value(key any, create func() any) any {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.values[key] == nil {
		if l.values == nil {
			l.values = map[any]any{}
		}
		l.values[key] = create()
	}
	return l.values[key]
}

func (l *Live) current() store.Record {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.record
}

// edit changes the lease in memory.
func (l *Live) edit(change func(*api.Lease)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.editLocked(change)
}

func (l *Live) editLocked(change func(*api.Lease)) {
	l.record.Lease = proto.CloneOf(l.record.Lease)
	change(l.record.Lease)
}

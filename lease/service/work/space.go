// Package work is what a tenant does inside a lease: commands, files and ports.
//
// A Space holds the logic and knows nothing of HTTP, so that any front can sit
// on it; Register serves it. Its errors are the API's, fit for a tenant to read.
// Nothing here outlives its lease, and nothing a guest sends is trusted.
package work

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Lease is what a Space needs of a live lease.
type Lease interface {
	Guest() *guest.Conn
	// Context ends with the lease, and its cause is an API error.
	Context() context.Context
	// Busy counts as activity until done is called.
	Busy() (done func())
}

// Space is the work of one lease. It is safe for concurrent use.
type Space struct {
	lease  Lease
	tenant *tenant
	memory allowance
	// outputs has its own lock, which may be taken under mu.
	outputs store
	watches atomic.Int64

	mu        sync.Mutex
	processes map[string]*Process
	started   uint64
	// ended lists the processes that have, oldest first.
	ended []*Process
	// borrowed is how many of those count against the tenant.
	borrowed int64
}

// newSpace makes a lease's one Space.
func newSpace(lease Lease, t *tenant) *Space {
	s := &Space{lease: lease, tenant: t, memory: t.newAllowance(), processes: map[string]*Process{}}
	s.outputs = store{replay: &t.replay, memory: s.memory}
	lease.Guest().Charge(lease.Context(), &t.frames)
	context.AfterFunc(lease.Context(), s.close)
	return s
}

// close gives the tenant back what outlasts calls and commands.
func (s *Space) close() {
	s.outputs.close()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tenant.ended.Release(s.borrowed)
	s.borrowed = 0
}

// enter begins an activity, whose context ends with the caller's or with the
// lease. It descends from the lease's, so no call starts after the lease has ended.
func (s *Space) enter(caller context.Context) (ctx context.Context, leave func()) {
	ctx, cancel := context.WithCancelCause(s.lease.Context())
	unwatch := context.AfterFunc(caller, func() { cancel(context.Cause(caller)) })
	done := s.lease.Busy()
	return ctx, func() {
		unwatch()
		cancel(nil)
		done()
	}
}

var errnoReasons = map[syscall.Errno]api.Reason{
	syscall.ENOENT:       api.ReasonFileNotFound,
	syscall.EEXIST:       api.ReasonFileExists,
	syscall.EACCES:       api.ReasonFileDenied,
	syscall.EPERM:        api.ReasonFileDenied,
	syscall.EROFS:        api.ReasonFileDenied,
	syscall.ENOSPC:       api.ReasonDiskFull,
	syscall.EINVAL:       api.ReasonInvalid,
	syscall.ESRCH:        api.ReasonProcessEnded,
	syscall.ECONNREFUSED: api.ReasonPortClosed,
}

// explain words the failure of a call on the guest.
func (s *Space) explain(err error) error {
	if err == nil {
		return nil
	}
	if cause := context.Cause(s.lease.Context()); cause != nil {
		return cause
	}
	if failure, ok := errors.AsType[*wire.Failure](err); ok {
		reason, known := errnoReasons[syscall.Errno(failure.Errno)]
		if !known {
			reason = api.ReasonGuestRefused
		}
		return api.Errorf(reason, "%v", err)
	}
	switch {
	case api.ReasonOf(err) != "":
		return err
	case s.lease.Guest().Err() != nil:
		return api.Errorf(api.ReasonLeaseEnded, "the lease has ended: its guest no longer answers")
	case errors.Is(err, wire.ErrBusy):
		return api.Errorf(api.ReasonLeaseBusy, "%v", wire.ErrBusy)
	case errors.Is(err, wire.ErrBacklog):
		return api.Errorf(api.ReasonLeaseBusy, "%v", wire.ErrBacklog)
	case errors.Is(err, wire.ErrTooLarge), errors.Is(err, guest.ErrTooManyEntries):
		return api.Errorf(api.ReasonTooLarge, "%v", err)
	case errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		return err
	default:
		return api.Errorf(api.ReasonGuestRefused, "the guest broke off: %v", err)
	}
}

// Usage is what the lease's guest says that it uses.
func (s *Space) Usage(ctx context.Context) (*wire.Usage, error) {
	ctx, leave := s.enter(ctx)
	defer leave()
	usage, err := s.lease.Guest().Usage(ctx)
	return usage, s.explain(err)
}

// Dial connects to a port of the lease's localhost. The context bounds only the
// connecting: the connection counts as activity until it or the lease ends. Close it before charge.
func (s *Space) Dial(ctx context.Context, port uint16, charge *Charge) (*wire.Stream, error) {
	ctx, leave := s.enter(ctx)
	defer leave()
	if err := charge.Add(ctx, streamCost+smallRead); err != nil {
		return nil, err
	}
	stream, err := s.lease.Guest().DialPort(ctx, port)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil, api.Errorf(api.ReasonPortClosed, "nothing listens on port %d in the lease", port)
	} else if err != nil {
		return nil, s.explain(err)
	}
	done := s.lease.Busy()
	go func() {
		defer done()
		select {
		case <-stream.Ended():
		case <-s.lease.Context().Done():
			stream.Abort(context.Cause(s.lease.Context()))
		}
	}()
	return stream, nil
}

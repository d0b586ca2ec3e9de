package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/units"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
)

// room is what a lease holds of the host beside its instance, from its acquire to
// the end of its reset: a part of its tenant's share, and the disk that it may fill.
type room struct {
	freeShare func()
	scratch   *account.Promise
	// outputs is nil where they go to a bucket, and is scratch where they go to the same filesystem.
	outputs *account.Promise
	// disk is the part of scratch that is for the lease's disk.
	disk int64
	// forOutputs is what was promised to its outputs, and collected what they have taken.
	forOutputs int64
	collected  atomic.Int64
}

func (r *room) free() {
	r.scratch.End()
	if r.outputs != nil {
		r.outputs.End()
	}
	r.freeShare()
}

// track takes the instance's own caps, since one of the template's last version may have others.
func (r *room) track(instance *template.Instance, caps driver.Caps) {
	scratchUsed := func() int64 {
		if instance.Machine == nil {
			return 0
		}
		used, _ := instance.DiskUsed() // Nothing counts as written in a disk that is gone.
		return used
	}
	if r.outputs == r.scratch {
		r.scratch.Track(caps.Disk-r.disk, func() int64 { return scratchUsed() + r.collected.Load() })
		return
	}
	r.scratch.Track(caps.Disk-r.disk, scratchUsed)
	if r.outputs != nil {
		r.outputs.Track(0, r.collected.Load)
	}
}

// claimOf is one more lease of a tenant, with the bounds that it has if the operator stated none.
func (s *Service) claimOf(tenant, template string, caps driver.Caps) account.Claim {
	claim := account.Claim{Tenant: tenant, Template: template, Memory: caps.Memory}
	if s.config.Tenants.SharesLeases(tenant) {
		claim.MaxLeases, claim.MaxMemory = account.Share(s.config.Pool.Capacity(template)), account.Share(s.config.HostMemory)
	}
	return claim
}

// promiser is how a room gets its space: by waiting for it, or because it already had it.
type promiser func(*account.Disk, account.Need) (*account.Promise, error)

// newRoom leaves freeShare to its caller.
func (s *Service) newRoom(tenant string, disk int64, declaresOutputs bool, promise promiser) (_ *room, err error) {
	r := &room{disk: disk}
	need := account.Need{Tenant: tenant, Bytes: disk, Shared: s.config.Tenants.SharesLeases(tenant)}
	if declaresOutputs && s.config.OutputsDisk != nil {
		// They are copied out while the lease's disk still exists.
		r.forOutputs = min(disk, s.config.MaxOutputBytes)
	}
	together := s.config.OutputsDisk == s.config.Disk
	if together {
		need.Bytes += r.forOutputs
	}
	if r.scratch, err = promise(s.config.Disk, need); err != nil {
		return nil, err
	}
	switch need.Bytes = r.forOutputs; {
	case together:
		r.outputs = r.scratch
	case r.forOutputs > 0:
		if r.outputs, err = promise(s.config.OutputsDisk, need); err != nil {
			r.scratch.End()
			return nil, outputsDiskError{err}
		}
	}
	return r, nil
}

// outputsDiskError is about the filesystem of outputs.to, where that is not the state folder's.
type outputsDiskError struct{ error }

func (e outputsDiskError) Unwrap() error { return e.error }

// keepRoom counts an adopted lease, whatever room there is now.
func (s *Service) keepRoom(lease *api.Lease, instance *template.Instance) *room {
	contract := lease.GetContract()
	caps := capsOf(contract)
	r, _ := s.newRoom(contract.GetTenant(), caps.Disk, len(lease.GetOutputs()) > 0, func(d *account.Disk, need account.Need) (*account.Promise, error) {
		return d.Keep(need), nil
	})
	r.freeShare, _ = s.shares.Take(s.closing, account.Claim{Tenant: contract.GetTenant(), Template: contract.GetTemplate(), Memory: caps.Memory})
	r.track(instance, caps)
	return r
}

// takeRoom waits for room no longer than the request would wait for an instance.
func (a *acquisition) takeRoom(ctx context.Context, caps driver.Caps) (*room, error) {
	waiting, cancel := context.WithDeadline(ctx, a.demand.Until)
	defer cancel()
	defer context.AfterFunc(a.closing, cancel)()
	claim := a.claimOf(a.who.tenant, a.template, caps)
	freeShare, err := a.shares.Take(waiting, claim)
	if err != nil {
		return nil, cmp.Or(a.interruption(ctx), shareHeld(claim))
	}
	r, err := a.newRoom(a.who.tenant, caps.Disk, len(a.request.GetOutputs()) > 0, func(d *account.Disk, need account.Need) (*account.Promise, error) {
		return d.Promise(waiting, need)
	})
	if err != nil {
		freeShare()
		return nil, cmp.Or(a.interruption(ctx), a.noRoom(caps, err))
	}
	r.freeShare = freeShare
	return r, nil
}

// interruption is why a wait ended before its time, or nil.
func (a *acquisition) interruption(ctx context.Context) error {
	if a.closing.Err() != nil {
		return shuttingDown()
	}
	return ctx.Err()
}

func shareHeld(claim account.Claim) error {
	return api.Retryf(api.ReasonQuotaExceeded, time.Second,
		"tenant %s holds its share, which is %d leases of template %s, or fewer if they take three quarters of host.memory: release one, or have the operator set max_leases",
		claim.Tenant, max(claim.MaxLeases, 1), claim.Template)
}

// noRoom gives the figures only to the operator, since they tell of other tenants.
func (a *acquisition) noRoom(caps driver.Caps, err error) error {
	noRoom, _ := errors.AsType[*account.NoRoomError](err)
	what, setting, figures := fmt.Sprintf("the `disk: %s` of template %s", units.Size(caps.Disk), a.template), "host.disk", ""
	if len(a.request.GetOutputs()) > 0 && a.config.OutputsDisk != nil {
		what += " and its outputs"
	}
	if _, ofOutputs := errors.AsType[outputsDiskError](err); ofOutputs {
		setting = "the filesystem of outputs.to"
	}
	if a.who.operator() {
		figures = fmt.Sprintf(" (%v)", noRoom)
	}
	switch {
	case noRoom.Share:
		return api.Retryf(api.ReasonQuotaExceeded, time.Second,
			"tenant %s holds its share, which is three quarters of %s: release a lease, or have the operator set max_leases", a.who.tenant, setting)
	case noRoom.Lasting:
		return api.Retryf(api.ReasonUnavailable, 5*time.Second,
			"%s has no space for %s%s: the operator can free some, lower disk, or set host.disk to overcommit", setting, what, figures)
	default:
		return api.Retryf(api.ReasonPoolExhausted, time.Second, "pool exhausted: within the wait, %s had no space left for %s%s", setting, what, figures)
	}
}

// hasRoom reports whether an acquire would get its room at once. An empty tenant is any.
func (s *Service) hasRoom(tenant, name string) bool {
	t := s.config.Templates()[name]
	return t == nil || s.shares.Fits(s.claimOf(tenant, name, t.Caps)) &&
		s.config.Disk.Check(account.Need{Tenant: tenant, Bytes: t.Caps.Disk, Shared: s.config.Tenants.SharesLeases(tenant)}) == nil
}

// fitsNoTemplate reports whether the disk would be too small for each template even with no other lease.
func (s *Service) fitsNoTemplate() bool {
	templates := s.config.Templates()
	for _, t := range templates {
		if s.config.Disk.Holds(t.Caps.Disk) {
			return false
		}
	}
	return len(templates) > 0
}

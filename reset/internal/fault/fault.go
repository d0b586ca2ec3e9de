// Package fault is what package drill tells package reset. It is internal, and
// a Plan's fields are hidden, so that nothing else can leave a rung out.
package fault

import (
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
)

// Plan is one attempt at a reset.
type Plan struct{ level, skip driver.Level }

// NewPlan climbs to level without the rung skip, which may be empty.
func NewPlan(level, skip driver.Level) Plan { return Plan{level, skip} }

// Level is the level to climb to.
func (p Plan) Level() driver.Level { return p.level }

// Skip is the rung to leave out.
func (p Plan) Skip() driver.Level { return p.skip }

// Alone is the job of an instance that is in no pool.
type Alone struct{ ID string }

// InstanceID is a.ID.
func (a Alone) InstanceID() string { return a.ID }

// Climb gives no reason.
func (Alone) Climb() pool.Reason { return "" }

// Admit does not wait.
func (Alone) Admit() error { return nil }

// CallerWaiting is false, so the guest is warmed as an idle pool's would be.
func (Alone) CallerWaiting() bool { return false }

// Proving has nobody to tell.
func (Alone) Proving(pool.Incarnation) {}

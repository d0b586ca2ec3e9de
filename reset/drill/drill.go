// Package drill runs the real ladder on instances that are in no pool, at any
// level, with any one rung left out, and without escalating. It is how the
// sign-off shows that each proof can fail. The service must never import it.
package drill

import (
	"context"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset"
	"github.com/warmpool/warmpool/reset/internal/fault"
)

// Instance can be reset wrongly, so no pool can hold it. Call its methods one at a time.
type Instance struct{ instance *reset.Instance }

// Start restores, warms and proves an instance, which must be destroyed. The template stays the caller's to close.
func Start(ctx context.Context, config reset.Config) (*Instance, error) {
	instance, err := reset.New(config).Start(ctx, fault.Alone{ID: "drill"})
	if err != nil {
		return nil, err
	}
	return &Instance{instance}, nil
}

// Current is the running incarnation, which the snapshot rung replaces.
func (i *Instance) Current() *template.Instance { return i.instance.Current() }

// Reset makes one attempt at level, without the rung skip unless that is empty.
// Without the snapshot rung, the old machine is proved as if it were its own
// replacement. Credentials are those of the lease that has ended.
func (i *Instance) Reset(ctx context.Context, level, skip driver.Level, credentials []proofs.Credential) receipt.Attempt {
	return i.instance.Drill(ctx, fault.NewPlan(level, skip), credentials)
}

// Destroy kills the machine and removes its files.
func (i *Instance) Destroy(ctx context.Context) error { return i.instance.Destroy(ctx) }

package reset

import (
	"context"
	"time"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// warmupHang is for each warmup command, and just above the timeout that the guest applies to it.
const warmupHang = 31 * time.Minute

// machine is all that the ladder does to one incarnation.
type machine interface {
	Alive() bool
	Warm(context.Context) error
	Discard(ctx context.Context, rung driver.Level) error
	LostWrites(context.Context) (bool, error)
	Destroy(context.Context) error

	incarnation() pool.Incarnation
	park(context.Context) error
	// stop ends every process that a lease started.
	stop(context.Context) error
	plant(context.Context, driver.Level) error
	// prove is given the machine that this one replaced, or nil.
	prove(ctx context.Context, level driver.Level, replaced machine, credentials []proofs.Credential) receipt.Proofs
	gone() receipt.Evidence
}

// vm is a real incarnation, with what the proofs know of it.
type vm struct {
	*template.Instance
	dossier *proofs.Dossier
}

// realMachine is a vm, running or departed.
type realMachine interface{ real() vm }

func (m vm) real() vm { return m }

func (m vm) incarnation() pool.Incarnation {
	return pool.Incarnation{ID: m.ID, PID: m.Machine.PID(), Exited: m.Machine.Exited(), Disconnected: m.Guest.Done()}
}

func (m vm) park(ctx context.Context) error { return m.Machine.Park(ctx) }

func (m vm) stop(ctx context.Context) error {
	// A lease may end before anything has woken its guest.
	if err := m.Machine.Wake(ctx); err != nil {
		return err
	}
	return m.Guest.Stop(ctx)
}

func (m vm) plant(ctx context.Context, level driver.Level) error { return m.dossier.Plant(ctx, level) }

func (m vm) prove(ctx context.Context, level driver.Level, replaced machine, credentials []proofs.Credential) receipt.Proofs {
	var old vm
	if replaced, ok := replaced.(realMachine); ok {
		old = replaced.real()
	}
	return m.dossier.Prove(ctx, proofs.Reset{Level: level, Replaced: old.dossier, Credentials: credentials})
}

func (m vm) gone() receipt.Evidence { return m.dossier.Gone() }

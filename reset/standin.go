//go:build standin

package reset

import (
	"context"
	"errors"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// StandIn returns a ladder whose machines come from start, and are not proved.
// It is for measuring the control plane alone, and no build without the tag has
// it. Each repeats the proofs of one real reset, so receipts have their real size.
func StandIn(ctx context.Context, config Config, start func(context.Context) (*template.Instance, error)) (*Ladder, error) {
	ladder := New(config)
	first, err := ladder.restore(ctx)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(first.prove(ctx, "", nil, nil).Err(), first.Destroy(ctx)); err != nil {
		return nil, err
	}
	second, err := ladder.restore(ctx)
	if err != nil {
		return nil, err
	}
	earned := second.prove(ctx, driver.LevelSnapshot, first, nil)
	ladder.restore = func(ctx context.Context) (machine, error) {
		instance, err := start(ctx)
		return standIn{vm{instance, second.(vm).dossier}, earned}, err
	}
	return ladder, errors.Join(earned.Err(), second.Destroy(ctx))
}

type standIn struct {
	vm
	earned receipt.Proofs
}

func (standIn) Warm(context.Context) error { return nil }

func (standIn) LostWrites(context.Context) (bool, error) { return false, nil }

func (s standIn) prove(context.Context, driver.Level, machine, []proofs.Credential) receipt.Proofs {
	return s.earned
}

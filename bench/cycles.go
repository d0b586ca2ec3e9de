package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
)

// Leasing acquires, runs a command if there is one, holds, and releases.
// Arrivals take the clients in turn, so two tenants' clients alternate.
func Leasing(request lease.Request, command []string, clients ...*lease.Client) Cycle {
	return func(ctx context.Context, lap *Lap) error {
		l, err := clients[lap.Number%len(clients)].Acquire(ctx, request)
		if err != nil {
			return err
		}
		lap.Acquired()
		if len(command) > 0 {
			var exit lease.Exit
			if exit, err = l.Exec(ctx, lease.Command{Args: command}); err == nil && exit.Code != 0 {
				err = fmt.Errorf("%q exited with status %d", command, exit.Code)
			}
			lap.Ran()
		}
		return errors.Join(err, Sleep(ctx, lap.Hold), l.Release(context.WithoutCancel(ctx)))
	}
}

// OnDemand starts a machine for each arrival, runs the command and destroys
// it: no service, no record and no proof. start is a template's Start, for
// restore-on-demand, or its Boot.
func OnDemand(start func(context.Context) (*template.Instance, error), command []string) Cycle {
	return func(ctx context.Context, lap *Lap) error {
		const hang = 2 * time.Minute
		ctx, cancel := context.WithTimeout(ctx, hang)
		defer cancel()
		instance, err := start(ctx)
		if err != nil {
			return err
		}
		lap.Acquired()
		exit, err := instance.Guest.Run(ctx, wire.Exec{Argv: command}, io.Discard, io.Discard)
		if lap.Ran(); err == nil && exit.Code != 0 {
			err = fmt.Errorf("%q %s", command, &exit)
		}
		return errors.Join(err, instance.Destroy(context.WithoutCancel(ctx)))
	}
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

type drainCmd struct {
	Undo    bool          `xor:"undo-wait,undo-timeout" help:"Admit new leases again."`
	NoWait  bool          `xor:"undo-wait,wait" help:"Return at once."`
	Timeout time.Duration `xor:"undo-timeout,wait" placeholder:"D" help:"Fail if leases remain after this long. Admission stays stopped."`
}

func (c *drainCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	if _, err := client.Operator.SetDraining(ctx, &api.SetDrainingRequest{Draining: !c.Undo}); err != nil {
		return err
	}
	if c.Undo {
		con.say("admitting new leases")
		return nil
	}
	con.say("admitting no new leases; `warmpool drain --undo` reverses that")
	if c.NoWait {
		return nil
	}
	const poll = 200 * time.Millisecond
	var said uint32
	for began := time.Now(); ; {
		status, err := client.Operator.GetStatus(ctx, &api.GetStatusRequest{})
		switch left := status.GetUnfinishedLeases(); {
		case err != nil:
			return err
		case !status.GetDraining():
			return errors.New("the service admits leases again: the drain was undone, or it restarted")
		case left == 0:
			con.say("drained: every lease has its receipt")
			return nil
		case c.Timeout > 0 && time.Since(began) >= c.Timeout:
			return fmt.Errorf("not drained after %s; leases left: %d (see `warmpool leases`)", c.Timeout, left)
		case left != said:
			con.say("leases left: %d", left)
			said = left
		}
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(poll):
		}
	}
}

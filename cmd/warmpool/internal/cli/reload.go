package cli

import (
	"context"
	"strings"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
)

type reloadCmd struct{ report }

func (c *reloadCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	reply, err := client.Operator.Reload(ctx, &api.ReloadRequest{})
	switch {
	case err != nil:
		return err
	case c.JSON:
		return con.printJSON(reply)
	}
	con.say("reloaded: a changed template takes over once it is built, which `warmpool status` shows")
	if len(reply.NeedRestart) > 0 {
		con.say("these changed settings apply only after a restart: %s", strings.Join(reply.NeedRestart, ", "))
	}
	return nil
}

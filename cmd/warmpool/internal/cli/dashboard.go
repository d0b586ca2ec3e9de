package cli

import (
	"context"

	"github.com/warmpool/warmpool/lease"
)

type dashboardCmd struct{ report }

func (c *dashboardCmd) Run(ctx context.Context, con *console, client *lease.Client) error {
	link, err := client.DashboardLink(ctx)
	if err != nil {
		return err
	}
	con.say("open this link within five minutes; it works once")
	return c.printValue(con, map[string]string{"url": link}, link)
}

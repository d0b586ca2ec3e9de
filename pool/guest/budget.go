package guest

import (
	"context"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

// Charge counts the frames of the streams that open from now on against budget, until ctx ends.
func (c *Conn) Charge(ctx context.Context, budget *wire.Budget) {
	context.AfterFunc(ctx, c.session.Charge(budget, ctx.Done()))
}

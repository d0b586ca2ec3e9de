package lease

import (
	"context"
	"errors"
	"time"

	"connectrpc.com/connect"
	"github.com/cenkalti/backoff/v4"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
)

// briefly is how long after its first failure a call is retried, unless work depends on it.
const briefly = 2 * time.Second

// unrepeatable calls would do something else the second time, so they are sent once.
var unrepeatable = map[string]bool{
	api.OperatorServiceCreateTenantProcedure: true,
	api.OperatorServiceRotateKeyProcedure:    true,
	api.WorkServiceSignalProcedure:           true,
	api.WorkServiceMoveFileProcedure:         true,
	api.WorkServiceRemoveFileProcedure:       true,
}

func (c *Client) retryUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (response connect.AnyResponse, err error) {
		if acquire, ok := request.(*connect.Request[api.AcquireRequest]); ok && acquire.Msg.GetIdempotencyKey() == "" {
			// The message is the caller's, who may share it. Only its wrapper is this call's own.
			keyed := &api.AcquireRequest{}
			proto.Merge(keyed, acquire.Msg)
			keyed.IdempotencyKey, acquire.Msg = newID(), keyed
		}
		attempt := func() error {
			response, err = next(ctx, request)
			return c.explain(ctx, err)
		}
		if unrepeatable[request.Spec().Procedure] {
			err = attempt()
		} else {
			err = c.retry(ctx, briefly, attempt)
		}
		return response, err
	}
}

// retry repeats attempt while the service is unavailable. Patience counts from
// the first failure, since an attempt may rightly last for hours.
func (c *Client) retry(ctx context.Context, patience time.Duration, attempt func() error) error {
	err := attempt()
	if !errors.Is(err, ErrUnavailable) {
		return err
	}
	silent := errors.Is(err, errSilent)
	if holder, ok := ctx.Value(holderKey{}).(*Lease); ok {
		patience = c.reconnectFor
		holder.mu.Lock()
		holder.down = holder.down || !silent
		holder.mu.Unlock()
	}
	if silent {
		// The call has waited that long already.
		if patience -= quietTime + probeTime; patience <= 0 {
			return err
		}
	}
	policy := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(25*time.Millisecond), backoff.WithMultiplier(2),
		backoff.WithMaxInterval(time.Second), backoff.WithMaxElapsedTime(patience),
	)
	err = backoff.Retry(func() error {
		err := attempt()
		if err != nil && !errors.Is(err, ErrUnavailable) {
			return backoff.Permanent(err)
		}
		return err
	}, backoff.WithContext(policy, ctx))
	if err != nil && ctx.Err() != nil {
		return c.explain(ctx, err)
	}
	return err
}

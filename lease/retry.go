package lease

import (
	"context"
	"errors"
	"time"

	"connectrpc.com/connect"
	"github.com/cenkalti/backoff/v4"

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
		if acquire, ok := request.Any().(*api.AcquireRequest); ok && acquire.GetIdempotencyKey() == "" {
			acquire.IdempotencyKey = newID()
			defer func() { acquire.IdempotencyKey = "" }()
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
	if err := attempt(); !errors.Is(err, ErrUnavailable) {
		return err
	}
	if holder, ok := ctx.Value(holderKey{}).(*Lease); ok {
		patience = c.reconnectFor
		holder.mu.Lock()
		holder.down = true
		holder.mu.Unlock()
	}
	policy := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(25*time.Millisecond), backoff.WithMultiplier(2),
		backoff.WithMaxInterval(time.Second), backoff.WithMaxElapsedTime(patience),
	)
	err := backoff.Retry(func() error {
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

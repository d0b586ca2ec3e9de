package bench

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/pool/sizing"
)

// MeasureCosts leases, runs the command and waits for the receipt, several
// times in turn, on a pool that runs in this process. Each lease changes
// hands, so the costs are those of the snapshot rung. Memory is left to the caller.
func MeasureCosts(ctx context.Context, client *lease.Client, template string, command []string) (sizing.Costs, error) {
	const enough, least = 3 * time.Second, 10
	var costs sizing.Costs
	began, before, cycles := time.Now(), processorTime(), 0
	for ; cycles < least || time.Since(began) < enough; cycles++ {
		l, err := client.Acquire(ctx, lease.Request{Template: template})
		if err != nil {
			return costs, err
		}
		_, err = l.Exec(ctx, lease.Command{Args: command})
		released := time.Now()
		if err := errors.Join(err, l.Release(context.WithoutCancel(ctx))); err != nil {
			return costs, err
		}
		receipt, err := l.SignedReceipt(ctx)
		if err != nil {
			return costs, err
		}
		costs.Reset += time.Since(released)
		costs.Record = int64(len(receipt) + proto.Size(l.Info()))
	}
	costs.Reset /= time.Duration(cycles)
	costs.CPU = (processorTime() - before) / time.Duration(cycles)
	return costs, nil
}

// processorTime is this process's, and that of the machines that it has reaped.
func processorTime() (used time.Duration) {
	for _, who := range []int{unix.RUSAGE_SELF, unix.RUSAGE_CHILDREN} {
		var usage unix.Rusage
		_ = unix.Getrusage(who, &usage)
		used += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return used
}

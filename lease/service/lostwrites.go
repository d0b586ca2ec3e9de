package service

import (
	"cmp"
	"context"
	"errors"

	"github.com/warmpool/warmpool/lease/api"
)

var errWritesLost = errors.New("the host lost writes to the lease's disk, as it does when its own disk is full, so the content cannot be trusted")

// inspectDisk asks the host whether it kept all that the lease wrote, and notes the answer in the lease.
func (l *Live) inspectDisk() (lost bool) {
	lease := l.current().Lease
	seen := cmp.Or(lease.GetDisk(), api.DiskUnknown)
	if seen != api.DiskWritesLost && !l.departed() {
		switch lost, err := l.instance.LostWrites(l.traced); {
		case lost:
			seen = api.DiskWritesLost
			l.service.metrics.lostWrites.WithLabelValues(lease.GetContract().GetTemplate()).Inc()
			l.service.log.ErrorContext(l.traced, "the host lost writes to a lease's disk: is its filesystem full?", "lease", l.id)
		case err != nil:
			seen = api.DiskUnknown
		default:
			seen = api.DiskIntact
		}
	}
	l.edit(func(lease *api.Lease) { lease.Disk = seen })
	return seen == api.DiskWritesLost
}

// discardOutputs fails every output of a lease that lost writes, and removes those that were stored.
func (l *Live) discardOutputs(ctx context.Context) {
	l.edit(func(lease *api.Lease) {
		for i, output := range lease.GetOutputs() {
			lease.Outputs[i] = &api.Output{Path: output.GetPath(), State: api.OutputFailed, Error: errWritesLost.Error()}
		}
	})
	l.saveOrLog()
	l.countOutput(-l.room.collected.Load())
	if err := l.service.removeOutputs(ctx, l.current().Lease); err != nil {
		l.service.log.WarnContext(ctx, "damaged outputs stay until their record is pruned", "error", err)
	}
}

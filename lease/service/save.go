package service

import (
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

// save stores the lease as it now is.
func (l *Live) save(event *api.AuditEvent) error {
	l.saving.Lock()
	defer l.saving.Unlock()
	if l.handedOn {
		return store.ErrEnded
	}
	if err := l.remember(); err != nil {
		return err
	}
	record := l.current()
	if err := l.service.config.Store.Update(l.traced, record, event); err != nil {
		return err
	}
	err := l.raiseWatermark(record.Lease)
	if err != nil && l.service.config.Cluster == nil {
		// SQLite loses nothing by itself, and a full disk must not fail what its log had room for.
		l.service.log.WarnContext(l.traced, "watermark not written", "lease", l.id, "error", err)
		return nil
	}
	return err
}

// saveOrLog is for changes that no caller waits to hear of.
func (l *Live) saveOrLog() {
	if err := l.save(nil); err != nil && !errors.Is(err, store.ErrEnded) {
		l.service.recordFailed(l.traced, err)
	}
}

// saveChange records a change that is already in force, and words a failure for its caller.
func (l *Live) saveChange(event *api.AuditEvent) error {
	l.saving.Lock()
	l.revision++
	l.saving.Unlock()
	err := l.save(event)
	if err == nil {
		return nil
	}
	l.service.recordFailed(l.traced, err)
	return api.Retryf(api.ReasonUnavailable, time.Second, "the change is in force, but the service cannot record it, so a restart would undo it: repeat it")
}

func (l *Live) storeLast(record store.Record) error {
	l.saving.Lock()
	defer l.saving.Unlock()
	l.handedOn = true
	if l.room.collected.Load() > 0 {
		recording := &l.service.unrecordedOf(l.Tenant()).recording
		recording.Lock()
		defer recording.Unlock()
	}
	if err := l.service.config.Store.Update(l.traced, record, nil); err != nil {
		err = fmt.Errorf("the receipt of %s: %w", l.id, err)
		l.service.recordFailed(l.traced, err)
		// Every later read gives this receipt, so no other may be signed in its place.
		if !errors.Is(err, store.ErrNotSynced) {
			return err
		}
	}
	l.countOutput(-l.room.collected.Load())
	// The receipt stands whatever becomes of this.
	if err := l.raiseWatermark(record.Lease); err != nil {
		l.service.recordFailed(l.traced, err)
	}
	return nil
}

func (l *Live) event(action, keyID, detail string) *api.AuditEvent {
	return &api.AuditEvent{
		Time: timestamppb.New(l.service.clock.Now()), Action: action, KeyId: keyID, Detail: detail,
		Lease: l.id, Tenant: l.current().Lease.GetContract().GetTenant(),
	}
}

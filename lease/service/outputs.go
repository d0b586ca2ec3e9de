package service

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"slices"
	"strconv"
	"time"

	"connectrpc.com/connect"
	"go.opentelemetry.io/otel/codes"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/outputs"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// collectHang bounds one round over a lease's outputs, against a guest that trickles.
	collectHang = 30 * time.Minute
	removeHang  = time.Minute
)

// outputFolder is made of names that the service checked or chose.
func outputFolder(lease *api.Lease) string {
	return lease.GetContract().GetTenant() + "/" + lease.GetId()
}

func (s *Service) removeOutputs(ctx context.Context, lease *api.Lease) error {
	ctx, cancel := context.WithTimeout(ctx, removeHang)
	defer cancel()
	if err := s.config.Outputs.RemoveAll(ctx, outputFolder(lease)); err != nil {
		return fmt.Errorf("the outputs of %s: %w", lease.GetId(), err)
	}
	return nil
}

// removeUnfinished removes what a service that was killed had begun to store.
func (s *Service) removeUnfinished(ctx context.Context, lease *api.Lease) {
	if lease.GetState() != api.StateEnding || !slices.ContainsFunc(lease.GetOutputs(), (*api.Output).Pending) {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, removeHang)
	defer cancel()
	if err := s.config.Outputs.RemoveUnfinished(ctx, outputFolder(lease)); err != nil {
		s.log.WarnContext(ctx, "unfinished outputs not removed", "lease", lease.GetId(), "error", err)
	}
}

// collectOutputs holds the instance until each output has a final state, which the lease shows as it goes.
// It returns false if the service leaves first, and the next must go on.
func (l *Live) collectOutputs() (settled bool) {
	s := l.service
	if len(l.current().Lease.GetOutputs()) == 0 {
		return true
	}
	if l.adopted != nil {
		s.removeUnfinished(l.traced, l.current().Lease)
	}
	if l.departed() {
		l.edit(func(lease *api.Lease) { failUncollected(lease, goneAtRestart) })
	}
	ctx, span := s.config.Tracer.Start(l.traced, "outputs")
	defer span.End()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.patience, cancel)()

	var heldUntil time.Time
	for pause := retries(); !l.inspectDisk() && !l.collectRound(ctx); {
		if s.leaving.Load() {
			return false
		}
		if heldUntil.IsZero() {
			heldUntil = s.clock.Now().Add(s.config.OutputHold)
		}
		left := s.clock.Until(heldUntil)
		l.editRetrying(func(output *api.Output) { output.HeldUntil = timestamppb.New(heldUntil) })
		if left <= 0 || !l.instance.Alive() || !s.sleep(ctx, min(pause.NextBackOff(), left)) && !s.leaving.Load() {
			l.editRetrying(func(output *api.Output) { output.State, output.HeldUntil = api.OutputFailed, nil })
			break
		}
	}
	if l.inspectDisk() {
		l.discardOutputs(ctx)
	}
	lease := l.current().Lease
	for _, output := range lease.GetOutputs() {
		s.metrics.outputs.WithLabelValues(lease.GetContract().GetTemplate(), output.GetState()).Inc()
		if output.GetState() == api.OutputFailed {
			span.SetStatus(codes.Error, "an output was lost")
			s.log.ErrorContext(ctx, "output lost", "lease", l.id, "path", output.GetPath(), "error", output.GetError())
		}
	}
	return true
}

func (l *Live) stopProcesses(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, guestHang)
	defer cancel()
	return l.instance.Guest.Stop(ctx)
}

func (l *Live) editRetrying(change func(*api.Output)) {
	l.edit(func(lease *api.Lease) {
		for _, output := range lease.GetOutputs() {
			if output.GetState() == api.OutputRetrying {
				change(output)
			}
		}
	})
	l.saveOrLog()
}

// collectRound tries every output that has no final state, and reports whether all have one now.
func (l *Live) collectRound(ctx context.Context) (settled bool) {
	s, lease := l.service, l.current().Lease
	ctx, cancel := context.WithTimeout(ctx, collectHang)
	defer cancel()
	room := s.config.MaxOutputBytes
	for _, output := range lease.GetOutputs() {
		room -= int64(output.GetSizeBytes())
	}
	// effort bounds what is read, in vain too.
	effort := 2 * s.config.MaxOutputBytes
	// obstacle stands in the way of every output. A file that a process may still write would be torn.
	var obstacle error
	if slices.ContainsFunc(lease.GetOutputs(), (*api.Output).Pending) {
		obstacle = l.stopProcesses(ctx)
	}
	settled = true
	for i, output := range lease.GetOutputs() {
		if !output.Pending() {
			continue
		}
		name, object, err := outputFolder(lease)+"/"+strconv.Itoa(i), outputs.Object{}, obstacle
		if err == nil {
			object, err = l.collect(ctx, output.GetPath(), name, min(room, effort))
			effort -= object.Size
		}
		if errors.Is(err, errWritesLost) || errors.Is(err, outputs.ErrStore) && errors.Is(err, outputs.ErrStalled) {
			obstacle = err
		}
		result := &api.Output{Path: output.GetPath(), State: api.OutputRetrying, HeldUntil: output.GetHeldUntil()}
		switch {
		case err == nil:
			room -= object.Size
			result.State, result.Location = api.OutputStored, name
			result.Format, result.SizeBytes, result.Digest = object.Format, uint64(object.Size), object.Digest
			result.StoredBytes = new(uint64(object.Stored))
		case errors.Is(err, errWritesLost):
			result.State, result.Error = api.OutputFailed, err.Error()
		case errors.Is(err, outputs.ErrMissing):
			result.State, result.Error = api.OutputMissing, err.Error()
		case errors.Is(err, outputs.ErrUnfit):
			result.State, result.Error = api.OutputFailed, wire.Printable(err.Error())
		case errors.As(err, new(*account.NoRoomError)):
			result.Error = "the disk has no space for more than the lease's outputs were promised, which is its `disk`"
		case errors.Is(err, outputs.ErrStore):
			s.log.WarnContext(ctx, "output not stored", "lease", l.id, "error", err)
			result.Error = outputs.ErrStore.Error() + "; the service's log says why"
		default:
			result.Error = "the guest did not give it: " + wire.Printable(err.Error())
		}
		if result.GetState() == api.OutputRetrying {
			settled = false
		} else {
			result.HeldUntil = nil
		}
		l.edit(func(lease *api.Lease) { lease.Outputs[i] = result })
	}
	if settled {
		l.saveOrLog() // A service that dies in the reset must still know of them.
	}
	return settled
}

// collect stores one output, unless what the guest read may not be what the lease wrote.
func (l *Live) collect(ctx context.Context, path, name string, maxBytes int64) (outputs.Object, error) {
	s, before := l.service, l.room.collected.Load()
	var unasked error
	object, err := outputs.Collect(ctx, l.instance.Guest, path, pacedStore{s.config.Outputs, l}, name, maxBytes, func(bytes int64) error {
		err := l.reserveOutput(ctx, bytes)
		if refusal, ok := errors.AsType[*connect.Error](err); ok {
			return refusal.Unwrap()
		}
		unasked = err
		return err
	})
	if unasked != nil {
		// A full disk and a store that does not answer may pass within the hold.
		err = fmt.Errorf("%w: %w", outputs.ErrStore, unasked)
	}
	// Reading can make the guest write out what it had only in memory.
	if l.inspectDisk() {
		err = errWritesLost
	}
	if err != nil {
		l.countOutput(before - l.room.collected.Load())
	}
	return object, err
}

// pacedStore counts every byte of an output against its tenant's share of the CPU, since holes too are hashed.
type pacedStore struct {
	outputs.Store
	lease *Live
}

func (p pacedStore) Put(ctx context.Context, name string, content io.Reader, size int64, reserve func(int64) error) error {
	return p.Store.Put(ctx, name, p.lease.service.config.Pace.Reader(ctx, p.lease.Tenant(), content), size, reserve)
}

func (s *Service) openOutput(ctx context.Context, id string, output *api.Output) (io.ReadSeekCloser, error) {
	content, err := s.config.Outputs.Open(ctx, output.GetLocation())
	if node := s.otherNode(id); err != nil && node != "" {
		err = api.Errorf(api.ReasonUnavailable, "the output cannot be read here, and node %s, which stored it, cannot be reached", node)
	} else if errors.Is(err, fs.ErrNotExist) {
		err = api.Errorf(api.ReasonOutputsFailed, "%s was stored, but is no longer in the folder of outputs.to", output.GetPath())
	}
	return content, err
}

func (s *Service) serveOutput(w http.ResponseWriter, r *http.Request) {
	output, err := s.storedOutput(r.Context(), r.PathValue("lease"), r.PathValue("number"))
	if err != nil {
		s.WriteError(w, r, err)
		return
	}
	content, err := s.openOutput(r.Context(), r.PathValue("lease"), output)
	if err != nil {
		s.WriteError(w, r, err)
		return
	}
	defer content.Close()
	// These are a guest's bytes, which no browser may take for a page.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("ETag", strconv.Quote(output.GetDigest()))
	http.ServeContent(w, r, "", time.Time{}, content)
}

func (s *Service) storedOutput(ctx context.Context, id, number string) (*api.Output, error) {
	record, err := s.finished(ctx, id)
	if err != nil {
		return nil, err
	}
	if err := callerOf(ctx).enter(record.Lease); err != nil {
		return nil, err
	}
	declared := record.Lease.GetOutputs()
	i, err := strconv.Atoi(number)
	if err != nil || i < 0 || i >= len(declared) {
		return nil, api.Errorf(api.ReasonNotFound, "lease %s has no output %.20q: it declared %d, numbered from 0", id, number, len(declared))
	}
	switch output := declared[i]; output.GetState() {
	case api.OutputStored:
		return output, nil
	case api.OutputMissing:
		return nil, api.Errorf(api.ReasonNotFound, "the lease left nothing at %s", output.GetPath())
	case api.OutputDeleted:
		return nil, api.Errorf(api.ReasonNotFound, "the output %s was deleted", output.GetPath())
	default:
		return nil, api.Errorf(api.ReasonOutputsFailed, "%s was not collected: %s", output.GetPath(), output.GetError())
	}
}

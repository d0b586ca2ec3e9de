package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"math"
	"path"
	"sync"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/work"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	// maxPending bounds the changes that wait for a watcher's next poll, and pendingCost is their queue.
	maxPending  = 4096
	pendingCost = 24 * maxPending
	// pollBytes is the size from which a poll leaves further changes to the next.
	pollBytes = 1 << 20
)

var eventTypes = map[wire.ChangeKind]string{
	wire.Created: "EVENT_TYPE_CREATE", wire.Written: "EVENT_TYPE_WRITE", wire.Removed: "EVENT_TYPE_REMOVE",
	wire.Renamed: "EVENT_TYPE_RENAME", wire.Relabelled: "EVENT_TYPE_CHMOD",
}

type fileEvent struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *entry `json:"entry,omitempty"`
}

type watchResponse struct {
	Start      *empty          `json:"start,omitempty"`
	Keepalive  *empty          `json:"keepalive,omitempty"`
	Filesystem json.RawMessage `json:"filesystem,omitempty"`

	WatcherID string `json:"watcherId,omitempty"`
}

// watcher is a running watch. While changes is full the guest waits, and its watch fails rather than lose one.
type watcher struct {
	includeEntry bool
	dir          string
	stop         context.CancelFunc
	// changes is closed when the watch has ended, with err set.
	changes chan wire.Change
	err     error
	// charge is for changes and their names.
	charge *work.Charge
}

// watch returns once no change can be missed. The watch lasts until it is stopped, or the lease ends.
func (s *sandbox) watch(ctx context.Context, request *fileRequest) (*watcher, error) {
	dir, err := s.resolve(ctx, cmp.Or(request.Path, "."))
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(s.live.Context())
	charge, files, recursive := s.space.Charge(), s.files, request.Recursive
	context.AfterFunc(life, charge.Close)
	if err := charge.Add(ctx, pendingCost); err != nil {
		stop()
		return nil, err
	}
	w := &watcher{includeEntry: request.IncludeEntry, dir: dir, stop: stop, changes: make(chan wire.Change, maxPending), charge: charge}
	go func() {
		defer close(w.changes)
		w.err = files.Watch(life, dir, recursive, func(change wire.Change) error {
			if err := charge.Add(life, len(change.Name)); err != nil {
				return err
			}
			select {
			case w.changes <- change:
				return nil
			case <-life.Done():
				return life.Err()
			}
		})
	}()
	defer context.AfterFunc(ctx, stop)()
	if _, watching := <-w.changes; !watching {
		stop()
		return nil, w.err
	}
	return w, nil
}

func (s *sandbox) event(ctx context.Context, w *watcher, change wire.Change) *fileEvent {
	event := &fileEvent{Name: change.Name, Type: eventTypes[change.Kind]}
	w.charge.Return(len(change.Name))
	if w.includeEntry && change.Kind != wire.Removed && change.Kind != wire.Renamed {
		// The file may be gone again.
		event.Entry, _ = s.find(ctx, path.Join(w.dir, change.Name), s.files.Stat)
	}
	return event
}

func (s *sandbox) watchDir(ctx context.Context, request *fileRequest, send func(*watchResponse) error) error {
	w, err := s.watch(ctx, request)
	if err != nil {
		return err
	}
	defer w.stop()
	for err = send(&watchResponse{Start: &empty{}}); err == nil; {
		select {
		case change, watching := <-w.changes:
			if !watching {
				return w.err
			}
			var event json.RawMessage
			if event, err = s.encode(ctx, s.event(ctx, w, change)); err == nil {
				err = send(&watchResponse{Filesystem: event})
			}
			s.charge.Return(math.MaxInt)
		case <-time.After(keepalive):
			err = send(&watchResponse{Keepalive: &empty{}})
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

// watchers are a lease's watches that are polled.
type watchers struct {
	mu   sync.Mutex
	byID map[string]*watcher
}

type watchersKey struct{}

func (s *sandbox) withWatchers(use func(map[string]*watcher)) {
	all, _ := s.live.Value(watchersKey{}, func() any { return &watchers{byID: map[string]*watcher{}} }).(*watchers)
	all.mu.Lock()
	defer all.mu.Unlock()
	use(all.byID)
}

func (s *sandbox) createWatcher(ctx context.Context, request *fileRequest) (*watchResponse, error) {
	w, err := s.watch(ctx, request)
	if err != nil {
		return nil, err
	}
	id := rand.Text()
	s.withWatchers(func(all map[string]*watcher) {
		// One whose watch has ended counts too, until it is removed.
		if len(all) < account.Watches {
			all[id] = w
			return
		}
		w.stop()
		err = api.Errorf(api.ReasonLeaseBusy, "the sandbox already has %d watchers; stop one", account.Watches)
	})
	return &watchResponse{WatcherID: id}, err
}

func (s *sandbox) watcher(request *fileRequest) (w *watcher, err error) {
	if s.withWatchers(func(all map[string]*watcher) { w = all[request.WatcherID] }); w == nil {
		return nil, api.Errorf(api.ReasonNotFound, "there is no watcher %.40q", request.WatcherID)
	}
	return w, nil
}

func (s *sandbox) watcherEvents(ctx context.Context, request *fileRequest) (*sent, error) {
	w, err := s.watcher(request)
	if err != nil {
		return nil, err
	}
	var events []json.RawMessage
	for size, more := 0, true; more && size < pollBytes && len(events) < maxPending; {
		select {
		case change, watching := <-w.changes:
			if more = watching; watching {
				// A change that has left the queue is sent even if the tenant has no room, as the poll's last.
				event, err := s.encode(ctx, s.event(ctx, w, change))
				if event == nil {
					return nil, err
				}
				events, size, more = append(events, event), size+len(event), err == nil
			} else if len(events) == 0 && w.err != nil {
				return nil, w.err
			}
		default:
			more = false
		}
	}
	return s.sendArray(`{"events":`, events, "}"), nil
}

func (s *sandbox) removeWatcher(_ context.Context, request *fileRequest) (*empty, error) {
	w, err := s.watcher(request)
	if err != nil {
		return nil, err
	}
	w.stop()
	s.withWatchers(func(all map[string]*watcher) { delete(all, request.WatcherID) })
	return &empty{}, nil
}

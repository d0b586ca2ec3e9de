package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"path"
	"sync"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/work"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// maxPending bounds the changes that wait for a watcher's next poll.
const maxPending = 4096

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
	Start      *empty     `json:"start,omitempty"`
	Keepalive  *empty     `json:"keepalive,omitempty"`
	Filesystem *fileEvent `json:"filesystem,omitempty"`

	WatcherID string       `json:"watcherId,omitempty"`
	Events    []*fileEvent `json:"events,omitempty"`
}

// watcher is a running watch. While changes is full the guest waits, and its watch fails rather than lose one.
type watcher struct {
	request *fileRequest
	dir     string
	stop    context.CancelFunc
	// changes is closed when the watch has ended, with err set.
	changes chan wire.Change
	err     error
}

// watch returns once no change can be missed. The watch lasts until it is stopped, or the lease ends.
func (s *sandbox) watch(ctx context.Context, request *fileRequest) (*watcher, error) {
	dir, err := s.resolve(ctx, cmp.Or(request.Path, "."))
	if err != nil {
		return nil, err
	}
	life, stop := context.WithCancel(s.live.Context())
	w := &watcher{request: request, dir: dir, stop: stop, changes: make(chan wire.Change, maxPending)}
	go func() {
		defer close(w.changes)
		defer stop()
		w.err = s.files.Watch(life, dir, request.Recursive, func(change wire.Change) error {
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
		return nil, w.err
	}
	return w, nil
}

func (s *sandbox) event(ctx context.Context, w *watcher, change wire.Change) *fileEvent {
	event := &fileEvent{Name: change.Name, Type: eventTypes[change.Kind]}
	if w.request.IncludeEntry && change.Kind != wire.Removed && change.Kind != wire.Renamed {
		if found, err := s.on(ctx, path.Join(w.dir, change.Name), s.files.Stat); err == nil {
			event.Entry = found.Entry
		}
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
			err = send(&watchResponse{Filesystem: s.event(ctx, w, change)})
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
		if len(all) < work.MaxWatches {
			all[id] = w
			return
		}
		w.stop()
		err = api.Errorf(api.ReasonLeaseBusy, "the sandbox already has %d watchers; stop one", work.MaxWatches)
	})
	return &watchResponse{WatcherID: id}, err
}

func (s *sandbox) watcher(request *fileRequest) (w *watcher, err error) {
	if s.withWatchers(func(all map[string]*watcher) { w = all[request.WatcherID] }); w == nil {
		return nil, api.Errorf(api.ReasonNotFound, "there is no watcher %.40q", request.WatcherID)
	}
	return w, nil
}

func (s *sandbox) watcherEvents(ctx context.Context, request *fileRequest) (*watchResponse, error) {
	w, err := s.watcher(request)
	if err != nil {
		return nil, err
	}
	response := &watchResponse{}
	for len(response.Events) < maxPending {
		select {
		case change, watching := <-w.changes:
			if watching {
				response.Events = append(response.Events, s.event(ctx, w, change))
				continue
			}
			if len(response.Events) == 0 {
				return response, w.err
			}
		default:
		}
		break
	}
	return response, nil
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

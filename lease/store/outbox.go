package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/warmpool/warmpool/lease/api"
)

// outbox holds writes in order, each in a file that is named by its stamp.
type outbox struct {
	dir string
	// draining is held while writes are sent. mu never is.
	draining sync.Mutex
	mu       sync.Mutex
	queue    []*write
	// last has each lease's newest write.
	last map[string]*write
}

func openOutbox(dir string) (*outbox, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	o := &outbox{dir: dir, last: map[string]*write{}}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		// A file that a crash cut short was never acknowledged.
		if !json.Valid(text) {
			if err := os.Remove(path); err != nil {
				return nil, err
			}
			continue
		}
		w := &write{}
		if err = json.Unmarshal(text, w); err == nil {
			w.record, err = recordOf(w.Fields)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		o.remember(w)
	}
	return o, nil
}

func (o *outbox) path(w *write) string { return filepath.Join(o.dir, w.Stamp+".json") }

func (o *outbox) add(w *write) error {
	text, err := json.Marshal(w)
	if err == nil {
		err = os.WriteFile(o.path(w), text, 0o600)
	}
	if err == nil && w.record.Lease.GetState() == api.StateEnded {
		err = errors.Join(syncFile(o.path(w)), syncFile(o.dir))
	}
	if err != nil {
		_ = os.Remove(o.path(w)) // A restart must not send what its writer was told had failed.
		return err
	}
	o.remember(w)
	return nil
}

func (o *outbox) remember(w *write) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue, o.last[w.record.Lease.GetId()] = append(o.queue, w), w
}

func (o *outbox) newest(id string) *write {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.last[id]
}

// latest is the newest write of each lease.
func (o *outbox) latest() []*write {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Values(o.last))
}

func (o *outbox) len() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.queue)
}

// drain sends what it holds now. One that fails stays, with its lease's later writes, and holds up no other tenant.
func (o *outbox) drain(send func(*write) error) (err error) {
	o.draining.Lock()
	defer o.draining.Unlock()
	o.mu.Lock()
	queue := o.queue
	o.mu.Unlock()
	var kept []*write
	stuck := map[string]bool{}
	for _, w := range queue {
		tenant := w.record.Lease.GetContract().GetTenant()
		if !stuck[tenant] {
			failure := send(w)
			if failure == nil {
				o.forget(w)
				continue
			}
			err, stuck[tenant] = failure, true
		}
		kept = append(kept, w)
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue = append(kept, o.queue[len(queue):]...)
	return err
}

func (o *outbox) forget(w *write) {
	_ = os.Remove(o.path(w)) // If it stays, sending it again changes nothing.
	o.mu.Lock()
	defer o.mu.Unlock()
	if id := w.record.Lease.GetId(); o.last[id] == w {
		delete(o.last, id)
	}
}

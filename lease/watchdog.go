package lease

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warmpool/warmpool/lease/api"
)

const (
	// quietTime is how long calls may hear nothing before the service is asked whether it is there.
	quietTime = 3 * time.Second
	// probeTime is how long it has to answer.
	probeTime = 8 * time.Second
)

// errSilent is the cause of the error that calls get from a service that has stopped or hangs.
var errSilent = errors.New("the service does not answer")

// watchdog ends the calls of a service that has stopped answering. A stopped process's
// kernel still accepts connections, and many calls rightly take hours, so no timeout could tell.
type watchdog struct {
	url       string
	transport http.RoundTripper
	// heard is set by anything that comes from the service.
	heard atomic.Bool

	mu    sync.Mutex
	calls map[*watched]struct{}
	// watching is set while a check is due or under way.
	watching bool
}

// watched is one request, from its sending to the end of its response.
type watched struct {
	watchdog *watchdog
	cancel   context.CancelFunc
	silenced atomic.Bool
	// body is set, under watchdog.mu, before it is read.
	body io.ReadCloser
}

func (w *watchdog) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancel(request.Context())
	call := &watched{watchdog: w, cancel: cancel}
	w.mu.Lock()
	if w.calls[call] = struct{}{}; !w.watching {
		w.watching = true
		w.heard.Store(false)
		time.AfterFunc(quietTime, w.check)
	}
	w.mu.Unlock()

	response, err := w.transport.RoundTrip(request.WithContext(ctx))
	if err != nil {
		call.finish()
		return nil, call.explain(err)
	}
	w.heard.Store(true)
	w.mu.Lock()
	defer w.mu.Unlock()
	call.body, response.Body = response.Body, call
	return response, nil
}

func (w *watchdog) check() {
	w.mu.Lock()
	waiting := len(w.calls) > 0
	w.mu.Unlock()
	silent := waiting && !w.heard.Swap(false) && !w.answers()

	w.mu.Lock()
	defer w.mu.Unlock()
	if silent {
		for call := range w.calls {
			call.silenced.Store(true)
			// An upgraded connection no longer ends with its context.
			if call.cancel(); call.body != nil {
				go call.body.Close()
			}
		}
		clear(w.calls)
	}
	if w.watching = len(w.calls) > 0; w.watching {
		time.AfterFunc(quietTime, w.check)
	}
}

// answers takes any outcome for a sign of life. A service that is shutting down
// refuses connections while it finishes its calls, and one that has died breaks them itself.
func (w *watchdog) answers() bool {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	answered := make(chan struct{})
	go func() {
		defer close(answered)
		request, err := http.NewRequestWithContext(ctx, http.MethodGet, w.url+"/healthz", nil)
		if err != nil {
			return
		}
		if response, err := w.transport.RoundTrip(request); err == nil {
			// Reading to the end keeps the connection for the next.
			_, _ = io.CopyN(io.Discard, response.Body, 4<<10)
			_ = response.Body.Close()
		}
	}()
	// In steps, so that a time when this process was the one stopped counts for little.
	const steps = 8
	for range steps {
		select {
		case <-answered:
			return true
		case <-time.After(probeTime / steps):
		}
	}
	return w.heard.Load()
}

func (c *watched) Read(p []byte) (int, error) {
	n, err := c.body.Read(p)
	if n > 0 {
		c.watchdog.heard.Store(true)
	}
	if err != nil && err != io.EOF { //nolint:errorlint // Only the bare value is a clean end.
		err = c.explain(err)
	}
	return n, err
}

func (c *watched) Close() error {
	defer c.finish()
	return c.body.Close()
}

func (c *watched) finish() {
	c.cancel()
	c.watchdog.mu.Lock()
	defer c.watchdog.mu.Unlock()
	delete(c.watchdog.calls, c)
}

func (c *watched) explain(err error) error {
	if !c.silenced.Load() {
		return err
	}
	return &Error{
		Reason: api.ReasonUnavailable, cause: errSilent,
		Message: c.watchdog.url + " has not answered for " + probeTime.String() + ": the service is stopped or hangs, and may yet carry the request out",
	}
}

package work

import (
	"context"
	"net/http"
	"strings"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
)

type spaceKey struct{}

// Open returns the Space of a lease that the caller in ctx may use.
func Open(ctx context.Context, svc *service.Service, lease string) (*Space, error) {
	live, err := svc.Live(ctx, lease)
	if err != nil {
		return nil, err
	}
	space, _ := live.Value(spaceKey{}, func() any { return NewSpace(live) }).(*Space)
	return space, nil
}

// server is the work service and the plain HTTP routes beside it.
type server struct{ svc *service.Service }

// Register adds the routes of commands, files and ports. Serve mux through the service's Authenticate.
func Register(mux *http.ServeMux, svc *service.Service) {
	s := server{svc}
	path, calls := api.NewWorkServiceHandler(s, svc.HandlerOptions()...)
	calls = svc.Bounded(calls)
	mux.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
		if strings.HasPrefix(r.Header.Get("Content-Type"), "application/connect+") {
			batch := &batcher{ResponseWriter: w}
			w, r = batch, r.WithContext(context.WithValue(r.Context(), batcherKey{}, batch))
		}
		calls.ServeHTTP(w, r)
	})
	for pattern, handle := range map[string]plainHandler{
		"GET /v1/leases/{lease}/files/{path...}":       getFile,
		"PUT /v1/leases/{lease}/files/{path...}":       putFile,
		"GET /v1/leases/{lease}/tar/{path...}":         getTar,
		"PUT /v1/leases/{lease}/tar/{path...}":         putTar,
		"GET /v1/leases/{lease}/processes/{id}/output": getOutput,
		"PUT /v1/leases/{lease}/processes/{id}/stdin":  putStdin,
		"GET /v1/leases/{lease}/ports/{port}":          connectPort,
	} {
		mux.HandleFunc(pattern, s.plain(handle))
	}
}

type batcherKey struct{}

// batcher lets a stream's handler put off the flush that Connect does after
// every message, so that a short command's whole reply is one write.
type batcher struct {
	http.ResponseWriter
	later bool
}

func (b *batcher) Flush() {
	if !b.later {
		_ = http.NewResponseController(b.ResponseWriter).Flush()
	}
}

func (b *batcher) Unwrap() http.ResponseWriter { return b.ResponseWriter }

package work

import (
	"context"
	"net/http"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
)

type (
	spaceKey  struct{}
	tenantKey struct{}
)

// Open returns the Space of a lease that the caller in ctx may use.
func Open(ctx context.Context, svc *service.Service, lease string) (*Space, error) {
	live, err := svc.Live(ctx, lease)
	if err != nil {
		return nil, err
	}
	return SpaceOf(live), nil
}

// SpaceOf returns a lease's one Space.
func SpaceOf(live *service.Live) *Space {
	t, _ := live.TenantValue(tenantKey{}, func() any { return newTenant() }).(*tenant)
	space, _ := live.Value(spaceKey{}, func() any { return newSpace(live, t) }).(*Space)
	return space
}

// server is the work service and the plain HTTP routes beside it.
type server struct{ svc *service.Service }

// Register adds the routes of commands, files and ports. Serve mux through the service's Authenticate.
func Register(mux *http.ServeMux, svc *service.Service) {
	s := server{svc}
	path, calls := api.NewWorkServiceHandler(s, svc.HandlerOptions()...)
	mux.Handle(path, withReply(svc.Bounded(calls)))
	for pattern, handle := range map[string]plainHandler{
		"GET /v1/leases/{lease}/files/{path...}":       getFile,
		"PUT /v1/leases/{lease}/files/{path...}":       putFile,
		"GET /v1/leases/{lease}/tar/{path...}":         getTar,
		"PUT /v1/leases/{lease}/tar/{path...}":         putTar,
		"GET /v1/leases/{lease}/processes/{id}/output": getOutput,
		"PUT /v1/leases/{lease}/processes/{id}/stdin":  putStdin,
		"GET /v1/leases/{lease}/ports/{port}":          connectPort,
	} {
		mux.Handle(pattern, withReply(s.plain(handle)))
	}
}

// open is Open for a request, which then ends with its key, and cannot stall much past the lease's end.
func (s server) open(ctx context.Context, lease string) (*Space, error) {
	space, err := Open(ctx, s.svc, lease)
	if err == nil {
		reply := replyOf(ctx)
		reply.charge = space.Charge()
		reply.endWith(space.lease.Context(), s.svc.Key(ctx))
	}
	return space, err
}

// lastWords is how long after its lease's end a request may take to finish. A
// caller that has stopped reading would otherwise keep the lease's memory for good.
const lastWords = 10 * time.Second

// reply is a handler's hold on its HTTP response, which Connect hides.
type reply struct {
	http.ResponseWriter
	// later puts off the flush that Connect does after every message, so that a short command's whole reply is one write.
	later bool
	// skip is how many of Connect's next bytes to leave out.
	skip int
	// charge is set with the lease, and lasts until the reply has been written.
	charge *Charge
	cancel context.CancelCauseFunc
	// release undoes endWith.
	release func()
}

type replyKey struct{}

func withReply(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancelCause(r.Context())
		defer cancel(nil)
		reply := &reply{ResponseWriter: w, cancel: cancel, release: func() {}}
		defer func() {
			if reply.release(); reply.charge != nil {
				reply.charge.Close()
			}
		}()
		next.ServeHTTP(reply, r.WithContext(context.WithValue(ctx, replyKey{}, reply)))
	})
}

// Bind holds another front's request to the rules of these routes: it ends with its key, and
// cannot stall much past its lease. Serve it with the context returned, and then call release.
func Bind(ctx, lease, key context.Context, w http.ResponseWriter) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancelCause(ctx)
	reply := &reply{ResponseWriter: w, cancel: cancel}
	reply.endWith(lease, key)
	return ctx, func() {
		reply.release()
		cancel(nil)
	}
}

func replyOf(ctx context.Context) *reply {
	reply, _ := ctx.Value(replyKey{}).(*reply)
	return reply
}

func (r *reply) endWith(lease, key context.Context) {
	releaseLease := after(lease, func() {
		if key.Err() == nil {
			r.finishWithin(lastWords/2, lastWords)
		}
	})
	releaseKey := after(key, func() {
		r.cancel(api.Errorf(api.ReasonUnauthenticated, "the key was rotated or revoked during the call"))
		r.finishWithin(0, time.Second)
	})
	r.release = func() {
		releaseLease()
		releaseKey()
	}
}

// finishWithin bounds reading, and then writing, which leaves time to say why.
func (r *reply) finishWithin(read, write time.Duration) {
	control := http.NewResponseController(r.ResponseWriter)
	_ = control.SetReadDeadline(time.Now().Add(read))
	_ = control.SetWriteDeadline(time.Now().Add(write))
}

// after is context.AfterFunc with a release that waits for f, since a response must not be touched once its handler has returned.
func after(ctx context.Context, f func()) (release func()) {
	ran := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		defer close(ran)
		f()
	})
	return func() {
		if !stop() {
			<-ran
		}
	}
}

func (r *reply) Write(p []byte) (int, error) {
	skipped := min(r.skip, len(p))
	r.skip -= skipped
	n, err := r.ResponseWriter.Write(p[skipped:])
	return skipped + n, err
}

func (r *reply) Flush() {
	if !r.later {
		_ = http.NewResponseController(r.ResponseWriter).Flush()
	}
}

func (r *reply) Unwrap() http.ResponseWriter { return r.ResponseWriter }

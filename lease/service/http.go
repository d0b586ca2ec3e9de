package service

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"runtime/debug"
	"strings"

	"connectrpc.com/connect"
	"go.opentelemetry.io/otel/propagation"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

// MaxRequestBytes bounds one message.
const MaxRequestBytes = account.MessageBytes

// Register adds the routes of leases and of the operator. Serve mux through Authenticate.
func (s *Service) Register(mux *http.ServeMux) {
	path, leases := api.NewLeaseServiceHandler(s, s.HandlerOptions()...)
	mux.Handle(path, s.Bounded(leases))
	mux.Handle(api.LeaseServiceAcquireProcedure, replyFirst(s.Bounded(leases)))
	path, operator := api.NewOperatorServiceHandler(s, s.HandlerOptions()...)
	mux.Handle(path, s.Bounded(operator))
	mux.HandleFunc("GET /v1/leases/{lease}/outputs/{number}", s.serveOutput)
}

// Bounded counts a call's message against its tenant, and refuses one that is too large. Connect would say "resource exhausted", which invites a retry.
func (s *Service) Bounded(calls http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength > MaxRequestBytes {
			s.WriteError(w, r, api.Errorf(api.ReasonTooLarge, "the request has %d bytes, and the limit is 1 MiB", r.ContentLength))
			return
		}
		if err := account.ReadMessage(r); err != nil {
			s.WriteError(w, r, err)
			return
		}
		if strings.HasPrefix(r.Header.Get("Content-Type"), "application/json") {
			w = reasoned{w}
		}
		calls.ServeHTTP(w, r)
	})
}

// reasoned gives a reason to Connect's refusal of a body that it cannot decode, which no interceptor sees.
type reasoned struct{ http.ResponseWriter }

func (w reasoned) WriteHeader(status int) {
	if status == http.StatusBadRequest && w.Header().Get(api.ReasonHeader) == "" {
		w.Header().Set(api.ReasonHeader, string(api.ReasonInvalid))
	}
	w.ResponseWriter.WriteHeader(status)
}

// Authenticate lets through only requests with a valid key or token, and puts their caller in their context.
func (s *Service) Authenticate(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		scheme, credential, _ := strings.Cut(r.Header.Get("Authorization"), " ")
		if !strings.EqualFold(scheme, "Bearer") {
			credential = ""
		}
		ctx, err := s.Identify(r.Context(), strings.TrimSpace(credential))
		if err != nil {
			if api.ReasonOf(err) == api.ReasonUnauthenticated {
				w.Header().Set("WWW-Authenticate", "Bearer")
			}
			s.WriteError(w, r, err)
			return
		}
		// These are what `curl -X POST` and `curl -d` send unless they are told otherwise.
		kind := r.Header.Get("Content-Type")
		if strings.HasPrefix(r.URL.Path, "/warmpool.v1.") && (kind == "" || kind == "application/x-www-form-urlencoded") {
			r.Header.Set("Content-Type", "application/json")
		}
		next.ServeHTTP(w, r.WithContext(propagation.TraceContext{}.Extract(ctx, propagation.HeaderCarrier(r.Header))))
	})
}

// HandlerOptions are for every Connect handler of the service.
func (s *Service) HandlerOptions() []connect.HandlerOption {
	return []connect.HandlerOption{
		connect.WithCodec(api.JSONCodec("json")),
		connect.WithCodec(api.JSONCodec("json; charset=utf-8")),
		connect.WithReadMaxBytes(MaxRequestBytes),
		// Compressing a reply costs more time than sending it.
		connect.WithCompressMinBytes(math.MaxInt),
		connect.WithInterceptors(publicErrors{s}, countedMessages{}),
		connect.WithRecover(func(ctx context.Context, spec connect.Spec, _ http.Header, value any) error {
			return s.Public(ctx, spec.Procedure, fmt.Errorf("panic: %v\n%s", value, debug.Stack()))
		}),
	}
}

// WriteError answers a request that no Connect handler serves, in the form that those do.
func (s *Service) WriteError(w http.ResponseWriter, r *http.Request, err error) {
	_ = connect.NewErrorWriter().Write(w, r, s.Public(r.Context(), r.Pattern, err))
}

// Public is what a caller is told of err. A cause that was not written for it goes to the log.
func (s *Service) Public(ctx context.Context, call string, err error) error {
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		return failure
	}
	switch {
	case err == nil:
		return nil
	case api.ReasonOf(context.Cause(ctx)) != "":
		return context.Cause(ctx)
	case errors.Is(ctx.Err(), context.DeadlineExceeded):
		return connect.NewError(connect.CodeDeadlineExceeded, ctx.Err())
	case ctx.Err() != nil:
		return connect.NewError(connect.CodeCanceled, ctx.Err())
	}
	if errors.Is(err, store.ErrUnreachable) {
		return errCutOff
	}
	if errors.Is(err, store.ErrFileLost) {
		return api.Errorf(api.ReasonUnavailable, "%v", store.ErrFileLost)
	}
	s.log.ErrorContext(ctx, "call failed", "call", call, "error", err)
	return api.Errorf(api.ReasonInternal, "the service failed; its log says why")
}

type publicErrors struct{ service *Service }

func (p publicErrors) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		response, err := next(ctx, request)
		return response, p.service.Public(ctx, request.Spec().Procedure, err)
	}
}

func (p publicErrors) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		return p.service.Public(ctx, conn.Spec().Procedure, next(ctx, conn))
	}
}

func (publicErrors) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

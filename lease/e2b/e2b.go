// Package e2b serves the protocol of E2B's SDKs, as a front on the service. A
// sandbox is a lease, and its access token the lease's token. It only
// translates: every right, limit and effect is the service's or work's.
package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
)

type front struct {
	svc      *service.Service
	tokens   *service.TokenFinder
	searches searches
}

// handler returns an error only while it has written nothing.
type handler func(http.ResponseWriter, *http.Request) error

// Register adds the SDKs' routes, which do their own authentication.
func Register(mux *http.ServeMux, svc *service.Service) {
	f := front{svc, svc.NewTokenFinder(), newSearches()}
	routes := map[string]handler{
		"GET /v2/sandboxes":            f.keyed(f.list),
		"GET /sandboxes/{id}":          f.keyed(f.info),
		"DELETE /sandboxes/{id}":       f.keyed(f.kill),
		"POST /sandboxes/{id}/timeout": f.keyed(f.setTimeout),
		"PUT /sandboxes/{id}/network":  f.keyed(f.setNetwork),
		"GET /sandboxes/{id}/metrics":  f.keyed(f.metrics),

		"GET /health":                  f.inside(health),
		"GET /files":                   f.signed("read", download),
		"POST /files":                  f.signed("write", upload),
		"POST /process.Process/":       f.inside(f.processes()),
		"POST /filesystem.Filesystem/": f.inside(f.filesystem()),
	}
	for _, version := range []string{"", "/v2"} {
		routes["POST "+version+"/sandboxes"] = f.keyed(f.create)
		routes["POST "+version+"/sandboxes/{id}/connect"] = f.keyed(f.connect)
	}
	for what, patterns := range map[string][]string{
		"this call":       {"/sandboxes/", "/v2/sandboxes/"},
		pausing:           {"POST /sandboxes/{id}/pause", "POST /sandboxes/{id}/resume"},
		"forking":         {"POST /sandboxes/{id}/fork"},
		"snapshots":       {"POST /sandboxes/{id}/snapshots", "/snapshots"},
		volumes:           {"/volumes", "/volumes/"},
		"template builds": {"/templates", "/templates/", "/v2/templates", "/v2/templates/", "/v3/templates"},
		"stored secrets":  {"/secrets", "/secrets/"},
		runCode:           {"/execute", "/contexts", "/contexts/"},
	} {
		for _, pattern := range patterns {
			routes[pattern] = func(http.ResponseWriter, *http.Request) error { return unsupported(what) }
		}
	}
	for pattern, handle := range routes {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if err := handle(w, r); err != nil {
				failure := f.translate(r.Context(), r.Pattern, err)
				maps.Copy(w.Header(), failure.Meta())
				refuse(w, statusOf(failure), failure.Message())
			}
		})
	}
}

// What is refused in more than one place.
const (
	pausing = "pausing and resuming"
	volumes = "volumes"
	runCode = "runCode (use commands.run)"
)

func unsupported(what string) error {
	return connect.NewError(connect.CodeUnimplemented, fmt.Errorf("warmpool does not support %s", what))
}

func invalid(format string, args ...any) error { return api.Errorf(api.ReasonInvalid, format, args...) }

// translate gives an error the code by which the SDKs know it.
func (f front) translate(ctx context.Context, call string, err error) *connect.Error {
	failure, _ := errors.AsType[*connect.Error](f.svc.Public(ctx, call, err))
	code, differs := map[api.Reason]connect.Code{
		api.ReasonLeaseEnded:   connect.CodeNotFound,
		api.ReasonProcessEnded: connect.CodeNotFound,
		api.ReasonGuestRefused: connect.CodeInvalidArgument,
		api.ReasonStdinClosed:  connect.CodeInvalidArgument,
	}[api.ReasonOf(failure)]
	if !differs {
		return failure
	}
	return connect.NewError(code, failure.Unwrap())
}

func statusOf(failure *connect.Error) int {
	if api.ReasonOf(failure) == api.ReasonDiskFull {
		return http.StatusInsufficientStorage
	}
	switch failure.Code() {
	case connect.CodeInvalidArgument, connect.CodeFailedPrecondition:
		return http.StatusBadRequest
	case connect.CodeUnauthenticated:
		return http.StatusUnauthorized
	case connect.CodePermissionDenied:
		return http.StatusForbidden
	case connect.CodeNotFound:
		return http.StatusNotFound
	case connect.CodeAlreadyExists:
		return http.StatusConflict
	case connect.CodeResourceExhausted:
		return http.StatusTooManyRequests
	case connect.CodeUnimplemented:
		return http.StatusNotImplemented
	case connect.CodeUnavailable:
		return http.StatusServiceUnavailable
	default:
		return http.StatusInternalServerError
	}
}

func refuse(w http.ResponseWriter, status int, message string) {
	_ = reply(w, status, map[string]any{"code": status, "message": message})
}

func reply(w http.ResponseWriter, status int, body any) error {
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	w.Write(text)
	return nil
}

// done answers a call that has nothing to say, unless it failed.
func done(w http.ResponseWriter, err error) error {
	if err == nil {
		w.WriteHeader(http.StatusNoContent)
	}
	return err
}

// decode leaves body as it is if the request has none.
func decode(w http.ResponseWriter, r *http.Request, body any) error {
	if err := account.ReadMessage(r); err != nil {
		return err
	}
	defer account.Decoded(r.Context())
	err := decodeStrictly(http.MaxBytesReader(w, r.Body, service.MaxRequestBytes), body)
	if err != nil && !errors.Is(err, io.EOF) {
		return invalid("the request must be JSON of up to 1 MiB, with fields that warmpool knows: %.200v", err)
	}
	return nil
}

// accept refuses a parameter that would otherwise change nothing in silence.
func accept(r *http.Request, names ...string) error {
	query, err := url.ParseQuery(r.URL.RawQuery)
	if err != nil {
		return invalid("the query cannot be read: %v", err)
	}
	for name := range query {
		if !slices.Contains(names, name) {
			return invalid("unknown parameter %.80q: this call takes %s", name, strings.Join(names, ", "))
		}
	}
	return nil
}

// keyed serves the holder of a tenant's key.
func (f front) keyed(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, err := f.identify(r, "X-API-Key")
		if err != nil {
			return err
		}
		return next(w, r.WithContext(ctx))
	}
}

func (f front) identify(r *http.Request, header string) (context.Context, error) {
	credential := r.Header.Get(header)
	if credential == "" {
		return nil, api.Errorf(api.ReasonUnauthenticated, "the request has no %s header", header)
	}
	return f.svc.Identify(r.Context(), credential)
}

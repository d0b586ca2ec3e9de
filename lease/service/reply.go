package service

import (
	"context"
	"net/http"
	"strconv"
	"strings"
)

// reply is an answer that goes out before the work which its call sets off.
type reply struct {
	http.ResponseWriter
	status int
	body   []byte
	then   []func()
}

type replyKey struct{}

// afterReply calls f once the request in ctx has been answered or, if replyFirst does not serve it, now.
func afterReply(ctx context.Context, f func()) {
	if r, ok := ctx.Value(replyKey{}).(*reply); ok {
		r.then = append(r.then, f)
	} else {
		f()
	}
}

// replyFirst serves a unary call. net/http would send its answer only after the handler has returned.
func replyFirst(call http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		r := &reply{ResponseWriter: w, status: http.StatusOK}
		defer func() {
			for _, f := range r.then {
				f()
			}
		}()
		request = request.WithContext(context.WithValue(request.Context(), replyKey{}, r))
		// gRPC flushes its own messages, and ends in trailers.
		if strings.HasPrefix(request.Header.Get("Content-Type"), "application/grpc") {
			call.ServeHTTP(w, request)
			return
		}
		call.ServeHTTP(r, request)
		w.Header().Set("Content-Length", strconv.Itoa(len(r.body)))
		w.WriteHeader(r.status)
		_, _ = w.Write(r.body)
		_ = http.NewResponseController(w).Flush()
	})
}

func (r *reply) WriteHeader(status int) { r.status = status }

func (r *reply) Write(p []byte) (int, error) {
	r.body = append(r.body, p...)
	return len(p), nil
}

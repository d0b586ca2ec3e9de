package e2b

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"net/http"
	"path"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/api"
)

type empty struct{}

// plainJSON lets Connect carry Go's own structs. The SDKs never ask for binary Protobuf.
type plainJSON string

func (c plainJSON) Name() string                        { return string(c) }
func (plainJSON) Marshal(message any) ([]byte, error)   { return json.Marshal(message) }
func (plainJSON) Unmarshal(text []byte, into any) error { return json.Unmarshal(text, into) }

// maxMessage leaves room for a large piece of standard input, in base64.
const maxMessage = 16 << 20

var rpcOptions = connect.WithHandlerOptions(
	connect.WithCodec(plainJSON("json")), connect.WithCodec(plainJSON("json; charset=utf-8")),
	connect.WithReadMaxBytes(maxMessage), connect.WithCompressMinBytes(math.MaxInt),
)

// methods is one Connect service.
type methods map[string]http.Handler

func (m methods) serve(w http.ResponseWriter, r *http.Request) error {
	method := m[path.Base(r.URL.Path)]
	if method == nil {
		return unsupported("this call")
	}
	method.ServeHTTP(w, r)
	return nil
}

func (f front) rpcError(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	failure := f.translate(ctx, "e2b", err)
	if api.ReasonOf(err) == api.ReasonLeaseEnded {
		return connect.NewError(connect.CodeUnavailable, errors.New("the sandbox was killed or reached its end of life: "+failure.Message()))
	}
	return failure
}

// The name that Connect is given is only for interceptors, and there are none.
const procedure = "/e2b/call"

func unary[In, Out any](f front, call func(*sandbox, context.Context, *In) (*Out, error)) http.Handler {
	return connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, request *In) (*Out, error) {
		response, err := call(sandboxOf(ctx), ctx, request)
		return response, f.rpcError(ctx, err)
	}, rpcOptions)
}

func streamed[In, Out any](f front, call func(*sandbox, context.Context, *In, func(*Out) error) error) http.Handler {
	return connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, request *In, stream *connect.ServerStream[Out]) error {
		return f.rpcError(ctx, call(sandboxOf(ctx), ctx, request, stream.Send))
	}, rpcOptions)
}

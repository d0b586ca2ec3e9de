package e2b

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"math"
	"net/http"
	"path"
	"strings"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service/work"
)

type empty struct{}

// sent is the message of a handler that has written its reply itself.
type sent struct{}

// plainJSON lets Connect carry Go's own structs. The SDKs never ask for binary Protobuf.
type plainJSON string

func (c plainJSON) Name() string { return string(c) }

func (plainJSON) Marshal(message any) ([]byte, error) {
	if _, ok := message.(*sent); ok {
		return nil, nil
	}
	return json.Marshal(message)
}

func (plainJSON) Unmarshal(text []byte, into any) error {
	return decodeStrictly(bytes.NewReader(text), into)
}

// decodeStrictly refuses a field that it does not know, which would otherwise be dropped in silence.
func decodeStrictly(text io.Reader, into any) error {
	decoder := json.NewDecoder(text)
	decoder.DisallowUnknownFields()
	return decoder.Decode(into)
}

const (
	// maxMessage is room for the longest command.
	maxMessage = 1 << 20
	// maxInput leaves room for a large piece of standard input, in base64.
	maxInput = 16 << 20
	// messageFactor is how many times its size a message takes while it is read and decoded.
	messageFactor = 3
	// freeMessage is not counted, so that a tenant with no room can still kill a command or stop a watcher.
	freeMessage = 1 << 10
)

// rpcOptions take no compressed request, which the SDKs never send, so that a message is as large as its body.
var rpcOptions = connect.WithHandlerOptions(
	connect.WithCodec(plainJSON("json")), connect.WithCodec(plainJSON("json; charset=utf-8")),
	connect.WithReadMaxBytes(maxMessage), connect.WithCompression("gzip", nil, nil), connect.WithCompressMinBytes(math.MaxInt),
)

var inputOptions = connect.WithHandlerOptions(rpcOptions, connect.WithReadMaxBytes(maxInput))

// methods is one Connect service.
type methods map[string]http.Handler

func (m methods) serve(w http.ResponseWriter, r *http.Request) error {
	method := m[path.Base(r.URL.Path)]
	if method == nil || strings.HasPrefix(r.Header.Get("Content-Type"), "application/grpc") {
		return unsupported("this call")
	}
	s := sandboxOf(r.Context())
	s.body = s.space.Charge()
	defer s.body.Close()
	r.Body = &chargedBody{r.Body, r.Context(), s.body, freeMessage}
	method.ServeHTTP(w, r)
	return nil
}

// chargedBody counts a request against its tenant as it arrives.
type chargedBody struct {
	io.ReadCloser
	ctx    context.Context
	charge *work.Charge
	free   int
}

func (b *chargedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	free := min(n, b.free)
	b.free -= free
	if refusal := b.charge.Add(b.ctx, messageFactor*(n-free)); refusal != nil {
		return 0, refusal
	}
	return n, err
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

func unary[In, Out any](f front, call func(*sandbox, context.Context, *In) (*Out, error), options ...connect.HandlerOption) http.Handler {
	return connect.NewUnaryHandlerSimple(procedure, func(ctx context.Context, request *In) (*Out, error) {
		response, err := call(sandboxOf(ctx), ctx, request)
		return response, f.rpcError(ctx, err)
	}, rpcOptions, connect.WithHandlerOptions(options...))
}

func streamed[In, Out any](f front, call func(*sandbox, context.Context, *In, func(*Out) error) error) http.Handler {
	return connect.NewServerStreamHandlerSimple(procedure, func(ctx context.Context, request *In, stream *connect.ServerStream[Out]) error {
		return f.rpcError(ctx, call(sandboxOf(ctx), ctx, request, stream.Send))
	}, rpcOptions)
}

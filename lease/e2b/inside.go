package e2b

import (
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"path"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/service/work"
	"github.com/warmpool/warmpool/pool/guest"
)

const (
	sandboxHeader = "E2b-Sandbox-Id"
	tokenHeader   = "X-Access-Token"
	// keepalive is shorter than the 50 seconds that the SDKs ask for.
	keepalive = 30 * time.Second
)

// sandbox is a lease, as one request's user sees it.
type sandbox struct {
	live  *service.Live
	space *work.Space
	// files has root's rights whoever the user is, as the SDKs expect. Whoever names a user may name root.
	files work.Files
	user  string
}

type sandboxKey struct{}

func sandboxOf(ctx context.Context) *sandbox {
	s, _ := ctx.Value(sandboxKey{}).(*sandbox)
	return s
}

// inside serves the holder of a sandbox's token.
func (f front) inside(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		ctx, err := f.identify(r, tokenHeader)
		var live *service.Live
		if err == nil {
			live, err = f.svc.Live(ctx, r.Header.Get(sandboxHeader))
		}
		if err == nil {
			ctx, release := work.Bind(ctx, live.Context(), f.svc.Key(ctx), w)
			defer release()
			s := &sandbox{live: live, space: work.SpaceOf(live)}
			if s.user, _, _ = r.BasicAuth(); r.URL.Path == "/files" {
				s.user = r.URL.Query().Get("username")
			}
			s.files = s.space.Files(s.user).Privileged().WithXattrs()
			err = f.svc.Public(ctx, r.Pattern, next(w, r.WithContext(context.WithValue(ctx, sandboxKey{}, s))))
		}
		// Not 404, which would mean a file or a process. The SDKs look for these words.
		if reason := api.ReasonOf(err); reason == api.ReasonLeaseEnded || reason == api.ReasonLeaseNotFound {
			refuse(w, http.StatusBadGateway, "the sandbox was not found: "+f.translate(r.Context(), r.Pattern, err).Message())
			return nil
		}
		return err
	}
}

func health(w http.ResponseWriter, _ *http.Request) error { return done(w, nil) }

// signed is inside, and also serves a link. That names no sandbox: its signature is a hash of its terms and a token.
func (f front) signed(operation string, next handler) handler {
	next = f.inside(next)
	return func(w http.ResponseWriter, r *http.Request) error {
		query := r.URL.Query()
		if !query.Has("signature") || r.Header.Get(tokenHeader) != "" {
			return next(w, r)
		}
		expiry, err := integer(r, "signature_expiration", math.MaxInt64)
		file, user := query.Get("path"), query.Get("username")
		switch {
		case err != nil:
			return err
		case time.Now().Unix() > expiry:
			return api.Errorf(api.ReasonUnauthenticated, "signature is already expired")
		case len(file)+len(user) > guest.MaxPathLength || strings.Contains(user, ":"):
			// With a colon, one signature could be read as other terms.
			return invalid("a link's path and username have up to %d bytes, and its username no colon", guest.MaxPathLength)
		}
		before, after := file+":"+operation+":"+user+":", ""
		if expiry != math.MaxInt64 {
			after = fmt.Sprint(":", expiry)
		}
		// A "+" that was not escaped arrives as a space.
		signature := []byte(strings.ReplaceAll(query.Get("signature"), " ", "+"))
		lease, token, err := f.svc.FindToken(r.Context(), func(token string) bool {
			sum := sha256.Sum256([]byte(before + token + after))
			return subtle.ConstantTimeCompare(signature, base64.RawStdEncoding.AppendEncode([]byte("v1_"), sum[:])) == 1
		})
		if err != nil {
			return err
		} else if token == "" {
			return api.Errorf(api.ReasonUnauthenticated, "the signature is wrong, or its sandbox has ended")
		}
		r = r.Clone(r.Context())
		r.Header.Set(sandboxHeader, lease)
		r.Header.Set(tokenHeader, token)
		return next(w, r)
	}
}

// resolve makes a path absolute. It starts at the home of a user who is named, and otherwise at the working directory.
func (s *sandbox) resolve(ctx context.Context, name string) (string, error) {
	switch atHome := name == "~" || strings.HasPrefix(name, "~/"); {
	case name == "":
		return "", invalid("the path is empty")
	case path.IsAbs(name):
		return path.Clean(name), nil
	case atHome:
		name = name[1:]
	case s.user == "":
		return path.Join(s.live.Template().Cell.WorkDir, name), nil
	}
	home, err := s.files.Home(ctx)
	return path.Join("/", home, name), err
}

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

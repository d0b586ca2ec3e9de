package e2b

import (
	"context"
	"net/http"
	"path"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/lease/service/work"
)

const (
	sandboxHeader = "E2b-Sandbox-Id"
	tokenHeader   = "X-Access-Token"
	portHeader    = "E2b-Sandbox-Port"
	// envdPort is the one port that is served.
	envdPort = "49983"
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
	reply http.ResponseWriter
	// charge is for the reply, and body for the request's message.
	charge, body *work.Charge
}

type sandboxKey struct{}

func sandboxOf(ctx context.Context) *sandbox {
	s, _ := ctx.Value(sandboxKey{}).(*sandbox)
	return s
}

// inside serves the holder of a sandbox's token.
func (f front) inside(next handler) handler {
	return func(w http.ResponseWriter, r *http.Request) error {
		if port := r.Header.Get(portHeader); port != "" && port != envdPort {
			return unsupported("a sandbox's own ports (use `warmpool forward`)")
		}
		ctx, err := f.identify(r, tokenHeader)
		var live *service.Live
		if err == nil {
			live, err = f.svc.Live(ctx, r.Header.Get(sandboxHeader))
		}
		if err == nil {
			ctx, release := work.Bind(ctx, live.Context(), f.svc.Key(ctx), w)
			defer release()
			s := &sandbox{live: live, space: work.SpaceOf(live), reply: w}
			s.charge = s.space.Charge()
			defer s.charge.Close()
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

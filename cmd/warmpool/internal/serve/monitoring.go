package serve

import (
	"io"
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
)

// monitoring adds the health checks, which need no key, and the metrics, which tell of all tenants' activity.
// So those need the admin key on the API's port, and none on the listener that the operator gave them.
func (s *Server) monitoring(public, own *http.ServeMux, registry *prometheus.Registry) {
	metrics := promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4})
	own.Handle("GET /metrics", metrics)
	public.Handle("GET /metrics", s.forOperator(metrics))
	for _, mux := range []*http.ServeMux{public, own} {
		mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
		mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) { s.serveReadiness(w, mux == own) })
	}
}

func (s *Server) forOperator(metrics http.Handler) http.Handler {
	svc := s.Node.Service()
	const advice = "/metrics needs the admin key on this port: send `Authorization: Bearer KEY`, or give it a listener of its own with metrics.listen"
	keyed := svc.Authenticate(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !service.IsOperator(r.Context()) {
			svc.WriteError(w, r, api.Errorf(api.ReasonForbidden, advice))
			return
		}
		metrics.ServeHTTP(w, r)
	}))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") == "" {
			w.Header().Set("WWW-Authenticate", "Bearer")
			svc.WriteError(w, r, api.Errorf(api.ReasonUnauthenticated, advice))
			return
		}
		keyed.ServeHTTP(w, r)
	})
}

func (s *Server) serveReadiness(w http.ResponseWriter, nameTemplates bool) {
	if why := s.unready(nameTemplates); why != "" {
		http.Error(w, why, http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ready\n")
}

// unready is why callers should go to another node, or empty.
func (s *Server) unready(nameTemplates bool) string {
	refusal, down := s.Node.Refusal(), s.Node.Down()
	switch {
	case refusal != "":
		return refusal
	case !s.Node.Ready():
		return "warming up: `warmpool status` says how far it is"
	case s.Node.CutOff():
		return "cut off from the store: the log says why"
	case down != "" && !nameTemplates:
		return "a template cannot start instances: `warmpool status` says which, and why"
	default:
		return down
	}
}

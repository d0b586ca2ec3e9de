// Package dashboard serves the pages that show a pool, its leases and its tenants.
//
// It changes nothing. Every view is computed and escaped here, through the
// service's own methods and as its viewer, so a tenant sees what the API would
// show it; the page's script only signs in, fetches a view and puts it in place.
// There is no cookie: a request has no authority but its Authorization header,
// which no other origin can add, so neither CSRF nor DNS rebinding gains anything.
package dashboard

import (
	"bytes"
	"context"
	"embed"
	"errors"
	"html/template"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"connectrpc.com/connect"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/proofs"
)

const contentPolicy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed assets views
var files embed.FS

// Config is what a Dashboard depends on. Every field is required.
type Config struct {
	Node *node.Node
	// Metrics holds those of Node.
	Metrics prometheus.Gatherer
	Logger  *slog.Logger
}

// Dashboard is safe for concurrent use.
type Dashboard struct {
	service *service.Service
	prover  *proofs.Prover
	log     *slog.Logger
	views   *template.Template
	history *history
	tickets tickets

	stop     context.CancelFunc
	sampling sync.WaitGroup
}

// Start begins to keep the history that the charts show. The dashboard must be closed.
func Start(config Config) *Dashboard {
	ctx, stop := context.WithCancel(context.Background())
	d := &Dashboard{
		service: config.Node.Service(), prover: config.Node.Prover(), log: config.Logger, stop: stop,
		views:   template.Must(template.New("").Funcs(spellings).ParseFS(files, "views/*.html")),
		history: newHistory(config.Metrics, time.Now()),
	}
	d.sampling.Go(func() { d.history.keep(ctx, d.log) })
	return d
}

// Close stops the history.
func (d *Dashboard) Close() {
	d.stop()
	d.sampling.Wait()
}

// Register adds the page at "/", and what it fetches below "/dashboard/".
func (d *Dashboard) Register(mux *http.ServeMux) {
	for pattern, handler := range map[string]http.Handler{
		"GET /{$}":                         asset("index.html"),
		"GET /dashboard/app.js":            asset("app.js"),
		"GET /dashboard/style.css":         asset("style.css"),
		"GET /dashboard/icon.svg":          asset("icon.svg"),
		"POST /dashboard/ticket":           d.reply(d.issueTicket),
		"POST /dashboard/pass":             d.reply(d.issuePass),
		"GET /dashboard/receipts/{id}":     d.reply(d.signedReceipt),
		"GET /dashboard/views/{$}":         d.view("pool", d.pool),
		"GET /dashboard/views/leases":      d.view("leases", d.leases),
		"GET /dashboard/views/leases/{id}": d.view("lease", d.lease),
		"GET /dashboard/views/tenants":     d.view("tenants", d.tenants),
		"GET /dashboard/views/":            d.view("", noSuchView),
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			w.Header().Set("Content-Security-Policy", contentPolicy)
			w.Header().Set("X-Content-Type-Options", "nosniff")
			w.Header().Set("Referrer-Policy", "no-referrer")
			w.Header().Set("Cross-Origin-Opener-Policy", "same-origin")
			w.Header().Set("Cross-Origin-Resource-Policy", "same-origin")
			w.Header().Set("Cache-Control", "no-store")
			handler.ServeHTTP(w, r)
		})
	}
}

func asset(name string) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { http.ServeFileFS(w, r, files, "assets/"+name) })
}

// reply serves JSON.
func (d *Dashboard) reply(answer func(*http.Request) ([]byte, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := answer(r)
		if err != nil {
			d.service.WriteError(w, r, err)
			return
		}
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(append(body, '\n'))
	})
}

// page is what every view is given.
type page struct {
	// Viewer says who is looking, and what templates they may see.
	Viewer *api.GetStatusResponse
	Data   any
}

// loader gathers a view's data. The request's context is the viewer's.
type loader func(r *http.Request, viewer *api.GetStatusResponse) (any, error)

func noSuchView(*http.Request, *api.GetStatusResponse) (any, error) {
	return nil, api.Errorf(api.ReasonNotFound, "the dashboard has no such page")
}

// view serves a template. What was wrong with the request is a view too, so the way onward stays on the screen.
func (d *Dashboard) view(name string, load loader) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		html, err := d.render(r, name, load)
		if err != nil {
			d.service.WriteError(w, r, err)
			return
		}
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		_, _ = html.WriteTo(w)
	})
}

func (d *Dashboard) render(r *http.Request, name string, load loader) (*bytes.Buffer, error) {
	ctx, err := d.service.IdentifyPass(r.Context(), bearer(r))
	if err != nil {
		return nil, err
	}
	var p page
	if p.Viewer, err = d.service.GetStatus(ctx, &api.GetStatusRequest{}); err != nil {
		return nil, err
	}
	p.Data, err = load(r.WithContext(ctx), p.Viewer)
	if refusal, ok := errors.AsType[*connect.Error](err); ok {
		name, p.Data = "refusal", refusal.Message()
	} else if err != nil {
		return nil, err
	}
	html := &bytes.Buffer{}
	return html, d.views.ExecuteTemplate(html, name, p)
}

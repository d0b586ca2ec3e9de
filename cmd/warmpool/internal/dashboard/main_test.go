package dashboard

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/network"
	"github.com/chromedp/chromedp"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

// patience detects a hang. Nothing is timed against it.
const patience = 2 * time.Minute

var (
	screenshots = flag.String("screenshots", "", "a folder for pictures of every state that the tests see")
	// shared is one service for the tests that need none of their own.
	shared   *site
	chromium context.Context
)

func TestMain(m *testing.M) {
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(m *testing.M) (err error) {
	program, err := exec.LookPath("chromium")
	if err != nil {
		return err
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:], chromedp.ExecPath(program), chromedp.DisableGPU, chromedp.WSURLReadTimeout(patience),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true), chromedp.Flag("no-sandbox", os.Geteuid() == 0),
		chromedp.Flag("no-proxy-server", true), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"))
	allocator, stop := chromedp.NewExecAllocator(context.Background(), options...)
	defer stop()
	chromium, stop = chromedp.NewContext(allocator)
	defer stop()
	if err := chromedp.Do(chromium); err != nil {
		return fmt.Errorf("start Chromium: %w", err)
	}
	// Nothing dials the rule's host.
	allowed, err := policy.New([]policy.Rule{{Host: "packages.test", Address: "127.0.0.1:1"}})
	if err != nil {
		return err
	}
	if shared, err = newSite(func(c *node.Config) { c.Templates[0].Terms.Egress = allowed }); err != nil {
		return err
	}
	if err = shared.Node.WaitReady(context.Background()); err == nil && m.Run() != 0 {
		err = errors.New("tests failed")
	}
	return errors.Join(err, shared.close())
}

// site is a service with real guests, and its dashboard beside its API.
type site struct {
	*servicetest.Service
	board  *Dashboard
	server *httptest.Server
	// down makes the server drop every connection.
	down atomic.Bool
}

func newSite(change func(*node.Config)) (*site, error) {
	metrics := prometheus.NewRegistry()
	service, err := servicetest.New(func(c *node.Config) {
		c.Registerer = metrics
		change(c)
	})
	if err != nil {
		return nil, err
	}
	s := &site{Service: service, board: Start(Config{Node: service.Node, Metrics: metrics, Logger: slog.New(slog.DiscardHandler)})}
	mux := http.NewServeMux()
	mux.Handle("/", service.Node.Handler())
	s.board.Register(mux)
	s.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if s.down.Load() {
			panic(http.ErrAbortHandler)
		}
		mux.ServeHTTP(w, r)
	}))
	return s, nil
}

func (s *site) close() error {
	s.server.Close()
	s.board.Close()
	return s.Close()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (s *site) client(key string) *lease.Client {
	return must(lease.New(lease.Config{URL: s.server.URL, Key: key}))
}

func (s *site) release(t *testing.T, id string) {
	t.Helper()
	must(s.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id, Wait: true}))
}

// call makes a request as a program would. An empty credential sends none.
func (s *site) call(method, path, credential string) (status int, body string) {
	request := must(http.NewRequest(method, s.server.URL+path, nil))
	if credential != "" {
		request.Header.Set("Authorization", "Bearer "+credential)
	}
	response, err := s.server.Client().Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	return response.StatusCode, string(must(io.ReadAll(response.Body)))
}

// tab is a browser with a profile of its own. Its test fails if a page throws,
// breaks its content policy, or asks for an address that is not the site's or that holds a credential.
type tab struct {
	t   *testing.T
	ctx context.Context
}

func (s *site) browse(t *testing.T) *tab {
	ctx, cancel := chromedp.NewContext(chromium, chromedp.WithNewBrowserContext())
	messages, requests := chromedp.Console(ctx), chromedp.Events(ctx, network.RequestWillBeSent)
	var watching sync.WaitGroup
	watching.Go(func() {
		for message, err := range messages {
			if err == nil && message.Source != "network" && (message.IsException() || message.Type == "error") {
				t.Errorf("the page complains: %s", message)
			}
		}
	})
	watching.Go(func() {
		for sent, err := range requests {
			if err == nil && (!strings.HasPrefix(sent.Request.URL, s.server.URL+"/") || credentialText.MatchString(sent.Request.URL)) {
				t.Errorf("the page asked for %s", sent.Request.URL)
			}
		}
	})
	t.Cleanup(func() {
		cancel()
		watching.Wait()
	})
	b := &tab{t, ctx}
	b.do(chromedp.EmulateViewport(1240, 800))
	return b
}

// signedIn opens the link that `warmpool dashboard` would print.
func (s *site) signedIn(t *testing.T, key string) *tab {
	b := s.browse(t)
	b.do(chromedp.Navigate(must(s.client(key).DashboardLink(t.Context()))))
	b.sees("Sign out")
	return b
}

func (b *tab) do(actions ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	ctx, cancel := context.WithTimeout(b.ctx, patience)
	defer cancel()
	if err := chromedp.Do(ctx, actions...); err != nil {
		b.t.Fatal(err)
	}
}

func (b *tab) eval(expression string) string {
	b.t.Helper()
	text, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	if err != nil {
		b.t.Fatal(err)
	}
	return text
}

func (b *tab) open(route string) { b.eval(fmt.Sprintf("location.hash = %q", route)) }

// text is what is on the screen, with its white space made single spaces.
func (b *tab) text() string {
	return strings.Join(strings.Fields(b.eval("document.body.innerText")), " ")
}

func (b *tab) until(what string, holds func() bool) {
	b.t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.t.Fatalf("waited in vain for %s. The page says: %s", what, b.text())
		}
	}
}

func (b *tab) sees(parts ...string) {
	b.t.Helper()
	for _, part := range parts {
		b.until(fmt.Sprintf("%q", part), func() bool { return strings.Contains(b.text(), part) })
	}
}

// lacks looks at the markup, hidden parts included.
func (b *tab) lacks(parts ...string) {
	b.t.Helper()
	markup := b.eval("document.body.innerHTML")
	for _, part := range parts {
		if strings.Contains(markup, part) {
			b.t.Errorf("%q is on the page: %s", part, b.text())
		}
	}
}

// fits checks the page at the width of a phone and of a desktop, in dark and in light.
func (b *tab) fits(name string) {
	b.t.Helper()
	backgrounds := map[string]bool{}
	for _, look := range []struct {
		scheme string
		width  int64
	}{{"dark", 360}, {"light", 1240}} {
		must(chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: look.scheme}},
		}))
		b.do(chromedp.EmulateViewport(look.width, 800))
		const overflowing = `[document.documentElement, ...document.querySelectorAll(".card")].filter(e => e.scrollWidth > e.clientWidth).map(e => e.tagName + "#" + e.id)`
		if wide := b.eval(overflowing); wide != "" {
			b.t.Errorf("%s is too wide for %d pixels: %s", name, look.width, wide)
		}
		backgrounds[b.eval("getComputedStyle(document.body).backgroundColor")] = true
		if *screenshots != "" {
			picture := must(chromedp.Run(b.ctx, chromedp.FullScreenshot(100)))
			if err := os.WriteFile(filepath.Join(*screenshots, name+"-"+look.scheme+".png"), picture, 0o600); err != nil {
				b.t.Fatal(err)
			}
		}
	}
	if len(backgrounds) != 2 {
		b.t.Errorf("%s looks the same in light and dark", name)
	}
	// This is what html/template prints for a value that it will not trust.
	b.lacks("ZgotmplZ", "NaN", "&lt;nil&gt;")
}

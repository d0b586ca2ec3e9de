//go:build linux

package main

import (
	"crypto/tls"
	"fmt"
	"net/http"
	"net/http/cgi"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker/trust"
	"github.com/warmpool/warmpool/pool/template/image/imagetest"
)

func TestCloneKillRestartPush(t *testing.T) {
	t.Parallel()
	origin := newUser(t)
	if r := origin.shell(t, "git init -q --bare repo; git -C repo config http.receivepack true"); r.status != 0 {
		t.Fatalf("%+v", r)
	}
	git, err := exec.LookPath("git")
	must(t, err)
	backend := &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + origin.dir, "GIT_HTTP_EXPORT_ALL=1"}}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "the-callers-token" {
			http.Error(w, "no", http.StatusForbidden)
			return
		}
		backend.ServeHTTP(w, r)
	}))
	authority, err := trust.NewMint(filepath.Join(origin.dir, "ca.key")).Authority([]string{"git.test"})
	must(t, err)
	leaf, err := authority.Leaf("git.test")
	must(t, err)
	server.TLS = &tls.Config{Certificates: []tls.Certificate{*leaf}}
	server.StartTLS()
	defer server.Close()

	s := newRestartable(t, fmt.Sprintf(`
upstream: {ca: %q}
templates: {default: {image: %q, warm: {min: 0, max: 1}, egress: [{host: git.test, address: %q}]}}
`, origin.write(t, "ca.pem", string(authority.PEM)), imagetest.DebianImage(t), server.Listener.Addr()))
	l, err := s.client().Acquire(t.Context(), lease.Request{
		Wait: patience, Secrets: []*api.Secret{{Host: "git.test", Kind: "basic", Value: "the-callers-token"}},
	})
	must(t, err)
	s.sh(l.ID(), "git clone -q https://git.test/repo && git -C repo -c user.name=a -c user.email=a@git.test commit -q --allow-empty -m survived")
	s.crash()
	s.sh(l.ID(), "git -C repo push -q origin HEAD")
	if r := origin.shell(t, "git -C repo log --all --format=%s"); strings.TrimSpace(r.stdout) != "survived" {
		t.Errorf("%+v", r)
	}
	must(t, l.Release(t.Context()))
}

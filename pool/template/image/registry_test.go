package image

import (
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	server "github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// testRegistry is a registry on loopback, with a gate in front that a test can change.
type testRegistry struct {
	*httptest.Server
	host     string
	requests atomic.Int32
	// gate returns false if it has dealt with the request itself.
	gate atomic.Pointer[func(http.ResponseWriter, *http.Request) bool]
}

func serveRegistry(t *testing.T) *testRegistry {
	useDockerConfig(t, "{}") // never the developer's own credentials
	r := &testRegistry{}
	backend := server.New(server.Logger(log.New(io.Discard, "", 0)))
	r.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		r.requests.Add(1)
		if gate := r.gate.Load(); gate == nil || (*gate)(w, req) {
			backend.ServeHTTP(w, req)
		}
	}))
	t.Cleanup(r.Close)
	r.host = r.Listener.Addr().String()
	return r
}

func (r *testRegistry) guard(gate func(http.ResponseWriter, *http.Request) bool) { r.gate.Store(&gate) }

func (r *testRegistry) push(tag string, content remote.Taggable) string {
	ref := r.host + "/" + tag
	check(remote.Push(must(name.ParseReference(ref)), content))
	return ref
}

func useDockerConfig(t *testing.T, config string) {
	folder := t.TempDir()
	t.Setenv("DOCKER_CONFIG", folder)
	check(os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o600))
}

func TestATagResolvesToItsAmd64ManifestAndFollowsTheRegistry(t *testing.T) {
	r, s := serveRegistry(t), newSession(t)
	ref := r.push("team/app:1", forPlatforms("linux/arm64", "linux/amd64"))
	img := s.resolve(ref)
	if expectSays(t, img, "linux/amd64"); img.Digest != must(saying("linux/amd64").Digest()).String() || img.Ref != ref {
		t.Errorf("got %+v", img)
	}
	for _, step := range []string{"Pulling " + r.host, "Reading layer 1 of 1", "Root disk ready"} {
		if !strings.Contains(s.said.String(), step) {
			t.Errorf("no %q in %q", step, s.said)
		}
	}

	r.guard(func(_ http.ResponseWriter, req *http.Request) bool {
		if req.Method != http.MethodHead && req.URL.Path != "/v2/" {
			t.Errorf("an unchanged tag cost %s %s", req.Method, req.URL)
		}
		return true
	})
	if again := s.resolve("docker://" + ref); again.Disk != img.Disk || s.said.Len() > 0 {
		t.Errorf("the second resolve did work: %q", s.said)
	}
	r.gate.Store(nil)
	expectSays(t, s.resolve(r.push("team/app:1", saying("moved"))), "moved")
}

func TestACachedDigestNeedsNoNetwork(t *testing.T) {
	r, s := serveRegistry(t), newSession(t)
	pinned := r.push("app:1", saying("pinned")) + "@" + must(saying("pinned").Digest()).String()
	r.push("app:1", saying("moved"))
	s.resolve(pinned)
	before := r.requests.Load()
	if expectSays(t, s.resolve(pinned), "pinned"); r.requests.Load() != before {
		t.Error("the registry was asked")
	}
}

func TestACachedTagOutlastsItsRegistry(t *testing.T) {
	r, s := serveRegistry(t), newSession(t)
	ref := r.push("app:1", saying("cached"))
	s.resolve(ref)
	for _, fail := range []func(){
		func() {
			r.guard(func(w http.ResponseWriter, _ *http.Request) bool {
				w.WriteHeader(http.StatusNotImplemented)
				return false
			})
		},
		func() {
			r.guard(func(_ http.ResponseWriter, req *http.Request) bool { <-req.Context().Done(); return false })
		},
		r.Close,
	} {
		fail()
		if expectSays(t, s.resolve(ref), "cached"); !strings.Contains(s.said.String(), "Using the cached") {
			t.Errorf("said %q", s.said)
		}
	}
}

func TestPrivateImagesArePulledWithDockersCredentialHelper(t *testing.T) {
	r, s := serveRegistry(t), newSession(t)
	ref := r.push("private:1", saying("welcome"))
	r.guard(func(w http.ResponseWriter, req *http.Request) bool {
		user, password, _ := req.BasicAuth()
		if user == "robot" && password == "hunter2" {
			return true
		}
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
		return false
	})
	s.refuses(ref, "run `docker login "+r.host+"`")

	bin := t.TempDir()
	helper := "#!/bin/sh\ncat >/dev/null\necho '{\"Username\":\"robot\",\"Secret\":\"hunter2\"}'\n"
	check(os.WriteFile(filepath.Join(bin, "docker-credential-test"), []byte(helper), 0o700))
	t.Setenv("PATH", bin+":"+os.Getenv("PATH"))
	useDockerConfig(t, fmt.Sprintf(`{"credHelpers":{%q:"test"}}`, r.host))
	expectSays(t, s.resolve(ref), "welcome")
}

func TestAPullOverTLSTradesStoredCredentialsForAToken(t *testing.T) {
	r := serveRegistry(t)
	r.push("app:1", saying("secure"))
	secure := httptest.NewTLSServer(r.Config.Handler)
	defer secure.Close()
	// The system's roots are read once, at the first certificate; no other test here meets one.
	t.Setenv("SSL_CERT_FILE", saved(t, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: secure.Certificate().Raw})))
	r.guard(func(w http.ResponseWriter, req *http.Request) bool {
		switch _, password, _ := req.BasicAuth(); {
		case req.Header.Get("Authorization") == "Bearer granted":
			return true
		case req.URL.Path == "/token" && password == "hunter2":
			must(io.WriteString(w, `{"token":"granted"}`))
		default:
			w.Header().Set("WWW-Authenticate", `Bearer realm="`+secure.URL+`/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
		return false
	})
	host := secure.Listener.Addr().String()
	useDockerConfig(t, fmt.Sprintf(`{"auths":{%q:{"username":"robot","password":"hunter2"}}}`, host))
	expectSays(t, newSession(t).resolve(host+"/app:1"), "secure")
}

func TestAFailedPullSaysWhyAndTheNextOneWorks(t *testing.T) {
	r, s := serveRegistry(t), newSession(t)
	img := saying("true")
	ref := r.push("app:1", img)
	s.refuses(r.host+"/app:2", "check the name and the tag")
	s.refuses(r.host+"/App:1", "nor a registry reference")

	layer := must(must(img.Layers())[0].Digest()).String()
	r.guard(func(w http.ResponseWriter, req *http.Request) bool {
		if strings.HasSuffix(req.URL.Path, layer) {
			must(w.Write(compressed(t, "gzip", tarOf())))
			return false
		}
		return true
	})
	s.refuses(ref, "layer 1 of 1")
	r.gate.Store(nil)
	expectSays(t, s.resolve(ref), "true")
}

func TestAManifestCannotSendTheHostElsewhere(t *testing.T) {
	r, elsewhere := serveRegistry(t), serveRegistry(t)
	layer := must(saying("foreign").Layers())[0]
	ref := r.push("app:1", must(mutate.Append(saying("own"), mutate.Addendum{Layer: layer, URLs: []string{elsewhere.URL}})))
	digest := must(layer.Digest()).String()
	r.guard(func(w http.ResponseWriter, req *http.Request) bool {
		if strings.HasSuffix(req.URL.Path, digest) {
			http.NotFound(w, req)
			return false
		}
		return true
	})
	if newSession(t).refuses(ref, "does not have it"); elsewhere.requests.Load() > 0 {
		t.Error("the layer's URL was fetched")
	}
}

// unplugged stands in for the network, so that no request leaves the test.
type unplugged struct{}

var errUnplugged = errors.New("let through")

func (unplugged) RoundTrip(*http.Request) (*http.Response, error) { return nil, errUnplugged }

func TestPlainHTTPIsForLoopbackOnly(t *testing.T) {
	for url, allowed := range map[string]bool{
		"https://registry.invalid": true, "http://localhost:5000": true, "http://127.0.0.1:5000": true, "http://[::1]:5000": true,
		"http://registry.invalid": false, "http://127.0.0.1.invalid": false, "http://192.0.2.1:5000": false,
	} {
		_, err := encryptedOnly{unplugged{}}.RoundTrip(httptest.NewRequest(http.MethodGet, url, nil)) //nolint:bodyclose // there is never a response
		if errors.Is(err, errUnplugged) != allowed {
			t.Errorf("%s: %v", url, err)
		}
	}
}

func TestADownloadThatGoesSilentEnds(t *testing.T) {
	r := serveRegistry(t)
	r.guard(func(w http.ResponseWriter, req *http.Request) bool {
		check(http.NewResponseController(w).Flush())
		<-req.Context().Done()
		return false
	})
	response, err := (&http.Client{Transport: newTransport(100 * time.Millisecond)}).Get(r.URL)
	if err == nil {
		defer response.Body.Close()
		_, err = io.ReadAll(response.Body)
	}
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

package e2b_test

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// caller makes the requests that an SDK would.
type caller struct {
	*testing.T
	url    string
	header map[string]string
}

func withKey(t *testing.T, svc *servicetest.Service, key string) caller {
	return caller{t, svc.URL, map[string]string{"X-API-Key": key}}
}

// expect sends "METHOD /path", and returns a reply that has this status and these words.
func (c caller) expect(route, body string, status int, words string) string {
	c.Helper()
	method, path, _ := strings.Cut(route, " ")
	request := must(http.NewRequestWithContext(c.Context(), method, c.url+path, strings.NewReader(body)))
	for name, value := range c.header {
		request.Header.Set(name, value)
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		c.Fatal(err)
	}
	defer response.Body.Close()
	text := string(must(io.ReadAll(response.Body)))
	if response.StatusCode != status || !strings.Contains(text, words) {
		c.Fatalf("%s %q gave %d %q, want %d and %q", route, body, response.StatusCode, text, status, words)
	}
	return text
}

// stream makes a streaming call of one message.
func (c caller) stream(method, message, words string) {
	c.Helper()
	c.header["Content-Type"] = "application/connect+json"
	defer delete(c.header, "Content-Type")
	c.expect("POST /"+method, string(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message))))+message, 200, words)
}

type sandbox struct{ SandboxID, EnvdAccessToken string }

func (c caller) create(body string) (s sandbox) {
	c.Helper()
	_ = json.Unmarshal([]byte(c.expect("POST /v2/sandboxes", body, 201, "wpl_")), &s)
	return s
}

func (c caller) inside(s sandbox) caller {
	return caller{c.T, c.url, map[string]string{"E2b-Sandbox-Id": s.SandboxID, "X-Access-Token": s.EnvdAccessToken}}
}

// link is a signed URL's path and query.
func (s sandbox) link(path, operation string) string {
	sum := sha256.Sum256([]byte(path + ":" + operation + "::" + s.EnvdAccessToken))
	return "/files?" + url.Values{"path": {path}, "signature": {"v1_" + base64.RawStdEncoding.EncodeToString(sum[:])}}.Encode()
}

func TestFront(t *testing.T) {
	t.Parallel()
	svc := servicetest.Start(t, allowTwoHosts)
	for name, check := range map[string]func(*testing.T, *servicetest.Service){
		"TenantsAreKeptApart": tenantsAreKeptApart, "NetworkOnlyNarrows": networkOnlyNarrows,
		"RefusalsNameTheirCause": refusalsNameTheirCause, "LinksAllowOnlyWhatWasSigned": linksAllowOnlyWhatWasSigned,
		"WrongLinksLeaveRightOnesWorking": wrongLinksLeaveRightOnesWorking,
	} {
		t.Run(name, func(t *testing.T) { check(t, svc) })
	}
}

func tenantsAreKeptApart(t *testing.T, svc *servicetest.Service) {
	tenant := svc.Tenant(t)
	must(svc.Operator.UpdateTenant(t.Context(), &api.UpdateTenantRequest{Name: tenant.Name, MaxLeases: new(uint32(1))}))
	owner, stranger := withKey(t, svc, tenant.Key), withKey(t, svc, svc.Tenant(t).Key)
	mine, theirs := owner.create(`{}`), stranger.create(`{}`)
	owner.expect("POST /sandboxes", `{}`, 429, "limit of 1 leases")

	at := "/sandboxes/" + mine.SandboxID
	for _, route := range []string{"GET " + at, "DELETE " + at, "POST " + at + "/connect", "POST " + at + "/timeout", "GET " + at + "/metrics"} {
		stranger.expect(route, `{"timeout": 1}`, 404, `"code":404`)
	}
	for _, other := range []caller{stranger, withKey(t, svc, svc.Key)} {
		if listed := other.expect("GET /v2/sandboxes", "", 200, ""); strings.Contains(listed, mine.SandboxID) {
			t.Errorf("another tenant lists %s", listed)
		}
	}
	owner.expect("GET /v2/sandboxes", "", 200, mine.SandboxID)
	owner.inside(sandbox{mine.SandboxID, theirs.EnvdAccessToken}).expect("GET /health", "", 502, "was not found")
	owner.inside(sandbox{SandboxID: mine.SandboxID}).expect("GET /health", "", 401, "X-Access-Token")
	withKey(t, svc, mine.EnvdAccessToken).expect("POST /sandboxes", `{}`, 403, "token")

	owner.inside(mine).expect("GET /health", "", 204, "")
	owner.expect("DELETE "+at, "", 204, "")
	owner.inside(mine).expect("GET /health", "", 502, "was not found")
	stranger.expect("DELETE /sandboxes/"+theirs.SandboxID, "", 204, "")
}

func allowTwoHosts(c *node.Config) {
	c.Templates[0].Terms.Egress = must(policy.New([]policy.Rule{{Host: "a.test"}, {Host: "b.test"}}))
}

func (s sandbox) allows(t *testing.T, svc *servicetest.Service, want ...string) {
	t.Helper()
	versions := must(svc.Leases.GetLease(t.Context(), &api.GetLeaseRequest{Lease: s.SandboxID})).GetLease().GetContract().GetEgress()
	var hosts []string
	for _, rule := range versions[len(versions)-1].GetAllow() {
		hosts = append(hosts, rule.GetHost())
	}
	if !slices.Equal(hosts, want) {
		t.Errorf("the sandbox may reach %q, want %q", hosts, want)
	}
}

func networkOnlyNarrows(t *testing.T, svc *servicetest.Service) {
	c := withKey(t, svc, svc.Key)
	c.expect("POST /sandboxes", `{"network": {"allowOut": ["c.test"]}}`, 403, "c.test is not allowed")
	closed := c.create(`{"allow_internet_access": false}`)
	closed.allows(t, svc)
	c.expect("DELETE /sandboxes/"+closed.SandboxID, "", 204, "")

	open := c.create(`{"allow_internet_access": true, "network": {"allowOut": ["0.0.0.0/0"]}}`)
	open.allows(t, svc, "a.test", "b.test")
	update := "PUT /sandboxes/" + open.SandboxID + "/network"
	c.expect(update, `{"allowOut": ["a.test"], "denyOut": ["0.0.0.0/0"]}`, 204, "")
	c.expect(update, `{"allowOut": ["b.test"]}`, 403, "b.test")
	c.expect(update, `{}`, 403, "only be narrowed")
	open.allows(t, svc, "a.test")
	c.expect("DELETE /sandboxes/"+open.SandboxID, "", 204, "")
}

func refusalsNameTheirCause(t *testing.T, svc *servicetest.Service) {
	c := withKey(t, svc, svc.Key)
	for _, refusal := range []struct {
		route, body string
		status      int
		words       string
	}{
		{"POST /sandboxes", `{"autoPause": true}`, 501, "pausing"},
		{"POST /sandboxes", `{"volumeMounts": [{}]}`, 501, "volumes"},
		{"POST /sandboxes", `{"templateID": "code-interpreter-v1"}`, 501, "runCode"},
		{"POST /sandboxes", `{"network": {"denyOut": ["192.0.2.1"]}}`, 501, "192.0.2.1"},
		{"POST /sandboxes", `{"network": {"rules": {"a.test": []}}}`, 501, "network.rules"},
		{"POST /sandboxes", `{"network": {"denyIn": []}}`, 400, "denyIn"},
		{"POST /sandboxes", `{"memoryMB": 4096}`, 400, "memoryMB 256"},
		{"POST /sandboxes", `{"cpuCount": 8, "memoryMB": 256}`, 400, "cpuCount 1"},
		{"POST /sandboxes", `{"gpuCount": 1}`, 400, "gpuCount"},
		{"POST /sandboxes", `{"pausedRetentionSeconds": 3600}`, 501, "pausing"},
		{"POST /sandboxes", `{"network": {"allowPublicTraffic": true}}`, 501, "allowPublicTraffic"},
		{"POST /sandboxes", `{"network": {"dnsServers": ["192.0.2.1"]}}`, 501, "dnsServers"},
		{"GET /v2/sandboxes?order=up", "", 400, "order"},
		{"GET /v2/sandboxes?colour=red", "", 400, "colour"},
		{"POST /sandboxes", `{"templateID": "typo"}`, 404, "use one of default"},
		{"POST /sandboxes", `{"timeout": 9000000}`, 403, "24h"},
		{"POST /sandboxes", `{"timeout": "soon"}`, 400, "timeout"},
		{"POST /sandboxes", `{"metadata": {"a": "` + strings.Repeat("x", 1<<20), 400, "1 MiB"},
		{"GET /v2/sandboxes?limit=x", "", 400, "limit"},
		{"POST /sandboxes/x/fork", "", 501, "forking"},
		{"POST /v3/templates", "", 501, "template builds"},
		{"POST /volumes", "", 501, "volumes"},
		{"POST /execute", "", 501, "runCode"},
	} {
		c.expect(refusal.route, refusal.body, refusal.status, refusal.words)
	}
	withKey(t, svc, "e2b_0").expect("GET /v2/sandboxes", "", 401, "not known")

	s := c.create(`{"cpuCount": 1, "memoryMB": 256, "secure": true, "autoPause": false, "pausedRetentionSeconds": null, "network": {"allowPublicTraffic": false}}`)
	c.expect("POST /v2/sandboxes/"+s.SandboxID+"/connect", `{"memoryMB": 4096}`, 400, "memoryMB 256")
	in := c.inside(s)
	in.stream("process.Process/Start", `{"process": {"cmd": "true"}, "tag": "a"}`, "tag")
	in.stream("process.Process/Start", `{"process": {"cmd": "true", "nice": 1}}`, "nice")
	in.stream("process.Process/Start", `{"process": {"cmd": "/bin/bash"}}`, "builtin:e2b-base")
	in.stream("filesystem.Filesystem/WatchDir", `{"path": "/etc/passwd"}`, "not a directory")
	in.header["Content-Type"] = "application/json"
	in.expect("POST /filesystem.Filesystem/Remove", `{}`, 400, "the path is empty")
	for range 16 {
		in.expect("POST /filesystem.Filesystem/CreateWatcher", `{}`, 200, "watcherId")
	}
	in.expect("POST /filesystem.Filesystem/CreateWatcher", `{}`, 429, "16 folders")
	c.expect("DELETE /sandboxes/"+s.SandboxID, "", 204, "")
}

func linksAllowOnlyWhatWasSigned(t *testing.T, svc *servicetest.Service) {
	c, anyone := withKey(t, svc, svc.Key), caller{t, svc.URL, map[string]string{}}
	s := c.create(`{}`)
	anyone.expect("POST "+s.link("a", "write"), "text", 200, "/workspace/a")
	anyone.expect("GET "+s.link("a", "read"), "", 200, "text")
	anyone.expect("POST "+s.link("a", "read"), "other", 401, "signature")
	anyone.expect("GET "+s.link("a", "read")+"&username=user", "", 401, "signature")
	anyone.expect("GET "+s.link("a", "read")+"&signature_expiration=99999999999", "", 401, "signature")
	anyone.expect("GET /files?path=a", "", 401, "X-Access-Token")

	anyone.header["Content-Type"] = "multipart/form-data; boundary=B"
	anyone.expect("POST "+s.link("a", "write"), "--B\r\nContent-Disposition: form-data; name=file; filename=b\r\n\r\nnew\r\n--B--\r\n", 200, "/workspace/a")
	anyone.expect("POST "+s.link("a", "write"), "--B\r\nContent-Disposition: form-data; name=file\r\n\r\ncut sh", 400, "broke off")
	const part = "--B\r\nContent-Disposition: form-data; name=file\r\n\r\nrefused\r\n"
	anyone.expect("POST "+s.link("a", "write"), part+part+"--B--\r\n", 400, "several files")
	anyone.expect("GET "+s.link("a", "read"), "", 200, "new")
	anyone.expect("POST "+s.link("a", "write"), "--B\r\nX: "+strings.Repeat("x", 100_000)+"\r\n"+part[5:]+"--B--\r\n", 400, "32 KiB")
	c.expect("DELETE /sandboxes/"+s.SandboxID, "", 204, "")
	anyone.expect("GET "+s.link("a", "read"), "", 401, "has ended")
}

// amidWrongLinks tries a right link after each burst of wrong ones from the same address.
func (c caller) amidWrongLinks(s sandbox) {
	for range 3 {
		var calls sync.WaitGroup
		for range 100 {
			calls.Go(func() {
				if response, err := http.Get(c.url + sandbox{}.link("a", "read")); err == nil {
					_ = response.Body.Close()
				}
			})
		}
		calls.Wait()
		c.expect("GET "+s.link("/etc/passwd", "read"), "", 200, "root:")
	}
}

func wrongLinksLeaveRightOnesWorking(t *testing.T, svc *servicetest.Service) {
	c := withKey(t, svc, svc.Key)
	s := c.create(`{}`)
	caller{t, svc.URL, nil}.amidWrongLinks(s)
	c.expect("DELETE /sandboxes/"+s.SandboxID, "", 204, "")
}

func TestAnyNodeServesASandboxOfAnother(t *testing.T) {
	t.Parallel()
	// A slow sync would cut both nodes off, and these calls are never retried.
	redis, keyFile := redistest.Start(t, "appendonly no"), filepath.Join(t.TempDir(), "cluster.key")
	join := func(template string) *servicetest.Service {
		return servicetest.Start(t, func(c *node.Config) {
			c.Cluster = cluster.Config{Store: "redis://" + redis.Addr(), KeyFile: keyFile, Name: template, Listen: redistest.Address()}
			c.Templates[0].Build.Name = template
			allowTwoHosts(c)
		})
	}
	far, near := join("far"), join("near")
	c := withKey(t, near, far.Tenant(t).Key)
	redistest.Eventually(t, "the far node's template is known", func() bool {
		acquired, err := near.Leases.Acquire(t.Context(), &api.AcquireRequest{Template: "far"})
		_, _ = near.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: acquired.GetLease().GetId()})
		return err == nil
	})

	s := c.create(`{"templateID": "far"}`)
	if listed := c.expect("GET /v2/sandboxes", "", 200, s.SandboxID); strings.Count(listed, "sandboxID") != 1 {
		t.Errorf("one create made %s", listed)
	}
	at, large := "/sandboxes/"+s.SandboxID, strings.Repeat("x", 3<<20)
	c.expect("POST "+at+"/connect", `{"timeout": 900}`, 200, s.EnvdAccessToken)
	c.expect("GET "+at+"/metrics", "", 200, "memUsed")
	c.expect("PUT "+at+"/network", `{"allowOut": ["b.test"]}`, 204, "")
	s.allows(t, far, "b.test")
	c.inside(s).expect("POST /files?path=a", large, 200, "/workspace/a")
	c.inside(s).stream("process.Process/Start", `{"process": {"cmd": "wc", "args": ["-c", "a"]}}`,
		base64.StdEncoding.EncodeToString(fmt.Appendln(nil, len(large), "a")))
	caller{t, near.URL, nil}.amidWrongLinks(s)
	c.expect("DELETE "+at, "", 204, "")
	c.inside(s).expect("GET /health", "", 502, "was not found")
}

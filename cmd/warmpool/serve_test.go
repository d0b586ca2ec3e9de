//go:build linux

package main

import (
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

const oneInstance = "templates: {default: {warm: {min: 1, max: 1}}}\n"

func readFile(t *testing.T, path ...string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(path...))
	must(t, err)
	return string(text)
}

func TestOnePortServesHealthAndGRPC(t *testing.T) {
	t.Parallel()
	for path, want := range map[string]string{
		"/healthz": "ok", "/readyz": "ready",
		"/oidc/.well-known/openid-configuration": `"` + shared.url + `/oidc"`,
	} {
		if status, body := shared.get(path); status != http.StatusOK || !strings.Contains(body, want) {
			t.Errorf("%s answers %d without %s: %s", path, status, want, body)
		}
	}
	conn, err := grpc.NewClient(strings.TrimPrefix(shared.url, "http://"), grpc.WithTransportCredentials(insecure.NewCredentials()))
	must(t, err)
	defer conn.Close()
	ctx := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+strings.TrimSpace(readFile(t, shared.state, lease.KeyFile)))
	var status api.GetStatusResponse
	if err := conn.Invoke(ctx, api.OperatorServiceGetStatusProcedure, &api.GetStatusRequest{}, &status); err != nil || !status.Operator {
		t.Errorf("gRPC gives %v, %v", &status, err)
	}
}

func TestMetricsNeedTheAdminKeyOrAListenerOfTheirOwn(t *testing.T) {
	t.Parallel()
	scrape := func(url, key string) string {
		return newUser(t).with("KEY="+key).shell(t, `curl -s -w ' %{http_code}' ${KEY:+-H "Authorization: Bearer $KEY"} `+url).stdout
	}
	const metric = `warmpool_proofs_total{proof="memory",template="default",verdict="pass"}`
	wantAll(t, scrape(shared.url+"/metrics", strings.TrimSpace(readFile(t, shared.state, lease.KeyFile))), metric, " 200")
	for key, status := range map[string]string{"": " 401", shared.ok(t, "tenant", "add", "scraper"): " 403"} {
		if got := scrape(shared.url+"/metrics", key); !strings.HasSuffix(got, status) || !strings.Contains(got, "metrics.listen") || strings.Contains(got, metric) {
			t.Errorf("want%s, and got %.300s", status, got)
		}
	}

	s := newUser(t).serve(t, "metrics: {listen: 0}\ntemplates: {default: {warm: {min: 0}}}")
	s.job.stderr.await(t, "metrics=")
	_, own, _ := strings.Cut(s.job.stderr.String(), "metrics=")
	own = strings.Fields(own)[0]
	wantAll(t, scrape(own, ""), "warmpool_build_failing", " 200")
	wantAll(t, scrape(strings.TrimSuffix(own, "/metrics")+api.OperatorServiceGetStatusProcedure, ""), " 404")
}

func TestSecretsAreInNoCoreDumpAndNoOtherUsersReach(t *testing.T) {
	t.Parallel()
	id := shared.acquire(t)
	pids := []int{shared.job.Process.Pid}
	for _, instance := range shared.template(t).Instances {
		if instance.Lease == id {
			pids = append(pids, int(instance.Pid))
		}
	}
	if len(pids) != 2 {
		t.Fatal("status shows no VMM for the lease")
	}
	for _, pid := range pids {
		proc := fmt.Sprint("/proc/", pid)
		if !regexp.MustCompile(`core file size +0 +[01] `).MatchString(readFile(t, proc, "limits")) || readFile(t, proc, "coredump_filter") != "00000000\n" {
			t.Errorf("process %d may dump its memory", pid)
		}
	}
	info, err := os.Stat(filepath.Join(shared.state, lease.KeyFile))
	if must(t, err); info.Mode() != 0o600 {
		t.Errorf("the admin key has mode %v", info.Mode())
	}
}

func TestASecondServiceIsRefusedAndDisturbsNothing(t *testing.T) {
	t.Parallel()
	id := shared.acquire(t)
	shared.fails(t, 1, "another warmpool is using it", "serve", "--driver", "qemu-emulated", "--listen", "127.0.0.1:0")
	newUser(t).fails(t, 1, "is in use", "serve", "--driver", "qemu-emulated", "--listen", strings.TrimPrefix(shared.url, "http://"))
	shared.ok(t, "exec", id, "--", "true")
}

func TestNoResidueReachesTheNextTenantAndSIGINTLeavesNothing(t *testing.T) {
	t.Parallel()
	s := newUser(t).serve(t, oneInstance)
	first, second := s.with("WARMPOOL_KEY="+s.ok(t, "tenant", "add", "first")), s.with("WARMPOOL_KEY="+s.ok(t, "tenant", "add", "second"))
	const hunt = "ls ~/marker /tmp/marker /dev/shm/marker 2>/dev/null; pidof sleep; true"
	id := first.acquire(t)
	first.ok(t, "exec", id, "--", "sh", "-c", "touch ~/marker /tmp/marker /dev/shm/marker; setsid sleep 600 & until pidof sleep; do :; done")
	if found := first.ok(t, "exec", id, "--", "sh", "-c", hunt); len(strings.Fields(found)) != 4 {
		t.Fatalf("the hunt finds only %q of what was planted", found)
	}
	second.fails(t, 1, "exhausted", "acquire", "--wait", "0")
	first.ok(t, "release", id)
	id = second.ok(t, "acquire", "--wait", patience.String(), "--output", "/tmp/out")
	if found := second.ok(t, "exec", id, "--", "sh", "-c", hunt); found != "" {
		t.Errorf("the next tenant finds %q", found)
	}

	running := second.start(t, "exec", id, "--", "sh", "-c", "echo saved > /tmp/out; echo started; sleep 600")
	running.stdout.await(t, "started")
	vmm := int(s.template(t).Instances[0].Pid)
	must(t, s.stop())
	if _, err := os.Stat(fmt.Sprint("/proc/", vmm)); err == nil {
		t.Errorf("the VMM, %d, is left", vmm)
	}
	if r := running.wait(); r.status != 125 || !strings.Contains(r.stderr, "ended") {
		t.Errorf("the running command got %+v", r)
	}
	s.fails(t, 1, "no service", "status")

	s.serve(t, oneInstance)
	if r := reported[receipt.Receipt](t, second, "receipt", id); r.Reason != api.EndShutdown || r.ReusableBy != receipt.ReuseNone {
		t.Errorf("after a restart its receipt is %+v", r)
	}
	if out := second.ok(t, "outputs", id, "/tmp/out"); out != "saved" {
		t.Errorf("its output is %q", out)
	}
}

func TestAReloadRollsATemplateAndABadFileChangesNothing(t *testing.T) {
	t.Parallel()
	// The versions differ in warmup alone, so they share one snapshot.
	version := func(name string) string {
		return fmt.Sprintf("templates: {default: {warm: {min: 1, max: 4}, warmup: echo %s > /tmp/version}}\n", name)
	}
	s := newUser(t).serve(t, version("old"))
	must(t, s.awaitReady())
	reload := func(config, logged string) {
		s.write(t, "pool.yaml", config)
		must(t, s.job.Process.Signal(syscall.SIGHUP))
		s.job.stderr.await(t, logged)
	}
	next := func() string {
		eventually(t, "an instance is ready", func() bool { return s.template(t).Ready > 0 })
		return s.ok(t, "run", "--wait", "0", "--", "cat", "/tmp/version")
	}
	held := s.acquire(t)

	reload("templates: {default: {memroy: 1GiB}}\n", "the old configuration still serves")
	wantAll(t, s.warnings(), "pool.yaml:1:", "did you mean")
	s.fails(t, 1, "the old configuration still serves: pool.yaml:1:", "reload")
	reload("", "cut short")
	s.write(t, "pool.yaml", "templates: {default: {image: 'builtin:typo'}}")
	s.fails(t, 1, "builtin:busybox", "reload")
	s.with("WARMPOOL_KEY="+s.ok(t, "tenant", "add", "acme")).fails(t, 1, "admin key", "reload")
	if got := next(); got != "old" {
		t.Errorf("after a bad file: %s", got)
	}
	reload("owners: {memory: other}\n"+version("new"), "msg=reloaded")
	wantAll(t, s.warnings(), "only after a restart", "owners")
	if again := s.run(t, "reload"); again.status != 0 || !strings.Contains(again.stderr, "only after a restart: owners") {
		t.Errorf("warmpool reload: %+v", again)
	}
	eventually(t, "the new version serves", func() bool { return next() == "new" })
	if got := next(); got != "new" {
		t.Errorf("after the roll: %s", got)
	}
	if got := s.ok(t, "exec", held, "--", "cat", "/tmp/version"); got != "old" {
		t.Errorf("the running lease has %s", got)
	}
}

func TestABrokenTemplateShowsItsCauseAndRefillsOnceRepaired(t *testing.T) {
	t.Parallel()
	u := newUser(t)
	image := u.write(t, "rootfs.tar", "this is no archive")
	s := u.serve(t, "templates: {default: {image: rootfs.tar, warm: {min: 1, max: 1}}}\n")
	eventually(t, "the template fails", func() bool { return s.template(t).State == api.TemplateFailing })
	wantAll(t, s.ok(t, "status"), "failing", "rootfs.tar")
	if status, _ := s.get("/readyz"); status != http.StatusServiceUnavailable {
		t.Errorf("/readyz answers %d", status)
	}

	if r := u.shell(t, `mkdir -p root/bin; cp "$(command -v busybox)" root/bin/; ln -s busybox root/bin/sh; tar -cf good.tar -C root .`); r.status != 0 {
		t.Fatalf("%+v", r)
	}
	must(t, os.Rename(filepath.Join(u.dir, "good.tar"), image))
	must(t, s.awaitReady())
	if got := s.ok(t, "run", "--", "sh", "-c", "echo mended"); got != "mended" {
		t.Errorf("got %q", got)
	}
}

func TestTLSServesTheNetworkWhileTheLocalCLIStillWorks(t *testing.T) {
	t.Parallel()
	donor := httptest.NewTLSServer(nil)
	donor.Close()
	key, err := x509.MarshalPKCS8PrivateKey(donor.TLS.Certificates[0].PrivateKey)
	must(t, err)
	u := newUser(t)
	cert := u.write(t, "cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: donor.Certificate().Raw})))
	u.write(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))
	s := u.serve(t, "tls: {cert: cert.pem, key: key.pem}\ntemplates: {default: {warm: {min: 0}}}\n")

	url := regexp.MustCompile(`https://\S+`).FindString(s.job.stderr.String())
	remote := newUser(t).with("WARMPOOL_URL="+url, "WARMPOOL_KEY="+s.ok(t, "tenant", "add", "remote"))
	remote.fails(t, 1, "certificate", "status")
	wantAll(t, remote.with("SSL_CERT_FILE="+cert).ok(t, "status"), "default")
	if r := u.shell(t, "curl -sS --cacert cert.pem -w '%{http_version}' "+url+"/healthz"); r.stdout != "ok\n2" {
		t.Errorf("curl gets %+v", r)
	}
}

func TestTheManualsExamplesRun(t *testing.T) {
	t.Parallel()
	example := func(page, containing string) string {
		for _, block := range regexp.MustCompile("(?s)```\\w+\n(.*?)```").FindAllStringSubmatch(readFile(t, "../..", page), -1) {
			if strings.Contains(block[1], containing) {
				return block[1]
			}
		}
		t.Fatalf("%s has no example with %q", page, containing)
		return ""
	}
	u := operator(t)
	withCurl := strings.NewReplacer("http://127.0.0.1:7420", shared.url, "~/.local/state/warmpool", shared.state).Replace(example("README.md", "curl "))
	for script, want := range map[string]string{
		withCurl: `"reusable_by":"any"`,
		example("docs/cli.md", "--output") + example("docs/cli.md", "--signed"): "7 pass",
	} {
		if r := u.shell(t, script); r.status != 0 || !strings.Contains(r.stdout, want) {
			t.Errorf("%s\ngives %+v", script, r)
		}
	}
	for _, containing := range []string{"python:3.12-slim", "max_upload"} {
		u.ok(t, "config", "--config", u.write(t, "example.yaml", example("docs/configuration.md", containing)))
	}
}

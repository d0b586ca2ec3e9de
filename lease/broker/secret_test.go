package broker_test

import (
	"compress/gzip"
	"crypto/rand"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/broker/trust"
	"github.com/warmpool/warmpool/proofs/ramscan"
)

func TestASecretGoesToItsHostAloneFromEachSource(t *testing.T) {
	r := newRig(t)
	server, rule := r.serve("*.api.test", nil)
	file, runs := filepath.Join(t.TempDir(), "token"), filepath.Join(t.TempDir(), "runs")
	r.must(os.WriteFile(file, []byte("\ufefffrom-file\r\n"), 0o600))
	r.lease(broker.Lease{Tenant: "acme", Subject: "a b;$(c)", Secrets: []broker.Secret{
		{Name: "mine", Host: "Bearer.API.test.", Value: "from-caller\n"},
		{Host: "header.api.test", Header: "x-api-key", File: file},
		{Host: "git.api.test", Kind: "basic", Command: []string{"sh", "-c", `echo >>"$0"; echo "$WARMPOOL_TENANT/$WARMPOOL_SUBJECT"`, runs}},
		{Host: "broken.api.test", File: file + ".missing"},
	}}, rule)
	client := r.client()
	sent := func(host, want string) {
		t.Helper()
		r.expect(client, "GET", "https://"+host+".api.test/", nil, 200, "ok", "Authorization", "the guest's", "Connection", "X-Api-Key")
		if !server.Saw(want + "\r\n") {
			t.Errorf("%s did not get %q", host, want)
		}
	}
	sent("other", "the guest's")
	if server.Saw("from-") {
		t.Error("a host without a secret got one")
	}
	sent("bearer", "Authorization: Bearer from-caller")
	sent("header", "X-Api-Key: from-file")
	for range 2 {
		sent("git", "Authorization: Basic "+base64.StdEncoding.EncodeToString([]byte("x-access-token:acme/a b;$(c)")))
	}
	if count, _ := os.ReadFile(runs); len(count) != 1 {
		t.Errorf("the command ran %d times", len(count))
	}

	r.must(r.grant.ReplaceSecret("mine", "replaced"))
	r.must(os.WriteFile(file, []byte("rotated"), 0o600))
	sent("bearer", "Bearer replaced")
	sent("header", "X-Api-Key: rotated")
	if err := r.grant.ReplaceSecret("header.api.test", "x"); !errors.Is(err, broker.ErrSecret) {
		t.Errorf("replacing the operator's secret: %v", err)
	}
	if status, text := r.do(client, "GET", "https://broken.api.test/", nil); status != 403 || strings.Contains(text, file) {
		t.Errorf("without its secret: %d %q", status, text)
	}
	if terms := fmt.Sprintf("%+v", r.grant.Terms()); strings.Contains(terms, "replaced") || strings.Contains(terms, file) ||
		!strings.Contains(terms, "{Name:mine Host:bearer.api.test Kind:bearer Source:caller}") {
		t.Error(terms)
	}
}

func TestACommandRunsAgainWhenItsOutputIsStale(t *testing.T) {
	r := newRig(t)
	server, rule := r.serve("api.test", nil)
	r.lease(broker.Lease{Secrets: []broker.Secret{{
		Host: "api.test", Refresh: time.Nanosecond,
		Command: []string{"sh", "-c", `echo >>"$0"; echo "run-$(wc -l <"$0")"`, filepath.Join(t.TempDir(), "runs")},
	}}}, rule)
	for range 2 {
		r.expect(r.client(), "GET", "https://api.test/", nil, 200, "ok")
	}
	if !server.Saw("Bearer run-1") || !server.Saw("Bearer run-2") {
		t.Error("the second request got the first value")
	}
}

func TestASecretIsSentInClearOnlyWhereTheOperatorSaidSo(t *testing.T) {
	r := newRig(t)
	server, rule := r.serve("api.test", nil)
	lease := broker.Lease{Secrets: []broker.Secret{{Host: "api.test", Value: "the-secret"}}}
	r.lease(lease, rule)
	r.expect(r.client(), "GET", "http://api.test/", nil, 403, "must use https")
	r.expect(r.client(), "GET", "http://api.test:443/", nil, 403, "must use https")
	r.untouched(server)
	rule.Cleartext = true
	if r.lease(lease, rule); r.shell("wget -qO- http://api.test/") != "ok" || !server.Saw("Bearer the-secret") {
		t.Error("it was not sent")
	}
}

// mirror repeats the Authorization header in every way that a server might.
func mirror(w http.ResponseWriter, request *http.Request) {
	header := request.Header.Get("Authorization")
	switch request.URL.Path {
	case "/redirect":
		http.Redirect(w, request, "/login?token="+url.QueryEscape(header), http.StatusFound)
	case "/hints":
		w.Header().Set("Link", header)
		w.WriteHeader(http.StatusEarlyHints)
	case "/trailer":
		w.Header().Set("Trailer", "Echo")
		_ = http.NewResponseController(w).Flush()
		w.Header().Set("Echo", header)
	case "/gzip":
		w.Header().Set("Content-Encoding", "gzip")
		packed := gzip.NewWriter(w)
		fmt.Fprint(packed, header)
		packed.Close()
	case "/drip":
		for _, c := range header + " and then " + header[:12] {
			fmt.Fprintf(w, "%c", c)
			_ = http.NewResponseController(w).Flush()
		}
	case "/brotli":
		w.Header().Set("Content-Encoding", "br")
		fallthrough
	default:
		fmt.Fprint(w, header)
	}
}

func TestASecretThatAServerRepeatsNeverEntersTheGuest(t *testing.T) {
	r := newRig(t)
	server, rule := r.serve("api.test", mirror)
	rule.Cleartext = true // So that whatever came back would lie in the guest's RAM as it is.
	random := rand.Text() + rand.Text()
	secret, control := "s/"+random, rand.Text()+rand.Text()
	_, plain := r.serve("plain.test", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, control) })
	r.lease(broker.Lease{Secrets: []broker.Secret{{Host: "api.test", Value: secret}}}, rule, plain)

	stars := strings.Repeat("*", len(secret))
	for request, want := range map[string]string{
		"GET /": "Bearer " + stars, "GET /redirect": "token=Bearer+" + stars, "GET /hints": "Link: Bearer " + stars,
		"GET /trailer": "Echo: Bearer " + stars, "GET /gzip": stars, "GET /brotli": "secret_withheld",
		"TRACE /": "would echo a secret",
	} {
		conn := r.tunnel("api.test:80")
		fmt.Fprintf(conn, "%s HTTP/1.1\r\nHost: api.test\r\nAccept-Encoding: br\r\nConnection: close\r\n\r\n", request)
		if answer, _ := io.ReadAll(conn); !strings.Contains(string(answer), want) || strings.Contains(string(answer), random) {
			t.Errorf("%s: %q", request, answer)
		}
	}
	r.expect(r.client(), "GET", "https://api.test/drip", nil, 200, "Bearer "+stars+" and then Bearer "+secret[:5])
	r.denied(broker.ReasonSecret, "was masked")

	r.shell("wget -qO /kept http://api.test/ && wget -qO /control http://plain.test/")
	process, err := procfs.NewProc(r.Machine.PID())
	r.must(err)
	mappings, err := process.ProcMaps()
	r.must(err)
	var ram []ramscan.Region
	for _, m := range mappings {
		if m.Inode != 0 && m.Perms.Write && m.EndAddr-m.StartAddr >= 64<<20 {
			ram = append(ram, ramscan.Region{Start: m.StartAddr, End: m.EndAddr})
		}
	}
	pages, err := ramscan.Dirty(r.Machine.PID(), ram)
	r.must(err)
	found, err := pages.Find(t.Context(), []byte(random), []byte(control))
	if r.must(err); found[0] || !found[1] || !server.Saw(secret) {
		t.Errorf("in guest RAM: the secret %t, the control %t", found[0], found[1])
	}
}

// operatorsSecret leases with a secret of the operator's for api.test, and the caller's.
func (r *rig) operatorsSecret(value string, handler http.HandlerFunc, callers ...broker.Secret) {
	_, rule := r.serve("api.test", handler)
	rule.Cleartext = true
	file := filepath.Join(r.TempDir(), "token")
	r.must(os.WriteFile(file, []byte(value), 0o600))
	r.lease(broker.Lease{Secrets: append(callers, broker.Secret{Host: "api.test", File: file})}, rule)
}

func TestHowAResponseArrivesTellsNothingOfASecret(t *testing.T) {
	r := newRig(t)
	proceed := make(chan struct{})
	r.operatorsSecret("right-and-the-rest", func(w http.ResponseWriter, request *http.Request) {
		fmt.Fprint(w, "an event\nno such page: "+request.URL.RawQuery)
		_ = http.NewResponseController(w).Flush()
		<-proceed
	})
	defer close(proceed)
	var early []string
	for _, guess := range []string{"right", "wrong"} {
		response := r.send(r.tunnel("api.test:80"), "GET /?"+guess+" HTTP/1.1\r\nHost: api.test\r\n\r\n") //nolint:bodyclose // The tunnel ends with the test.
		first := make([]byte, 100)
		n, err := response.Body.Read(first)
		r.must(err)
		early = append(early, string(first[:n]))
	}
	if len(early[0]) != len(early[1]) || !strings.HasPrefix(early[0], "an event\n") {
		t.Errorf("before the responses ended, the guest had %q", early)
	}
}

func TestACallersSecretNeitherUnmasksNorProbesTheOperators(t *testing.T) {
	r := newRig(t)
	r.operatorsSecret("ghp_1234", mirror, broker.Secret{Name: "mine", Host: "api.test", Header: "X-Mine", Value: "Bearer ghp"})
	r.expect(r.client(), "GET", "https://api.test/", nil, 200, "Bearer ********")
}

func TestABadSecretGetsAnErrorThatOmitsItsValue(t *testing.T) {
	p, _ := policy.New([]policy.Rule{{Host: "*.api.test"}})
	const host, value = "a.api.test", "hunter2"
	template := []broker.Secret{{Name: "ours", Host: "ours.api.test", File: "/token", Tenants: []string{"acme"}}}
	for want, secret := range map[string]broker.Secret{
		"does not allow its host": {Host: "other.test", Value: value},
		"must be one name":        {Host: "*.api.test", Value: value},
		"is empty":                {Host: host, Value: " \n"},
		"not one line":            {Host: host, Value: value + "\r\nX-Evil: 1"},
		"longer than":             {Host: host, Value: strings.Repeat(value, 4000)},
		"not bearer, header":      {Host: host, Value: value, Kind: "digest"},
		"takes the name of a":     {Host: host, Value: value, Kind: "header"},
		"can carry it":            {Host: host, Value: value, Header: "host"},
		"X-Original-URL\" is not": {Host: host, Value: value, Header: "X-Original-URL"},
		"x_http_method\" is not":  {Host: host, Value: value, Header: "x_http_method"},
		"without a colon":         {Host: host, Value: value, Username: "a:b"},
		"only the operator":       {Host: host, Command: []string{"id"}},
		"has that name":           {Name: "ours", Host: host, Value: value},
		"already sets":            {Host: "ours.api.test", Value: value},
	} {
		_, err := broker.MergeSecrets(p, "acme", template, []broker.Secret{secret})
		if !errors.Is(err, broker.ErrSecret) || !strings.Contains(err.Error(), want) || strings.Contains(fmt.Sprint(err, secret), value) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	for tenant, want := range map[string]int{"acme": 1, "other": 0} {
		if got, err := broker.MergeSecrets(p, tenant, template, nil); err != nil || len(got) != want {
			t.Errorf("%s gets %v: %v", tenant, got, err)
		}
	}
}

func TestTheAuthorityVouchesForItsOwnHostsOnly(t *testing.T) {
	key := filepath.Join(t.TempDir(), "key")
	hosts := []string{"*.wild.test", "api.test"}
	installed, err := trust.NewMint(key).Authority(hosts)
	if err != nil {
		t.Fatal(err)
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(installed.PEM)
	// As after a restart.
	authority, _ := trust.NewMint(key).Authority(hosts)
	for host, want := range map[string]bool{"api.test": true, "a.wild.test": true, "bank.test": false, "notapi.test": false} {
		leaf, _ := authority.Leaf(host)
		cert, _ := x509.ParseCertificate(leaf.Certificate[0])
		if _, err := cert.Verify(x509.VerifyOptions{DNSName: host, Roots: roots}); (err == nil) != want {
			t.Errorf("%s: %v", host, err)
		}
	}
}

func TestTheGuestKeepsItsOwnRootsAndGetsNoKey(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("api.test", nil)
	r.shell("mkdir -p /etc/ssl/certs; printf system-root >/etc/ssl/certs/ca-certificates.crt; printf extra-root >/extra.pem")
	lease := broker.Lease{Env: []string{"NODE_EXTRA_CA_CERTS=/extra.pem", "PIP_CERT=/missing", "AWS_CA_BUNDLE=/etc"}}
	if r.lease(lease, rule); r.shell(`ls /etc/warmpool 2>/dev/null; echo "$SSL_CERT_FILE"`) != "" {
		t.Error("a lease without opened TLS got a bundle")
	}
	rule.Methods = []string{"GET"}
	r.lease(lease, rule)
	for file, want := range map[string]string{"$NODE_EXTRA_CA_CERTS": "system-root\nextra-root\n", "/etc/ssl/certs/ca-certificates.crt": "system-root\n"} {
		ours, kept := strings.CutPrefix(r.shell("cat "+file), want)
		if block, rest := pem.Decode([]byte(ours)); !kept || block == nil || block.Type != "CERTIFICATE" || len(rest) != 0 {
			t.Errorf("%s holds %q", file, ours)
		}
	}
}

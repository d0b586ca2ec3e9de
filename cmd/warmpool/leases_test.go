//go:build linux

package main

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestALeaseGoesFromAcquireToAVerifiedReceipt(t *testing.T) {
	t.Parallel()
	name, tenant := newTenant(t)
	id := tenant.acquire(t, "--subject", "ada", "-e", "MODE=fast", "--ttl", "10m", "--label", "job=7", "--run-id", "r1", "--output", "/tmp/out")
	tenant.ok(t, "exec", id, "--", "sh", "-c", "echo $MODE > /tmp/out")
	if renewed := reported[api.Lease](t, tenant, "renew", id, "--ttl", "2h"); time.Until(renewed.ExpiresAt.AsTime()) < time.Hour {
		t.Errorf("after renewal it expires at %v", renewed.ExpiresAt.AsTime())
	}
	wantAll(t, tenant.ok(t, "leases", "--label", "job=7", "--run-id", "r1"), id, "active", name, "ada")
	wantAll(t, tenant.ok(t, "leases", id), "qemu-emulated", "one.test, two.test, but not three.test", "freshness", "/tmp/out declared")
	wantAll(t, shared.ok(t, "status", "--instances"), id)
	if other := tenant.ok(t, "leases", "--label", "job=8"); strings.Contains(other, id) {
		t.Errorf("another label lists it:\n%s", other)
	}

	var r receipt.Receipt
	must(t, json.Unmarshal([]byte(tenant.ok(t, "release", id, "--wait")), &r))
	if r.Lease != id || r.Contract.Tenant != name || r.Proofs.Err() != nil || r.ReusableBy != receipt.ReuseAny {
		t.Errorf("the receipt is %+v", r)
	}
	if again := reported[receipt.Receipt](t, tenant, "receipt", id); again.Chain != r.Chain {
		t.Errorf("receipt gives %+v, and release gave %+v", again.Chain, r.Chain)
	}
	tenant.fails(t, 1, "ended", "renew", id)
	wantAll(t, tenant.ok(t, "outputs", id), "/tmp/out", "stored", "sha256:")
	if out := tenant.ok(t, "outputs", id, "/tmp/out"); out != "fast" {
		t.Errorf("the output is %q", out)
	}
	wantAll(t, tenant.ok(t, "tenant", "usage"), name, "ada")

	signed := tenant.ok(t, "receipt", id, "--signed")
	tenant.write(t, "good.json", signed)
	tenant.write(t, "key.pub", tenant.ok(t, "public-key"))
	wantAll(t, tenant.ok(t, "verify", "good.json", "--key", "key.pub"), id, "valid", "7 pass")
	wantAll(t, shared.typing(signed).ok(t, "verify", "-"), id)
	tenant.fails(t, 1, "--key FILE", "verify", "good.json")

	var envelope struct{ Payload []byte }
	must(t, json.Unmarshal([]byte(signed), &envelope))
	forged := strings.Replace(string(envelope.Payload), `"ada"`, `"eve"`, 1)
	encode := base64.StdEncoding.EncodeToString
	tenant.write(t, "forged.json", strings.Replace(signed, encode(envelope.Payload), encode([]byte(forged)), 1))
	tenant.fails(t, 1, "contract.subject was changed", "verify", "forged.json", "--key", "key.pub")
	if r := tenant.run(t, "verify", "forged.json", "--key", "key.pub", "--json"); r.status != 1 || !strings.Contains(r.stdout, `"valid": false`) {
		t.Errorf("with --json: %+v", r)
	}
}

func TestAnIdempotencyKeyGivesTheSameLeaseOrAConflict(t *testing.T) {
	t.Parallel()
	_, tenant := newTenant(t)
	first := tenant.acquire(t, "--idempotency-key", "k", "--subject", "a")
	if second := tenant.acquire(t, "--idempotency-key", "k", "--subject", "a"); second != first {
		t.Errorf("got %s, then %s", first, second)
	}
	tenant.fails(t, 1, "idempotency", "acquire", "--idempotency-key", "k", "--subject", "b")
}

func TestATenantCannotTouchAnothersLeaseButATokenReachesItsOwn(t *testing.T) {
	t.Parallel()
	_, owner := newTenant(t)
	_, stranger := newTenant(t)
	id := owner.acquire(t)
	if listed := stranger.ok(t, "leases", "--all"); strings.Contains(listed, id) {
		t.Errorf("a stranger lists it:\n%s", listed)
	}
	absent := stranger.run(t, "renew", id+"0").stderr
	for _, command := range []string{"renew", "release", "receipt", "leases", "token", "denials", "outputs"} {
		stranger.fails(t, 1, strings.Replace(absent, id+"0", id, 1), command, id)
	}
	stranger.fails(t, 125, id, "exec", id, "--", "true")
	stranger.fails(t, 1, "key", "tenant", "add", "accomplice")

	worker := stranger.with("WARMPOOL_KEY=" + owner.ok(t, "token", id))
	worker.ok(t, "exec", id, "--", "true")
	worker.fails(t, 1, "token", "acquire")
}

func TestTheOperatorLimitsRotatesAndRevokes(t *testing.T) {
	t.Parallel()
	name, tenant := newTenant(t, "--max-leases", "1", "-t", "default")
	tenant.acquire(t)
	tenant.fails(t, 1, "lease", "acquire")
	if updated := reported[api.UpdateTenantResponse](t, shared.user, "tenant", "update", name, "--rate", "2.5").Tenant; updated.Rate != 2.5 || updated.MaxLeases != 1 {
		t.Errorf("after an update of the rate alone: %v", updated)
	}
	shared.fails(t, 1, name, "tenant", "add", name)

	oldKey := reported[api.GetStatusResponse](t, tenant, "status").Tenant.Keys[0].Id
	rotated := tenant.with("WARMPOOL_KEY=" + shared.ok(t, "tenant", "rotate", name))
	wantAll(t, tenant.ok(t, "status"), "default", "serving")
	wantAll(t, shared.ok(t, "tenant", "list"), name, oldKey+" (until ")
	shared.ok(t, "tenant", "revoke", oldKey)
	tenant.fails(t, 1, "key", "status")
	rotated.ok(t, "release", reported[api.ListLeasesResponse](t, rotated, "leases").Leases[0].Id)
	wantAll(t, shared.ok(t, "tenant", "audit", name), "lease.acquire", "key.revoke")
	if r := shared.run(t, "tenant", "audit", name, "--limit", "1"); strings.Count(r.stdout, "\n") != 2 || !strings.Contains(r.stderr, "raise --limit") {
		t.Errorf("with a limit of 1: %+v", r)
	}
}

func TestATenantsTextCannotSteerTheOperatorsTerminal(t *testing.T) {
	t.Parallel()
	_, tenant := newTenant(t)
	id := tenant.acquire(t, "--subject", "a\u202eb\u2028c")
	wantAll(t, shared.ok(t, "leases"), "ab c")
	wantAll(t, shared.ok(t, "leases", id, "--json"), `a\u202eb\u2028c`)
}

func TestEgressIsNarrowedDeniedAndGivenSecrets(t *testing.T) {
	t.Parallel()
	origin := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, len(r.Header.Get("Authorization")), " ", r.Header.Get("X-Operator") == "from-the-folder")
	}))
	defer origin.Close()
	u := newUser(t)
	u.write(t, "value.txt", "from-the-folder\n")
	s := u.serve(t, fmt.Sprintf(`
templates:
  default:
    warm: {min: 1, max: 1}
    egress: [{host: api.test, address: %q, cleartext: true}, {host: other.test, address: %[1]q}]
    secrets: [{name: operator, host: api.test, header: X-Operator, command: cat value.txt}]
`, origin.Listener.Addr()))
	s.fails(t, 1, "third.test", "acquire", "--egress", "third.test")
	s.fails(t, 1, "env or file", "acquire", "--secret", "name=a,value=typed")
	id := s.with("TOKEN=12345").acquire(t, "--egress", "api.test", "--secret", "name=mine,host=api.test,env=TOKEN")
	fetch := func(host string) result { return s.run(t, "exec", id, "--", "wget", "-qO-", "http://"+host+"/") }

	if r := fetch("api.test"); r.stdout != fmt.Sprint(len("Bearer 12345"), " true") {
		t.Errorf("with both secrets: %+v", r)
	}
	s.typing("\ufeff1234567\r\n").ok(t, "secret", id, "mine")
	if r := fetch("api.test"); r.stdout != fmt.Sprint(len("Bearer 1234567"), " true") {
		t.Errorf("with the new value: %+v", r)
	}
	if r := fetch("other.test"); r.status == 0 {
		t.Errorf("outside the narrowed policy: %+v", r)
	}
	wantAll(t, s.ok(t, "egress", "tighten", id), "allowed: nothing")
	if r := fetch("api.test"); r.status == 0 {
		t.Errorf("after tightening: %+v", r)
	}
	wantAll(t, s.ok(t, "denials", id), "other.test", "api.test")
}

func TestBadUsageSaysWhatToType(t *testing.T) {
	t.Parallel()
	u := newUser(t)
	u.fails(t, 2, `did you mean "status"`, "stauts")
	u.fails(t, 2, "300 needs a unit", "acquire", "--ttl", "300")
	u.fails(t, 2, "above zero", "acquire", "--authority", "0s")
	shared.fails(t, 1, "host is missing", "acquire", "--egress", "")
	u.fails(t, 1, "warmpool serve", "status")
	u.with("WARMPOOL_URL="+shared.url).fails(t, 1, "WARMPOOL_KEY", "status")
	u.write(t, "bad.yaml", "templates:\n  default:\n    memroy: 1GiB\n")
	u.fails(t, 1, `bad.yaml:3: templates.default: unknown key "memroy": did you mean "memory"?`, "serve", "--config", "bad.yaml")
	u.fails(t, 1, "tls.by_proxy", "serve", "--listen", "0.0.0.0:0")
	u.write(t, "kernel.yaml", "\nkernel: bad.yaml\n")
	u.fails(t, 1, "kernel.yaml:2: kernel.image: ", "config", "--check", "--config", "kernel.yaml", "--driver", "qemu-emulated")
	wantAll(t, u.ok(t), "acquire", "serve")
	wantAll(t, u.ok(t, "version"), "warmpool ", "linux/amd64")
	wantAll(t, u.ok(t, "config", "--json"), `"memory": "256MiB"`)
}

func TestAReleaseThatWaitsFailsIfAnOutputWasLost(t *testing.T) {
	t.Parallel()
	_, tenant := newTenant(t)
	id := tenant.acquire(t, "--output", "/absent", "--output", "/tmp/pipe")
	tenant.ok(t, "exec", id, "--", "mkfifo", "/tmp/pipe")
	released := tenant.run(t, "release", id, "--wait")
	if released.status != 1 {
		t.Errorf("it exited with %d", released.status)
	}
	wantAll(t, released.stderr, "/tmp/pipe was lost")
	wantAll(t, released.stdout, id, "proofs")
}

package cluster_test

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"connectrpc.com/connect"
	"github.com/coreos/go-oidc/v3/oidc"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/pool"
)

type trio struct {
	*site
	a, b, c *member
}

func TestThreeNodesAreOnePool(t *testing.T) {
	s, warm := newSite(t), pool.Template{WarmMin: 1, WarmMax: 17}
	// A refused claim may grow a pool, whose newest instance goes first. So that quotas knows which is next, "c" has one.
	p := trio{s, s.add("a", warm), s.add("b", warm), s.add("c", warm, func(c *node.Config) { c.Templates[1].Pool = single })}
	for _, step := range []struct {
		name string
		test func(*testing.T)
	}{
		{"commands, files and ports go through any node and not through Redis", p.work},
		{"every protocol and credential is passed on", p.protocols},
		{"another tenant finds nothing on any node", p.strangers},
		{"50 acquires at once across two nodes pair leases and instances one to one", p.burst},
		{"a key gives one lease on every node, and a conflict for other parameters", p.idempotency},
		{"quotas count all nodes, and a refusal costs no instance", p.quotas},
		{"keys are made, rotated and revoked for all nodes at once", p.keys},
		{"receipts and identity tokens verify on any node", p.signatures},
		{"status and listings show every node", p.status},
		{"Redis holds no secret in the clear", p.secrets},
		{"only holders of the cluster key join or open a link", p.outsiders},
	} {
		t.Run(step.name, step.test)
	}
}

func (p trio) work(t *testing.T) {
	ctx, user := t.Context(), p.a.Tenant(t)
	info := acquire(t, user, &api.AcquireRequest{Template: "b", Outputs: []string{"/tmp/out"}})
	if info.GetNode() != p.b.id {
		t.Fatalf("the lease is on %s", info.GetNode())
	}
	l, blob := p.c.library(t, user.Key).Lease(info.GetId()), bytes.Repeat([]byte(rand.Text()), 200_000)
	check(t, l.Files().WriteFile(ctx, "/tmp/out", blob, 0o600))
	var echoed bytes.Buffer
	must(l.Exec(ctx, lease.Command{Args: []string{"cat"}, Stdin: bytes.NewReader(blob), Stdout: &echoed}))
	if !bytes.Equal(must(l.Files().ReadFile(ctx, "/tmp/out")), blob) || !bytes.Equal(echoed.Bytes(), blob) {
		t.Error("the file or the stream was changed on its way")
	}

	// The count comes only after the half-close has arrived.
	must(l.Start(ctx, lease.Command{Args: []string{"nc", "-l", "-p", "8000", "-e", "wc", "-c"}}))
	var conn *lease.Conn
	eventually(t, "the port is open", func() bool { conn, _ = l.Dial(ctx, 8000); return conn != nil })
	defer conn.Close()
	must(conn.Write(blob))
	check(t, conn.CloseWrite())
	if got := strings.TrimSpace(string(must(io.ReadAll(conn)))); got != fmt.Sprint(len(blob)) {
		t.Errorf("the port got %q of %d bytes", got, len(blob))
	}
	if _, err := l.Dial(ctx, 8001); err == nil || !strings.Contains(err.Error(), "8001") {
		t.Errorf("a closed port: %v", err)
	}

	check(t, l.Release(ctx))
	output := must(l.OpenOutput(ctx, 0))
	defer output.Close()
	if !bytes.Equal(must(io.ReadAll(output)), blob) {
		t.Error("the output was changed on its way")
	}
	if stored := p.a.store.Sent() + p.b.store.Sent() + p.c.store.Sent(); stored > len(blob) || p.b.link.Sent() < 3*len(blob) {
		t.Errorf("%d bytes went to Redis and %d over the link", stored, p.b.link.Sent())
	}
}

func (p trio) protocols(t *testing.T) {
	ctx, user := t.Context(), p.a.Tenant(t)
	id := acquire(t, user, &api.AcquireRequest{Template: "b"}).GetId()
	token := must(user.Leases.IssueToken(ctx, &api.IssueTokenRequest{Lease: id})).GetToken()
	h2 := &http.Transport{Protocols: &http.Protocols{}}
	h2.Protocols.SetUnencryptedHTTP2(true)
	defer h2.CloseIdleConnections()
	for name, options := range map[string][]connect.ClientOption{
		"gRPC": {connect.WithGRPC()}, "gRPC-Web": {connect.WithGRPCWeb()}, "gzipped JSON": {connect.WithProtoJSON(), connect.WithSendGzip()},
	} {
		for _, credential := range []string{user.Key, token} {
			work := api.NewWorkServiceClient(doer(func(r *http.Request) (*http.Response, error) {
				r.Header.Set("Authorization", "Bearer "+credential)
				r.Header.Set("Warmpool-Link", "node")
				return h2.RoundTrip(r)
			}), p.c.URL, options...)
			if found, err := work.StatFile(ctx, &api.StatFileRequest{Lease: id, Path: "/tmp"}); err != nil || !strings.Contains(found.String(), api.TypeFolder) {
				t.Errorf("%s: %v, %v", name, found, err)
			}
			missing, err := work.StatFile(ctx, &api.StatFileRequest{Lease: id, Path: "/absent"})
			refused(t, api.ReasonFileNotFound, missing, err)
		}
	}
}

type doer func(*http.Request) (*http.Response, error)

func (d doer) Do(r *http.Request) (*http.Response, error) { return d(r) }

func (p trio) strangers(t *testing.T) {
	ctx, id := t.Context(), acquire(t, p.a.Tenant(t), &api.AcquireRequest{Template: "b"}).GetId()
	stranger := p.c.As(p.a.Tenant(t).Key)
	released, err := stranger.Leases.Release(ctx, &api.ReleaseRequest{Lease: id})
	refused(t, api.ReasonLeaseNotFound, released, err)
	renewed, err := stranger.Leases.Renew(ctx, &api.RenewRequest{Lease: id})
	refused(t, api.ReasonLeaseNotFound, renewed, err)
	got, err := stranger.Leases.GetLease(ctx, &api.GetLeaseRequest{Lease: strings.Replace(id, p.b.id, "00000000", 1)})
	refused(t, api.ReasonLeaseNotFound, got, err)
	if _, err := p.c.library(t, stranger.Key).Lease(id).Run(ctx, "true"); err == nil || !strings.Contains(err.Error(), "not found") {
		t.Errorf("a stranger's command: %v", err)
	}
	if listed := must(stranger.Leases.ListLeases(ctx, &api.ListLeasesRequest{})).GetLeases(); len(listed) > 0 {
		t.Errorf("a stranger lists %v", listed)
	}
}

// atOnce sends count acquires, through the nodes in turn.
func atOnce(t *testing.T, count int, request *api.AcquireRequest, key string, through ...*member) []*api.Lease {
	leases := make([]*api.Lease, count)
	var racing sync.WaitGroup
	for i := range leases {
		racing.Go(func() {
			response, err := through[i%len(through)].As(key).Leases.Acquire(t.Context(), request)
			if leases[i] = response.GetLease(); err != nil {
				t.Error(err)
			}
		})
	}
	racing.Wait()
	return leases
}

// 50 fit only if the third node, which nobody calls, takes its share.
func (p trio) burst(t *testing.T) {
	// With no limit of its own, a tenant would get only its share of each node.
	user := p.a.As(must(p.a.Operator.CreateTenant(t.Context(), &api.CreateTenantRequest{Name: "burst", MaxLeases: 50})).GetKey())
	ids, instances := map[string]bool{}, map[string]bool{}
	for _, l := range atOnce(t, 50, &api.AcquireRequest{Wait: patient}, user.Key, p.a, p.b) {
		ids[l.GetId()], instances[l.GetInstance()] = true, true
	}
	for id := range ids {
		shell(t, p.c.library(t, user.Key).Lease(id), "mkdir /tmp/only-one-lease-can")
		must(user.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: id}))
	}
	if len(ids) != 50 || len(instances) != 50 {
		t.Errorf("%d leases of %d instances", len(ids), len(instances))
	}
}

func (p trio) idempotency(t *testing.T) {
	user := p.a.Tenant(t)
	leases := atOnce(t, 12, &api.AcquireRequest{Wait: patient, IdempotencyKey: "job"}, user.Key, p.a, p.b, p.c)
	for _, l := range leases {
		if l.GetId() != leases[0].GetId() {
			t.Errorf("one key gave %s and %s", leases[0].GetId(), l.GetId())
		}
	}
	must(user.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: leases[0].GetId(), Wait: true}))
	for _, m := range []*member{p.a, p.b, p.c} {
		other, err := m.As(user.Key).Leases.Acquire(t.Context(), &api.AcquireRequest{IdempotencyKey: "job", Subject: "other"})
		refused(t, api.ReasonIdempotencyConflict, other, err)
		if again := atOnce(t, 1, &api.AcquireRequest{IdempotencyKey: "job"}, user.Key, m)[0]; again.GetState() != api.StateEnded {
			t.Errorf("after its release the key gives %v", again)
		}
	}
}

func (p trio) quotas(t *testing.T) {
	ctx := t.Context()
	key := must(p.a.Operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "capped", MaxLeases: 2})).GetKey()
	first := acquire(t, p.a.As(key), &api.AcquireRequest{Template: "a", IdempotencyKey: "first"})
	acquire(t, p.b.As(key), &api.AcquireRequest{Template: "b"})
	var ready string
	eventually(t, "c is warm", func() bool {
		for _, instance := range p.c.nodes(t)["c"].GetTemplates()[0].GetInstances() {
			if instance.GetState() == string(pool.Ready) {
				ready = instance.GetIncarnation()
			}
		}
		return ready != ""
	})
	third, err := p.c.As(key).Leases.Acquire(ctx, &api.AcquireRequest{Template: "c"})
	refused(t, api.ReasonQuotaExceeded, third, err)
	if again := acquire(t, p.c.As(key), &api.AcquireRequest{Template: "a", IdempotencyKey: "first"}); again.GetId() != first.GetId() {
		t.Errorf("a repeat at the limit gave %s", again.GetId())
	}
	if held := must(p.c.As(key).Operator.GetStatus(ctx, &api.GetStatusRequest{})).GetTenant().GetLeases(); held != 2 {
		t.Errorf("c counts %d leases", held)
	}
	must(p.c.As(key).Leases.Release(ctx, &api.ReleaseRequest{Lease: first.GetId()}))
	if got := acquire(t, p.c.As(key), &api.AcquireRequest{Template: "c"}).GetInstance(); got != ready {
		t.Errorf("the refusal cost instance %s: the next lease has %s", ready, got)
	}

	key = must(p.a.Operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "slow", Rate: 0.001})).GetKey()
	acquire(t, p.a.As(key), &api.AcquireRequest{Template: "a"})
	second, err := p.b.As(key).Leases.Acquire(ctx, &api.AcquireRequest{Template: "b"})
	refused(t, api.ReasonRateLimited, second, err)
}

func (p trio) keys(t *testing.T) {
	ctx := t.Context()
	created := must(p.a.Operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "leaver"}))
	must(p.b.As(created.GetKey()).Operator.GetStatus(ctx, &api.GetStatusRequest{}))
	must(p.b.Operator.RevokeKey(ctx, &api.RevokeKeyRequest{KeyId: created.GetTenant().GetKeys()[0].GetId()}))
	admin := must(p.c.Operator.RotateKey(ctx, &api.RotateKeyRequest{Tenant: "admin"})).GetKey()
	for _, m := range []*member{p.a, p.b, p.c} {
		status, err := m.As(created.GetKey()).Operator.GetStatus(ctx, &api.GetStatusRequest{})
		refused(t, api.ReasonUnauthenticated, status, err)
		if must(m.Node.AdminKey()) != admin {
			t.Errorf("%s keeps the old admin key", m.id)
		}
	}
}

func (p trio) signatures(t *testing.T) {
	ctx, user := t.Context(), p.a.Tenant(t)
	id := acquire(t, user, &api.AcquireRequest{Template: "b"}).GetId()
	l := p.a.library(t, user.Key).Lease(id)
	var issued struct{ Token string }
	check(t, json.Unmarshal([]byte(shell(t, l, `wget -qO- --header "Authorization: Bearer $WARMPOOL_IDENTITY_TOKEN" $WARMPOOL_IDENTITY_URL`)), &issued))
	must(oidc.NewRemoteKeySet(ctx, p.c.URL+"/oidc/jwks").VerifySignature(ctx, issued.Token))
	active := func() bool {
		response := must(http.PostForm(p.c.URL+"/oidc/introspect", url.Values{"token": {issued.Token}})) //nolint:bodyclose // Closed below.
		defer response.Body.Close()
		return strings.Contains(string(must(io.ReadAll(response.Body))), `"active":true`)
	}
	before := active()
	check(t, l.Release(ctx))
	if !before || active() {
		t.Errorf("the token was active: %v before the release, and must not be after it", before)
	}
	check(t, must(verified(t, user, p.c.Client, id)).Proofs.Err())
}

func (p trio) status(t *testing.T) {
	user := p.a.Tenant(t)
	id := acquire(t, user, &api.AcquireRequest{Template: "c", RunId: "listed"}).GetId()
	// A node that stalls is shown as cut off, or without its templates.
	for _, name := range []string{"a", "b", "c"} {
		var n *api.NodeStatus
		eventually(t, name+" serves two templates", func() bool {
			n = p.a.nodes(t)[name]
			return n.GetState() == api.NodeServing && len(n.GetTemplates()) == 2
		})
		if n.GetSelf() != (name == "a") || name == "c" && !strings.Contains(n.String(), id) {
			t.Errorf("with %s on c, %s is %v", id, name, n)
		}
	}
	if listed := must(p.b.Leases.ListLeases(t.Context(), &api.ListLeasesRequest{RunId: "listed"})).GetLeases(); len(listed) != 1 || listed[0].GetId() != id {
		t.Errorf("b lists %v", listed)
	}
	// The dashboard calls the service directly, with no request that could be passed on.
	viewer := must(p.b.Node.Service().Identify(t.Context(), user.Key))
	must(p.b.Node.Service().GetLease(viewer, &api.GetLeaseRequest{Lease: id}))
	must(p.b.Node.Service().ListDenials(viewer, &api.ListDenialsRequest{Lease: id}))
}

func (p trio) secrets(t *testing.T) {
	user, value, control := p.a.Tenant(t), rand.Text(), rand.Text()
	acquire(t, user, &api.AcquireRequest{Template: "b", Env: map[string]string{"TOKEN": value}, Subject: control})
	var log []byte
	for _, file := range must(filepath.Glob(filepath.Join(p.redis.Dir, "appendonlydir", "*"))) {
		log = append(log, must(os.ReadFile(file))...)
	}
	secrets := []string{value, user.Key, p.a.Key, must(p.a.Node.AdminKey()), strings.TrimSpace(string(must(os.ReadFile(p.keyFile))))}
	for _, name := range []string{node.SigningKeyFile, "oidc.key"} {
		secrets = append(secrets, strings.Split(string(must(os.ReadFile(filepath.Join(p.c.Config.StateDir, name)))), "\n")[1])
	}
	for i, secret := range secrets {
		if bytes.Contains(log, []byte(secret)) {
			t.Errorf("secret %d is in Redis's log", i)
		}
	}
	if !bytes.Contains(log, []byte(control)) {
		t.Error("the search missed its control")
	}
}

func (p trio) outsiders(t *testing.T) {
	wrong, short := filepath.Join(t.TempDir(), "wrong"), filepath.Join(t.TempDir(), "short")
	check(t, os.WriteFile(wrong, []byte(rand.Text()+rand.Text()), 0o600))
	check(t, os.WriteFile(short, []byte("hunter2"), 0o600))
	for file, want := range map[string]string{wrong: "is not this pool's", short: "shorter than", "": "copy it from a node"} {
		_, err := servicetest.New(func(c *node.Config) { c.Cluster.Store, c.Cluster.KeyFile = redistest.Patient(p.redis.URL()), file })
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("joining with %q: %v, want %q", file, err, want)
		}
	}
	anyone := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{InsecureSkipVerify: true}}}
	if response, err := anyone.Get("https://" + p.a.link.Addr + "/ping"); err == nil {
		t.Errorf("a link without a certificate: %s, %v", response.Status, response.Body.Close())
	}
}

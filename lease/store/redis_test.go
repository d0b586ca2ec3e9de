package store_test

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

const nodeA, nodeB = "0000000a", "0000000b"

func configFor(tb testing.TB, url, node string) store.RedisConfig {
	return store.RedisConfig{URL: redistest.Patient(url), Node: node, Outbox: tb.TempDir(), Journal: tb.TempDir(), Logger: slog.New(slog.DiscardHandler)}
}

func join(tb testing.TB, config store.RedisConfig) *store.Redis {
	tb.Helper()
	r, err := store.OpenRedis(tb.Context(), config)
	check(tb, err)
	tb.Cleanup(func() { _ = r.Close() })
	must(r.Join(tb.Context(), ""))
	return r
}

func emptied(url string, servers ...*redistest.Server) func(testing.TB) store.Store {
	return func(tb testing.TB) store.Store {
		for _, s := range servers {
			s.Do("flushall")
		}
		return join(tb, configFor(tb, url, nodeA))
	}
}

func want(tb testing.TB, what string, got, want error) {
	tb.Helper()
	if !errors.Is(got, want) {
		tb.Fatalf("%s: %v, want %v", what, got, want)
	}
}

func TestRedis(t *testing.T) {
	server := redistest.Start(t)
	suite(t, emptied(server.URL(), server))
}

func TestRedisCluster(t *testing.T) {
	t.Parallel()
	url, masters := redistest.Cluster(t)
	suite(t, emptied(url, masters...))

	s := emptied(url, masters...)(t)
	for i := range 30 {
		check(t, s.Create(t.Context(), active(i, fmt.Sprint("tenant", i)), nil))
	}
	for i, master := range masters {
		if !strings.Contains(master.Do("keys", "*"), ":/ls-") {
			t.Errorf("master %d has no lease of 30 tenants", i)
		}
	}
	if _, err := store.OpenRedis(t.Context(), configFor(t, masters[0].URL(), nodeA)); err == nil || !strings.Contains(err.Error(), "cluster=true") {
		t.Errorf("a Cluster taken for one server: %v", err)
	}
}

func TestRedisBehindASentinel(t *testing.T) {
	t.Parallel()
	url, master, replica := redistest.Sentinel(t)
	suite(t, emptied(url, master))

	master.Do("flushall")
	r, record := join(t, configFor(t, url, nodeA)), active(1, "a")
	check(t, r.Create(t.Context(), record, nil))
	redistest.Eventually(t, "the replica has the lease", func() bool { return strings.Contains(replica.Do("keys", "*"), record.Lease.GetId()) })
	master.Kill()
	check(t, r.Update(t.Context(), ended(record, time.Second, time.Hour), nil))
	redistest.Eventually(t, "the replica has taken over", func() bool {
		_, err := r.Beat(t.Context(), "")
		return err == nil && r.Flush(t.Context()) == nil
	})
	if got := must(r.Get(t.Context(), record.Lease.GetId())); r.Unsent() != 0 || got.Receipt == nil {
		t.Errorf("after the failover: %v, with %d unsent", got.Lease, r.Unsent())
	}
}

func TestRedisOverTLS(t *testing.T) {
	t.Parallel()
	// net/http's certificate for tests names 127.0.0.1, where the proxy listens.
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	pair, file := lender.TLS.Certificates[0], filepath.Join(t.TempDir(), "both.pem")
	check(t, os.WriteFile(file, append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: pair.Certificate[0]}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(pair.PrivateKey))})...), 0o600))
	server := redistest.Start(t, "port 0", "tls-port $PORT", "tls-auth-clients no", "tls-cert-file "+file, "tls-key-file "+file, "requirepass s3cr@t")
	url, database := "rediss://:s3cr%40t@"+redistest.NewProxy(t, server.Addr()).Addr, 0
	suite(t, func(tb testing.TB) store.Store {
		database++
		config := configFor(tb, fmt.Sprint(url, "/", database), nodeA)
		config.Roots = x509.NewCertPool()
		config.Roots.AddCert(lender.Certificate())
		return join(tb, config)
	})
	_, err := store.OpenRedis(t.Context(), configFor(t, url, nodeA))
	if _, untrusted := errors.AsType[*tls.CertificateVerificationError](err); !untrusted || strings.Contains(err.Error(), "s3cr") {
		t.Errorf("with the system's roots: %v", err)
	}
}

func TestARedisThatWouldLoseOrMisreadRecordsIsRefused(t *testing.T) {
	newer := redistest.Start(t)
	newer.Do("hset", "warmpool:{pool}:shared", "format", "99")
	for url, want := range map[string]string{
		redistest.Start(t, "maxmemory 100mb", "maxmemory-policy allkeys-lru").URL(): "set noeviction",
		newer.URL(): "format 99", newer.URL() + "?route_randomly=true": "out of date", newer.Addr(): "redis://HOST:PORT",
	} {
		if _, err := store.OpenRedis(t.Context(), configFor(t, url, nodeA)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: %v, want %q", url, err, want)
		}
	}
}

func TestQuotasAndKeysHoldWhenNodesRace(t *testing.T) {
	url := redistest.Start(t).URL()
	nodes := []*store.Redis{join(t, configFor(t, url, nodeA)), join(t, configFor(t, url, nodeB))}
	for tenant, c := range map[string]struct {
		quota store.Quota
		key   string
		want  int32
	}{"capped": {quota: store.Quota{MaxLeases: 7}, want: 7}, "slow": {quota: store.Quota{Rate: 0.001}, want: 1}, "keyed": {key: "k", want: 1}} {
		var admitted atomic.Int32
		var racing sync.WaitGroup
		for i := range 40 {
			racing.Go(func() {
				record := active(i, tenant)
				record.Quota, record.IdempotencyKey = c.quota, c.key
				if nodes[i%2].Create(t.Context(), record, nil) == nil {
					admitted.Add(1)
				}
			})
		}
		if racing.Wait(); admitted.Load() != c.want || nodes[0].Admits(t.Context(), tenant, c.key, c.quota) == nil {
			t.Errorf("%s: %d admitted, want %d and then a refusal", tenant, admitted.Load(), c.want)
		}
	}
}

func TestALostNodeIsFencedAndItsOwnReceiptReplacesTheGuess(t *testing.T) {
	ctx, url := t.Context(), redistest.Start(t).URL()
	lost, judge := withTenants(t, join(t, configFor(t, url, nodeA))), join(t, configFor(t, url, nodeB))
	given, kept := active(1, "a"), active(2, "a")
	check(t, errors.Join(lost.Create(ctx, given, nil), lost.Create(ctx, kept, nil)))
	var member store.Member
	for _, m := range must(judge.Beat(ctx, "")).Members {
		if m.ID == nodeA {
			member = m
		}
	}
	if must(judge.Condemn(ctx, member, time.Hour)) || !must(judge.Condemn(ctx, member, 0)) {
		t.Fatal("a node is condemned if, and only if, it is silent for long enough")
	}
	want(t, "a create past the fence", lost.Create(ctx, active(3, "a"), nil), store.ErrCutOff)
	want(t, "a renewal past the fence", lost.Update(ctx, kept, nil), store.ErrCutOff)
	check(t, judge.Lose(ctx, member.Epoch, ended(given, time.Second, time.Hour), nil))
	want(t, "a second guess", judge.Lose(ctx, member.Epoch, ended(given, time.Second, time.Hour), nil), store.ErrEnded)

	_, err := lost.Beat(ctx, "")
	want(t, "its heartbeat", err, store.ErrLost)
	must(lost.Join(ctx, ""))
	want(t, "reviving a lost lease", lost.Update(ctx, given, nil), store.ErrEnded)
	check(t, lost.Update(ctx, kept, nil))
	want(t, "a slow judge, after the node is back", judge.Lose(ctx, member.Epoch, ended(kept, 0, time.Hour), nil), store.ErrEnded)
	check(t, lost.Update(ctx, ended(given, time.Minute, time.Hour), nil))
	want(t, "a third receipt", lost.Update(ctx, ended(given, time.Hour, time.Hour), nil), store.ErrEnded)
	if usage := must(judge.Usage(ctx, "a", "", "")); len(usage) != 1 || usage[0].GetLeases() != 1 || usage[0].GetLeaseSeconds() != 60 {
		t.Errorf("usage: %v", usage)
	}

	join(t, configFor(t, url, nodeA))
	_, err = lost.Beat(ctx, "")
	want(t, "the heartbeat of a node whose folder was copied", err, store.ErrReplaced)
}

func TestWritesThatRedisMissedOrNeverConfirmedAreSettledAfterARestart(t *testing.T) {
	ctx, server := t.Context(), redistest.Start(t)
	proxy := redistest.NewProxy(t, server.Addr())
	config, other := configFor(t, "redis://"+proxy.Addr, nodeA), withTenants(t, join(t, configFor(t, server.URL(), nodeB)))
	r, finished, unconfirmed := join(t, config), active(1, "a"), active(2, "a")
	unconfirmed.IdempotencyKey = "k"
	check(t, r.Create(ctx, finished, nil))
	proxy.Set(redistest.Unanswered)
	want(t, "a create without an answer", r.Create(ctx, unconfirmed, nil), store.ErrUnreachable)
	proxy.Set(redistest.Refused)
	check(t, r.Update(ctx, ended(finished, time.Second, time.Hour), eventOf(finished)))
	if must(r.Get(ctx, finished.Lease.GetId())).Receipt == nil || numbers(must(other.List(ctx, store.Filter{State: api.StateActive, Limit: 9}))) != "2 1" {
		t.Fatal("the node must know of the receipt, and Redis of two active leases")
	}

	proxy.Set(redistest.Healthy)
	check(t, os.WriteFile(filepath.Join(config.Outbox, "9.json"), []byte(`{"op":"upd`), 0o600))
	check(t, join(t, config).Flush(ctx))
	_, err := other.GetByKey(ctx, "a", "k")
	want(t, "the key of the create that was taken back", err, store.ErrNotFound)
	left, held := must(os.ReadDir(config.Outbox)), must(other.Held(ctx, []string{"a"}))
	if all := must(other.List(ctx, store.Filter{Limit: 9})); len(all) != 1 || all[0].GetState() != api.StateEnded || len(left) != 0 || held[0] != 0 {
		t.Errorf("Redis has %v, of which %v count; the outbox has %v", all, held, left)
	}
}

// A repeat of the acquire is told of such a lease, so its node must not deny it.
func TestAnUnconfirmedLeaseThatThePoolGaveUpIsFoundOnItsOwnNode(t *testing.T) {
	ctx, server := t.Context(), redistest.Start(t)
	proxy := redistest.NewProxy(t, server.Addr())
	judge, r := withTenants(t, join(t, configFor(t, server.URL(), nodeB))), join(t, configFor(t, "redis://"+proxy.Addr, nodeA))
	unconfirmed := active(2, "a")
	const anyEpoch = 9e15
	check(t, r.Create(ctx, active(1, "a"), nil))
	proxy.Set(redistest.Unanswered)
	want(t, "a create without an answer", r.Create(ctx, unconfirmed, nil), store.ErrUnreachable)
	proxy.Set(redistest.Healthy)
	get := func() (record store.Record, err error) {
		redistest.Eventually(t, "Redis answers again", func() bool {
			_, _ = r.Beat(ctx, "")
			record, err = r.Get(ctx, unconfirmed.Lease.GetId())
			return !errors.Is(err, store.ErrUnreachable)
		})
		return record, err
	}
	_, err := get()
	want(t, "one that is to be taken back", err, store.ErrNotFound)
	check(t, judge.Lose(ctx, anyEpoch, ended(unconfirmed, time.Second, time.Hour), nil))
	if record, err := get(); err != nil || record.Receipt == nil {
		t.Errorf("once the pool has given it up: %v, %v", record.Lease, err)
	}
}

func TestARenewalThatArrivesLateRevivesNothing(t *testing.T) {
	t.Parallel()
	ctx, server := t.Context(), redistest.Start(t)
	proxy := redistest.NewProxy(t, server.Addr())
	config := configFor(t, "", nodeA)
	config.URL = "redis://" + proxy.Addr // With the store's own timeouts.
	slow, record := join(t, config), active(1, "a")
	check(t, slow.Create(ctx, record, nil))
	proxy.Set(redistest.Stalled)
	want(t, "a stalled renewal", slow.Update(ctx, record, nil), store.ErrUnreachable)

	restarted, ending := join(t, configFor(t, server.URL(), nodeA)), active(1, "a")
	ending.Lease.State = api.StateEnding
	check(t, restarted.Update(ctx, ending, nil))
	scripts := func() string {
		_, after, _ := strings.Cut(server.Do("info", "commandstats"), "cmdstat_evalsha:")
		return strings.Split(after, ",")[0]
	}
	before := scripts()
	proxy.Set(redistest.Healthy)
	redistest.Eventually(t, "the renewal arrives", func() bool { return scripts() != before })
	if state := must(restarted.Get(ctx, record.Lease.GetId())).Lease.GetState(); state != api.StateEnding {
		t.Errorf("the lease is %s", state)
	}
}

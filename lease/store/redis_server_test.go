package store_test

import (
	"bufio"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"math/big"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

// describing stands for a server that the tests do not have. It answers INFO, and refuses all else.
func describing(t *testing.T, info string) (url string) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				for lines := bufio.NewScanner(conn); lines.Scan(); {
					if !strings.HasPrefix(lines.Text(), "*") || !lines.Scan() || !lines.Scan() {
						continue
					}
					if lines.Text() == "info" {
						fmt.Fprintf(conn, "$%d\r\n%s\r\n", len(info), info)
					} else {
						fmt.Fprint(conn, "-ERR unknown command\r\n")
					}
				}
			}()
		}
	}()
	return "redis://" + listener.Addr().String()
}

func TestValkeysModesAndUnknownEvictionPoliciesAreRefused(t *testing.T) {
	for info, want := range map[string]string{
		"# Server\r\nserver_mode:cluster\r\n":                            "cluster=true",
		"# Server\r\nserver_mode:sentinel\r\n":                           "master_name",
		"# Memory\r\nmaxmemory:9\r\nmaxmemory_policy:allkeys-lrm\r\n":    "set noeviction",
		"# Memory\r\nmaxmemory:9\r\nmaxmemory_policy:yet-to-be-made\r\n": "set noeviction",
	} {
		if _, err := store.OpenRedis(t.Context(), configFor(t, describing(t, info), nodeA)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: %v, want %q", info, err, want)
		}
	}
}

// secured is the settings of a server that shows a certificate for one name, which it adds to roots.
func secured(t *testing.T, name string, roots *x509.CertPool) []string {
	terms := &x509.Certificate{SerialNumber: big.NewInt(1), NotAfter: time.Now().Add(time.Hour), DNSNames: []string{name}}
	terms.Subject.CommonName = rand.Text()
	if ip := net.ParseIP(name); ip != nil {
		terms.DNSNames, terms.IPAddresses = nil, []net.IP{ip}
	}
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	der, file := must(x509.CreateCertificate(rand.Reader, terms, terms, public, private)), filepath.Join(t.TempDir(), "both.pem")
	roots.AddCert(must(x509.ParseCertificate(der)))
	check(t, os.WriteFile(file, append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(private))})...), 0o600))
	return []string{"port 0", "tls-port $PORT", "tls-auth-clients no", "tls-cert-file " + file, "tls-key-file " + file}
}

func TestAMasterBehindASentinelIsCheckedByItsOwnName(t *testing.T) {
	t.Parallel()
	// Proxies put each server on 127.0.0.1. The URL calls the Sentinel localhost, and that names the master by its address.
	for name, accepted := range map[string]bool{"127.0.0.1": true, "localhost": true, "other.test": false} {
		roots := x509.NewCertPool()
		master := redistest.NewProxy(t, redistest.Start(t, secured(t, name, roots)...).Addr())
		sentinel := redistest.StartSentinel(t, append(secured(t, "localhost", roots), "sentinel monitor pool "+strings.Replace(master.Addr, ":", " ", 1)+" 1")...)
		config := configFor(t, "rediss://"+strings.Replace(redistest.NewProxy(t, sentinel.Addr()).Addr, "127.0.0.1", "localhost", 1)+"?master_name=pool", nodeA)
		config.Roots = roots
		r, err := store.OpenRedis(t.Context(), config)
		if _, misnamed := errors.AsType[x509.HostnameError](err); accepted && err != nil || !accepted && !misnamed {
			t.Errorf("a master whose certificate is for %s: %v", name, err)
		}
		if err == nil {
			check(t, r.Close())
		}
	}
}

func TestAFullRedisRefusesOnlyNewLeasesAndRecoversByPruning(t *testing.T) {
	const maxBytes = 1 << 20
	ctx, server := t.Context(), redistest.Start(t, "maxmemory 4mb", "appendfsync no")
	config := configFor(t, server.URL(), nodeA)
	config.MaxBytes = maxBytes
	r, running, released := withTenants(t, join(t, config)), active(1, "a"), withOutputs(active(2, "a"), stored(1))
	running.IdempotencyKey = "k"
	check(t, errors.Join(r.Create(ctx, running, nil), r.Create(ctx, released, nil)))
	var refusal error
	for i := 10; refusal == nil; i++ {
		if refusal = r.Create(ctx, active(i, "b"), nil); refusal == nil {
			check(t, r.Update(ctx, ended(active(i, "b"), 0, time.Hour), nil))
		}
	}
	// Far enough below what it holds that no buffer which is given back makes room.
	server.Do("config", "set", "maxmemory", "3500kb")
	check(t, r.Update(ctx, running, nil))
	want(t, "a new lease", refusal, store.ErrFull)
	want(t, "a repeated key", r.Admits(ctx, "a", "k", store.Quota{}), store.ErrDuplicate)
	check(t, r.Update(ctx, ended(released, 0, time.Hour), eventOf(released)))
	check(t, r.DropOutputs(ctx, released.Lease.GetId(), nil))
	check(t, r.PutTenant(ctx, store.Tenant{Name: "a", Version: 2}, nil))
	if r.Unsent() != 0 || !strings.Contains(r.Refusal(), "maxmemory") {
		t.Errorf("%d writes wait, and the refusal is %q", r.Unsent(), r.Refusal())
	}

	server.Do("script", "flush")
	restarted := join(t, config)
	if restarted.Refusal() == "" {
		t.Error("a node that starts on a full Redis does not know that")
	}
	prune(t, restarted, noon, maxBytes)
	must(restarted.Beat(ctx, ""))
	check(t, errors.Join(r.Flush(ctx), restarted.Create(ctx, active(3, "a"), nil)))
	if left := numbers(must(restarted.List(ctx, store.Filter{Tenant: "a", Limit: 9}))); left != "3 2 1" || restarted.Refusal()+r.Refusal() != "" {
		t.Errorf("the quiet tenant has %s, and the refusals are %q and %q", left, restarted.Refusal(), r.Refusal())
	}
}

func TestAFloodOfEventsCannotFillARedisForGood(t *testing.T) {
	config := configFor(t, redistest.Start(t, "maxmemory 4mb", "appendfsync no").URL(), nodeA)
	config.MaxBytes = 1 << 20
	ctx, r := t.Context(), withTenants(t, join(t, config))
	times(100, func(i int) { noError(t, r.Audit(ctx, eventOf(active(i, "a")))) })
	times(6000, func(i int) { noError(t, r.Audit(ctx, eventOf(active(i, "b")))) })
	check(t, r.Prune(ctx, noon, nil))
	quiet, _, _ := r.Events(ctx, "a", 0, 9000)
	busy, _, _ := r.Events(ctx, "b", 0, 9000)
	if len(quiet) != 100 || len(busy) != 4900 {
		t.Errorf("%d events of the quiet tenant are left, and %d of the busy one", len(quiet), len(busy))
	}
}

func TestARedisTooSmallForTheRecordsIsRefusedUnlessThatWouldCostLeases(t *testing.T) {
	server := redistest.Start(t, "maxmemory 100mb")
	fits := configFor(t, server.URL(), nodeA)
	fits.MaxBytes = 50 << 20
	join(t, fits)
	for node, refused := range map[string]bool{nodeA: false, nodeB: true} {
		config := configFor(t, server.URL(), node)
		config.MaxBytes = 51 << 20
		r, err := store.OpenRedis(t.Context(), config)
		if err == nil {
			check(t, r.Close())
		}
		if refused != (err != nil) || refused && !strings.Contains(err.Error(), "maxmemory is 100.0 MiB, and records.max_size of 51.0 MiB") {
			t.Errorf("node %s: %v", node, err)
		}
	}
}

func TestReceiptsThatRedisLostArePutBackAndPrunedOnesAreNot(t *testing.T) {
	const forGood = 100 * 365 * 24 * time.Hour
	ctx, server := t.Context(), redistest.Start(t)
	config := configFor(t, server.URL(), nodeA)
	r := withTenants(t, join(t, config))
	whole(t, r, active(1, "a"), time.Second, forGood)
	whole(t, r, active(2, "a"), time.Second, forGood+time.Hour)
	found := func(r *store.Redis) string {
		check(t, r.Resend())
		return fmt.Sprint(numbers(must(r.List(ctx, store.Filter{State: api.StateEnded, Limit: 9}))), totals(must(r.Usage(ctx, "a", "", ""))))
	}
	server.Do("flushall")
	r = withTenants(t, join(t, config))
	if got := found(r); got != "2 1[1 2 2]" {
		t.Errorf("after the loss, the leases and their usage: %s", got)
	}
	prune(t, r, noon, 15_000)
	if got := found(r); got != "2[1 2 2]" {
		t.Errorf("after pruning: %s", got)
	}
	for range 120 {
		must(r.Beat(ctx, ""))
	}
	if left := must(os.ReadDir(config.Journal)); len(left) != 0 {
		t.Errorf("long after, the journal has %v", left)
	}
}

// These tests run whole nodes, with real guests on the container driver, which needs root.
package cluster_test

import (
	"context"
	"path/filepath"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var eventually = redistest.Eventually

// patient is a wait that only a hang outlasts.
const patient = "2m"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func refused(tb testing.TB, want api.Reason, _ any, err error) {
	tb.Helper()
	if api.ReasonOf(err) != want {
		tb.Errorf("got %v, want %s", err, want)
	}
}

// site is one Redis, and the key of its pool.
type site struct {
	*testing.T
	redis     *redistest.Server
	keyFile   string
	lostAfter time.Duration
}

func newSite(t *testing.T) *site {
	return &site{T: t, redis: redistest.Start(t), keyFile: filepath.Join(t.TempDir(), "cluster.key")}
}

// member is a node whose ways to Redis, and from other nodes, can be broken.
type member struct {
	*servicetest.Service
	id          string
	store, link *redistest.Proxy
}

// add starts a node with the template "default", and one of its own name that no other has.
func (s *site) add(name string, warm pool.Template, changes ...func(*node.Config)) *member {
	listen := redistest.Address()
	m := &member{store: redistest.NewProxy(s, s.redis.Addr()), link: redistest.NewProxy(s, listen)}
	m.Service = servicetest.Start(s, func(c *node.Config) {
		c.Cluster = cluster.Config{
			Store: redistest.Patient("redis://" + m.store.Addr), KeyFile: s.keyFile, Name: name,
			Listen: listen, Advertise: m.link.Addr, LostAfter: s.lostAfter,
		}
		c.Host.Memory = 1 << 40
		c.Templates[0].Build.Driver, c.Templates[0].Pool = must(oci.New(s.Context(), oci.Container)), warm
		own := c.Templates[0]
		own.Build.Name, own.Pool = name, pool.Template{WarmMin: 1, WarmMax: 3}
		c.Templates = append(c.Templates, own)
		for _, change := range changes {
			change(c)
		}
	})
	for _, n := range m.nodes(s.T) {
		if n.GetSelf() {
			m.id = n.GetId()
		}
	}
	return m
}

// stateDir outlasts a node. Whatever the last one leaves running there ends with the test.
func stateDir(t *testing.T) string {
	dir := t.TempDir()
	t.Cleanup(func() { check(t, node.Sweep(context.Background(), dir)) })
	return dir
}

func (m *member) nodes(t *testing.T) map[string]*api.NodeStatus {
	nodes := map[string]*api.NodeStatus{}
	for _, n := range must(m.Operator.GetStatus(t.Context(), &api.GetStatusRequest{})).GetNodes() {
		nodes[n.GetName()] = n
	}
	return nodes
}

// acquire retries while the template's node is still to be heard of.
func acquire(t *testing.T, c servicetest.Client, request *api.AcquireRequest) (lease *api.Lease) {
	t.Helper()
	request.Wait = patient
	eventually(t, "the lease is given", func() bool {
		response, err := c.Leases.Acquire(t.Context(), request)
		if reason := api.ReasonOf(err); err != nil && reason != api.ReasonUnknownTemplate && reason != api.ReasonUnavailable {
			t.Fatal(err)
		}
		lease = response.GetLease()
		return err == nil
	})
	t.Cleanup(func() { _, _ = c.Leases.Release(context.Background(), &api.ReleaseRequest{Lease: lease.GetId()}) })
	return lease
}

func (m *member) library(t *testing.T, key string) *lease.Client {
	client := must(lease.New(lease.Config{URL: m.URL, Key: key}))
	t.Cleanup(client.Close)
	return client
}

func shell(t *testing.T, l *lease.Lease, script string) string {
	t.Helper()
	result, err := l.Run(t.Context(), "sh", "-c", script)
	if err != nil || !result.Exit.OK() {
		t.Fatalf("%s: %v, %+v", script, err, result)
	}
	return result.Stdout
}

// verified is a lease's receipt as one node gives it, checked with the key that another gives.
func verified(t *testing.T, from, keyFrom servicetest.Client, id string) (receipt.Receipt, error) {
	got, err := from.Leases.GetReceipt(t.Context(), &api.GetReceiptRequest{Lease: id, Signed: true})
	if err != nil {
		return receipt.Receipt{}, err
	}
	key := must(receipt.ParsePublicKey([]byte(must(keyFrom.Leases.GetSigningKey(t.Context(), &api.GetSigningKeyRequest{})).GetPublicKey())))
	return must(receipt.Verify(key, must(got.GetEnvelope().MarshalJSON()))).Receipt, nil
}

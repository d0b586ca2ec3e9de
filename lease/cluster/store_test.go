package cluster_test

import (
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

func TestAFullRedisStopsNewLeasesAndNothingElse(t *testing.T) {
	s, dir := newSite(t), stateDir(t)
	same := func(c *node.Config) { c.StateDir = dir }
	ctx, a := t.Context(), s.add("a", single, same)
	id := acquire(t, a.Client, &api.AcquireRequest{}).GetId()
	s.redis.Do("config", "set", "maxmemory", "1")
	if _, err := a.Leases.Acquire(ctx, &api.AcquireRequest{Template: "a", Wait: patient}); api.ReasonOf(err) != api.ReasonUnavailable || !strings.Contains(err.Error(), "maxmemory") {
		t.Errorf("a new lease: %v", err)
	}
	check(t, a.Node.Leave(ctx))

	a = s.add("a", single, same)
	if why := a.Node.Refusal(); !strings.Contains(why, "maxmemory") {
		t.Errorf("after a restart, the refusal is %q", why)
	}
	must(a.Leases.Renew(ctx, &api.RenewRequest{Lease: id}))
	must(a.Leases.Release(ctx, &api.ReleaseRequest{Lease: id, Wait: true}))
	must(verified(t, a.Client, a.Client, id))
	s.redis.Do("config", "set", "maxmemory", "0")
	eventually(t, "the node admits leases again", func() bool { return a.Node.Refusal() == "" })
	acquire(t, a.Client, &api.AcquireRequest{})
}

func TestAnEmptiedRedisIsNotTakenForANewPool(t *testing.T) {
	s, dir := newSite(t), t.TempDir()
	join := func() error {
		c, err := cluster.Join(t.Context(), cluster.Config{Store: redistest.Patient(s.redis.URL())}, cluster.Host{StateDir: dir, Used: true, Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			return err
		}
		return c.Close()
	}
	check(t, join())
	s.redis.Do("flushall")
	for range 2 {
		if err := join(); err == nil || !strings.Contains(err.Error(), "Restore Redis") {
			t.Fatalf("on an emptied Redis: %v", err)
		}
	}
	check(t, os.Remove(filepath.Join(dir, cluster.NodeFile)))
	check(t, join())
}

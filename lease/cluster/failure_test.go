package cluster_test

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var single = pool.Template{WarmMin: 1, WarmMax: 1}

func (m *member) sees(t *testing.T, name, state string) {
	t.Helper()
	eventually(t, name+" is "+state, func() bool { return m.nodes(t)[name].GetState() == state })
}

func (m *member) lease(t *testing.T, id string) *api.Lease {
	got, _ := m.Leases.GetLease(t.Context(), &api.GetLeaseRequest{Lease: id})
	return got.GetLease()
}

func TestAWaitingAcquireMovesToTheNodeThatFreesAnInstance(t *testing.T) {
	s := newSite(t)
	a, b := s.add("a", single), s.add("b", single)
	here, there := acquire(t, a.Client, &api.AcquireRequest{}), acquire(t, a.Client, &api.AcquireRequest{})
	if here.GetNode() != a.id || there.GetNode() != b.id {
		t.Fatalf("the first is on %s and the second on %s", here.GetNode(), there.GetNode())
	}
	third := make(chan *api.Lease)
	go func() { third <- atOnce(t, 1, &api.AcquireRequest{Wait: patient}, a.Key, a)[0] }()
	// It waits on b if a has not yet heard that b's instance is taken.
	var other *api.Lease
	eventually(t, "the third waits", func() bool {
		for name, elsewhere := range map[string]*api.Lease{"a": there, "b": here} {
			// A node that answers late is shown without its templates.
			if templates := a.nodes(t)[name].GetTemplates(); len(templates) == 2 && templates[1].GetWaiting() == 1 {
				other = elsewhere
			}
		}
		return other != nil
	})
	must(a.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: other.GetId()}))
	if got := (<-third).GetNode(); got != other.GetNode() {
		t.Errorf("the third is on %q", got)
	}

	must(a.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: there.GetId()}))
	check(t, b.Node.Close(context.Background()))
	eventually(t, "a has heard that b left", func() bool { return len(a.nodes(t)) == 1 })
	check(t, must(verified(t, a.Client, a.Client, there.GetId())).Proofs.Err())
}

func TestANodeCutOffFromRedisAdmitsNothingAndItsReceiptsArriveLater(t *testing.T) {
	s := newSite(t)
	s.lostAfter = 6 * time.Second // Only pings keep b in the pool, so a stall of this length would lose it.
	ctx, a, b := t.Context(), s.add("a", single), s.add("b", single)
	user := a.As(must(a.Operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "one", MaxLeases: 1})).GetKey())
	kept, released := acquire(t, b.Client, &api.AcquireRequest{Template: "b"}).GetId(), acquire(t, user, &api.AcquireRequest{Template: "b"}).GetId()
	expiring := acquire(t, b.Client, &api.AcquireRequest{Template: "b", Ttl: "4s"}).GetId()
	b.store.Set(redistest.Refused)
	b.sees(t, "b", api.NodeCutOff)
	a.sees(t, "b", api.NodeCutOff)

	acquired, err := b.Leases.Acquire(ctx, &api.AcquireRequest{})
	refused(t, api.ReasonUnavailable, acquired, err)
	renewed, err := a.Leases.Renew(ctx, &api.RenewRequest{Lease: kept})
	refused(t, api.ReasonUnavailable, renewed, err)
	acquired, err = user.Leases.Acquire(ctx, &api.AcquireRequest{})
	refused(t, api.ReasonQuotaExceeded, acquired, err)
	must(a.Leases.Release(ctx, &api.ReleaseRequest{Lease: released, Wait: true}))
	eventually(t, "the released lease's quota is free", func() bool {
		_, err := user.Leases.Acquire(ctx, &api.AcquireRequest{})
		return err == nil
	})
	eventually(t, "the lease has expired", func() bool { return b.lease(t, expiring).GetState() == api.StateEnded })
	eventually(t, "lost_after has passed twice", func() bool { return time.Since(a.nodes(t)["b"].GetHeardAt().AsTime()) > 2*s.lostAfter })
	shell(t, a.library(t, a.Key).Lease(kept), "true")

	b.store.Set(redistest.Healthy)
	b.link.Set(redistest.Refused) // So a can answer only from Redis.
	for id, reason := range map[string]string{released: api.EndReleased, expiring: api.EndExpired} {
		eventually(t, "the receipt has arrived", func() bool { return a.lease(t, id).GetState() == api.StateEnded })
		if r := must(verified(t, a.Client, a.Client, id)); r.Reason != reason || r.Proofs.Err() != nil {
			t.Errorf("%s: %+v", reason, r)
		}
	}
	must(b.Leases.Renew(ctx, &api.RenewRequest{Lease: kept}))
}

func TestALostNodesLeasesEndAsLostAndAreNotRevived(t *testing.T) {
	s := newSite(t)
	s.lostAfter = 2 * time.Second
	ctx, a, b := t.Context(), s.add("a", single), s.add("b", single)
	user := a.As(must(a.Operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "one", MaxLeases: 1})).GetKey())
	id := acquire(t, user, &api.AcquireRequest{Template: "b", Outputs: []string{"/etc/hostname"}}).GetId()
	b.store.Set(redistest.Refused)
	b.link.Set(redistest.Refused)
	a.sees(t, "b", api.NodeLost)
	eventually(t, "the lease has ended", func() bool { return a.lease(t, id).GetState() == api.StateEnded })
	r := must(verified(t, user, user, id))
	if r.Reason != api.EndLost || !r.Ended.IsZero() || !r.Revoked.IsZero() || len(r.Proofs)+len(r.Rungs)+len(r.Destruction) > 0 ||
		r.ReusableBy != receipt.ReuseUnknown || r.Outputs[0].State != api.OutputFailed || !strings.Contains(r.Detail, b.id) {
		t.Errorf("the receipt claims what nobody saw: %+v", r)
	}
	if got := acquire(t, user, &api.AcquireRequest{}).GetNode(); got != a.id {
		t.Errorf("the next lease is on %s", got)
	}

	b.store.Set(redistest.Healthy)
	// While b resets the instance the lease has no receipt.
	eventually(t, "b's own receipt has replaced it", func() bool { r, _ = verified(t, user, user, id); return len(r.Proofs) > 0 })
	if r.Reason != api.EndLost || r.Proofs.Err() != nil || r.Outputs[0].State != api.OutputStored {
		t.Errorf("b's receipt: %+v", r)
	}
	a.sees(t, "b", api.NodeServing)
}

func TestAnOutageOfRedisEndsNoLeaseAndWhatItLostIsPutBack(t *testing.T) {
	s := newSite(t)
	s.lostAfter = 2 * time.Second
	ctx, a, b := t.Context(), s.add("a", single), s.add("b", single)
	user := a.Tenant(t)
	id := acquire(t, user, &api.AcquireRequest{Template: "b"}).GetId()
	s.redis.Kill()
	a.sees(t, "b", api.NodeCutOff)
	eventually(t, "lost_after has passed twice", func() bool { return time.Since(a.nodes(t)["b"].GetHeardAt().AsTime()) > 2*s.lostAfter })
	shell(t, a.library(t, user.Key).Lease(id), "true")
	check(t, s.redis.Restart())
	s.redis.Do("flushall")

	eventually(t, "the tenant and the lease are back in Redis", func() bool {
		listed, _ := b.Leases.ListLeases(ctx, &api.ListLeasesRequest{State: api.StateActive})
		return len(listed.GetLeases()) == 1
	})
	newcomer := s.add("c", single)
	must(newcomer.As(user.Key).Leases.Renew(ctx, &api.RenewRequest{Lease: id}))
	must(user.Leases.Release(ctx, &api.ReleaseRequest{Lease: id}))
	must(verified(t, user, newcomer.Client, id))
}

func TestAStartThatFailsAfterJoiningSaysWhyAndLeavesThePool(t *testing.T) {
	s := newSite(t)
	_, err := servicetest.New(func(c *node.Config) { c.Cluster.Store, c.Broker.Issuer = redistest.Patient(s.redis.URL()), "no URL" })
	if listed := s.redis.Do("hlen", "warmpool:{pool}:nodes"); err == nil || !strings.Contains(err.Error(), "issuer") || listed != "0" {
		t.Errorf("%v, with %s nodes listed", err, listed)
	}
}

func TestDrainingLetsACommandFinishAndNewLeasesLandElsewhere(t *testing.T) {
	s, warm := newSite(t), pool.Template{WarmMin: 2, WarmMax: 3}
	ctx, a, b := t.Context(), s.add("a", warm), s.add("b", warm)
	l := b.library(t, b.Key).Lease(acquire(t, a.Client, &api.AcquireRequest{}).GetId())
	process := must(l.Start(ctx, lease.Command{Args: []string{"sh", "-c", "until [ -e /tmp/go ]; do sleep 0.05; done; exit 7"}}))
	must(a.Operator.SetDraining(ctx, &api.SetDrainingRequest{Draining: true}))
	for _, through := range []*member{a, b, a} {
		if got := acquire(t, through.Client, &api.AcquireRequest{}).GetNode(); got != b.id {
			t.Errorf("a new lease is on %s", got)
		}
	}
	b.sees(t, "a", api.NodeDraining)
	only, err := b.Leases.Acquire(ctx, &api.AcquireRequest{Template: "a"})
	refused(t, api.ReasonUnavailable, only, err)
	shell(t, l, "touch /tmp/go")
	if exit := must(process.Wait(ctx)); exit.Code != 7 {
		t.Errorf("the command %s", exit)
	}
}

package cluster_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestALeaseWhoseEndRedisLostEndsAgainAndFreesItsQuota(t *testing.T) {
	s := newSite(t)
	ctx, a := t.Context(), s.add("a", single)
	user := a.As(must(a.Operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "one", MaxLeases: 1})).GetKey())
	kept := acquire(t, a.Client, &api.AcquireRequest{Template: "a"}).GetId()
	id := acquire(t, user, &api.AcquireRequest{}).GetId()
	log, earlier := filepath.Join(s.redis.Dir, "appendonlydir"), t.TempDir()
	check(t, os.CopyFS(earlier, os.DirFS(log)))
	must(user.Leases.Release(ctx, &api.ReleaseRequest{Lease: id, Wait: true}))

	s.redis.Kill()
	a.sees(t, "a", api.NodeCutOff)
	check(t, os.RemoveAll(log))
	check(t, os.CopyFS(log, os.DirFS(earlier)))
	check(t, s.redis.Restart())

	eventually(t, "the lease has ended again", func() bool { return a.lease(t, id).GetEndReason() == api.EndLost })
	if r := must(verified(t, user, user, id)); len(r.Proofs) > 0 || r.ReusableBy != receipt.ReuseUnknown {
		t.Errorf("the receipt claims what is no longer known: %+v", r)
	}
	acquire(t, user, &api.AcquireRequest{})
	must(a.Leases.Renew(ctx, &api.RenewRequest{Lease: kept}))
}

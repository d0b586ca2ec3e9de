package cluster_test

import (
	"os"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// backUp returns a function that starts Redis, once it has been killed, with what it holds now.
func (s *site) backUp() (restore func()) {
	log, earlier := filepath.Join(s.redis.Dir, "appendonlydir"), s.TempDir()
	check(s, os.CopyFS(earlier, os.DirFS(log)))
	return func() {
		check(s, os.RemoveAll(log))
		check(s, os.CopyFS(log, os.DirFS(earlier)))
		check(s, s.redis.Restart())
	}
}

// forgetReceipts does to a node's journal what time does.
func forgetReceipts(t *testing.T, stateDir string) {
	for _, path := range must(filepath.Glob(filepath.Join(stateDir, "receipts", "*"))) {
		check(t, os.RemoveAll(path))
	}
}

func TestAReceiptThatRedisLostIsPutBack(t *testing.T) {
	s, dir := newSite(t), stateDir(t)
	same := func(c *node.Config) { c.StateDir = dir }
	ctx, a := t.Context(), s.add("a", single, same)
	for _, nodeStops := range []bool{false, true} {
		id := acquire(t, a.Client, &api.AcquireRequest{}).GetId()
		restore := s.backUp()
		must(a.Leases.Release(ctx, &api.ReleaseRequest{Lease: id, Wait: true}))
		given := must(verified(t, a.Client, a.Client, id))
		s.redis.Kill()
		if nodeStops {
			check(t, a.Node.Leave(ctx))
			restore()
			a = s.add("a", single, same)
		} else {
			a.sees(t, "a", api.NodeCutOff)
			restore()
		}
		var got receipt.Receipt
		eventually(t, "the lease has a receipt again", func() bool {
			var err error
			got, err = verified(t, a.Client, a.Client, id)
			return err == nil
		})
		if !reflect.DeepEqual(got, given) {
			t.Errorf("the receipt is now %+v", got)
		}
	}
}

func TestALeaseWhoseEndRedisLostForGoodEndsAgainAndFreesItsQuota(t *testing.T) {
	s, dir := newSite(t), stateDir(t)
	ctx, a := t.Context(), s.add("a", single, func(c *node.Config) { c.StateDir = dir })
	user := a.As(must(a.Operator.CreateTenant(ctx, &api.CreateTenantRequest{Name: "one", MaxLeases: 1})).GetKey())
	kept := acquire(t, a.Client, &api.AcquireRequest{Template: "a"}).GetId()
	id := acquire(t, user, &api.AcquireRequest{}).GetId()
	restore := s.backUp()
	must(user.Leases.Release(ctx, &api.ReleaseRequest{Lease: id, Wait: true}))

	s.redis.Kill()
	a.sees(t, "a", api.NodeCutOff)
	forgetReceipts(t, dir)
	restore()

	eventually(t, "the lease has ended again", func() bool { return a.lease(t, id).GetEndReason() == api.EndLost })
	if r := must(verified(t, user, user, id)); len(r.Proofs) > 0 || r.ReusableBy != receipt.ReuseUnknown {
		t.Errorf("the receipt claims what is no longer known: %+v", r)
	}
	acquire(t, user, &api.AcquireRequest{})
	must(a.Leases.Renew(ctx, &api.RenewRequest{Lease: kept}))
}

func TestARestartAfterARollbackRevivesNoLeaseAndUndoesNoTightening(t *testing.T) {
	s, dir := newSite(t), stateDir(t)
	inPlace := func(c *node.Config) { c.StateDir, c.Templates[0].Build.Level = dir, driver.LevelEnv }
	ctx, a := t.Context(), s.add("a", pool.Template{WarmMin: 1, WarmMax: 3}, inPlace)
	kept, tightened := acquire(t, a.Client, &api.AcquireRequest{Template: "a"}).GetId(), acquire(t, a.Client, &api.AcquireRequest{Template: "a"}).GetId()
	released := acquire(t, a.Client, &api.AcquireRequest{Subject: "alice"})
	restore := s.backUp()
	must(a.Leases.TightenEgress(ctx, &api.TightenEgressRequest{Lease: tightened}))
	must(a.Leases.Release(ctx, &api.ReleaseRequest{Lease: released.GetId(), Wait: true}))
	if next := acquire(t, a.Client, &api.AcquireRequest{Subject: "alice"}); next.GetInstance() != released.GetInstance() {
		t.Fatal("the machine did not outlive its lease")
	}
	s.redis.Kill()
	check(t, a.Node.Leave(ctx))
	forgetReceipts(t, dir)
	restore()

	a = s.add("a", pool.Template{WarmMin: 1, WarmMax: 3}, inPlace)
	for _, id := range []string{released.GetId(), tightened} {
		if got := a.lease(t, id); got.GetState() != api.StateEnded || got.GetEndReason() != api.EndLost {
			t.Errorf("after the restart: %v", got)
		}
	}
	shell(t, a.library(t, a.Key).Lease(kept), "true")
}

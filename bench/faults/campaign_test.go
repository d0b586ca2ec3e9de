package faults

import (
	"context"
	"crypto/ed25519"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench/greedy"
	"github.com/warmpool/warmpool/bench/smalldisk"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var (
	faultCount = flag.Int("faults", 30, "how many faults to inject, at least")
	seed       = flag.Uint64("seed", 1, "the seed of the faults and of the clients' choices")
)

const (
	adminTenant, openTenant, cappedTenant, greedyTenant = "admin", "open", "capped", "greedy"
	quota                                               = 4
	usersPerTenant                                      = 6
	// patience detects a hang.
	patience = 2 * time.Minute
)

const lostAfter = 2 * time.Second

// The template resets in place, so that one incarnation serves several leases of a subject.
const configuration = `
store: redis://%s
cluster: {name: %s, key_file: %s, listen: %s, advertise: %s, lost_after: %s}
host: {memory: 64GiB}
templates:
  default: {driver: container, warm: {min: 2, max: 6}, reset: env, disk: 16MiB, egress: [%s]}
`

type campaign struct {
	*site
	seed   uint64
	began  time.Time
	keys   map[string]string
	signer ed25519.PublicKey
	byID   map[string]*node
	mock   *greedy.Mock

	recording sync.Mutex
	history
	data     integrity
	promised map[string]*promises
	// losses is when the pool first gave each lease up, by the audit log.
	losses map[string]time.Duration
}

func (c *campaign) now() time.Duration { return time.Since(c.began) }

func (c *campaign) admin() client { return c.client(c.nodes[0], c.keys[adminTenant]) }

// answer repeats a read that is refused as unavailable: with no fault injected, a stall still cuts a node off for a moment.
func answer[Request, Response any](c *campaign, read func(context.Context, Request) (Response, error), request Request) Response {
	var response Response
	var err error
	redistest.Eventually(c, "the pool answers", func() bool {
		response, err = read(c.Context(), request)
		return api.ReasonOf(err) != api.ReasonUnavailable
	})
	return must(response, err)
}

func (c *campaign) configure(n *node) string {
	// No orphan is reaped meanwhile, since making a disk runs programs.
	c.mu.Lock()
	defer c.mu.Unlock()
	// Outputs are kept to the end, so the disk grows with the campaign.
	n.state = filepath.Join(smalldisk.New(c, 1024+2**faultCount), "state")
	link := redistest.Address()
	n.store, n.link = redistest.NewProxy(c, c.redis.Addr()), redistest.NewProxy(c, link)
	return fmt.Sprintf(configuration, n.store.Addr, n.name, filepath.Join(c.bin, "cluster.key"), link, n.link.Addr, lostAfter, c.mock.Rule())
}

func TestThePoolKeepsItsPromisesUnderFaults(t *testing.T) {
	c := &campaign{site: newSite(t), seed: *seed, began: time.Now(), promised: map[string]*promises{}, mock: greedy.StartMock()}
	t.Cleanup(c.mock.Close)
	for _, name := range []string{"a", "b", "c"} {
		c.newNode(name, c.configure)
	}
	c.awaitHealth()
	c.keys = map[string]string{adminTenant: c.nodes[0].adminKey()}
	c.signer = must(receipt.ParsePublicKey(must(os.ReadFile(filepath.Join(c.nodes[2].state, "receipt.key.pub")))))
	c.byID = map[string]*node{}
	for _, n := range c.nodes {
		c.byID[strings.TrimSpace(string(must(os.ReadFile(filepath.Join(n.state, "node.id")))))] = n
	}
	for tenant, limit := range map[string]uint32{openTenant: 0, cappedTenant: quota, greedyTenant: 0} {
		c.keys[tenant] = must(c.admin().operator.CreateTenant(t.Context(), &api.CreateTenantRequest{Name: tenant, MaxLeases: limit})).GetKey()
		// A node that is slow to take the announcement learns of the key from its next heartbeat.
		for _, n := range c.nodes {
			redistest.Eventually(c, n.name+" knows "+tenant, func() bool {
				_, err := c.client(n, c.keys[tenant]).operator.GetStatus(t.Context(), &api.GetStatusRequest{})
				return err == nil
			})
		}
	}

	ctx, stop := context.WithCancel(t.Context())
	var using sync.WaitGroup
	for i := range 2 * usersPerTenant {
		u := user{c, rand.New(rand.NewPCG(c.seed, uint64(100+i))), []string{openTenant, cappedTenant}[i%2]}
		using.Go(func() {
			for ctx.Err() == nil {
				u.cycle(ctx)
			}
		})
	}
	injected := c.inject(*faultCount)
	stop()
	using.Wait()

	c.awaitHealth()
	records := c.endEverything()
	c.readAudit()
	c.checkRecords(records)
	c.readFates(records)
	for _, violation := range slices.Concat(c.violations(), c.data.violations()) {
		t.Error(violation)
	}
	c.checkTraffic(injected, records)
	c.checkEveryNodeRefills()
	c.checkNothingIsLeft()
}

func (c *campaign) awaitHealth() {
	for _, n := range c.nodes {
		redistest.Eventually(c, n.name+" is ready, and has sent its records", func() bool {
			return n.answers("/readyz") && len(must(os.ReadDir(filepath.Join(n.state, "outbox")))) == 0
		})
	}
}

func (c *campaign) allLeases() (all []*api.Lease) {
	for request := (&api.ListLeasesRequest{PageSize: 1000}); ; {
		page := answer(c, c.admin().leases.ListLeases, request)
		if all, request.PageToken = append(all, page.GetLeases()...), page.GetNextPageToken(); request.GetPageToken() == "" {
			return all
		}
	}
}

// endEverything releases what clients abandoned or never heard of. A record that no node runs would never end.
func (c *campaign) endEverything() []*api.Lease {
	redistest.Eventually(c, "every lease has its receipt", func() bool {
		done := true
		for _, lease := range c.allLeases() {
			if lease.GetState() != api.StateEnded {
				_, _ = c.admin().leases.Release(c.Context(), &api.ReleaseRequest{Lease: lease.GetId(), Wait: true})
				done = false
			}
		}
		for _, n := range c.nodes {
			status, err := c.client(n, c.keys[adminTenant]).operator.GetStatus(c.Context(), &api.GetStatusRequest{})
			done = done && err == nil && status.GetUnfinishedLeases() == 0
		}
		return done
	})
	c.awaitHealth()
	return c.allLeases()
}

// checkRecords holds the records to what was acknowledged, and tells the history when each lease can have ended.
func (c *campaign) checkRecords(records []*api.Lease) {
	c.endings = map[string]time.Duration{}
	unseen, last := maps.Clone(c.promised), map[string]receipt.Receipt{}
	reader := user{c, rand.New(rand.NewPCG(c.seed, 0)), adminTenant}
	for _, lease := range slices.Backward(records) {
		id := lease.GetId()
		signed, err := reader.receipt(c.Context(), id)
		if err != nil {
			c.Errorf("%s has no receipt: %v", id, err)
			continue
		}
		r := signed.Receipt
		if before, reused := last[lease.GetInstance()]; reused && (before.Proofs.Err() != nil || before.ReusableBy != receipt.ReuseSubject ||
			before.Contract.Tenant != r.Contract.Tenant || before.Contract.Subject != r.Contract.Subject) {
			c.Errorf("%s got the instance of %s unproved: %+v", id, before.Lease, before)
		}
		last[lease.GetInstance()] = r

		p := unseen[id]
		if delete(unseen, id); p == nil {
			continue
		}
		if p.receipt != "" && p.receipt != signed.Digest || p.reason != "" && p.reason != api.EndLost && p.reason != r.Reason || lease.GetExpiresAt().AsTime().Before(p.expires) {
			c.Errorf("%s was acknowledged as %+v, and is recorded as %s, expiring at %v, with receipt %s", id, p, r.Reason, lease.GetExpiresAt().AsTime(), signed.Digest)
		}
		c.endings[id] = c.earliestEnd(lease, p)
	}
	for id := range unseen {
		c.Errorf("%s was acknowledged, and has no record", id)
	}

	billed := 0
	for _, usage := range answer(c, c.admin().operator.GetUsage, &api.GetUsageRequest{}).GetUsage() {
		billed += int(usage.GetLeases())
	}
	if billed != len(records) {
		c.Errorf("%d leases are billed, and %d recorded", billed, len(records))
	}
	for _, tenant := range must(c.admin().operator.ListTenants(c.Context(), &api.ListTenantsRequest{})).GetTenants() {
		if tenant.GetLeases() > 0 {
			c.Errorf("%d leases still count against %s", tenant.GetLeases(), tenant.GetName())
		}
	}
}

// earliestEnd takes the pool's word only for an end that no client asked for: its own time, or the audit log's for a lease that it gave up.
func (c *campaign) earliestEnd(lease *api.Lease, p *promises) time.Duration {
	at := lease.GetEndedAt().AsTime().Sub(c.began)
	if p.releasing > 0 {
		at = min(at, p.releasing)
	}
	if givenUp, ok := c.losses[lease.GetId()]; ok {
		at = min(at, givenUp)
	}
	return at
}

func (c *campaign) readAudit() {
	c.losses = map[string]time.Duration{}
	audited := map[string]bool{}
	for request := (&api.ListAuditRequest{PageSize: 1000}); ; {
		page := answer(c, c.admin().operator.ListAudit, request)
		for _, e := range page.GetEvents() {
			if audited[e.GetAction()+" "+e.GetLease()] = true; e.GetAction() == "lease.lost" {
				c.losses[e.GetLease()] = e.GetTime().AsTime().Sub(c.began)
			}
		}
		if request.PageToken = page.GetNextPageToken(); request.GetPageToken() == "" {
			break
		}
	}
	for id := range c.promised {
		if !audited["lease.acquire "+id] {
			c.Errorf("the audit log lacks the acquire of %s", id)
		}
	}
}

// checkTraffic fails a run that was too quiet to show anything. That enough leases ran a command is awaitTraffic's check.
func (c *campaign) checkTraffic(injected map[string]int, records []*api.Lease) {
	faults, used, reasons, served, instances := 0, c.usedLeases(), map[string]int{}, map[string]bool{}, map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(injected)) {
		faults += injected[name]
		if c.Logf("%4d × %s", injected[name], name); injected[name] == 0 {
			c.Errorf("the run did not %s", name)
		}
	}
	for _, lease := range records {
		reasons[lease.GetEndReason()]++
		if instances[lease.GetInstance()] = true; used[lease.GetId()] {
			served[lease.GetNode()] = true
		}
	}
	outputs, exact, lostWrites := map[string]int{}, 0, 0
	for _, f := range c.data.fates {
		if f.state != "" {
			outputs[f.state]++
		}
		if f.state == api.OutputStored && f.written {
			exact++
		}
		if f.writesLost {
			lostWrites++
		}
	}
	c.Logf("seed %d: %d faults in %s; %d events; %d leases of %d incarnations, of which %d ran a command and %d were given up; they ended: %v",
		c.seed, faults, c.now().Round(time.Second), len(c.seen), len(records), len(instances), len(used), len(c.losses), reasons)
	c.Logf("outputs: %v, of which %d were compared whole and %d lost a write; beside the greedy tenant a service held at most %d MiB",
		outputs, exact, lostWrites, slices.Max(append(c.data.peaks, 0))>>20)
	if len(served) < len(c.nodes) || exact == 0 {
		c.Errorf("too little traffic: leases ran a command on %d nodes, and %d outputs were compared whole", len(served), exact)
	}
}

// checkEveryNodeRefills finds a node that has not recovered from a full disk or a damaged cache, whatever /readyz says.
func (c *campaign) checkEveryNodeRefills() {
	for _, n := range c.nodes {
		redistest.Eventually(c, n.name+" has its warm instances again", func() bool {
			t := answer(c, c.client(n, c.keys[adminTenant]).operator.GetStatus, &api.GetStatusRequest{}).GetTemplates()[0]
			return t.GetState() == api.TemplateServing && t.GetReady() >= t.GetMin()
		})
	}
}

func (c *campaign) checkNothingIsLeft() {
	for _, n := range c.nodes {
		n.stop(syscall.SIGINT)
		if left := must(filepath.Glob(filepath.Join(n.state, "instances/*"))); left != nil || n.crashed() || !n.process.ProcessState.Success() {
			c.Errorf("%s left %q, and ended with %v; it panicked: %v", n.name, left, n.process.ProcessState, n.crashed())
		}
	}
	redistest.Eventually(c, "no process of the pool is left", func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return c.inherited() == nil
	})
	for path := range c.cgroups {
		if _, err := os.Stat(path); err == nil {
			c.Errorf("%s is left", path)
		}
	}
	if len(c.cgroups) == 0 {
		c.Error("no instance's cgroup was seen, so none could be found left")
	}
}

package reset

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/sizing"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// script is a pool's settings and all that happens to it.
type script struct {
	Level    driver.Level
	Template pool.Template
	Actions  []action
}

// action reads only the fields that its kind needs. Pick chooses among leases, waiters or machines.
type action struct {
	Kind, Step string
	Mishap     mishap
	User       user
	Time       time.Duration
	Pick       int
}

var actions = rapid.Custom(func(t *rapid.T) action {
	return action{
		Kind: rapid.SampledFrom([]string{
			"acquire", "release", "pause", "come back", "release", "pause", "acquire", "come back and fail",
			"arm", "cancel", "kill", "release and cancel", "roll",
		}).Draw(t, "kind"),
		Step: rapid.SampledFrom([]string{
			"prove", "restore", "stop", "plant", "env", "sockets", "filesystem", "page-cache", "warm", "park", "destroy",
		}).Draw(t, "step"),
		Mishap: rapid.SampledFrom([]mishap{fails, hangs, slow}).Draw(t, "mishap"),
		User:   rapid.SampledFrom([]user{{"a", "s"}, {"b", "s"}, {"a", "t"}, {"a", ""}}).Draw(t, "user"),
		Time:   rapid.SampledFrom([]time.Duration{time.Second, 0, stepTime, 3 * stepTime, 30 * time.Second}).Draw(t, "time"),
		Pick:   rapid.IntRange(0, 3).Draw(t, "pick"),
	}
})

var scripts = rapid.Custom(func(t *rapid.T) script {
	most := rapid.IntRange(1, 4).Draw(t, "warm.max")
	return script{
		Level: rapid.SampledFrom(driver.Levels()).Draw(t, "level"),
		Template: pool.Template{
			Name: "t", WarmMin: rapid.IntRange(0, most).Draw(t, "warm.min"), WarmMax: most,
			MaxLeases: rapid.IntRange(2, 4).Draw(t, "max_leases"), MaxAge: time.Minute,
		},
		Actions: rapid.SliceOfN(actions, 30, 80).Draw(t, "actions"),
	}
})

// model checks every claim and receipt against the world's truth. The world's lock guards it.
type model struct {
	*world
	script
	pool *Pool
	// sabotage alters each ladder.
	sabotage func(*Ladder)
	work     sync.WaitGroup
	waiters  []context.CancelFunc
	held     []*Claim
	versions int
	// links are the next link of each instance's chain.
	links    map[string]receipt.Link
	receipts []*receipt.Signed
	broken   []string
	// seen counts what the run reached.
	seen map[string]int
}

func (m *model) require(holds bool, promise string) {
	if !holds {
		m.broken = append(m.broken, promise)
	}
}

// machineOf is the world's machine under whatever a sabotage wrapped it in.
func (m *model) machineOf(claim *Claim) *fake {
	id := claim.Instance.machine.incarnation().ID
	return m.machines[slices.IndexFunc(m.machines, func(f *fake) bool { return f.id == id })]
}

func (m *model) acquire(ctx context.Context, by user, wait time.Duration) error {
	claim, err := m.pool.Acquire(ctx, pool.Request{Template: "t", Tenant: by[0], Subject: by[1], Wait: wait})
	m.Lock()
	defer m.Unlock()
	if err != nil {
		_, exhausted := errors.AsType[*pool.ExhaustedError](err)
		m.require(exhausted || errors.Is(err, context.Canceled) || errors.Is(err, pool.ErrClosed), "acquires fail only as documented")
		m.seen["refused"]++
		return err
	}
	f := m.machineOf(claim)
	m.require(!f.held, "no instance is leased twice")
	m.require(f.proved && claim.Instance.Earned().Err() == nil, "no instance is leased unproved")
	m.require(!f.dead, "no dead instance is leased")
	if len(f.users) > 0 {
		m.seen["reused"]++
		m.require(f.users[0] == by && by[1] != "", "an instance changes hands only through the snapshot rung")
		m.require(len(f.users) < m.Template.MaxLeases, "reuse ends at max_leases")
		m.require(m.Level.InPlace() && len(f.discarded) == 1+slices.Index(driver.Levels(), m.Level), "every rung is done, after processes stop")
	}
	f.use(by)
	m.held = append(m.held, claim)
	m.require(len(m.held) <= m.Template.WarmMax, "no more are leased than warm.max")
	return nil
}

func (m *model) release(ctx context.Context, pick int) {
	m.Lock()
	defer m.Unlock()
	if len(m.held) == 0 {
		return
	}
	pick = (pick + len(m.held)) % len(m.held)
	claim := m.held[pick]
	m.held = slices.Delete(m.held, pick, pick+1)
	f := m.machineOf(claim)
	f.held = false
	m.work.Go(func() {
		signed, err := Release(ctx, claim, Ending{Key: testKey})
		m.Lock()
		defer m.Unlock()
		m.require(err == nil, "every release yields a receipt")
		if err != nil {
			return
		}
		r := signed.Receipt
		m.receipts = append(m.receipts, signed)
		m.seen["reusable by "+string(r.ReusableBy)]++
		m.seen["escalated: "+r.Escalation]++
		m.require(len(r.Rungs) > 0 && len(r.Proofs) == 7, "a receipt has rungs and seven proofs")
		m.require(r.ReusableBy == receipt.ReuseNone || r.Proofs.Err() == nil, "a failed proof is never reusable")
		m.require(r.ReusableBy == receipt.ReuseSubject || f.destroyed, "the snapshot rung destroys the lease's machine")
	})
}

func (m *model) roll() {
	m.versions++
	l := m.ladder(m.versions, m.Level, Config{})
	m.sabotage(l)
	err := m.pool.Set(m.Template, l)
	m.Lock()
	defer m.Unlock()
	m.require(err == nil, "a template can be set")
}

func (m *model) act(a action) {
	switch a.Kind {
	case "acquire":
		ctx, cancel := context.WithCancel(context.Background())
		m.waiters = append(m.waiters, cancel)
		m.work.Go(func() { _ = m.acquire(ctx, a.User, a.Time) })
	case "come back", "come back and fail":
		// Reuse needs one subject to return in peace, which single actions rarely add up to.
		for n := range a.Pick + 2 {
			if m.acquire(context.Background(), a.User, time.Second) != nil {
				return
			}
			if n == 1 && a.Kind == "come back and fail" {
				m.arm(a.Step, a.Mishap)
			}
			m.release(context.Background(), -1)
			time.Sleep(20 * stepTime)
		}
	case "cancel":
		if len(m.waiters) > a.Pick {
			m.waiters[len(m.waiters)-1-a.Pick]()
		}
	case "release":
		m.release(context.Background(), a.Pick)
	case "release and cancel":
		ctx, cancel := context.WithTimeout(context.Background(), time.Duration(a.Pick)*stepTime)
		m.waiters = append(m.waiters, cancel)
		m.release(ctx, a.Pick)
	case "arm":
		m.arm(a.Step, a.Mishap)
	case "kill":
		// At rest, so that the model need not guess whether a claim or the kill came first.
		synctest.Wait()
		m.Lock()
		victims := m.machines[max(0, len(m.machines)-1-a.Pick):]
		m.Unlock()
		if len(victims) > 0 {
			victims[0].kill(false)
		}
	case "roll":
		m.roll()
	case "pause":
		time.Sleep(a.Time)
		synctest.Wait()
		count := len(m.pool.Status().Templates[0].Instances)
		m.Lock()
		defer m.Unlock()
		m.require(count <= m.Template.WarmMax+m.versions-1, "only a roll goes beyond warm.max, and by one")
	}
}

// recover ends all trouble, and checks that the pool comes back by itself.
func (m *model) recover() {
	for _, cancel := range m.waiters {
		cancel()
	}
	synctest.Wait()
	m.Lock()
	clear(m.armed)
	m.Unlock()
	for range m.Template.WarmMax {
		m.release(context.Background(), 0)
	}
	time.Sleep(3 * restoreHang)
	synctest.Wait()
	status := m.pool.Status().Templates[0]
	m.Lock()
	m.require(status.Count(pool.Ready) >= m.Template.WarmMin && status.Version == fmt.Sprint(m.versions), "the pool refills and rolls unaided")
	m.Unlock()
	for range m.Template.WarmMax {
		err := m.acquire(context.Background(), user{"z", "z"}, time.Minute)
		m.Lock()
		m.require(err == nil, "no capacity is lost")
		m.Unlock()
	}
}

// run plays a script, and returns the promises that were broken.
func run(s script, sabotage func(*Ladder), seen map[string]int) []string {
	p, err := NewPool(pool.Config{Host: sizing.Host{CPUs: 2, Memory: 1}})
	if err != nil {
		return []string{err.Error()}
	}
	m := &model{world: newWorld(), script: s, pool: p, sabotage: sabotage, links: map[string]receipt.Link{}, seen: seen}
	m.roll()
	for _, a := range s.Actions {
		m.act(a)
	}
	m.recover()
	m.release(context.Background(), 0)
	_ = p.Close()
	m.work.Wait()
	m.require(!slices.ContainsFunc(m.machines, func(f *fake) bool { return !f.destroyed }), "Close leaves no machine")
	slices.SortFunc(m.receipts, func(a, b *receipt.Signed) int { return int(a.Receipt.Chain.Sequence) - int(b.Receipt.Chain.Sequence) })
	for _, signed := range m.receipts {
		link := signed.Receipt.Chain
		m.require(link == m.links[link.Instance] || link == receipt.FirstLink(link.Instance) && m.links[link.Instance].Sequence == 0, "receipts form one chain per instance")
		m.links[link.Instance] = signed.Next()
	}
	return m.broken
}

func TestNoOrderOfFailuresAndCancellationsBreaksAPromise(t *testing.T) {
	seen := map[string]int{}
	rapid.Check(t, func(t *rapid.T) {
		s := scripts.Draw(t, "script")
		var broken []string
		rapid.SyncTest(t, func(*rapid.T) { broken = run(s, func(*Ladder) {}, seen) })
		if len(broken) > 0 {
			t.Fatalf("broken: %q", broken)
		}
	})
	for _, what := range []string{
		"reused", "refused", "reusable by any", "reusable by subject", "reusable by none", "escalated: no-subject",
		"escalated: max-leases", "escalated: change-of-hands", "escalated: retired-version", "escalated: guest-lost",
		"escalated: guest-hung", "escalated: rung-failed", "escalated: proof-failed",
	} {
		if seen[what] == 0 {
			t.Errorf("no script reached %q: %v", what, seen)
		}
	}
}

// The bugs that the model must notice.
type (
	ignoresProofs struct{ machine }
	skipsSockets  struct{ machine }
	neverStops    struct{ machine }
	seemsAlive    struct{ machine }
	survives      struct{ machine }
)

func (b ignoresProofs) prove(ctx context.Context, level driver.Level, old machine, c []proofs.Credential) receipt.Proofs {
	b.machine.prove(ctx, level, old, c)
	return allPass()
}

func (b skipsSockets) Discard(ctx context.Context, rung driver.Level) error {
	if rung == driver.LevelSockets {
		return nil
	}
	return b.machine.Discard(ctx, rung)
}

func (neverStops) stop(context.Context) error  { return nil }
func (seemsAlive) Alive() bool                 { return true }
func (survives) Destroy(context.Context) error { return nil }
func (b seemsAlive) incarnation() pool.Incarnation {
	return pool.Incarnation{ID: b.machine.incarnation().ID}
}

func wrapping(bug func(machine) machine) func(*Ladder) {
	return func(l *Ladder) {
		restore := l.restore
		l.restore = func(ctx context.Context) (machine, error) {
			m, err := restore(ctx)
			if err != nil {
				return nil, err
			}
			return bug(m), nil
		}
	}
}

// restoresTheSameMachine is a snapshot rung that discards nothing.
func restoresTheSameMachine(l *Ladder) {
	var first sync.Map
	wrapping(func(m machine) machine {
		kept, _ := first.LoadOrStore(0, m)
		return survives{kept.(machine)}
	})(l)
}

func TestTheModelCatchesInjectedBugs(t *testing.T) {
	for _, c := range []struct {
		promise  string
		sabotage func(*Ladder)
	}{
		{"no instance is leased unproved", wrapping(func(m machine) machine { return ignoresProofs{m} })},
		{"every rung is done", wrapping(func(m machine) machine { return skipsSockets{m} })},
		{"after processes stop", wrapping(func(m machine) machine { return neverStops{m} })},
		{"no dead instance is leased", wrapping(func(m machine) machine { return seemsAlive{m} })},
		{"changes hands only through the snapshot rung", restoresTheSameMachine},
		{"no instance is leased twice", restoresTheSameMachine},
	} {
		caught := false
		for seed := 0; seed < 500 && !caught; seed++ {
			synctest.Test(t, func(*testing.T) {
				caught = strings.Contains(fmt.Sprint(run(scripts.Example(seed), c.sabotage, map[string]int{})), c.promise)
			})
		}
		if !caught {
			t.Errorf("no script showed a breach of %q", c.promise)
		}
	}
}

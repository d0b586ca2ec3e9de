package reset

import (
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

const (
	runDir = "/secret/run"
	// stepTime is what every step of a fake machine takes.
	stepTime = 10 * time.Millisecond
)

var testKey = ed25519.NewKeyFromSeed(make([]byte, ed25519.SeedSize))

// mishap is what befalls one step.
type mishap string

const (
	fails mishap = "fails"
	hangs mishap = "hangs"
	slow  mishap = "slow"
)

// world is the truth about the machines beneath real ladders. Its lock guards them all.
type world struct {
	sync.Mutex
	machines []*fake
	// armed are the mishaps that the next runs of each step meet.
	armed map[string][]mishap
	// steps lists "machine step" as each begins.
	steps []string
}

func newWorld() *world { return &world{armed: map[string][]mishap{}} }

func (w *world) arm(step string, m mishap) {
	w.Lock()
	defer w.Unlock()
	w.armed[step] = append(w.armed[step], m)
}

func (w *world) ladder(version int, level driver.Level, config Config) *Ladder {
	config.Template = &template.Template{SnapshotDigest: fmt.Sprint(version), Config: template.Config{Name: "t", Level: level, RunDir: runDir}}
	l := New(config)
	l.restore = func(ctx context.Context) (machine, error) {
		w.Lock()
		m := &fake{world: w, id: fmt.Sprint("m", len(w.machines)), version: version, exited: make(chan struct{})}
		w.machines = append(w.machines, m)
		w.Unlock()
		if err := m.do(ctx, "restore"); err != nil {
			m.kill(true)
			return nil, err
		}
		return m, nil
	}
	return l
}

// user is a tenant and a subject.
type user [2]string

// fake is a machine.
type fake struct {
	world   *world
	id      string
	version int
	exited  chan struct{}

	dead, destroyed, held bool
	lostWrites            bool
	destroys              atomic.Int32
	// users have run code here, and running is whether their processes still do.
	users   []user
	running bool
	// discarded are the rungs done, and proved whether the proofs passed, since the last lease.
	discarded []driver.Level
	proved    bool
}

func (m *fake) do(ctx context.Context, step string) error {
	w := m.world
	w.Lock()
	w.steps = append(w.steps, m.id+" "+step)
	var befalls mishap
	if armed := w.armed[step]; len(armed) > 0 {
		befalls, w.armed[step] = armed[0], armed[1:]
	}
	w.Unlock()
	takes := stepTime
	switch befalls {
	case hangs:
		takes = 24 * time.Hour
	case slow:
		takes = 7 * time.Second
	case fails:
	}
	select {
	case <-time.After(takes):
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-m.exited:
		return errors.New("the machine has ended")
	}
	if befalls == fails {
		return fmt.Errorf("%s/%s: %s went wrong", runDir, m.id, step)
	}
	return nil
}

// then does a step, and has its effect if it succeeds.
func (m *fake) then(ctx context.Context, step string, effect func()) error {
	err := m.do(ctx, step)
	if err == nil {
		m.world.Lock()
		defer m.world.Unlock()
		effect()
	}
	return err
}

func (m *fake) kill(destroyed bool) {
	m.world.Lock()
	defer m.world.Unlock()
	if !m.dead {
		close(m.exited)
	}
	m.dead, m.running, m.destroyed = true, false, m.destroyed || destroyed
}

func (m *fake) Alive() bool {
	m.world.Lock()
	defer m.world.Unlock()
	return !m.dead
}

func (m *fake) Destroy(ctx context.Context) error {
	m.destroys.Add(1)
	if m.Alive() {
		// A real one continues past failures, too.
		defer m.kill(true)
		if err := m.do(ctx, "destroy"); m.Alive() {
			return err
		}
	}
	m.kill(true)
	return nil
}

func (m *fake) Discard(ctx context.Context, rung driver.Level) error {
	return m.then(ctx, string(rung), func() {
		if !m.running {
			m.discarded = append(m.discarded, rung)
		}
	})
}

func (m *fake) LostWrites(context.Context) (bool, error) {
	m.world.Lock()
	defer m.world.Unlock()
	return m.lostWrites, nil
}

func (m *fake) Warm(ctx context.Context) error { return m.do(ctx, "warm") }
func (m *fake) park(ctx context.Context) error { return m.do(ctx, "park") }
func (m *fake) stop(ctx context.Context) error {
	return m.then(ctx, "stop", func() { m.running = false })
}
func (m *fake) plant(ctx context.Context, _ driver.Level) error { return m.do(ctx, "plant") }
func (m *fake) incarnation() pool.Incarnation {
	return pool.Incarnation{ID: m.id, Exited: m.exited}
}

// prove passes unless a mishap befalls it: it is the model that notices what the ladder left.
func (m *fake) prove(ctx context.Context, _ driver.Level, _ machine, _ []proofs.Credential) receipt.Proofs {
	all := allPass()
	err := within(ctx, time.Minute, func(ctx context.Context) error { return m.then(ctx, "prove", func() { m.proved = true }) })
	if err != nil {
		all[4].Verdict = receipt.Fail
	}
	return all
}

func allPass() (all receipt.Proofs) {
	for _, name := range receipt.Names() {
		all = append(all, receipt.Proof{Name: name, Verdict: receipt.Pass})
	}
	return all
}

func (m *fake) gone() receipt.Evidence {
	m.world.Lock()
	defer m.world.Unlock()
	return receipt.Evidence{"process": {Saw: fmt.Sprintf("%s destroyed: %t", m.id, m.destroyed)}}
}

// use runs a lease's code. The world is locked.
func (m *fake) use(by user) {
	m.users, m.held, m.running, m.discarded, m.proved = append(m.users, by), true, true, nil, false
}

// stepsSince lists the steps after the first n.
func (w *world) stepsSince(n int) []string {
	w.Lock()
	defer w.Unlock()
	return slices.Clone(w.steps[n:])
}

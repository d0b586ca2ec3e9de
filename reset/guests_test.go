package reset_test

import (
	"bytes"
	"context"
	"crypto/ed25519"
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template/templatetest"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
	"github.com/warmpool/warmpool/reset"
	"github.com/warmpool/warmpool/reset/drill"
)

// host is a real broker and prover, and a template of real guests.
type host struct {
	testing.TB
	config reset.Config
	broker *broker.Broker
	pool   *reset.Pool
	key    ed25519.PrivateKey
}

func newHost(tb testing.TB, level driver.Level) *host {
	tb.Helper()
	h := &host{TB: tb}
	config := templatetest.Config(tb)
	config.Level = level
	var err error
	h.broker, err = broker.New(broker.Config{StateDir: tb.TempDir(), Issuer: "http://127.0.0.1"})
	h.must(err)
	h.config.Prover, err = proofs.New(proofs.Config{Broker: h.broker})
	h.must(err)
	tb.Cleanup(func() { _ = h.config.Prover.Close() })
	h.config.Template = templatetest.Build(tb, config)
	_, h.key, err = ed25519.GenerateKey(nil)
	h.must(err)
	return h
}

// withPool adds a pool of one instance, and checks that closing it leaves nothing.
func (h *host) withPool() *host {
	var err error
	h.pool, err = reset.NewPool(pool.Config{})
	h.must(err)
	h.Cleanup(func() {
		h.must(h.pool.Close())
		if left, err := os.ReadDir(h.config.Template.Config.RunDir); err != nil || len(left) > 0 {
			h.Errorf("left after Close: %v, %v", left, err)
		}
	})
	h.must(h.pool.Set(pool.Template{Name: "t", WarmMax: 1, MaxLeases: 1 << 30}, reset.New(h.config)))
	return h
}

func (h *host) must(err error) {
	h.Helper()
	if err != nil {
		h.Fatal(err)
	}
}

func (h *host) claim(tenant string) *reset.Claim {
	h.Helper()
	claim, err := h.pool.Acquire(h.Context(), pool.Request{Template: "t", Tenant: tenant, Subject: "s", Wait: 2 * time.Minute})
	if err != nil {
		h.Fatalf("%v: %+v", err, h.pool.Status().Templates[0].Failure)
	}
	h.must(claim.Instance.Earned().Err())
	return claim
}

func (h *host) lease(tenant string) *reset.Claim {
	h.Helper()
	claim := h.claim(tenant)
	h.must(claim.Instance.Current().Begin(h.Context(), []string{"OF_LEASE=" + tenant}))
	return claim
}

func (h *host) shell(claim *reset.Claim, script string) string {
	h.Helper()
	return templatetest.Shell(h, claim.Instance.Current(), script)
}

// release checks the receipt's level, reason for escalating and reusability, as in "snapshot guest-lost any".
func (h *host) release(claim *reset.Claim, want string, credentials ...proofs.Credential) *receipt.Signed {
	h.Helper()
	signed, err := reset.Release(h.Context(), claim, reset.Ending{Key: h.key, Credentials: credentials})
	h.must(err)
	r := signed.Receipt
	if got := fmt.Sprintf("%s %s %s", r.Level, r.Escalation, r.ReusableBy); got != want || len(r.Proofs) != 7 {
		h.Fatalf("got %q, want %q: %s; earlier: %+v", got, want, r.Error, r.Earlier)
	}
	return signed
}

const (
	leaveResidue = `echo x >/tmp/left; echo x >/dev/shm/left; sleep 4321 >/dev/null 2>&1 &`
	findResidue  = `ls /tmp/left /dev/shm/left 2>/dev/null; ps | grep 'sleep 432[1]'; true`
)

func TestEachLevelCleansARealGuestForItsSubjectAndClimbsForAnother(t *testing.T) {
	for n, level := range driver.Levels() {
		t.Run(string(level), func(t *testing.T) {
			h := newHost(t, level).withPool()
			want, rungs := string(level)+"  subject", n+1
			if !level.InPlace() {
				want, rungs = "snapshot  any", 1
			}
			var chain [][]byte
			var machines []string
			for _, tenant := range []string{"a", "a", "b"} {
				claim := h.lease(tenant)
				machines = append(machines, claim.Instance.Current().ID)
				if found := h.shell(claim, findResidue); found != "" {
					t.Errorf("tenant %s found %q", tenant, found)
				}
				h.shell(claim, leaveResidue)
				signed := h.release(claim, want)
				if len(signed.Receipt.Rungs) != rungs {
					t.Errorf("rungs: %+v", signed.Receipt.Rungs)
				}
				chain = append(chain, signed.Envelope.Text())
			}
			if kept := machines[0] == machines[1]; kept != level.InPlace() || machines[2] == machines[1] {
				t.Errorf("machines of a, a and b: %q", machines)
			}
			verified, err := receipt.VerifyAll(receipt.PublicKey(h.key), bytes.NewReader(bytes.Join(chain, []byte("\n"))))
			if err != nil || verified[2].Receipt.Chain.Sequence != 3 {
				t.Errorf("the chain does not verify: %v", err)
			}
		})
	}
}

// frozen is a machine whose guest never runs again, though its process looks well.
type frozen struct{ driver.Machine }

func (frozen) Wake(context.Context) error { return nil }

func TestAHungGuestClimbs(t *testing.T) {
	h := newHost(t, driver.LevelEnv)
	h.config.Hang = 500 * time.Millisecond
	claim := h.withPool().lease("a")
	instance := claim.Instance.Current()
	h.must(instance.Machine.Park(t.Context()))
	instance.Machine = frozen{instance.Machine}
	h.release(claim, "snapshot guest-hung any")
}

func TestAKilledVMMCostsItsLeaseAndIsNeverHandedOut(t *testing.T) {
	h := newHost(t, driver.LevelEnv).withPool()
	claim := h.lease("a")
	h.must(syscall.Kill(claim.Instance.Current().Machine.PID(), syscall.SIGKILL))
	h.release(claim, "snapshot guest-lost any")

	idle := h.pool.Status().Templates[0].Instances[0]
	if idle.PID <= 0 {
		t.Fatalf("no pid: %+v", idle)
	}
	h.must(syscall.Kill(idle.PID, syscall.SIGKILL))
	if got := h.shell(h.lease("a"), "echo $OF_LEASE"); got != "a" {
		t.Errorf("got %q", got)
	}
}

func TestAClaimThatNeverWokeItsGuestIsResetInPlace(t *testing.T) {
	h := newHost(t, driver.LevelEnv).withPool()
	h.release(h.lease("a"), "env  subject")
	h.release(h.claim("a"), "env  subject")
}

func TestACredentialThatStillWorksFailsBothAttemptsAndDestroysTheInstance(t *testing.T) {
	h := newHost(t, driver.LevelEnv).withPool()
	valid, err := h.broker.Control(t.Context())
	h.must(err)
	r := h.release(h.lease("a"), "snapshot proof-failed none", valid).Receipt
	for name, o := range r.Destruction {
		if o.Verdict != receipt.Pass {
			t.Errorf("%s: %+v", name, o)
		}
	}
	if r.Proofs.Get(receipt.Credentials).Verdict != receipt.Fail || len(r.Destruction) == 0 {
		t.Errorf("%+v", r.Cleanup)
	}
	h.claim("a")
}

func TestADrillLeavesARungOutAndDoesNotEscalate(t *testing.T) {
	h := newHost(t, driver.LevelEnv)
	d, err := drill.Start(t.Context(), h.config)
	h.must(err)
	defer func() { h.must(d.Destroy(t.Context())) }()
	for _, c := range []struct{ level, skip driver.Level }{
		{driver.LevelEnv, driver.LevelFilesystem}, {driver.LevelSnapshot, driver.LevelSnapshot}, {driver.LevelSnapshot, ""},
	} {
		before := d.Current()
		h.must(before.Begin(t.Context(), nil))
		templatetest.Shell(t, before, leaveResidue)
		attempt := d.Reset(t.Context(), c.level, c.skip, nil)
		caught := attempt.Proofs.Get(receipt.Filesystem).Verdict == receipt.Fail && attempt.Proved != ""
		ran := slices.ContainsFunc(attempt.Rungs, func(rung receipt.Rung) bool { return rung.Name == c.skip })
		if skipped := c.skip != ""; caught != skipped || (d.Current() == before) != skipped || ran {
			t.Errorf("%+v: %+v", c, attempt)
		}
	}
}

// BenchmarkReleaseToReady also reports the part of it that the seven proofs take.
func BenchmarkReleaseToReady(b *testing.B) {
	for _, level := range driver.Levels() {
		b.Run(string(level), func(b *testing.B) {
			h, proving := newHost(b, level).withPool(), 0.0
			for b.Loop() {
				b.StopTimer()
				claim := h.lease("a")
				h.shell(claim, "echo x >/tmp/left")
				b.StartTimer()
				signed, err := reset.Release(b.Context(), claim, reset.Ending{Key: h.key})
				h.must(err)
				if signed.Receipt.Level != level {
					b.Fatalf("climbed: %+v", signed.Receipt.Earlier)
				}
				proving += signed.Receipt.ProofsMS
			}
			b.ReportMetric(proving/float64(b.N), "proofs-ms")
		})
	}
}

package reset

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus/testutil"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/sizing"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// leased is a lease of machine m0, in a real pool of one, in virtual time.
type leased struct {
	*world
	pool  *Pool
	claim *Claim
}

func withLease(t *testing.T, level driver.Level, config Config, test func(*testing.T, leased)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld()
		p, err := NewPool(pool.Config{Host: sizing.Host{CPUs: 2, Memory: 1}})
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = p.Close() }()
		if err := p.Set(pool.Template{Name: "t", WarmMax: 1}, w.ladder(1, level, config)); err != nil {
			t.Fatal(err)
		}
		claim, err := p.Acquire(t.Context(), pool.Request{Template: "t", Tenant: "a", Subject: "s", Wait: restoreHang})
		if err != nil {
			t.Fatal(err)
		}
		test(t, leased{w, p, claim})
	})
}

// release returns the receipt, and the steps that it took.
func (l leased) release(t *testing.T) (receipt.Receipt, string) {
	t.Helper()
	before := len(l.stepsSince(0))
	signed, err := Release(t.Context(), l.claim, Ending{Key: testKey})
	if err != nil {
		t.Fatal(err)
	}
	return signed.Receipt, strings.Join(l.stepsSince(before), ", ")
}

func rungsOf(attempt receipt.Attempt) string {
	var names []driver.Level
	for _, rung := range attempt.Rungs {
		names = append(names, rung.Name)
	}
	return driver.JoinLevels(names)
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestProcessesStopBeforeTheRungsAndTheProofsComeLast(t *testing.T) {
	withLease(t, driver.LevelPageCache, Config{}, func(t *testing.T, l leased) {
		r, steps := l.release(t)
		expect(t, "steps", steps, "m0 stop, m0 plant, m0 env, m0 sockets, m0 filesystem, m0 page-cache, m0 prove, m0 park")
		expect(t, "rungs", rungsOf(r.Attempt), "filesystem, sockets, env, page-cache")
		expect(t, "reusable by", r.ReusableBy, receipt.ReuseSubject)
	})
}

func TestTheSnapshotRungOverlapsDestroyAndRestoreAndNeverAsksTheOldGuest(t *testing.T) {
	withLease(t, driver.LevelSnapshot, Config{}, func(t *testing.T, l leased) {
		r, steps := l.release(t)
		expect(t, "steps", strings.Replace(steps, "m1 restore, m0 destroy", "m0 destroy, m1 restore", 1),
			"m0 destroy, m1 restore, m1 warm, m1 prove, m1 park")
		expect(t, "rung", r.Rungs[0], receipt.Rung{Name: driver.LevelSnapshot, DurationMS: receipt.Milliseconds(stepTime)})
		expect(t, "escalation", r.Escalation, "")
	})
}

func TestWhateverGoesWrongInPlaceEndsInTheSnapshotRung(t *testing.T) {
	for _, c := range []struct {
		step string
		mishap
		reason pool.Reason
	}{
		{"stop", fails, reasonRungFailed}, {"stop", hangs, reasonGuestHung}, {"plant", fails, reasonRungFailed},
		{"sockets", fails, reasonRungFailed}, {"filesystem", hangs, reasonGuestHung},
		{"prove", fails, reasonProofFailed}, {"prove", hangs, reasonProofFailed},
	} {
		metrics := NewMetrics(nil)
		withLease(t, driver.LevelEnv, Config{Metrics: metrics}, func(t *testing.T, l leased) {
			l.arm(c.step, c.mishap)
			r, _ := l.release(t)
			got := fmt.Sprintln(r.Escalation, rungsOf(r.Attempt), r.Proved, r.ReusableBy, len(r.Earlier), len(r.Earlier[0].Proofs))
			expect(t, fmt.Sprint(c), got, fmt.Sprintln(c.reason, "snapshot m1 any 1 7"))
			if text := r.Earlier[0].Error; text == "" || strings.Contains(fmt.Sprint(r), runDir) {
				t.Errorf("%v: want a cause without the host's paths, got %q", c, text)
			}
			expect(t, "escalations", testutil.ToFloat64(metrics.escalations.WithLabelValues("t", string(c.reason))), 1)
		})
	}
}

func TestASlowGuestIsNotAHungOne(t *testing.T) {
	withLease(t, driver.LevelEnv, Config{}, func(t *testing.T, l leased) {
		for _, step := range []string{"stop", "plant", "env", "sockets", "filesystem", "prove"} {
			l.arm(step, slow)
		}
		r, _ := l.release(t)
		expect(t, "reusable by", r.ReusableBy, receipt.ReuseSubject)
	})
}

func TestAFailureAtTheSnapshotRungDestroysTheInstanceAndShowsInStatus(t *testing.T) {
	for step, last := range map[string]string{"destroy": "m1", "restore": "m0", "warm": "m1", "prove": "m1"} {
		withLease(t, driver.LevelSnapshot, Config{}, func(t *testing.T, l leased) {
			l.arm(step, fails)
			r, _ := l.release(t)
			expect(t, step+": reusable by", r.ReusableBy, receipt.ReuseNone)
			expect(t, step+": evidence", r.Destruction["process"].Saw, last+" destroyed: true")
			expect(t, step+": seven proofs, failed", len(r.Proofs) == 7 && r.Proofs.Err() != nil, true)
			expect(t, step+": host paths in the receipt", strings.Contains(fmt.Sprint(r), runDir), false)
			cause := l.pool.Status().Templates[0].Failure.Cause
			expect(t, step+": cause "+cause, strings.Contains(cause, step+" went wrong") || strings.Contains(cause, "proof memory failed"), true)
		})
	}
}

func TestAMachineWhoseDestructionFailedIsDestroyedAgain(t *testing.T) {
	withLease(t, driver.LevelSnapshot, Config{}, func(t *testing.T, l leased) {
		old := l.claim.Instance.machine.(*fake)
		l.arm("destroy", fails)
		l.release(t)
		expect(t, "tried again", old.destroys.Load() > 1, true)
	})
}

func TestALeaseThatEndsAtShutdownGetsItsProofsAndTheEvidenceOfDestruction(t *testing.T) {
	withLease(t, driver.LevelEnv, Config{}, func(t *testing.T, l leased) {
		l.pool.Stop()
		r, _ := l.release(t)
		expect(t, "receipt", fmt.Sprintln(rungsOf(r.Attempt), r.Proofs.Err(), r.ReusableBy, r.Destruction["process"].Saw),
			"snapshot <nil> none m1 destroyed: true\n")
	})
	withLease(t, driver.LevelEnv, Config{}, func(t *testing.T, l leased) {
		_ = l.pool.Close()
		r, steps := l.release(t)
		expect(t, "after Close", fmt.Sprint(steps, r.ReusableBy, " ", r.Destruction["process"].Saw), "none m0 destroyed: true")
	})
}

func TestEachRungHasASpanInTheLeasesTraceAndATiming(t *testing.T) {
	spans, metrics := tracetest.NewSpanRecorder(), NewMetrics(nil)
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("test")
	withLease(t, driver.LevelSockets, Config{Tracer: tracer, Metrics: metrics}, func(t *testing.T, l leased) {
		ctx, lease := tracer.Start(t.Context(), "lease")
		if _, err := Release(ctx, l.claim, Ending{Key: testKey}); err != nil {
			t.Fatal(err)
		}
		var names []string
		for _, span := range spans.Ended() {
			if span.SpanContext().TraceID() == lease.SpanContext().TraceID() {
				names = append(names, span.Name())
			}
		}
		if want := []string{"stop processes", "plant canary", "rung sockets", "rung filesystem", "reset"}; !slices.Equal(names, want) {
			t.Errorf("spans: %q", names)
		}
		expect(t, "rungs timed, with the first restore", testutil.CollectAndCount(metrics.rungs), 3)
	})
}

func TestAMachineThatLostWritesIsNotReusedInPlace(t *testing.T) {
	withLease(t, driver.LevelFilesystem, Config{}, func(t *testing.T, l leased) {
		l.claim.Instance.machine.(*fake).lostWrites = true
		r, _ := l.release(t)
		expect(t, "receipt", fmt.Sprintln(r.Escalation, r.Proved, r.ReusableBy), "lost-writes m1 any\n")
	})
}

func TestWarmupRunsForACallerWhoWaits(t *testing.T) {
	withLease(t, driver.LevelSnapshot, Config{}, func(t *testing.T, l leased) {
		l.claim.Instance.ladder.template.Config.Warmup = []string{"touch /tmp/w"}
		go func() {
			_, _ = l.pool.Acquire(t.Context(), pool.Request{Template: "t", Tenant: "b", Wait: restoreHang})
		}()
		synctest.Wait()
		_, steps := l.release(t)
		expect(t, "it was warmed and handed over in "+steps, strings.HasSuffix(steps, "m1 warm, m1 prove"), true)
	})
}

func TestAWarmupThatLostWritesFailsTheRestore(t *testing.T) {
	withLease(t, driver.LevelSnapshot, Config{}, func(t *testing.T, l leased) {
		ladder := l.claim.Instance.ladder
		restore := ladder.restore
		ladder.template.Config.Warmup = []string{"touch /tmp/w"}
		ladder.restore = func(ctx context.Context) (machine, error) {
			m, err := restore(ctx)
			if err == nil {
				m.(*fake).lostWrites = true
			}
			return m, err
		}
		r, _ := l.release(t)
		expect(t, "receipt", fmt.Sprint(r.ReusableBy, ": ", r.Error), "none: "+errLostWrites.Error())
	})
}

func TestAReceiptThatIsNotStoredTellsOfTheDestructionAndFailsNoTemplate(t *testing.T) {
	for _, level := range []driver.Level{driver.LevelSnapshot, driver.LevelEnv} {
		withLease(t, level, Config{}, func(t *testing.T, l leased) {
			var offered *receipt.Signed
			signed, err := Release(t.Context(), l.claim, Ending{Key: testKey, Keep: func(s *receipt.Signed) error {
				offered = s
				return errors.New("the store is down")
			}})
			if err != nil {
				t.Fatal(err)
			}
			r := signed.Receipt
			expect(t, "the receipt to store is the one handed out", offered, signed)
			expect(t, "reusable by", r.ReusableBy, receipt.ReuseNone)
			expect(t, "evidence", r.Destruction["process"].Saw, r.Proved+" destroyed: true")
			expect(t, "sequence", r.Chain.Sequence, 1)
			expect(t, "the template's failure", l.pool.Status().Templates[0].Failure, nil)
		})
	}
}

func TestTheReceiptOfARemovedTemplatesInstanceTellsOfItsDestruction(t *testing.T) {
	for _, level := range []driver.Level{driver.LevelSnapshot, driver.LevelEnv} {
		withLease(t, level, Config{}, func(t *testing.T, l leased) {
			expect(t, "remove", l.pool.Remove("t"), nil)
			r, _ := l.release(t)
			expect(t, "receipt", fmt.Sprintln(r.Proofs.Err(), r.ReusableBy, r.Destruction["process"].Saw), "<nil> none m1 destroyed: true\n")
		})
	}
}

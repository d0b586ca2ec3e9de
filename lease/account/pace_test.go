package account

import (
	"bytes"
	"fmt"
	"io"
	"testing"
	"testing/synctest"
	"time"
)

func TestATenantIsHeldToItsShareOnlyWhileAnotherAcquires(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pace, data := NewPace(2), make([]byte, 10_000_000)
		// That is a second of CPU, and four seconds of an eighth of two.
		move := func(tenant string) time.Duration {
			began := time.Now()
			for range 50 {
				_, _ = io.Copy(io.Discard, pace.Reader(t.Context(), tenant, bytes.NewReader(data)))
			}
			return time.Since(began).Round(100 * time.Millisecond)
		}
		pace.Acquiring("greedy")
		alone := move("greedy")
		pace.Acquiring("modest")
		pace.Acquiring("greedy")
		beside, modest := move("greedy"), pace.spend("modest", callTime)
		time.Sleep(NeighbourTime)
		if later := move("greedy"); alone != 0 || beside != 4*time.Second-burst || modest > 0 || later != 0 {
			t.Errorf("alone it took %s, beside another %s, and later %s; the other paused for %s", alone, beside, later, modest)
		}
	})
}

func TestKeylessConnectionsAreClosedLateOnlyInAFloodAndWithinABound(t *testing.T) {
	const descriptors = 64
	pace := NewPace(1)
	gate := NewGate(descriptors, pace)
	dial := serveGate(t, gate)
	refuse := func() {
		c := dial(1)
		fmt.Fprint(c, "GET / HTTP/1.0\r\n\r\n")
		_, _ = io.Copy(io.Discard, c)
	}
	pace.Acquiring("modest")
	refuse()
	if !gate.lingering.TryAcquire(descriptors / 8) {
		t.Fatal("a lone connection was kept")
	}
	// With every place taken, one that would be kept is closed at once, and so refuse returns.
	pace.spend(keyless, time.Hour)
	refuse()
	gate.lingering.Release(1)
	for deadline := time.Now().Add(time.Minute); gate.lingering.TryAcquire(1); time.Sleep(time.Millisecond) {
		gate.lingering.Release(1)
		if time.Now().After(deadline) {
			t.Fatal("in a flood, a connection was not kept")
		}
		fmt.Fprint(dial(1), "GET / HTTP/1.0\r\n\r\n")
	}
}

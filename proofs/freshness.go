package proofs

import (
	"context"
	"crypto/sha256"
	"sync"
	"time"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs/receipt"
)

const (
	// recentValues is how many values are remembered at least: three a round.
	recentValues = 3 * 4096
	// minEntropy is enough bytes that two honest draws never collide.
	minEntropy = 16
)

// recent remembers which incarnation reported each value, in two generations.
type recent struct {
	mu           sync.Mutex
	young, older map[[sha256.Size]byte]string
}

// add returns the incarnation that reported the value first, if it is not new.
func (r *recent) add(kind, value, incarnation string) string {
	key := sha256.Sum256([]byte(kind + "\x00" + value))
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.young == nil || len(r.young) >= recentValues {
		r.young, r.older = map[[sha256.Size]byte]string{}, r.young
	}
	earlier, seen := r.young[key]
	if !seen {
		earlier, seen = r.older[key]
	}
	if seen {
		incarnation = earlier
	}
	r.young[key] = incarnation
	return earlier
}

func (r *round) freshness(_ context.Context, n *notes) {
	s, ok := r.surveyed(n)
	n.witness = receipt.Guest
	if !ok {
		return
	}
	entropy := n.guest("entropy", "random bytes drawn in the cell, beside recent draws")
	if len(s.Entropy) < minEntropy {
		entropy.fail("only %d bytes were drawn", len(s.Entropy))
	} else {
		r.noteUnique(entropy, string(s.Entropy), false)
	}
	// A reset in place keeps its incarnation, and so its boot ID.
	r.noteUnique(n.guest("boot_id", "the boot ID in the cell, beside recent incarnations'"), s.BootID, r.Level != driver.LevelSnapshot)

	hostname := n.guest("hostname", "the hostname in the cell, beside the one that the host gave and recent ones")
	switch {
	case s.Hostname != r.Instance.Hostname():
		r.residue(hostname, driver.LevelEnv, "a name that the host did not give")
	default:
		r.noteUnique(hostname, s.Hostname, r.Level == "" || !r.Level.Covers(driver.LevelEnv))
	}

	clock, now := n.guest("clock", "the guest's clock, beside the host's"), time.Unix(0, s.Now)
	if off := max(s.asked.Sub(now), now.Sub(s.answered), 0); off > r.prover.clockTolerance {
		clock.fail("wrong by %s", off.Round(time.Millisecond))
	} else {
		clock.pass("within %s", max(s.answered.Sub(now), now.Sub(s.asked)).Round(100*time.Microsecond))
	}
}

// noteUnique never gives the value, which the next tenant will have.
func (r *round) noteUnique(o observer, value string, mayKeep bool) {
	switch earlier := r.prover.recent.add(o.name, value, r.Instance.ID); {
	case value == "":
		o.fail("the guest reported none")
	case earlier == "":
		o.pass("not seen before")
	case earlier == r.Instance.ID && mayKeep:
		o.pass("this incarnation's own, and no other's")
	default:
		o.fail("the same as %s had before", earlier)
	}
}

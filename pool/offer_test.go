package pool_test

import (
	"testing"
	"time"

	"github.com/warmpool/warmpool/pool"
)

func TestAReturnedClaimIsReadyAgainOnlyForWhoeverItWasBefore(t *testing.T) {
	withTemplate(t, pool.Template{WarmMax: 1}, inPlaceLadder(), func(r rig) {
		offer := func(subject string) pool.Offer {
			offer, _ := r.Offer(r.after(time.Millisecond).Name, "a", subject)
			return offer
		}
		refused := r.acquire("b", "other")
		equal(r, "while it is claimed", offer(""), pool.Offer{})
		refused.Return()
		equal(r, "for anyone", offer(""), pool.Offer{Ready: 1, Room: 1})
		first := r.acquire("a", "s")
		equal(r, "warm, and never used", first.Warm && !first.Reused, true)

		r.release(first)
		r.acquire("a", "s").Return()
		equal(r, "ready for its subject", offer("s").Ready, 1)
		equal(r, "ready for others", offer("other").Ready, 0)
	})
}

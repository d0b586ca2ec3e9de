package pool_test

import (
	"testing"

	"github.com/warmpool/warmpool/pool"
)

func TestCapacityIsHowManyLeasesCanBeHeldAtOnce(t *testing.T) {
	inPool(t, 6*gib, func(r rig) {
		r.set(pool.Template{Name: "t", WarmMax: 8}, newLadder("v1"))
		r.set(pool.Template{Name: "small", WarmMin: 2, WarmMax: 3}, newLadder("v1"))
		<-r.Ready()
		equal(r, "within warm.max", r.Capacity("small"), 3)
		equal(r, "within memory, beside the other's warm.min", r.Capacity("t"), 4)
		equal(r, "not served", r.Capacity("other"), 0)
		for range r.Capacity("t") {
			r.acquire("a", "")
		}
		_, err := r.Acquire(r.Context(), pool.Request{Template: "t", Wait: 10 * restoreTime})
		equal(r, "one more is refused", err != nil, true)
	})
}

package progress

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestAStepThatLastsIsRepeatedAtASteadyRateUntilTheWorkStops(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var said strings.Builder
		r, stop := Start(&said)
		r.SetPrefix("py: ")
		r.BeginQuietly("Quick", 0)
		time.Sleep(time.Second)
		r.Begin("Reading", 4<<20)
		for range 1024 {
			r.Add(1024)
		}
		time.Sleep(10 * time.Minute)
		stop()
		time.Sleep(time.Hour)
		const start = "py: Reading (4.0 MiB)\npy: Reading: 1.0 MiB of 4.0 MiB (11s so far)\npy: Reading: 1.0 MiB of 4.0 MiB (21s so far)\n"
		if lines := strings.Count(said.String(), "\n"); !strings.HasPrefix(said.String(), start) || lines < 24 || lines > 25 {
			t.Errorf("said %d lines:\n%s", lines, &said)
		}
	})
}

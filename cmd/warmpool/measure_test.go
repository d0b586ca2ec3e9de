//go:build linux

package main

import (
	"strings"
	"testing"

	"github.com/warmpool/warmpool/bench"
)

func TestBenchMeasuresBesideRestoresAndFailsOnAMissedBudget(t *testing.T) {
	t.Parallel()
	u := newUser(t)
	flags := []string{"bench", "--driver=qemu-emulated", "--count=2", "--rate=5", "--boots=0"}
	report := reported[struct{ Results []bench.Result }](t, u, append(flags, "--budget=1h")...)
	if len(report.Results) != 2 {
		t.Fatalf("%+v", report)
	}
	for _, r := range report.Results {
		if r.Arrivals != 2 || r.Errors > 0 || r.FirstCommand.P95 <= r.Acquire.P50 {
			t.Errorf("%+v", r)
		}
	}
	if r := u.run(t, append(flags, "--budget=1ns")...); r.status != 1 || !strings.Contains(r.stderr, "over the budget of 1ns") {
		t.Errorf("with a budget that cannot be held: %+v", r)
	}
	u.fails(t, 2, "--rate is 0", "bench", "--rate=0")
}

func TestPlanLabelsWhatItMeasuredAndWhatItCalculated(t *testing.T) {
	t.Parallel()
	r := newUser(t).run(t, "plan", "--driver=qemu-emulated", "--rate=40", "--hold=2s")
	if r.status != 0 {
		t.Fatalf("%+v", r)
	}
	wantAll(t, r.stdout, "measured", "from release to receipt", "calculated", "warm.max")
	wantAll(t, r.stderr, "records.max_size is 1GiB", "GiB, or shorten")
}

func TestDoctorTriesADriverAndSaysWhatMendsOneThatIsMissing(t *testing.T) {
	t.Parallel()
	u := newUser(t)
	wantAll(t, u.ok(t, "doctor", "--driver=qemu-emulated"), "yes", "boundary: emulator")
	if r := u.with("PATH=/nowhere").run(t, "doctor", "--driver=qemu-emulated"); r.status != 1 {
		t.Errorf("without QEMU: %+v", r)
	} else {
		wantAll(t, r.stdout, "apt-get install qemu-system-x86")
	}
}

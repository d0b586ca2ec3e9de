package qemu_test

import (
	"os"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/pool/driver/drivertest"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestConformanceEmulated(t *testing.T) { drivertest.Run(t, templatetest.Config(t)) }

func TestEveryThreadOfAYieldingMachineIsNicer(t *testing.T) {
	machine := templatetest.Start(t, templatetest.Build(t, templatetest.Config(t))).Machine
	wantNice := func(yield bool, want int) {
		t.Helper()
		err := machine.Yield(yield)
		threads, listErr := procfs.AllThreads(machine.PID())
		if err != nil || len(threads) < 2 {
			t.Fatal(threads, err, listErr)
		}
		for _, thread := range threads {
			if stat, err := thread.Stat(); err == nil && stat.Nice != want {
				t.Errorf("yield %t: thread %s has nice %d", yield, stat.Comm, stat.Nice)
			}
		}
	}
	wantNice(true, 9)
	if os.Geteuid() == 0 {
		wantNice(false, 0)
	}
}

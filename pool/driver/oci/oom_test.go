package oci_test

import (
	"io"
	"os"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// With one CPU, the agent does not run until the command's system call is over, and the command may end first.
func TestGVisorKillsNoBystanderForACommandThatHasEnded(t *testing.T) {
	apart(t, func() {
		keepToOneCPU(t)
		instance := templatetest.Start(t, buildOn(t, oci.GVisor))
		templatetest.Shell(t, instance, "sleep 300 >/dev/null 2>&1 &")
		for range 4 {
			dd := wire.Exec{Argv: []string{"dd", "if=/dev/zero", "of=/dev/null", "bs=300M", "count=1"}}
			if exit, err := instance.Guest.Run(t.Context(), dd, io.Discard, io.Discard); err != nil || exit.Code != 0 && exit.Reason != wire.OutOfMemory {
				t.Fatalf("dd %s: %v", &exit, err)
			}
		}
		templatetest.Shell(t, instance, "pidof sleep")
	})
}

// keepToOneCPU confines this process, and so all that it starts.
func keepToOneCPU(t *testing.T) {
	t.Helper()
	var allowed, one unix.CPUSet
	must(t, unix.SchedGetaffinity(0, &allowed))
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	threads, err := os.ReadDir("/proc/self/task")
	must(t, err)
	for _, thread := range threads {
		id, _ := strconv.Atoi(thread.Name())
		must(t, unix.SchedSetaffinity(id, &one))
	}
}

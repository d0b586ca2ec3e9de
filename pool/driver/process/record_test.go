package process_test

import (
	"errors"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver/process"
)

func TestAServiceShortOfDescriptorsTakesNoLiveProcessForGone(t *testing.T) {
	dir, sleeper := t.TempDir(), exec.CommandContext(t.Context(), "sleep", "600")
	var usual unix.Rlimit
	if err := errors.Join(sleeper.Start(), unix.Getrlimit(unix.RLIMIT_NOFILE, &usual)); err != nil {
		t.Fatal(err)
	}
	child := process.Watch(sleeper.Process.Pid)
	if err := child.Record(dir); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Setrlimit(unix.RLIMIT_NOFILE, &usual) }()
	// One more each time, so that every step of an adoption gets its turn to fail.
	for limit := uint64(0); ; limit++ {
		if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: limit, Max: usual.Max}); err != nil {
			t.Fatal(err)
		}
		_, err := process.Adopt(dir)
		if errors.Is(err, process.ErrGone) || !process.Running(child.PID()) {
			t.Fatalf("taken for gone with %d descriptors: %v", limit, err)
		} else if err == nil {
			break
		}
	}
	if err := child.Kill(t.Context()); err != nil || process.Running(child.PID()) {
		t.Errorf("it still runs: %v", err)
	}
}

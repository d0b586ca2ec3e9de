package main

import (
	"strings"
	"syscall"
	"testing"
)

func TestCommandsFailWhileTheServiceIsStoppedAndWorkGoesOnAfterIt(t *testing.T) {
	t.Parallel()
	s := newUser(t).serve(t, oneInstance)
	id := s.acquire(t)
	running := s.start(t, "exec", id, "--", "sh", "-c", "echo began; until [ -e /tmp/go ]; do sleep 1; done; echo ended")
	running.stdout.await(t, "began")

	must(t, s.job.Process.Signal(syscall.SIGSTOP))
	jobs := map[string]*job{}
	for _, command := range []string{"status", "acquire --wait 2s", "exec " + id + " -- true", "files read " + id + ":/etc/passwd"} {
		jobs[command] = s.start(t, strings.Fields(command)...)
	}
	for command, j := range jobs {
		if r := j.wait(); r.status == 0 || !strings.Contains(r.stderr, "the service is stopped") {
			t.Errorf("warmpool %s: %+v", command, r)
		}
	}
	must(t, s.job.Process.Signal(syscall.SIGCONT))
	s.ok(t, "exec", id, "--", "touch", "/tmp/go")
	if r := running.wait(); r.status != 0 || r.stdout != "began\nended\n" {
		t.Errorf("the command that ran throughout gave %+v", r)
	}
}

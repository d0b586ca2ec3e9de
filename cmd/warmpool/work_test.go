//go:build linux

package main

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/template/image/imagetest"
)

// inLease is the operator, with a lease's ID in $L.
func inLease(t *testing.T) (user, string) {
	u := operator(t)
	id := u.acquire(t)
	return u.with("L=" + id), id
}

func (u user) wantScript(t *testing.T, script, want string) {
	t.Helper()
	if r := u.shell(t, script); r.status != 0 || r.stdout != want {
		t.Errorf("%s\ngave %+v, want %q", script, r, want)
	}
}

func TestExecPassesStreamsSignalsAndStatus(t *testing.T) {
	u, id := inLease(t)
	got := u.typing("in\xff").run(t, "exec", id, "-i", "-e", "A=1,2", "-w", "/etc", "-u", "7", "--", "sh", "-c", `cat; echo "$A $PWD $(id -u)" >&2; exit 3`)
	if want := (result{"in\xff", "1,2 /etc 7\n", 3}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
	u.fails(t, 124, "timeout", "exec", id, "--timeout", "100ms", "--", "sleep", "600")
	u.fails(t, 125, "lease not found", "exec", "absent", "--", "true")
	u.fails(t, 127, "not found", "exec", id, "absent")
	u.fails(t, 127, "not found", "exec", id, "--detach", "absent")
	u.wantScript(t, `warmpool exec -it $L stty size; warmpool exec $L --id flood yes | head -1`, "24 80\r\ny\n")
	if r := u.run(t, "attach", id, "flood"); r.status != 137 {
		t.Errorf("a command whose reader left gave status %d", r.status)
	}

	polite := u.start(t, "exec", id, "--", "sh", "-c", "trap 'exit 5' TERM; echo ready; sleep 600 & wait")
	polite.stdout.await(t, "ready")
	if r := polite.end(syscall.SIGTERM); r.status != 5 {
		t.Errorf("a command that handles SIGTERM gave %+v", r)
	}
	deaf := u.start(t, "exec", id, "--", "sh", "-c", "trap 'echo heard' INT; echo ready; while :; do sleep 1; done")
	deaf.stdout.await(t, "ready")
	must(t, deaf.Process.Signal(syscall.SIGINT))
	deaf.stdout.await(t, "heard")
	if r := deaf.end(syscall.SIGINT); r.status != 130 {
		t.Errorf("a second SIGINT gave %+v", r)
	}
	eventually(t, "nothing runs", func() bool { return len(reported[api.ListProcessesResponse](t, u, "ps", id).Processes) == 0 })
}

func TestADetachedCommandIsListedAttachedAndKilled(t *testing.T) {
	u, id := inLease(t)
	process := u.ok(t, "exec", id, "-di", "--", "sh", "-c", "echo early; cat; sleep 600")
	wantAll(t, u.ok(t, "ps", id), process, "running", "echo early")
	attached := u.typing("late\n").start(t, "attach", "-i", id, process)
	attached.stdout.await(t, "early\nlate\n")
	u.ok(t, "kill", id, process, "-s", "TERM")
	if r := attached.wait(); r.status != 143 {
		t.Errorf("attach gave %+v", r)
	}
	wantAll(t, u.ok(t, "ps", "-a", id), "signalled (143)")
	u.fails(t, 1, "has ended", "kill", id, process)
}

func TestCpAndTheFileCommandsTakeStreams(t *testing.T) {
	u, id := inLease(t)
	u.wantScript(t, `
		mkdir src; echo one > src/a:b
		tar -c src | warmpool cp - $L:/tmp/in
		warmpool cp ./src/a:b $L:/tmp/in/second
		echo two | warmpool files write $L:/tmp/in/third
		warmpool files mkdir $L:/tmp/in/made
		warmpool files mv $L:/tmp/in/third /tmp/in/made/moved
		warmpool files rm -r $L:/tmp/in/src
		warmpool cp $L:/tmp/in - | tar -t
		warmpool files read $L:/tmp/in/made/moved
		warmpool cp $L:/tmp/in/second /dev/stdout`,
		"in/\nin/made/\nin/made/moved\nin/second\ntwo\none\n")
	u.ok(t, "exec", id, "--", "ln", "-s", "/etc/passwd", "/tmp/in/\x1b[2Jlink")
	for _, r := range []result{u.run(t, "files", "ls", id+":/tmp/in"), u.run(t, "cp", id+":/tmp/in", "out")} {
		if text := r.stdout + r.stderr; r.status != 0 || !strings.Contains(text, "/etc/passwd") || strings.Contains(text, "\x1b") {
			t.Errorf("a link with a hostile name gave %+v", r)
		}
	}
	if size := reported[api.File](t, u, "files", "stat", id+":/tmp/in/second").SizeBytes; size != 4 {
		t.Errorf("the size is %d", size)
	}
	u.fails(t, 1, "exactly one", "cp", "a", "b")
	u.fails(t, 1, "no such file", "cp", id+":/absent", "b")
	u.fails(t, 1, "LEASE:/path", "files", "rm", "-r", id+":")
	u.fails(t, 1, "no port", "forward", id, "http")
}

func TestACodingAgentsHourThroughTheCLI(t *testing.T) {
	u := newUser(t)
	must(t, os.CopyFS(u.dir, os.DirFS("../../lease/testdata")))
	s := u.serve(t, fmt.Sprintf("templates: {python: {image: %q, user: user, workdir: /home/user, warm: {min: 1, max: 1}}}", imagetest.DebianImage(t)))
	must(t, s.awaitReady())
	id := u.acquire(t, "-t", "python", "--ttl", "30m")
	u.ok(t, "cp", "repo", id+":.")
	wantAll(t, u.ok(t, "exec", id, "-w", "repo", "--", "python3", "-m", "pytest", "--junitxml=results/tests.xml"), "1 passed")
	u.ok(t, "exec", id, "-w", "repo", "--detach", "--", "python3", "app.py")

	forward := u.start(t, "forward", id, ":8000")
	forward.stdout.await(t, " -> 8000\n")
	address, _, _ := strings.Cut(forward.stdout.String(), " ")
	eventually(t, "the server answers", func() bool {
		response, err := http.Get("http://" + address + "/2/3")
		if err != nil {
			return false
		}
		defer response.Body.Close()
		answer, err := io.ReadAll(response.Body)
		return err == nil && string(answer) == "5\n"
	})

	u.ok(t, "cp", id+":repo/results", ".")
	u.wantScript(t, `grep -c 'name="test_total"' results/tests.xml`, "1\n")
	u.ok(t, "release", id)
	if r := forward.wait(); r.status != 1 || !strings.Contains(r.stderr, "released") {
		t.Errorf("at the lease's end, forward gave %+v", r)
	}
}

package lease_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/warmpool/warmpool/lease"
)

func noise(size int) []byte {
	data := make([]byte, size)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	return data
}

// sleepers counts the shared lease's processes that sleep that long.
func sleepers(t *testing.T, seconds int) int {
	return strings.Count(shell(t, shared, "ps -o args"), fmt.Sprint("sleep ", seconds))
}

func TestExecSaysWhyACommandEnded(t *testing.T) {
	for _, c := range []struct {
		command lease.Command
		reason  string
		code    int
	}{
		{lease.Command{Args: sh("exit 7")}, lease.Exited, 7},
		{lease.Command{Args: sh("kill -TERM $$")}, lease.Signalled, 143},
		{lease.Command{Args: []string{"absent"}}, lease.NotFound, 127},
		{lease.Command{Args: []string{"/etc/passwd"}}, lease.NotExecutable, 126},
		{lease.Command{Args: sh("setsid sleep 601 & sleep 601"), Timeout: time.Second}, lease.TimedOut, 124},
		{lease.Command{Args: []string{"awk", `BEGIN { s = sprintf("%1000000s", ""); for (i = 0; ; i++) a[i] = s i }`}}, lease.OutOfMemory, 137},
	} {
		exit := must(shared.Exec(t.Context(), c.command))
		if exit.Reason != c.reason || exit.Code != c.code || exit.String() == "" {
			t.Errorf("%q ended with %+v, want %s and %d", c.command.Args, exit, c.reason, c.code)
		}
	}
	equal(t, "survivors of the timeout", sleepers(t, 601), 0)
}

func TestAChildLeftBehindDelaysNothingAndLivesOn(t *testing.T) {
	equal(t, "the output", shell(t, shared, "sleep 300 & echo ok"), "ok")
	eventually(t, "the child sleeps", func() bool { return sleepers(t, 300) == 1 })
}

func TestAFullDiskAndAForkLoopAreReportedAndSurvived(t *testing.T) {
	l := acquire(t, client, lease.Request{})
	check(l.Files().WriteFile(t.Context(), "/tmp/kept", []byte("old"), 0))
	is(t, l.Files().Write(t.Context(), "/tmp/kept", rand.NewChaCha8([32]byte{}), 0), lease.ErrDiskFull)
	equal(t, "what is left", shell(t, l, "ls -A /tmp; cat /tmp/kept"), "kept\nold")

	result := must(l.Run(t.Context(), "sh", "-c", "while :; do sleep 600 & done"))
	if result.Exit.OK() || !strings.Contains(result.Stderr, "fork") && result.Exit.Reason != lease.OutOfMemory {
		t.Errorf("the loop ended with %+v", result)
	}
	equal(t, "the next command", must(l.Run(t.Context(), "echo", "fine")).Stdout, "fine\n")
}

func TestACommandGetsItsUserDirectoryAndVariables(t *testing.T) {
	var stdout, stderr strings.Builder
	must(shared.Exec(t.Context(), lease.Command{
		Args: append(sh(`echo "$(id -u):$(id -g) $PWD $A [$1]"; echo warning >&2`), "sh", "a $b\n"),
		User: "1000:2000", Dir: "/etc", Env: map[string]string{"A": "x=y"}, Stdout: &stdout, Stderr: &stderr,
	}))
	equal(t, "stdout", stdout.String(), "1000:2000 /etc x=y [a $b\n]\n")
	equal(t, "stderr", stderr.String(), "warning\n")
	equal(t, "bytes that are not text", must(shared.Run(t.Context(), "printf", `\377\0`)).Stdout, "\xff\x00")
}

func TestRunFlagsTruncationAndKeepsTheStatus(t *testing.T) {
	result := must(shared.Run(t.Context(), sh("dd if=/dev/zero bs=1M count=17 status=none; exit 7")...))
	if !result.Truncated || len(result.Stdout) != 16<<20 || result.Exit.Code != 7 {
		t.Errorf("truncated %t, %d bytes, %s", result.Truncated, len(result.Stdout), result.Exit)
	}
}

func TestBadCommandsAreRefusedWithTheirCause(t *testing.T) {
	for want, command := range map[string]lease.Command{
		"names no program": {},
		"NUL":              {Args: []string{"a\x00"}},
		"UTF-8":            {Args: []string{"\xff"}},
		"variable's name":  {Args: sh(""), Env: map[string]string{"A=B": ""}},
		"the ID":           {Args: sh(""), ID: "../x"},
		"timeout":          {Args: sh(""), Timeout: -1},
		"nobody-at-all":    {Args: sh(""), User: "nobody-at-all"},
		"256 KiB":          {Args: sh(strings.Repeat("#", 300<<10))},
		"1 MiB":            {Args: sh(strings.Repeat("#", 2<<20))},
	} {
		if _, err := shared.Exec(t.Context(), command); err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, lease.ErrUnavailable) {
			t.Errorf("got %v, want a refusal with %q", err, want)
		}
	}
}

func TestDroppedConnectionsLoseAndRepeatNothing(t *testing.T) {
	n, flaky := badNetwork(t, 0)
	l := flaky.Lease(shared.ID())
	n.cut(2, 0, unlimited)
	equal(t, "the exit", must(l.Exec(t.Context(), lease.Command{Args: sh("echo ran >> /tmp/runs")})).OK(), true)
	n.cut(2, 0, unlimited)
	equal(t, "the runs", shell(t, l, "echo too >> /tmp/runs; cat /tmp/runs"), "ran\ntoo")

	input := noise(24 << 20)
	var output bytes.Buffer
	n.cut(unlimited, 3<<20, 2500<<10)
	exit := must(l.Exec(t.Context(), lease.Command{Args: []string{"cat"}, Stdin: bytes.NewReader(input), Stdout: &output}))
	if cuts := unlimited - n.cuts.Load(); !exit.OK() || !bytes.Equal(output.Bytes(), input) || cuts < 12 {
		t.Errorf("%s with %d of %d bytes, over %d cuts", exit, output.Len(), len(input), cuts)
	}
}

func TestACommandOutlivesAnOutageAndIsTakenUpWhereItBroke(t *testing.T) {
	n, flaky := badNetwork(t, 100*time.Millisecond)
	const size = 40 << 20 // Beyond what is kept for replay, so the command has to pause.
	var got uint64
	count := writerFunc(func(p []byte) error {
		got += uint64(len(p))
		n.cut(unlimited, 0, 0)
		return nil
	})
	command := lease.Command{ID: "outage", Args: []string{"dd", "if=/dev/zero", "bs=1M", "count=40", "status=none"}, Stdout: count}
	_, err := flaky.Lease(shared.ID()).Exec(t.Context(), command)
	is(t, err, lease.ErrUnavailable)
	if want := fmt.Sprint("from offset ", got); !strings.Contains(err.Error(), want) {
		t.Errorf("%q does not say %q", err, want)
	}
	exit := must(shared.Process("outage").Attach(t.Context(), lease.Streams{Stdout: count, Offset: new(got)}))
	equal(t, "the exit", exit.OK(), true)
	equal(t, "the bytes", got, size)
	is(t, errOf(shared.Process("outage").Attach(t.Context(), lease.Streams{Offset: new(uint64(0))})), lease.ErrOutputLost)
}

func TestACommandIsKilledWhenItsCallerGivesUp(t *testing.T) {
	broken := errors.New("broken")
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	for _, c := range []struct {
		command lease.Command
		want    error
	}{
		{lease.Command{ID: "no-output", Args: []string{"yes"}, Stdout: writerFunc(func([]byte) error { return broken })}, broken},
		{lease.Command{ID: "no-input", Args: []string{"cat"}, Stdin: iotest.ErrReader(broken)}, broken},
		{lease.Command{ID: "cancelled", Args: sh("echo; sleep 600"), Stdout: writerFunc(func([]byte) error { cancel(); return nil })}, context.Canceled},
	} {
		is(t, errOf(shared.Exec(ctx, c.command)), c.want)
		equal(t, c.command.ID, must(shared.Process(c.command.ID).Wait(t.Context())).Signal, "SIGKILL")
	}
}

func TestACommandMayLeaveItsInputUnread(t *testing.T) {
	var output bytes.Buffer
	exit := must(shared.Exec(t.Context(), lease.Command{Args: []string{"head", "-c", "3"}, Stdin: rand.NewChaCha8([32]byte{}), Stdout: &output}))
	if !exit.OK() || !bytes.Equal(output.Bytes(), noise(3)) {
		t.Errorf("%s with %x", exit, output.Bytes())
	}
}

func TestATerminalIsResized(t *testing.T) {
	keys, typed := io.Pipe()
	defer typed.Close()
	var screen strings.Builder
	resized := false
	must(shared.Exec(t.Context(), lease.Command{
		ID: "terminal", Args: sh("stty size; read line; stty size"), Terminal: &lease.Terminal{Cols: 100, Rows: 30}, Stdin: keys,
		Stdout: writerFunc(func(p []byte) error {
			if screen.Write(p); resized || !strings.HasSuffix(screen.String(), "\n") {
				return nil
			}
			resized = true
			return errors.Join(shared.Process("terminal").Resize(t.Context(), lease.Terminal{Cols: 120, Rows: 40}), errOf(typed.Write([]byte("go\r"))))
		}),
	}))
	equal(t, "the screen", screen.String(), "30 100\r\ngo\r\n40 120\r\n")
}

func TestBackgroundCommandsAreListedFedAndSignalled(t *testing.T) {
	ctx := t.Context()
	command := lease.Command{ID: "daemon", Args: sh(`trap 'echo bye; exit 9' TERM; read name; echo "hi $name"; while :; do sleep 0.1; done 2>&-`), Stdin: lease.OpenStdin}
	process := must(shared.Start(ctx, command))
	must(shared.Start(ctx, command))
	is(t, errOf(shared.Start(ctx, lease.Command{ID: "daemon", Args: sh("other")})), lease.ErrConflict)
	running := must(shared.Processes(ctx, false))
	if len(running) != 1 || running[0].GetId() != "daemon" || running[0].GetPid() == 0 {
		t.Errorf("running: %v", running)
	}

	signalled := false
	exit := must(process.Attach(ctx, lease.Streams{Stdin: strings.NewReader("you\n"), Stdout: writerFunc(func([]byte) error {
		if signalled {
			return nil
		}
		signalled = true
		return process.Signal(ctx, "term")
	})}))
	equal(t, "the status", exit.Code, 9)
	var replay strings.Builder
	must(process.Attach(ctx, lease.Streams{Stdout: &replay, Offset: new(uint64(3))}))
	equal(t, "the replay", replay.String(), "you\nbye\n")
	is(t, process.Signal(ctx, "KILL"), lease.ErrProcessEnded)
	is(t, process.Signal(ctx, "NOPE"), lease.ErrInvalid)
	is(t, errOf(shared.Process("absent").Wait(ctx)), lease.ErrNoProcess)
	if unborn, ok := errors.AsType[*lease.StartError](errOf(shared.Start(ctx, lease.Command{Args: []string{"absent"}}))); !ok || unborn.Exit.Code != 127 {
		t.Errorf("a missing program gave %v", unborn)
	}
}

// listen has a script serve one connection in the lease, and connects to it.
func listen(t *testing.T, l *lease.Lease, port int, script string) (conn *lease.Conn) {
	must(l.Start(t.Context(), lease.Command{Args: []string{"nc", "-l", "-p", fmt.Sprint(port), "-e", "sh", "-c", script}}))
	eventually(t, "the port is open", func() bool {
		var err error
		if conn, err = l.Dial(t.Context(), port); err != nil {
			is(t, err, lease.ErrPortClosed)
		}
		return err == nil || t.Failed()
	})
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestDialCarriesBytesDeadlinesAndHalfCloses(t *testing.T) {
	is(t, errOf(shared.Dial(t.Context(), 7001)), lease.ErrPortClosed)
	is(t, errOf(shared.Dial(t.Context(), 70000)), lease.ErrInvalid)
	conn := listen(t, shared, 7001, "cat > /tmp/heard; cat /tmp/heard; rm /tmp/heard")
	var _ net.Conn = conn
	check(conn.SetReadDeadline(time.Now()))
	is(t, errOf(conn.Read(make([]byte, 1))), os.ErrDeadlineExceeded)
	check(conn.SetReadDeadline(time.Time{}))

	sent := noise(3 << 20)
	must(conn.Write(sent))
	check(conn.CloseWrite())
	if got := must(io.ReadAll(conn)); !bytes.Equal(got, sent) {
		t.Errorf("%d bytes of %d came back", len(got), len(sent))
	}
}

package drivertest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/guest/wire"
)

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{1}).Read(data)
	return data
}

var execChecks = []check{
	{"ExitSaysWhy", func(g guest) {
		for _, c := range []struct {
			spec   wire.Exec
			reason wire.ExitReason
			code   int
		}{
			{shell("exit 7"), wire.Exited, 7},
			{shell("kill -TERM $$"), wire.Signalled, 143},
			{shell("kill -KILL $$"), wire.Signalled, 137},
			{wire.Exec{Argv: []string{"no-such-program"}}, wire.NotFound, 127},
			{wire.Exec{Argv: []string{"/etc/hosts"}}, wire.NotExecutable, 126},
			{wire.Exec{Argv: []string{"true"}, Dir: "/no/such"}, wire.NotExecutable, 126},
		} {
			if exit, _ := g.run(c.spec); exit.Reason != c.reason || exit.Code != c.code {
				g.t.Errorf("%q: %+v, want reason %d and code %d", c.spec.Argv, exit, c.reason, c.code)
			}
		}
	}},
	{"CommandMayStartASessionOfItsOwn", func(g guest) {
		const script = "sleep 0.1; echo out; exit 3"
		for _, argv := range [][]string{{"setsid", "sh", "-c", script}, {"sh", "-c", "exec setsid sh -c '" + script + "'"}} {
			if exit, output := g.run(wire.Exec{Argv: argv}); exit.Code != 3 || output != "out" {
				g.t.Errorf("%q %s, with output %q", argv, &exit, output)
			}
		}
	}},
	{"SignalsReachACommandsGroupAndNoOther", func(g guest) {
		other, err := g.Guest.Exec(g.ctx(), wire.Exec{Argv: []string{"sleep", "300"}})
		g.must(err)
		for _, launcher := range []string{"env", "setsid"} {
			for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
				p, err := g.Guest.Exec(g.ctx(), wire.Exec{Argv: []string{launcher, "sh", "-c", "sleep 301 & : >/tmp/grown; wait"}})
				g.must(err)
				g.sh("until rm /tmp/grown 2>/dev/null; do sleep 0.02; done")
				g.must(p.Signal(g.ctx(), signal))
				if exit, err := p.Wait(io.Discard, io.Discard); exit.Signal != int(signal) {
					g.t.Fatalf("under %s, after %s: %+v, %v", launcher, signal, exit, err)
				}
				g.eventually(func() bool { return g.sh("ps -o args | grep -c 'sleep 30[1]' || true") == "0" })
			}
		}
		if exit, _ := g.run(shell("kill 0")); exit.Signal != int(syscall.SIGTERM) {
			g.t.Errorf("a command that signalled its own group %s", &exit)
		}
		g.must(g.Guest.Stop(g.ctx()))
		if exit, err := other.Wait(io.Discard, io.Discard); exit.Reason != wire.Stopped {
			g.t.Errorf("the other command %s: %v", &exit, err)
		}
	}},
	{"BytesPassThroughExactly", func(g guest) {
		input := noise(5 << 20)
		p, err := g.Guest.Exec(g.ctx(), wire.Exec{Argv: []string{"sh", "-c", "cat; echo done >/dev/stderr"}, Stdin: true})
		g.must(err)
		go func() {
			_, _ = p.Write(input)
			_ = p.CloseStdin()
		}()
		var stdout, stderr bytes.Buffer
		exit, err := p.Wait(&stdout, &stderr)
		g.must(err)
		if exit.Code != 0 || !bytes.Equal(stdout.Bytes(), input) || stderr.String() != "done\n" {
			g.t.Errorf("%s, with %d of %d bytes and stderr %q", &exit, stdout.Len(), len(input), &stderr)
		}
	}},
	{"UserDirectoryAndVariablesApply", func(g guest) {
		spec := shell(`echo $(id -u):$(id -g) $HOME $PWD $A; cat`)
		spec.User, spec.Dir, spec.Env = "user", "/tmp", []string{"A=b c"}
		if _, got := g.run(spec); got != "1000:1000 /home/user /tmp b c" {
			g.t.Errorf("got %q", got)
		}
		spec.User = "nobody-at-all"
		if _, err := g.Guest.Exec(g.ctx(), spec); !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), spec.User) {
			g.t.Errorf("an unknown user gave %v", err)
		}
	}},
	{"TimersAreAsExactAsTheKernelsDefault", func(g guest) {
		g.expect("cat /proc/self/timerslack_ns 2>/dev/null || echo 50000", "50000") // gVisor has no such setting.
	}},
	{"BackgroundChildNeitherHoldsTheReplyNorDies", func(g guest) {
		g.expect(`(until test -e /tmp/go; do sleep 0.05; done; head -c 3000000 /dev/zero && rm /tmp/go; sleep 300) & echo ok`, "ok")
		g.sh("touch /tmp/go; while test -e /tmp/go; do sleep 0.05; done")
		g.must(g.Guest.Stop(g.ctx()))
		g.expect("pidof sleep || echo none", "none")
	}},
	{"TimeoutKillsTheWholeTree", func(g guest) {
		g.sh("sleep 301 >/dev/null 2>&1 &")
		spec := shell("(setsid sleep 302 &); echo started; : >/tmp/grown; sleep 303")
		spec.Timeout = 3 * time.Second
		exit, output := g.run(spec)
		// A timeout that came before a stalled guest had grown the tree shows nothing.
		for exit.Reason == wire.TimedOut && spec.Timeout < time.Minute && g.sh("rm /tmp/grown 2>/dev/null || echo early") == "early" {
			spec.Timeout *= 3
			exit, output = g.run(spec)
		}
		if exit.Reason != wire.TimedOut || output != "started" {
			g.t.Errorf("%s, with output %q", &exit, output)
		}
		g.eventually(func() bool { return g.sh("ps -o args | grep '^sleep' || true") == "sleep 301" })
		g.must(g.Guest.Stop(g.ctx()))
	}},
	{"SignalAndStopEndACommand", func(g guest) {
		signalled, err := g.Guest.Exec(g.ctx(), wire.Exec{Argv: []string{"sleep", "300"}})
		g.must(err)
		stopped, err := g.Guest.Exec(g.ctx(), wire.Exec{Argv: []string{"sleep", "300"}})
		g.must(err)
		g.must(signalled.Signal(g.ctx(), syscall.SIGINT))
		if exit, err := signalled.Wait(io.Discard, io.Discard); exit.Signal != int(syscall.SIGINT) {
			g.t.Errorf("after SIGINT: %+v, %v", exit, err)
		}
		g.must(g.Guest.Stop(g.ctx()))
		if exit, err := stopped.Wait(io.Discard, io.Discard); exit.Reason != wire.Stopped {
			g.t.Errorf("after a stop: %+v, %v", exit, err)
		}
	}},
	{"TerminalResizes", func(g guest) {
		spec := shell("test -t 0 && read line && stty size && echo got $line")
		spec.TTY, spec.User = true, "user"
		p, err := g.Guest.Exec(g.ctx(), spec)
		g.must(err)
		g.must(p.Resize(g.ctx(), 132, 43))
		_, err = p.Write([]byte("hello\n"))
		g.must(err)
		var screen strings.Builder
		_, err = p.Wait(&screen, io.Discard)
		g.must(err)
		if !strings.HasSuffix(screen.String(), "43 132\r\ngot hello\r\n") {
			g.t.Errorf("the terminal showed %q", &screen)
		}
	}},
	{"CellCannotReachTheAgentOrTheKernel", func(g guest) {
		for _, attempt := range []string{
			": </proc/1/mem", "ls /proc/1/root/", "ls /proc/1/fd/0/", "mknod /tmp/disk b 254 0 && head -c1 /tmp/disk",
			"echo x >/proc/sys/kernel/core_pattern", "umount /dev/null", "mount -o remount,bind,rw /dev && touch /dev/x",
		} {
			if exit, output := g.run(shell(attempt)); exit.Code == 0 {
				g.t.Errorf("%q succeeded: %s", attempt, output)
			}
		}
		g.run(shell("rm -f /tmp/disk; kill -KILL 1; kill -STOP 1; kill -KILL -1"))
		g.expect("echo still here", "still here")
	}},
	{"CommandCannotStartInAFolderThatTheAgentHoldsOpen", func(g guest) {
		for fd := 3; fd < 48; fd++ {
			spec := wire.Exec{Argv: []string{"true"}, Dir: fmt.Sprint("/proc/self/fd/", fd)}
			if exit, _ := g.run(spec); exit.Reason != wire.NotExecutable {
				g.t.Errorf("in %s, a command %s", spec.Dir, &exit)
			}
		}
	}},
	{"PortsAndEgressAreRelayed", func(g guest) {
		g.Guest.OnEgress(func(request wire.Egress, stream *wire.Stream) {
			said, _ := io.ReadAll(stream)
			_, _ = fmt.Fprintf(stream, "%s heard %s", request.Addr, said)
		})
		defer g.Guest.OnEgress(nil)
		g.must(g.Guest.Listen(g.ctx(), netip.MustParseAddrPort("127.77.1.2:443")))
		g.expect("printf hi | nc 127.77.1.2 443", "127.77.1.2:443 heard hi")
		g.expect("ip -o link | cut -d: -f2", " lo")

		if _, err := g.Guest.DialPort(g.ctx(), 8080); !errors.Is(err, syscall.ECONNREFUSED) {
			g.t.Errorf("a closed port gave %v", err)
		}
		g.sh("nc -l -p 8080 -e tr a-z A-Z >/dev/null 2>&1 &")
		var stream *wire.Stream
		g.eventually(func() bool {
			stream, _ = g.Guest.DialPort(g.ctx(), 8080)
			return stream != nil
		})
		defer func() { _ = stream.Close() }()
		_, err := stream.Write([]byte("hello"))
		g.must(errors.Join(err, stream.CloseWrite()))
		if answer, err := io.ReadAll(stream); string(answer) != "HELLO" {
			g.t.Errorf("the port answered %q, %v", answer, err)
		}
	}},
}

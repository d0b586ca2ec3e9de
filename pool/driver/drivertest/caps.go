package drivertest

import (
	"io"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// beside runs exceed next to a neighbour, which must lose nothing by it.
func beside(exceed func(guest)) func(guest) {
	return func(g guest) {
		neighbour := start(g.t, g.Template)
		neighbour.sh("sleep 300 >/dev/null 2>&1 &")
		exceed(g)
		neighbour.expect("head -c 1000000 /dev/zero >/tmp/room && pidof sleep | wc -w", "1")
		g.must(g.Guest.Stop(g.ctx()))
		g.expect("echo fine", "fine")
	}
}

// hog grows step by step, since a guest kernel refuses outright one allocation larger than its RAM.
const hog = `awk 'BEGIN { s = sprintf("%4000000s", ""); for (i = 0; i < 1000; i++) a[i] = s i }'`

// gulp fills twice the cap in one system call. It makes more, since on gVisor a command that ends at once can outrun its kill.
const gulp = "dd if=/dev/zero of=/dev/null bs=400M count=1000"

func (g guest) expectExit(script string, reason wire.ExitReason, code int) {
	g.t.Helper()
	exit, output := g.run(shell(script))
	if exit.Reason != reason || exit.Code != code {
		g.t.Errorf("%s\n%s with status %d, want reason %d and status %d: %s", script, &exit, exit.Code, reason, code, output)
	}
}

var capChecks = []check{
	{"MemoryCapHolds", beside(func(g guest) {
		g.sh("sleep 300 >/dev/null 2>&1 &")
		g.expectExit("exec "+hog, wire.OutOfMemory, 137)
		for i := 0; i < 3 && !g.Template.Driver.Virtual(); i++ {
			g.expectExit(gulp, wire.OutOfMemory, 137)
		}
		g.expect("pidof sleep | wc -w", "1")
		if facts, err := g.Machine.Inspect(g.ctx()); err != nil || facts.Caps.Memory != caps.Memory {
			g.t.Errorf("the caps are now %+v: %v", facts.Caps, err)
		}
	})},
	{"OnlyTheCommandThatWasKilledRanOutOfMemory", func(g guest) {
		bystander, err := g.Guest.Exec(g.ctx(), wire.Exec{Argv: []string{"sleep", "300"}})
		g.must(err)
		g.expectExit(hog+"; true", wire.Exited, 0)
		g.expectExit("false", wire.Exited, 1)
		g.expectExit("kill -KILL $$", wire.Signalled, 137)
		g.must(bystander.Signal(g.ctx(), syscall.SIGKILL))
		if exit, err := bystander.Wait(io.Discard, io.Discard); exit.Reason != wire.Signalled {
			g.t.Errorf("a command that the host killed %s: %v", &exit, err)
		}
		g.expectExit(hog+"; false", wire.Exited, 1)
	}},
	{"SharedMemoryIsFullBeforeTheCap", func(g guest) {
		_, output := g.run(shell("dd if=/dev/zero of=/dev/shm/fill bs=1M count=1000"))
		if !strings.Contains(output, "No space left") {
			g.t.Errorf("filling /dev/shm gave %q", output)
		}
		g.sh("rm /dev/shm/fill")
		// Files cost memory too. gVisor has no bound on their number.
		if g.Template.Driver.Boundary != driver.BoundaryUserKernel {
			const costOfAFile = 2 << 10
			if files, err := strconv.ParseInt(g.sh("stat -f -c %c /dev/shm"), 10, 64); err != nil || files == 0 || files*costOfAFile > caps.Memory/4 {
				g.t.Errorf("/dev/shm takes %d files: %v", files, err)
			}
		}
		g.expect(`awk '$3 ~ /tmpfs|ramfs/ && $4 ~ /^rw/ { print $2 }' /proc/mounts | while read at; do test -d $at && echo $at; done; true`, "/dev/shm")
	}},
	{"ProcessCapHolds", beside(func(g guest) {
		exit, output := g.run(shell(`i=0; while test $i -lt 200; do sleep 300 >/dev/null 2>&1 & i=$((i+1)); echo $i; done`))
		fields := strings.Fields(output)
		started := 0
		for _, field := range fields {
			if n, err := strconv.Atoi(field); err == nil {
				started = max(started, n)
			}
		}
		if exit.Code == 0 || started > caps.Processes || started < caps.Processes/2 {
			g.t.Errorf("started %d processes under a cap of %d, and %s: %s", started, caps.Processes, &exit, fields[max(0, len(fields)-12):])
		}
		g.expect("echo the next command runs", "the next command runs")
	})},
	{"DiskCapHoldsAndIsNotMemory", beside(func(g guest) {
		_, output := g.run(shell("dd if=/dev/zero of=/tmp/fill bs=1M count=1000 2>&1; stat -c %s /tmp/fill; rm /tmp/fill"))
		fields := strings.Fields(output)
		size, _ := strconv.ParseInt(fields[len(fields)-1], 10, 64)
		if !strings.Contains(output, "No space left") || size > caps.Disk || size <= caps.Memory {
			g.t.Errorf("wrote %d bytes under a cap of %d: %s", size, caps.Disk, output)
		}
	})},
	{"CPUCapHolds", beside(func(g guest) {
		g.sh("for i in 1 2 3; do (while :; do :; done) >/dev/null 2>&1 & done")
		// Load can only lower the ratio of CPU used to time passed.
		began, before := time.Now(), g.hostCPU()
		var used time.Duration
		g.eventually(func() bool {
			time.Sleep(100 * time.Millisecond) // Reading /proc costs CPU that the guest could have taken.
			used = g.hostCPU() - before
			return used > time.Second
		})
		if passed := time.Since(began); used > passed*time.Duration(caps.CPUs)*5/4+100*time.Millisecond {
			g.t.Errorf("three busy processes used %s of CPU in %s", used, passed)
		}
	})},
}

// hostCPU is what the machine's process and its live descendants have used, as the host counts it.
func (g guest) hostCPU() (used time.Duration) {
	g.t.Helper()
	all, err := procfs.AllProcs()
	g.must(err)
	stats := map[int]procfs.ProcStat{}
	for _, proc := range all {
		if stat, err := proc.Stat(); err == nil {
			stats[proc.PID] = stat
		}
	}
	for pid, stat := range stats {
		for pid > 1 && pid != g.Machine.PID() {
			pid = stats[pid].PPID
		}
		if pid == g.Machine.PID() {
			used += time.Duration(stat.CPUTime() * float64(time.Second))
		}
	}
	return used
}

package drivertest

import (
	"errors"
	"io/fs"
	"os"
	"runtime/debug"
	"strconv"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/pool/driver"
	agent "github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
)

func (g guest) survey() (*wire.Report, map[string]wire.Finding) {
	g.t.Helper()
	r, err := g.Guest.Survey(g.ctx())
	g.must(err)
	findings := map[string]wire.Finding{
		"files": r.Files, "mounts": r.Mounts, "escapes": r.Escapes, "processes": r.Processes, "sockets": r.Sockets, "ipc": r.IPC, "keys": r.Keys,
	}
	return r, findings
}

func (g guest) expectClean() *wire.Report {
	g.t.Helper()
	report, findings := g.survey()
	for name, finding := range findings {
		if !finding.Control || finding.Count > 0 {
			g.t.Errorf("%s: %+v", name, finding)
		}
	}
	return report
}

func (g guest) allocated() int64 {
	g.t.Helper()
	used, err := g.DiskUsed()
	g.must(err)
	return used
}

func (g guest) expectNothingLost() {
	g.t.Helper()
	if lost, err := g.LostWrites(g.ctx()); lost || err != nil {
		g.t.Errorf("writes were lost: %t, %v", lost, err)
	}
}

var machineChecks = []check{
	{"InstancesShareNothing", func(g guest) {
		g.sh("echo x >/tmp/mine; echo x >/dev/shm/mine")
		other := start(g.t, g.Template)
		first, _ := g.survey()
		second := other.expectClean()
		if first.BootID == second.BootID || first.Hostname == second.Hostname || string(first.Entropy) == string(second.Entropy) {
			g.t.Errorf("two instances are alike: %+v and %+v", first, second)
		}
		other.expect("hostname; cat /etc/hostname; grep -c $(hostname) /etc/hosts", other.Hostname()+"\n"+other.Hostname()+"\n1")
	}},
	{"InspectReadsTheCaps", func(g guest) {
		facts, err := g.Machine.Inspect(g.ctx())
		g.must(err)
		if facts.Caps.Processes == 0 {
			facts.Caps.Processes = caps.Processes
		}
		root, err := template.Identify(facts.Root)
		g.must(err)
		if facts.Caps != caps || !facts.RootReadOnly || root != g.Template.Root.ID || len(facts.NetworkDevices) > 0 || facts.Scratch != g.Machine.ScratchFile() {
			g.t.Errorf("%+v", facts)
		}
	}},
	{"ParkedGuestWakesWithTheRightTime", func(g guest) {
		for range 3 {
			g.must(errors.Join(g.Machine.Park(g.ctx()), g.Machine.Park(g.ctx())))
			before := time.Now()
			g.must(g.Begin(g.ctx(), []string{"LEASE=yes"}))
			now, _ := strconv.ParseInt(g.sh("test $LEASE = yes && date +%s"), 10, 64)
			if now < before.Unix()-1 || now > time.Now().Unix()+1 {
				g.t.Errorf("the guest's clock says %s", time.Unix(now, 0))
			}
		}
	}},
	{"ChannelCanBeReestablished", func(g guest) {
		g.sh("echo kept >/tmp/kept")
		for range 3 {
			// With output in flight, so that stale bytes cross the reconnect.
			_, err := g.Guest.Exec(g.ctx(), shell("head -c 20000000 /dev/zero"))
			g.must(errors.Join(err, g.Guest.Close()))
			channel, err := g.Machine.Dial(g.ctx())
			g.must(err)
			g.Guest, err = agent.Connect(g.ctx(), channel, agent.Options{Interrupted: true})
			g.must(err)
			g.expect("cat /tmp/kept", "kept")
		}
	}},
	{"RungsDiscardInPlace", func(g guest) {
		for range 2 {
			g.must(g.Begin(g.ctx(), []string{"LEASE=yes"}))
			g.sh(`yes | dd of=/var/big bs=1M count=20 iflag=fullblock; touch /dev/shm/x; rm /bin/ls; mount -t tmpfs x /root; hostname taken
				(setsid nc -l -p 99 >/dev/null 2>&1 &); until netstat -ltn | grep -q :99; do sleep 0.05; done`)
			_, findings := g.survey()
			planted := []string{"files", "processes", "sockets"}
			if g.Template.Driver.Boundary != driver.BoundaryUserKernel { // gVisor lets no command mount.
				planted = append(planted, "mounts")
			}
			for _, name := range planted {
				if findings[name].Count == 0 {
					g.t.Errorf("the survey missed the %s: %+v", name, findings[name])
				}
			}
			g.must(g.Guest.Stop(g.ctx()))
			for _, rung := range []driver.Level{driver.LevelEnv, driver.LevelSockets, driver.LevelFilesystem, driver.LevelPageCache} {
				if g.Template.Driver.Honours(rung) == nil {
					g.must(g.Discard(g.ctx(), rung))
				}
			}
			g.expectClean()
			const emptyDisk = 8 << 20
			if g.Template.Driver.Boundary == driver.BoundaryUserKernel { // gVisor gives a deleted file's pages back in its own time.
				g.eventually(func() bool { return g.Machine.WipeScratch(g.ctx()) == nil && g.allocated() <= emptyDisk })
			}
			if size := g.allocated(); size > emptyDisk {
				g.t.Errorf("the scratch disk still holds %d bytes", size)
			}
			g.expectNothingLost()
			g.expect("ls -A /var/big /dev/shm 2>/dev/null | wc -l; hostname; echo $LEASE.", "1\n"+g.Hostname()+"\n.")
		}
	}},
	{"DeathIsNoticed", func(g guest) {
		if !g.Alive() {
			g.t.Fatal("a new instance is not alive")
		}
		g.must(syscall.Kill(g.Machine.PID(), syscall.SIGKILL))
		if g.Alive() {
			g.t.Error("a killed instance is alive")
		}
		<-g.Machine.Exited()
		if _, err := g.Guest.Exec(g.ctx(), shell("true")); err == nil {
			g.t.Error("a dead guest took a command")
		}
	}},
	{"DestroyClosesEveryDescriptor", func(g guest) {
		defer debug.SetGCPercent(debug.SetGCPercent(-1)) // A finalizer would hide a leak.
		open := func() int {
			fds, err := os.ReadDir("/proc/self/fd")
			g.must(err)
			return len(fds)
		}
		before := open()
		g.must(start(g.t, g.Template).Destroy(g.ctx()))
		if after := open(); after > before {
			g.t.Errorf("%d descriptors were open before the instance, and %d after it", before, after)
		}
	}},
	{"DestroyLeavesNothing", func(g guest) {
		g.sh("sleep 300 >/dev/null 2>&1 &")
		pid := g.Machine.PID()
		g.must(errors.Join(g.Destroy(g.ctx()), g.Destroy(g.ctx())))
		<-g.Machine.Exited()
		for _, path := range []string{g.Dir, "/proc/" + strconv.Itoa(pid)} {
			if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
				g.t.Errorf("%s is still there", path)
			}
		}
	}},
}

package drivertest

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path"
	"strings"
	"syscall"
	"testing"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// victimDir, when set, makes the test binary the service that dies, with its instance in that folder.
const victimDir = "DRIVERTEST_VICTIM"

// beVictim starts a command, hears the start of its output, and is killed with the guest parked.
func beVictim(t *testing.T, config template.Config) {
	config.RunDir = os.Getenv(victimDir)
	g := start(t, templatetest.Build(t, config))
	g.sh("echo kept >/tmp/kept")
	spec := shell("echo before; touch /tmp/said; read a; read b; echo $a $b; exit 7")
	spec.Label, spec.Stdin = []byte("mine"), true
	p, err := g.Guest.Exec(g.ctx(), spec)
	g.must(err)
	_, err = io.WriteString(p, "one\n")
	g.must(err)
	g.sh("until test -e /tmp/said; do sleep 0.05; done")
	g.must(g.Machine.Park(g.ctx()))
	_, err = fmt.Fprintln(os.Stdout, "instance", g.Dir)
	g.must(err)
	g.must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
	select {}
}

// orphan returns the folder of an instance whose service was killed.
func orphan(t *testing.T) string {
	suite := strings.ReplaceAll(path.Dir(t.Name()), "/", "$/^")
	victim := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+suite+"$")
	victim.Env = append(os.Environ(), victimDir+"="+t.TempDir(), "TMPDIR="+t.TempDir())
	output, _ := victim.CombinedOutput()
	for lines := bufio.NewScanner(bytes.NewReader(output)); lines.Scan(); {
		if dir, ok := strings.CutPrefix(lines.Text(), "instance "); ok {
			return dir
		}
	}
	t.Fatalf("the victim said: %s", output)
	return ""
}

func checkAdoption(t *testing.T, config template.Config) {
	dir := orphan(t)
	g := guest{t: t}
	defer func() {
		g.must(process.KillRecorded(g.ctx(), dir))
		g.must(cgroup.RemoveRecorded(g.ctx(), dir))
	}()
	open := func(string) (driver.Driver, error) { return config.Driver, nil }
	var err error
	g.Instance, err = template.Adopt(g.ctx(), dir, open)
	g.must(err)
	g.expect("cat /tmp/kept", "kept")
	if facts, err := g.Machine.Inspect(g.ctx()); err != nil || facts.Caps.Memory != caps.Memory || !g.Alive() {
		t.Errorf("alive: %v; facts: %+v, %v", g.Alive(), facts, err)
	}

	g.expectNothingLost()

	numbers, err := g.Guest.Commands(g.ctx())
	if err != nil || len(numbers) != 1 {
		t.Fatalf("commands: %v, %v", numbers, err)
	}
	p, state, err := g.Guest.Resume(g.ctx(), numbers[0])
	g.must(err)
	var output bytes.Buffer
	g.must(p.Replay(state, &output, &output))
	_, err = io.WriteString(p, "two\n")
	g.must(err)
	exit, err := p.Wait(&output, &output)
	if string(state.Label) != "mine" || state.Input != 4 || output.String() != "before\none two\n" || exit.Code != 7 || err != nil {
		t.Errorf("the command stood at %+v, said %q and %s: %v", state, &output, &exit, err)
	}

	if !config.Driver.Info().Virtual() {
		g.expectExit(gulp, wire.OutOfMemory, 137) // The host's part of the memory cap was taken over too.
	}

	g.must(g.Destroy(g.ctx()))
	<-g.Machine.Exited()
	if _, err := os.Stat(dir); err == nil || process.Running(g.Machine.PID()) {
		t.Error("its folder or its process is left")
	}
	if _, err := config.Driver.Adopt(g.ctx(), driver.Spec{}, dir); err == nil {
		t.Error("a machine that is gone was adopted")
	}
}

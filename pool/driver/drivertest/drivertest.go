// Package drivertest is the conformance suite: what every driver, with the
// agent in it, must do. It runs real guests of the busybox image.
package drivertest

import (
	"bytes"
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// Small caps are quick to exceed.
var caps = driver.Caps{CPUs: 1, Memory: 192 << 20, Disk: 384 << 20, Processes: 32}

// guest is an instance under test.
type guest struct {
	*template.Instance
	t *testing.T
}

// Run checks the driver that config names.
func Run(t *testing.T, config template.Config) {
	t.Helper()
	config.Caps = caps
	if os.Getenv(victimDir) != "" {
		beVictim(t, config)
	}
	built := templatetest.Build(t, config)
	t.Logf("%s: %s", built.Driver.Name, built.Driver.Version)

	// These leave nothing behind that the next could see, and share an instance.
	shared := templatetest.Start(t, built)
	for _, check := range append(execChecks, fileChecks...) {
		t.Run(check.name, func(t *testing.T) { check.run(guest{shared, t}) })
	}
	for _, check := range append(machineChecks, capChecks...) {
		t.Run(check.name, func(t *testing.T) { check.run(start(t, built)) })
	}
	t.Run("MachineOutlivesItsServiceAndIsAdopted", func(t *testing.T) { checkAdoption(t, config) })
}

type check struct {
	name string
	run  func(guest)
}

func start(t *testing.T, built *template.Template) guest {
	t.Helper()
	return guest{templatetest.Start(t, built), t}
}

func (g guest) ctx() context.Context { return g.t.Context() }

func (g guest) must(err error) {
	g.t.Helper()
	if err != nil {
		g.t.Fatal(err)
	}
}

func (g guest) sh(script string) string {
	g.t.Helper()
	return templatetest.Shell(g.t, g.Instance, script)
}

func (g guest) expect(script, want string) {
	g.t.Helper()
	if got := g.sh(script); got != want {
		g.t.Errorf("%s\n got %q\nwant %q", script, got, want)
	}
}

func (g guest) run(spec wire.Exec) (wire.Exit, string) {
	g.t.Helper()
	var output bytes.Buffer
	exit, err := g.Guest.Run(g.ctx(), spec, &output, &output)
	g.must(err)
	return exit, strings.TrimSpace(output.String())
}

func shell(script string) wire.Exec { return wire.Exec{Argv: []string{"sh", "-c", script}} }

// eventually waits for a condition; the test's own deadline catches one that never comes.
func (g guest) eventually(condition func() bool) {
	g.t.Helper()
	for deadline := time.Now().Add(2 * time.Minute); !condition(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			g.t.Fatal("the condition never held")
		}
	}
}

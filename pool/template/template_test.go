package template_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func TestOneBootServesUntilItsSnapshotIsDamagedOrCollected(t *testing.T) {
	t.Parallel()
	var said strings.Builder
	config := templatetest.Config(t)
	config.CacheDir, config.Progress = t.TempDir(), &said
	boots := func() int { return strings.Count(said.String(), "to make its snapshot\n") }

	first, second := templatetest.Build(t, config), templatetest.Build(t, config)
	if boots() != 1 || first.SnapshotDigest != second.SnapshotDigest {
		t.Fatalf("two builds gave %s and %s:\n%s", first.SnapshotDigest, second.SnapshotDigest, &said)
	}
	if err := os.WriteFile(first.RAM.Path, []byte("x"), 0); err == nil {
		t.Error("the sealed RAM could be written to")
	}

	states, _ := filepath.Glob(filepath.Join(config.CacheDir, "snapshots", "*", "state"))
	if err := os.Remove(states[0]); err != nil {
		t.Fatal(err)
	}
	mended := templatetest.Build(t, config)
	if boots() != 2 {
		t.Errorf("a damaged snapshot was not made again:\n%s", &said)
	}
	if removed, err := template.Collect(config.CacheDir, 0); removed != 0 || err != nil {
		t.Errorf("collected %d entries in use, %v", removed, err)
	}
	if got := templatetest.Shell(t, templatetest.Start(t, mended), "echo restored"); got != "restored" {
		t.Errorf("got %q", got)
	}
	for _, built := range []*template.Template{first, second, mended} {
		_ = built.Close()
	}
	if removed, err := template.Collect(config.CacheDir, 0); removed != 3 || err != nil {
		t.Errorf("collected %d of an image, its parts and its snapshot, %v", removed, err)
	}
}

func TestSetupBecomesTheImageAndNoProcessOfItOrOfWarmupReachesALease(t *testing.T) {
	t.Parallel()
	config := templatetest.Config(t)
	config.User, config.WorkDir = "user", "/srv/new"
	config.Setup = []string{"echo built >/opt-made && ln /opt-made /linked && chown user /opt-made && rm /bin/vi", "sleep 300 >/dev/null 2>&1 &"}
	config.Warmup = []string{"echo warm >/tmp/warm; sleep 300 >/dev/null 2>&1 &"}
	instance := templatetest.Start(t, templatetest.Build(t, config))
	if err := instance.Warm(t.Context()); err != nil {
		t.Fatal(err)
	}
	report, err := instance.Guest.Survey(t.Context())
	if err != nil || report.Files.Count+report.Processes.Count > 0 {
		t.Errorf("after the warmup: %+v, %v", report, err)
	}
	const look = "cat /linked; stat -c '%U %h' /opt-made; test -e /bin/vi || echo removed; touch here && pwd"
	const want = "built\nuser 2\nremoved\n/srv/new"
	if got := templatetest.Shell(t, instance, "cat /tmp/warm; "+look); got != "warm\n"+want {
		t.Errorf("got %q", got)
	}

	if err := instance.Begin(t.Context(), nil); err != nil {
		t.Fatal(err)
	}
	if instance.Guest.Baseline(t.Context()) == nil {
		t.Error("a leased cell became the baseline")
	}
	if err := instance.Discard(t.Context(), "filesystem"); err != nil {
		t.Fatal(err)
	}
	if report, err = instance.Guest.Survey(t.Context()); err != nil || report.Files.Count > 0 {
		t.Errorf("after the rung: %+v, %v", report, err)
	}
	if got := templatetest.Shell(t, instance, look); got != want {
		t.Errorf("after the rung, got %q", got)
	}
	if exit, _ := instance.Guest.Run(t.Context(), wire.Exec{Argv: []string{"test", "-e", "/tmp/warm"}}, nil, nil); exit.Code != 1 {
		t.Errorf("looking for the warmup's file %s", &exit)
	}
}

func TestATemplateThatCannotWorkSaysWhyAndLeavesNothing(t *testing.T) {
	t.Parallel()
	for want, change := range map[string]func(*template.Config){
		`exited with status 3: no such package`: func(c *template.Config) { c.Setup = []string{"echo no such package >&2; exit 3"} },
		`no user "ghost" in the image`:          func(c *template.Config) { c.User = "ghost" },
		"is not a static x86-64 Linux program":  func(c *template.Config) { c.Agent = "/bin/sh" },
		"no guest kernel":                       func(c *template.Config) { c.Kernel = nil },
	} {
		config := templatetest.Config(t)
		change(&config)
		if _, err := template.Build(t.Context(), config); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		if left, _ := os.ReadDir(config.RunDir); len(left) > 0 {
			t.Errorf("%s left %v", want, left)
		}
	}
}

package signoff

import (
	"bytes"
	"context"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/drill"
	"github.com/warmpool/warmpool/pool/template/templatetest"
	"github.com/warmpool/warmpool/proofs/receipt"
	ladder "github.com/warmpool/warmpool/reset/drill"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func testConfig(t *testing.T) Config {
	t.Helper()
	config := Config{Template: templatetest.Config(t), Resets: 2, Pool: pool.Template{Budget: time.Hour}}
	config.StateDir = config.Template.RunDir
	config.Template.RunDir = filepath.Join(config.StateDir, "instances")
	return config
}

func testSession(t *testing.T) *session {
	t.Helper()
	s := &session{Config: testConfig(t)}
	t.Cleanup(func() { must(t, s.close()) })
	must(t, s.open(t.Context()))
	return s
}

// browse returns a page as Chromium has it after loading.
func browse(t *testing.T, report *Report) string {
	t.Helper()
	var page bytes.Buffer
	must(t, report.WriteHTML(&page))
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/page.html", page.Bytes(), 0o600))
	dom, err := exec.CommandContext(t.Context(), "chromium", "--headless", "--no-sandbox", "--disable-background-networking",
		"--host-resolver-rules=MAP * ~NOTFOUND", "--user-data-dir="+dir+"/profile", "--dump-dom", "file://"+dir+"/page.html").Output()
	must(t, err)
	return string(dom)
}

func TestATemplatePassesAndEveryResidueIsCaughtWithoutItsRung(t *testing.T) {
	config := testConfig(t)
	config.Template.Level, config.Owners = driver.LevelEnv, map[receipt.Name]string{receipt.Memory: "<i>kernel</i> team"}
	report, err := Run(t.Context(), config)
	must(t, err)
	if !report.Passed || report.Soak.InPlace != 2 || len(report.Baked) != 0 {
		t.Errorf("claims %+v, soak %+v, baked %v", report.Claims, report.Soak, report.Baked)
	}
	for _, row := range report.Residues {
		// Ordinary reuse may overwrite memory that no rung cleared.
		overwritable := row.Step == stepPageCache
		if row.Disabled.Outcome != Caught || !row.Disabled.Hunted && !overwritable {
			t.Errorf("%s: %+v", row.Name, row.Disabled)
		}
		for _, cell := range row.Levels {
			if want := map[bool]Fate{true: Gone, false: Kept}[row.Step.partOf(cell.Level)]; cell.Fate != want && (!overwritable || cell.Fate != Gone) {
				t.Errorf("%s: %+v, want %s", row.Name, cell, want)
			}
		}
	}
	if left, _ := os.ReadDir(config.Template.RunDir); len(left) > 0 {
		t.Errorf("instances are left: %v", left)
	}
	dom := browse(t, report)
	for _, want := range append([]string{
		`<code>env</code> <span class="tag accent solid">configured`, "&lt;i&gt;kernel&lt;/i&gt; team", "a double-forked daemon",
		Milliseconds(report.Soak.AcquireP95MS) + " at p95", "next lease inherits", "does not treat as a security boundary",
	}, threatModel...) {
		if !strings.Contains(dom, want) {
			t.Errorf("the page lacks %q", want)
		}
	}
	for _, unwanted := range []string{"<i>", "<script", "src=", "<link", "url(", "ZgotmplZ"} {
		if strings.Contains(dom, unwanted) {
			t.Errorf("the page has %q", unwanted)
		}
	}
}

func TestTheHuntShowsALeakWhenALevelLeavesWhatItShouldDiscard(t *testing.T) {
	s := testSession(t)
	report := s.newReport(time.Now())
	// Guests that were not booted to clear what they free really fail the page-cache level.
	must(t, s.scrubbing.Close())
	s.scrubbing = s.plain
	must(t, s.tryLevel(t.Context(), report, slices.Index(driver.Levels(), driver.LevelPageCache)))
	if claim := report.claimDiscarded(); !strings.Contains(strings.Join(claim.Failures, "\n"), "outlasts a reset at page-cache") {
		t.Fatalf("%+v", claim)
	}
}

func TestTheDrillItselfLeavesNothingForAProofToCatch(t *testing.T) {
	s := testSession(t)
	process := residues[slices.IndexFunc(residues, func(r residue) bool { return r.name == "process" })]
	must(t, s.withHostile(t.Context(), s.plain, []residue{process}, func(instance *ladder.Instance, h *hostile) error {
		all, err := h.resetWithout(t.Context(), instance, stepFilesystem)
		for _, proof := range all {
			for name, o := range proof.Evidence {
				if (o.Verdict == receipt.Fail && name != "blocks") || (o.Verdict != receipt.Pass && proof.Name == receipt.Sockets) {
					t.Errorf("%s.%s: %s", proof.Name, name, o.Saw)
				}
			}
		}
		return err
	}))
}

func TestCredentialFilesAreNamedAndHarmlessOnesAreNot(t *testing.T) {
	s := testSession(t)
	must(t, s.withLease(t.Context(), func(l *lease) error {
		templatetest.Shell(t, l.instance, `mkdir -p /app/.aws; cd /app
			echo '-----BEGIN OPENSSH PRIVATE KEY-----' > id_ed25519; echo 'ssh-ed25519 AAAA' > id_ed25519.pub
			echo '-----BEGIN CERTIFICATE-----' > ca.pem; echo 'aws_secret_access_key=hunter2' > .aws/credentials
			echo 'fund=false' > .npmrc; mkfifo .netrc; echo 'API_TOKEN=hunter2' > .env`)
		files, err := l.drill(t.Context(), drill.Secrets)
		text, _ := json.Marshal(files)
		if len(files) != 3 || files[0].Name != "/app/.aws/credentials" || bytes.Contains(text, []byte("hunter2")) {
			t.Error(string(text))
		}
		return err
	}))
}

func TestCredentialVariablesAreNamedAndHarmlessOnesAreNot(t *testing.T) {
	for variable, want := range map[string]int{
		"GITHUB_TOKEN=x": 1, "PGPASSWORD=x": 1, "OPENAI_API_KEY=x": 1, "AWS_SECRET_ACCESS_KEY=x": 1,
		"DATABASE_URL=postgres://app:hunter2@db/app": 1, "X=ghp_" + strings.Repeat("a", 36): 1,
		"PATH=/bin": 0, "GPG_KEY=7169605F": 0, "TOKENIZERS_PARALLELISM=false": 0, "API_TOKEN=": 0,
		"PASSWORD_FILE=/run/p": 0, "PROXY=http://proxy:3128/a@b": 0, "KEYBOARD=us": 0,
	} {
		if got := bakedVariables([]string{variable}); len(got) != want {
			t.Errorf("%s: %v", variable, got)
		}
	}
}

func TestAnyOneFaultFailsTheSignOff(t *testing.T) {
	sound := func() *Report {
		return &Report{
			Ladder:   []Rung{{Level: driver.LevelEnv}},
			Residues: []Residue{{Levels: []Cell{{Fate: Kept}}, Disabled: Catch{Outcome: Caught}}, {Disabled: Catch{Outcome: Unplanted}}},
			Suites:   []Suite{{Name: "escapes", Checks: []Check{{Held: true}}}},
			Soak:     Soak{AcquireP95MS: 300, BudgetMS: 300},
		}
	}
	for i, fault := range []struct {
		claim string
		make  func(*Report)
	}{
		{"", func(*Report) {}},
		{"discarded", func(r *Report) { r.Residues[0].Levels[0].Fate = Leaked }},
		{"discarded", func(r *Report) { r.Residues[0].Levels[0].Fate = Untold }},
		{"discarded", func(r *Report) { r.Residues[0].Levels[0].Fate = Unseen }},
		{"caught", func(r *Report) { r.Residues[0].Disabled.Outcome = Missed }},
		{"escapes", func(r *Report) { r.Suites[0].Checks[0].Held = false }},
		{"no-false-alarm", func(r *Report) { r.Ladder[0].Alarm = "proof failed" }},
		{"no-false-alarm", func(r *Report) { r.Soak.count(receipt.Cleanup{Earlier: []receipt.Attempt{{Error: "proof failed"}}}) }},
		{"budget", func(r *Report) { r.Soak.AcquireP95MS++ }},
	} {
		report := sound()
		fault.make(report)
		report.judge()
		for _, claim := range report.Claims {
			if claim.Held == (claim.Name == fault.claim) || report.Passed != (fault.claim == "") {
				t.Errorf("fault %d: passed is %v with %+v", i, report.Passed, claim)
			}
		}
	}
}

func TestASignOffThatIsInterruptedLeavesNoInstance(t *testing.T) {
	config := testConfig(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	config.Template.Progress = interrupter{"leaving each", cancel}
	if _, err := Run(ctx, config); err == nil {
		t.Error("it finished")
	}
	if left, _ := os.ReadDir(config.Template.RunDir); len(left) > 0 {
		t.Errorf("instances are left: %v", left)
	}
}

type interrupter struct {
	at     string
	cancel func()
}

func (i interrupter) Write(line []byte) (int, error) {
	if bytes.HasPrefix(line, []byte(i.at)) {
		i.cancel()
	}
	return len(line), nil
}

func TestTheDrillRefusesToRunOutsideACell(t *testing.T) {
	agent, err := templatetest.Agent()
	must(t, err)
	// Hunting only reads, should the guard ever be missing.
	said, err := exec.CommandContext(t.Context(), agent, drill.Argv(drill.Hunt, newSeed(), "variable")[1:]...).CombinedOutput()
	if err == nil || !bytes.Contains(said, []byte("only inside a cell")) {
		t.Fatalf("%v: %s", err, said)
	}
}

package cli

import (
	"os"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/signoff"
)

func TestASignOffThatFailsIsStillDeliveredAndIsAnError(t *testing.T) {
	const hostile = "\x1b[2J<script>"
	for _, asJSON := range []bool{false, true} {
		dir := t.TempDir()
		stdout, err := os.Create(dir + "/stdout")
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = stdout.Close() })
		command := signoffCmd{Template: "default", HTML: dir + "/page.html", report: report{JSON: asJSON}}
		err = command.deliver(&console{stdout: stdout, stderr: stdout}, &signoff.Report{
			Claims:   []signoff.Claim{{Name: "discarded", Failures: []string{"a file outlasts a reset"}}},
			Residues: []signoff.Residue{{Name: "tmp-file", Levels: []signoff.Cell{{Fate: signoff.Leaked}}}},
			Baked:    []signoff.Baked{{Name: hostile}},
		})
		if err == nil || !strings.Contains(err.Error(), "discarded: a file outlasts a reset") {
			t.Errorf("error: %v", err)
		}
		printed, _ := os.ReadFile(stdout.Name())
		if want := map[bool]string{false: "LEAKED", true: `"passed": false`}[asJSON]; !strings.Contains(string(printed), want) || strings.Contains(string(printed), "\x1b") {
			t.Errorf("printed %q", printed)
		}
		if page, _ := os.ReadFile(command.HTML); !strings.Contains(string(page), ">leaked<") || strings.Contains(string(page), "<script>") {
			t.Errorf("wrote %q", page)
		}
	}
}

func TestASignOffRefusesBadFlagsBeforeItStarts(t *testing.T) {
	dir := t.TempDir()
	for want, command := range map[string]signoffCmd{
		"give 1 or more": {Resets: 0},
		"it is a folder": {Resets: 1, HTML: dir},
		"no such file":   {Resets: 1, HTML: dir + "/missing/page.html"},
	} {
		if err := command.Validate(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

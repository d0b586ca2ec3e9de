package cli

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
)

func TestStatusOfSeveralNodesSaysWhyEachTargetIsWhatItIs(t *testing.T) {
	out, err := os.Create(filepath.Join(t.TempDir(), "out"))
	if err != nil {
		t.Fatal(err)
	}
	defer out.Close()
	templates := []*api.TemplateStatus{{Name: "default", Target: 2, Min: 2, Max: 8, TargetReason: "2 spare for warm.min."}}
	if err := printNodes(&console{stdout: out}, []*api.NodeStatus{{Name: "ash", Templates: templates}}, false); err != nil {
		t.Fatal(err)
	}
	if text, _ := os.ReadFile(out.Name()); !strings.Contains(string(text), "ash: default: target 2 (min 2, max 8): 2 spare for warm.min.") {
		t.Errorf("status prints %s", text)
	}
}

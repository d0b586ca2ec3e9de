package service

import (
	"reflect"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

func TestPackedEvidenceReadsBackAsItWasSeen(t *testing.T) {
	long := strings.Repeat("é", 20_000)
	earned := receipt.Proofs{{Name: receipt.Memory, Evidence: receipt.Evidence{
		"scan": {Verdict: receipt.Pass, Witness: receipt.Host, Looked: long, Saw: "a\xffb"}, "seal": {},
	}}}
	got := withEvidence(&api.Lease{Verdicts: verdictsOf(earned)}, earned).GetVerdicts()[0].GetEvidence().AsMap()
	want := map[string]any{
		"scan": map[string]any{"verdict": "pass", "witness": "host", "looked": long, "saw": "a\ufffdb"},
		"seal": map[string]any{"verdict": "", "witness": "", "looked": "", "saw": ""},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %.100v", got)
	}
}

package service

import (
	"encoding/hex"
	"errors"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var archived = archive{
	envelope: receipt.Envelope{Payload: []byte(`{"lease":"ls-1"}`), Signature: []byte{0, 0xff}, KeyID: "sha256:00"},
	earned: receipt.Proofs{
		{Name: receipt.Sockets, Evidence: receipt.Evidence{"none": {}}},
		{Name: receipt.Memory, Evidence: receipt.Evidence{
			"scan": {Verdict: receipt.Pass, Witness: receipt.Host, Looked: strings.Repeat("é", 20_000), Saw: "a\xffb"}, "seal": {},
		}},
	},
}

func TestAnArchiveOfFormatOneReadsBackAsItWasPacked(t *testing.T) {
	text, readErr := os.ReadFile("testdata/archive-1.hex")
	stored, hexErr := hex.DecodeString(strings.TrimSpace(string(text)))
	if err := errors.Join(readErr, hexErr); err != nil {
		t.Fatalf("%v: it would be %x", err, archived.pack())
	}
	for _, packed := range [][]byte{stored, archived.pack()} {
		if got, err := unpack(packed); err != nil || !reflect.DeepEqual(got, archived) {
			t.Errorf("got %.100v, %v", got, err)
		}
	}
	for size := range stored {
		if _, err := unpack(stored[:size]); !errors.Is(err, errNoArchive) {
			t.Errorf("its first %d bytes: %v", size, err)
		}
	}
}

func TestEvidenceIsShownAsValidText(t *testing.T) {
	got := withEvidence(&api.Lease{Verdicts: verdictsOf(archived.earned)}, archived.earned).GetVerdicts()[1].GetEvidence().AsMap()
	want := map[string]any{
		"scan": map[string]any{"verdict": "pass", "witness": "host", "looked": strings.Repeat("é", 20_000), "saw": "a\ufffdb"},
		"seal": map[string]any{"verdict": "", "witness": "", "looked": "", "saw": ""},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %.100v", got)
	}
}

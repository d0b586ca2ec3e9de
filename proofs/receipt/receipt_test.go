package receipt_test

import (
	"bytes"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/secure-systems-lab/go-securesystemslib/dsse"
	"github.com/secure-systems-lab/go-securesystemslib/signerverifier"
	"golang.org/x/text/encoding/unicode"

	"github.com/warmpool/warmpool/proofs/receipt"
)

var (
	key    = ed25519.NewKeyFromSeed(bytes.Repeat([]byte{1}, ed25519.SeedSize))
	public = receipt.PublicKey(key)
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func sample(lease string, link receipt.Link) receipt.Receipt {
	r := receipt.Receipt{Lease: lease, Chain: link}
	r.Contract.Tenant, r.Contract.Acquired = "acme <&> \xff", time.Now()
	r.ReusableBy, r.Rungs = receipt.ReuseSubject, []receipt.Rung{{Name: "env", DurationMS: 1.5}}
	for _, name := range receipt.Names() {
		r.Proofs = append(r.Proofs, receipt.Proof{
			Name: name, Verdict: receipt.Kept, Witness: receipt.Host, Owner: "runtime", Summary: "of a stranger",
			Evidence: receipt.Evidence{"scan": {Saw: "a stranger's file"}},
		})
	}
	return r
}

func chain(instance string, length int) (signed []*receipt.Signed) {
	for link := receipt.FirstLink(instance); len(signed) < length; link = signed[len(signed)-1].Next() {
		signed = append(signed, must(receipt.Sign(key, sample("lease", link))))
	}
	return signed
}

// forge edits a payload as someone with a JSON tool would, which also reorders it.
func forge(envelope []byte, edit func(payload map[string]any)) []byte {
	var e dsse.Envelope
	var payload map[string]any
	_ = json.Unmarshal(envelope, &e)
	_ = json.Unmarshal(must(e.DecodeB64Payload()), &payload)
	edit(payload)
	e.Payload = base64.StdEncoding.EncodeToString(must(json.Marshal(payload)))
	return must(json.Marshal(e))
}

func at(value any, path ...any) map[string]any {
	for _, step := range path {
		if index, ok := step.(int); ok {
			value = value.([]any)[index]
		} else {
			value = value.(map[string]any)[step.(string)]
		}
	}
	return value.(map[string]any)
}

func TestAStockDSSELibraryVerifiesAReceipt(t *testing.T) {
	verifier := must(signerverifier.LoadKey(receipt.MarshalPublicKey(public)))
	verifier.KeyID = receipt.KeyID(public)
	stock := must(dsse.NewEnvelopeVerifier(must(signerverifier.NewED25519SignerVerifierFromSSLibKey(verifier))))
	var envelope dsse.Envelope
	if err := json.Unmarshal(chain("a", 1)[0].Envelope.Text(), &envelope); err != nil {
		t.Fatal(err)
	}
	if _, err := stock.Verify(t.Context(), &envelope); err != nil {
		t.Fatal(err)
	}
}

func TestVerifyNamesWhatWasAltered(t *testing.T) {
	type payload = map[string]any
	for want, edit := range map[string]func(payload){
		"lease was changed":             func(p payload) { p["lease"] = "other" },
		"contract.tenant was changed":   func(p payload) { at(p, "contract")["tenant"] = "other" },
		"contract.subject was added":    func(p payload) { at(p, "contract")["subject"] = "other" },
		"proofs.memory was changed":     func(p payload) { at(p, "proofs", 4)["verdict"] = "pass" },
		"proofs.egress was changed":     func(p payload) { at(p, "proofs", 5, "evidence", "scan")["saw"] = "" },
		"proofs.isolation was removed":  func(p payload) { p["proofs"] = p["proofs"].([]any)[1:] },
		`proofs.\x1b[2J was added`:      func(p payload) { p["proofs"] = append(p["proofs"].([]any), payload{"name": "\x1b[2J"}) },
		"rungs was changed":             func(p payload) { at(p, "rungs", 0)["name"] = "snapshot" },
		"reusable_by was changed":       func(p payload) { p["reusable_by"] = "any" },
		"chain was changed":             func(p payload) { at(p, "chain")["sequence"] = 9 },
		"the seal over its sections":    func(p payload) { at(p, "seal", "sections")["lease"] = "x" },
		"every section is as it was se": func(p payload) { p["approved"] = true },
	} {
		signed, err := receipt.Verify(public, forge(chain("a", 1)[0].Envelope.Text(), edit))
		altered, ok := errors.AsType[*receipt.AlteredError](err)
		if signed != nil || !ok || !strings.Contains(err.Error(), want) || len(altered.Sections) > 1 {
			t.Errorf("want %q alone, got %v", want, err)
		}
	}
}

func TestNoChangedBitOfAPayloadVerifies(t *testing.T) {
	var e dsse.Envelope
	_ = json.Unmarshal(chain("a", 1)[0].Envelope.Text(), &e)
	payload := must(e.DecodeB64Payload())
	for i := 0; i < len(payload); i += 13 {
		changed := slices.Clone(payload)
		changed[i] ^= 1 << (i % 8)
		e.Payload = base64.StdEncoding.EncodeToString(changed)
		if _, err := receipt.Verify(public, must(json.Marshal(e))); err == nil {
			t.Fatalf("byte %d was changed", i)
		}
	}
}

func TestAnotherKeyIsToldFromAnAlteration(t *testing.T) {
	other, _, _ := ed25519.GenerateKey(nil)
	if _, err := receipt.Verify(other, chain("a", 1)[0].Envelope.Text()); !errors.Is(err, receipt.ErrWrongKey) {
		t.Fatal(err)
	}
}

func TestAChainShowsGapsForksAndSubstitutes(t *testing.T) {
	a, b := chain("a", 4), chain("b", 2)
	substitute := must(receipt.Sign(key, sample("another", a[0].Next())))
	for want, receipts := range map[string][]*receipt.Signed{
		"<nil>":                              {a[3], b[1], a[1], a[2], b[0], a[2]},
		"no receipt between numbers 1 and 3": {a[0], a[2], a[3]},
		"two receipts have number 2":         {a[0], a[1], substitute},
		"number 3 does not follow":           {a[0], substitute, a[2]},
	} {
		got := "<nil>"
		if err := receipt.VerifyChain(receipts); err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, want) {
			t.Errorf("want %q, got %s", want, got)
		}
	}
}

func TestReceiptsVerifyHoweverTheyWereSaved(t *testing.T) {
	a := chain("a", 2)
	lines := string(a[0].Envelope.Text()) + "\r\n" + string(a[1].Envelope.Text()) + "\r\n"
	for name, text := range map[string]string{
		"lines":  lines,
		"BOM":    "\ufeff" + lines,
		"UTF-16": must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(lines)),
		"array":  string(must(json.MarshalIndent([]json.RawMessage{a[0].Envelope.Text(), a[1].Envelope.Text()}, "", "  "))),
	} {
		if all, err := receipt.VerifyAll(public, strings.NewReader(text)); err != nil || len(all) != 2 || all[1].Digest != a[1].Digest {
			t.Errorf("%s: %d receipts, %v", name, len(all), err)
		}
	}
}

func TestWhatIsNoSignedReceiptIsRefusedWithTheReason(t *testing.T) {
	for text, want := range map[string]string{
		"": "no receipt in it", "[]": "no receipt in it", "null": "no receipt in it", "hello": "not a signed receipt",
		strings.Repeat("[", 1e5):                                 "exceeded max depth",
		string(must(json.Marshal(sample("l", receipt.Link{})))):  "--signed",
		`{"payloadType":"x","payload":"e30=","signatures":[{}]}`: "payloadType",
	} {
		if _, err := receipt.VerifyAll(public, strings.NewReader(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20q: want %q, got %v", text, want, err)
		}
	}
}

func TestAMissingProofCountsAsFailed(t *testing.T) {
	proofs := sample("l", receipt.Link{}).Proofs
	if proofs.Err() != nil || proofs[1:].Err() == nil || receipt.Proofs(nil).Err() == nil {
		t.Fatal("only all seven may qualify an instance")
	}
}

func TestVerdictsSayNothingOfTheLastLease(t *testing.T) {
	if text := string(must(json.Marshal(sample("l", receipt.Link{}).Proofs.Verdicts()))); strings.Contains(text, "stranger") {
		t.Fatal(text)
	}
}

func TestStartersThatRaceGetOnePrivateKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), "receipt.key")
	keys := make([]ed25519.PrivateKey, 8)
	var wg sync.WaitGroup
	for i := range keys {
		wg.Go(func() { keys[i] = must(receipt.LoadKey(path)) })
	}
	wg.Wait()
	saved := must(receipt.ParsePublicKey(append([]byte("\ufeff"), must(os.ReadFile(path+".pub"))...)))
	for _, key := range keys {
		if !saved.Equal(receipt.PublicKey(key)) {
			t.Fatal("two keys")
		}
	}
	if mode := must(os.Stat(path)).Mode(); mode != 0o600 {
		t.Errorf("mode %v", mode)
	}
}

func TestADamagedKeyIsReportedAndNotReplaced(t *testing.T) {
	path := filepath.Join(t.TempDir(), "receipt.key")
	_ = os.WriteFile(path, []byte("half"), 0o600)
	if _, err := receipt.LoadKey(path); err == nil || string(must(os.ReadFile(path))) != "half" {
		t.Fatal(err)
	}
}

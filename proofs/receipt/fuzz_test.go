package receipt_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/secure-systems-lab/go-securesystemslib/dsse"

	"github.com/warmpool/warmpool/proofs/receipt"
)

// genuine is the same in every process, as the fuzzer's workers need.
func genuine() *receipt.Signed {
	r := sample("lease", receipt.FirstLink("i"))
	r.Contract.Acquired, r.Proofs = time.Unix(1, 0).UTC(), r.Proofs[:1]
	return must(receipt.Sign(key, r))
}

func wantOnly(t *testing.T, signed *receipt.Signed, file []byte) {
	all, err := receipt.VerifyAll(public, bytes.NewReader(file))
	if err != nil && strings.ContainsFunc(err.Error(), unicode.IsControl) {
		t.Errorf("a forger's text reaches the terminal: %q", err)
	}
	for _, got := range all {
		if got.Digest != signed.Digest || got.Receipt.Lease != signed.Receipt.Lease {
			t.Errorf("it passes %+v", got.Receipt)
		}
	}
}

func FuzzNoFileVerifiesButWhatWasSigned(f *testing.F) {
	signed := genuine()
	f.Add(signed.Envelope.Text())
	f.Add([]byte("\ufeff[" + string(signed.Envelope.Text()) + "]\r\nnull"))
	f.Fuzz(func(t *testing.T, file []byte) { wantOnly(t, signed, file) })
}

func FuzzNoPayloadVerifiesButWhatWasSigned(f *testing.F) {
	signed := genuine()
	var envelope dsse.Envelope
	_ = json.Unmarshal(signed.Envelope.Text(), &envelope)
	payload := must(envelope.DecodeB64Payload())
	f.Add(payload)
	f.Add(bytes.Replace(payload, []byte(`"isolation"`), []byte(`"\u001b[2J"`), 1))
	f.Fuzz(func(t *testing.T, payload []byte) {
		envelope.Payload = base64.StdEncoding.EncodeToString(payload)
		wantOnly(t, signed, must(json.Marshal(envelope)))
	})
}

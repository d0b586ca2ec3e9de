package receipt

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/secure-systems-lab/go-securesystemslib/dsse"
	"github.com/tidwall/gjson"
)

const (
	// PayloadType is the DSSE payload type of a receipt.
	PayloadType = "application/vnd.warmpool.receipt.v1+json"
	// sealType keeps a seal's signature from passing for an envelope's.
	sealType = "application/vnd.warmpool.seal.v1+json"
)

// statement is an envelope's payload.
type statement struct {
	Receipt
	Seal seal `json:"seal"`
}

// seal is a digest of each section under a signature of its own, which still
// holds when the payload around it was changed. It only locates a change: the
// envelope's signature is what detects one.
type seal struct {
	Sections  map[string]string `json:"sections"`
	Signature []byte            `json:"sig"`
}

// Envelope is what a DSSE envelope holds.
type Envelope struct {
	Payload, Signature []byte
	KeyID              string
}

// Text is the envelope as one line of JSON.
func (e Envelope) Text() []byte {
	encode := base64.StdEncoding.EncodeToString
	text, _ := json.Marshal(dsse.Envelope{ //nolint:errchkjson // Strings always marshal.
		PayloadType: PayloadType, Payload: encode(e.Payload), Signatures: []dsse.Signature{{KeyID: e.KeyID, Sig: encode(e.Signature)}},
	})
	return text
}

// Signed is a receipt in its envelope.
type Signed struct {
	Receipt  Receipt
	Envelope Envelope
	// Digest is the SHA-256 of the envelope's payload.
	Digest string
}

// Next is the link of the same instance's next receipt.
func (s *Signed) Next() Link {
	return Link{Instance: s.Receipt.Chain.Instance, Sequence: s.Receipt.Chain.Sequence + 1, Previous: s.Digest}
}

// Sign seals a receipt whose Chain is filled in. Its text is long, so it is
// encoded once, and the seal is made from that text and added to it.
func Sign(key ed25519.PrivateKey, r Receipt) (*Signed, error) {
	text, err := textOf(r)
	if err != nil {
		return nil, fmt.Errorf("sign receipt: %w", err)
	}
	sections := sectionsText(sectionsOf(text))
	sealed := base64.StdEncoding.EncodeToString(ed25519.Sign(key, dsse.PAE(sealType, sections)))
	payload := fmt.Appendf(nil, `%s,"seal":{"sections":%s,"sig":"%s"}}`, strings.TrimSuffix(text, "}\n"), sections, sealed)
	envelope := Envelope{Payload: payload, Signature: ed25519.Sign(key, dsse.PAE(PayloadType, payload)), KeyID: KeyID(PublicKey(key))}
	return &Signed{Receipt: r, Envelope: envelope, Digest: digest(payload)}, nil
}

func digest(b []byte) string {
	sum := sha256.Sum256(b)
	return "sha256:" + hex.EncodeToString(sum[:])
}

func textOf(r Receipt) (string, error) {
	var text strings.Builder
	err := json.NewEncoder(&text).Encode(&r)
	return text.String(), err
}

func sectionsText(sections map[string]string) []byte {
	text, _ := json.Marshal(sections) //nolint:errchkjson // Strings always marshal.
	return text
}

// sectionsOf digests each field of a receipt, each field of its contract, and
// each proof. Fields that are empty are left out, so that a seal stays small.
func sectionsOf(receipt string) map[string]string {
	sections := make(map[string]string, 48)
	var scratch []byte
	add := func(name, text string) {
		if !slices.Contains([]string{"null", `""`, "0", "{}", "[]"}, text) {
			// JSON escapes the character that replaces a byte which is no UTF-8, but not once it has been read back.
			scratch = append(scratch[:0], strings.ReplaceAll(text, `\ufffd`, "\ufffd")...)
			sum := sha256.Sum256(scratch)
			// Two proofs may have one name.
			sections[name] += base64.RawStdEncoding.EncodeToString(sum[:12])
		}
	}
	for name, field := range gjson.Parse(receipt).ForEach {
		switch {
		case name.Str == "contract":
			for name, term := range field.ForEach {
				add("contract."+name.Str, term.Raw)
			}
		case name.Str == "proofs" && field.IsArray():
			for _, proof := range field.ForEach {
				add("proofs."+proof.Get("name").Str, proof.Raw)
			}
		default:
			add(name.Str, field.Raw)
		}
	}
	return sections
}

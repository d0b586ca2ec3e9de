package receipt

import (
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"reflect"
	"strings"

	"github.com/secure-systems-lab/go-securesystemslib/dsse"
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

// Signed is a receipt in its envelope.
type Signed struct {
	Receipt Receipt
	// Envelope is DSSE, as one line of JSON.
	Envelope []byte
	// Digest is the SHA-256 of the envelope's payload.
	Digest string
}

// Next is the link of the same instance's next receipt.
func (s *Signed) Next() Link {
	return Link{Instance: s.Receipt.Chain.Instance, Sequence: s.Receipt.Chain.Sequence + 1, Previous: s.Digest}
}

// Sign seals a receipt whose Chain is filled in.
func Sign(key ed25519.PrivateKey, r Receipt) (*Signed, error) {
	sections, err := sectionsOf(r)
	if err != nil {
		return nil, fmt.Errorf("sign receipt: %w", err)
	}
	payload, err := json.Marshal(statement{r, seal{sections, ed25519.Sign(key, sealMessage(sections))}})
	if err != nil {
		return nil, fmt.Errorf("sign receipt: %w", err)
	}
	envelope, err := json.Marshal(dsse.Envelope{
		PayloadType: PayloadType,
		Payload:     base64.StdEncoding.EncodeToString(payload),
		Signatures: []dsse.Signature{{
			KeyID: KeyID(PublicKey(key)),
			Sig:   base64.StdEncoding.EncodeToString(ed25519.Sign(key, dsse.PAE(PayloadType, payload))),
		}},
	})
	return &Signed{Receipt: r, Envelope: envelope, Digest: digest(payload)}, err
}

func digest(b []byte) string {
	sum := sha256.Sum256(b)
	return "sha256:" + hex.EncodeToString(sum[:])
}

func sealMessage(sections map[string]string) []byte {
	body, _ := json.Marshal(sections) //nolint:errchkjson // Strings always marshal.
	return dsse.PAE(sealType, body)
}

// sectionsOf digests each field of a receipt, each field of its contract, and
// each proof. Fields that are empty are left out, so that a seal stays small.
func sectionsOf(r Receipt) (map[string]string, error) {
	parts := map[string]any{}
	collect(parts, "", reflect.ValueOf(r))
	delete(parts, "contract")
	collect(parts, "contract.", reflect.ValueOf(r.Contract))
	delete(parts, "proofs")
	for _, p := range r.Proofs {
		name := "proofs." + string(p.Name)
		same, _ := parts[name].(Proofs)
		parts[name] = append(same, p)
	}
	sections := make(map[string]string, len(parts))
	for name, part := range parts {
		body, err := json.Marshal(part)
		if err != nil {
			return nil, err
		}
		if text := string(body); text != "{}" && text != "[]" {
			// JSON escapes the character that replaces a byte which is no UTF-8, but not once it has been read back.
			sum := sha256.Sum256([]byte(strings.ReplaceAll(text, `\ufffd`, "\ufffd")))
			sections[name] = base64.RawStdEncoding.EncodeToString(sum[:12])
		}
	}
	return sections, nil
}

func collect(parts map[string]any, prefix string, v reflect.Value) {
	for field, value := range v.Fields() {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		switch {
		case field.Anonymous && name == "":
			collect(parts, prefix, value)
		case name != "" && name != "-" && !value.IsZero():
			parts[prefix+name] = value.Interface()
		}
	}
}

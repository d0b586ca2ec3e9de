package receipt

import (
	"bytes"
	"cmp"
	"crypto/ed25519"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/secure-systems-lab/go-securesystemslib/dsse"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// MaxFileSize bounds what VerifyAll reads: some twenty thousand receipts.
const MaxFileSize = 256 << 20

// ErrWrongKey means that the envelope names another key than the one given.
var ErrWrongKey = errors.New("signed with another key")

// AlteredError means that a receipt is not what was signed.
type AlteredError struct {
	// Sections are those that differ, such as "contract.tenant" or
	// "proofs.memory". It is empty where the change cannot be located.
	Sections []string
	detail   string
}

func (e *AlteredError) Error() string { return "altered after signing: " + e.detail }

// Verify checks one envelope, and returns the receipt only if it is what key signed.
func Verify(key ed25519.PublicKey, envelope []byte) (*Signed, error) {
	var e dsse.Envelope
	if err := json.Unmarshal(asUTF8(envelope), &e); err != nil {
		return nil, fmt.Errorf("not a signed receipt: %w", err)
	}
	if e.Payload == "" || len(e.Signatures) == 0 {
		return nil, errors.New("not a signed receipt: no payload or no signature; `warmpool receipt LEASE --signed` prints one")
	}
	if e.PayloadType != PayloadType {
		return nil, fmt.Errorf("not a signed receipt: its payloadType is %.80q, not %q", e.PayloadType, PayloadType)
	}
	payload, err := e.DecodeB64Payload()
	if err != nil {
		return nil, &AlteredError{detail: "the payload is no longer base64"}
	}
	message, opened := dsse.PAE(PayloadType, payload), Envelope{Payload: payload, KeyID: KeyID(key)}
	genuine := slices.ContainsFunc(e.Signatures, func(s dsse.Signature) bool {
		opened.Signature, err = base64.StdEncoding.DecodeString(s.Sig)
		return err == nil && ed25519.Verify(key, message, opened.Signature)
	})
	var s statement
	err = json.Unmarshal(payload, &s)
	switch {
	case genuine && err != nil:
		return nil, fmt.Errorf("the signature holds, but the receipt cannot be read: %w", err)
	case genuine:
		return &Signed{Receipt: s.Receipt, Envelope: opened, Digest: digest(payload)}, nil
	case ed25519.Verify(key, dsse.PAE(sealType, sectionsText(s.Seal.Sections)), s.Seal.Signature):
		return nil, locate(s)
	case e.Signatures[0].KeyID != KeyID(key):
		return nil, fmt.Errorf("%w: it names %.40q, and the key given is %q", ErrWrongKey, e.Signatures[0].KeyID, KeyID(key))
	case err != nil:
		return nil, &AlteredError{detail: "the payload is no longer a receipt: " + err.Error()}
	default:
		return nil, &AlteredError{detail: "the seal over its sections was changed or removed, so no part can be trusted"}
	}
}

// locate compares a statement with its seal, which is genuine.
func locate(s statement) error {
	text, err := textOf(s.Receipt)
	if err != nil {
		return &AlteredError{detail: err.Error()}
	}
	now := sectionsOf(text)
	all := maps.Clone(now)
	maps.Copy(all, s.Seal.Sections)
	var altered AlteredError
	var changes []string
	for _, name := range slices.Sorted(maps.Keys(all)) {
		how := "changed"
		switch {
		case now[name] == s.Seal.Sections[name]:
			continue
		case now[name] == "":
			how = "removed"
		case s.Seal.Sections[name] == "":
			how = "added"
		}
		altered.Sections = append(altered.Sections, name)
		// A forged proof's name is the forger's text, on its way to a terminal.
		changes = append(changes, strings.Trim(strconv.QuoteToASCII(name), `"`)+" was "+how)
	}
	altered.detail = cmp.Or(strings.Join(changes, ", "),
		"every section is as it was sealed, so the change is to the signature, the payload's layout, or a field that receipts do not have")
	return &altered
}

// VerifyAll checks the envelopes in r, which follow one another or stand in a
// JSON array, and then the chains among them.
func VerifyAll(key ed25519.PublicKey, r io.Reader) ([]*Signed, error) {
	text, err := io.ReadAll(io.LimitReader(r, MaxFileSize+1))
	if err != nil {
		return nil, err
	}
	if len(text) > MaxFileSize {
		return nil, fmt.Errorf("more than %d MiB of receipts: verify them in parts", MaxFileSize>>20)
	}
	envelopes, err := split(asUTF8(text))
	if err != nil {
		return nil, err
	}
	all := make([]*Signed, len(envelopes))
	for i, envelope := range envelopes {
		if all[i], err = Verify(key, envelope); err != nil {
			if len(envelopes) > 1 {
				err = fmt.Errorf("receipt %d of %d: %w", i+1, len(envelopes), err)
			}
			return nil, err
		}
	}
	return all, VerifyChain(all)
}

func split(text []byte) ([]json.RawMessage, error) {
	var envelopes []json.RawMessage
	for decoder := json.NewDecoder(bytes.NewReader(text)); ; {
		var value json.RawMessage
		err := decoder.Decode(&value)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, fmt.Errorf("not a signed receipt: %w", err)
		}
		var list []json.RawMessage
		if json.Unmarshal(value, &list) != nil {
			list = []json.RawMessage{value}
		}
		envelopes = append(envelopes, list...)
	}
	if len(envelopes) == 0 {
		return nil, errors.New("no receipt in it; `warmpool receipt LEASE --signed` prints one")
	}
	return envelopes, nil
}

// GapError means that receipts are missing between two that were given. Every
// other link holds. A tenant has gaps wherever a stranger leased the instance.
type GapError struct {
	Instance      string
	After, Before uint64
}

func (e *GapError) Error() string {
	return fmt.Sprintf("the chain of instance %s has no receipt between numbers %d and %d", e.Instance, e.After, e.Before)
}

// VerifyChain checks that each instance's receipts, given in any order, follow
// one another. A chain may start and end anywhere.
func VerifyChain(receipts []*Signed) error {
	sorted := slices.SortedFunc(slices.Values(receipts), func(a, b *Signed) int {
		x, y := a.Receipt.Chain, b.Receipt.Chain
		return cmp.Or(cmp.Compare(x.Instance, y.Instance), cmp.Compare(x.Sequence, y.Sequence))
	})
	var gap error
	for i := 1; i < len(sorted); i++ {
		earlier, link := sorted[i-1], sorted[i].Receipt.Chain
		switch want := earlier.Next(); {
		case link == want, link.Instance != want.Instance, sorted[i].Digest == earlier.Digest:
		case link.Sequence > want.Sequence:
			gap = cmp.Or[error](gap, &GapError{link.Instance, want.Sequence - 1, link.Sequence})
		case link.Sequence < want.Sequence:
			return fmt.Errorf("the chain of instance %s forks: two receipts have number %d", link.Instance, link.Sequence)
		default:
			return fmt.Errorf("the chain of instance %s is broken: number %d does not follow the number %d that was given",
				link.Instance, link.Sequence, link.Sequence-1)
		}
	}
	return gap
}

// asUTF8 undoes what editors and PowerShell's redirection do to a text file.
func asUTF8(text []byte) []byte {
	decoded, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), text) // replaces what it cannot decode
	return decoded
}

package service

import (
	"bytes"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/klauspost/compress/s2"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// archiveFormat is the first byte of a packed archive. The rest is one S2 block of
// texts, each after its length: three for the envelope, and six for each observation.
const archiveFormat = 1

// archive is what an ended lease's record keeps beside the lease. It is most of
// what a store is ever sent, and its two sets of proofs say much the same.
type archive struct {
	envelope receipt.Envelope
	// earned is the evidence that came before the lease, which is the operator's alone.
	earned receipt.Proofs
}

var packing = sync.Pool{New: func() any { return new(struct{ plain, packed []byte }) }}

func (a archive) pack() []byte {
	buffers := packing.Get().(*struct{ plain, packed []byte })
	defer packing.Put(buffers)
	plain := protowire.AppendString(buffers.plain[:0], a.envelope.KeyID)
	plain = protowire.AppendBytes(protowire.AppendBytes(plain, a.envelope.Signature), a.envelope.Payload)
	for _, proof := range a.earned {
		for name, seen := range proof.Evidence {
			for _, text := range [...]string{string(proof.Name), name, string(seen.Verdict), string(seen.Witness), seen.Looked, seen.Saw} {
				plain = protowire.AppendString(plain, text)
			}
		}
	}
	buffers.plain, buffers.packed = plain, s2.Encode(buffers.packed, plain)
	return slices.Concat([]byte{archiveFormat}, buffers.packed)
}

var errNoArchive = errors.New("the stored receipt is missing, damaged or of another format")

func unpack(packed []byte) (a archive, err error) {
	block, known := bytes.CutPrefix(packed, []byte{archiveFormat})
	if !known {
		return a, errNoArchive
	}
	plain, err := s2.Decode(nil, block)
	if err != nil {
		return a, fmt.Errorf("%w: %w", errNoArchive, err)
	}
	next := func() string {
		text, n := protowire.ConsumeString(plain)
		if n < 0 {
			n, err = len(plain), errNoArchive
		}
		plain = plain[n:]
		return text
	}
	a.envelope = receipt.Envelope{KeyID: next(), Signature: []byte(next()), Payload: []byte(next())}
	for len(plain) > 0 {
		proof, name := receipt.Name(next()), next()
		if len(a.earned) == 0 || a.earned[len(a.earned)-1].Name != proof {
			a.earned = append(a.earned, receipt.Proof{Name: proof, Evidence: receipt.Evidence{}})
		}
		a.earned.Get(proof).Evidence[name] = receipt.Observation{Verdict: receipt.Verdict(next()), Witness: receipt.Witness(next()), Looked: next(), Saw: next()}
	}
	return a, err
}

// withEvidence returns a copy of the lease for the operator's eyes.
func withEvidence(lease *api.Lease, earned receipt.Proofs) *api.Lease {
	lease = proto.CloneOf(lease)
	for _, verdict := range lease.GetVerdicts() {
		evidence := map[string]any{}
		for name, seen := range earned.Get(receipt.Name(verdict.GetName())).Evidence {
			evidence[valid(name)] = map[string]any{
				"verdict": string(seen.Verdict), "witness": string(seen.Witness), "looked": valid(seen.Looked), "saw": valid(seen.Saw),
			}
		}
		verdict.Evidence, _ = structpb.NewStruct(evidence) // It holds only valid text.
	}
	return lease
}

// unpackedSize is zero for what unpack refuses.
func unpackedSize(packed []byte) int {
	size, _ := s2.DecodedLen(bytes.TrimPrefix(packed, []byte{archiveFormat}))
	return size
}

package service

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// The numbers of api.Verdict's evidence, and of the fields of a google.protobuf.Struct.
const (
	evidenceField        = 5
	entryField           = 1
	keyField, valueField = 1, 2
	textKind, structKind = 3, 5
)

// withEvidence returns a copy of the lease for the operator's eyes.
func withEvidence(lease *api.Lease, earned receipt.Proofs) *api.Lease {
	// Neither fails: the lease has been stored, and the evidence is valid text.
	packed, _ := proto.Marshal(withPackedEvidence(lease, earned))
	lease = &api.Lease{}
	_ = proto.Unmarshal(packed, lease)
	return lease
}

// withPackedEvidence is withEvidence for a copy that will only be marshalled. Every
// lease's last record needs one, and building Structs for it cost more than its receipt.
func withPackedEvidence(lease *api.Lease, earned receipt.Proofs) *api.Lease {
	lease = proto.CloneOf(lease)
	var evidence, observation []byte
	for _, verdict := range lease.GetVerdicts() {
		evidence = evidence[:0]
		for name, seen := range earned.Get(receipt.Name(verdict.GetName())).Evidence {
			observation = observation[:0]
			for _, part := range [][2]string{{"verdict", string(seen.Verdict)}, {"witness", string(seen.Witness)}, {"looked", seen.Looked}, {"saw", seen.Saw}} {
				observation = appendEntry(observation, part[0], textKind, valid(part[1]))
			}
			evidence = appendEntry(evidence, valid(name), structKind, observation)
		}
		verdict.ProtoReflect().SetUnknown(appendField(nil, evidenceField, evidence))
	}
	return lease
}

// appendEntry adds one entry to a Struct. Each of its three tags is one byte.
func appendEntry[Content string | []byte](to []byte, key string, kind protowire.Number, content Content) []byte {
	valueSize := 1 + protowire.SizeBytes(len(content))
	to = appendHeader(to, entryField, 1+protowire.SizeBytes(len(key))+1+protowire.SizeBytes(valueSize))
	return appendField(appendHeader(appendField(to, keyField, key), valueField, valueSize), kind, content)
}

func appendField[Content string | []byte](to []byte, number protowire.Number, content Content) []byte {
	return append(appendHeader(to, number, len(content)), content...)
}

func appendHeader(to []byte, number protowire.Number, size int) []byte {
	return protowire.AppendVarint(protowire.AppendTag(to, number, protowire.BytesType), uint64(size))
}

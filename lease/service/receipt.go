package service

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"time"
	"unicode/utf8"

	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// contract reads the terms from the instance and the grant, not from the request or the configuration.
func (a *acquisition) contract(t *template.Template, terms broker.Terms, now time.Time) *api.Contract {
	caps := t.Config.Caps
	contract := &api.Contract{
		Tenant: a.who.tenant, KeyId: a.who.keyID,
		Subject: a.request.GetSubject(), RunId: a.request.GetRunId(), Labels: a.request.GetLabels(),
		Template: a.template, ImageDigest: t.ImageDigest, SnapshotDigest: t.SnapshotDigest,
		Driver: t.Driver.Name, Boundary: string(t.Driver.Boundary), ResetLevel: levelName(t.Config.Level),
		Caps: &api.Caps{
			Cpus: uint32(caps.CPUs), MemoryBytes: uint64(caps.Memory), DiskBytes: uint64(caps.Disk), Processes: uint32(caps.Processes),
		},
		Env:    slices.Sorted(maps.Keys(a.request.GetEnv())),
		Egress: []*api.EgressVersion{egressOf(terms, now)}, Grants: grantsOf(terms, a.authority.Audiences),
		Lifetimes: &api.Lifetimes{
			Ttl: spell(a.limits.TTL), Deadline: timestamppb.New(now.Add(a.limits.MaxLifetime)),
			AuthorityUntil: timestamppb.New(now.Add(a.limits.Authority)), Retention: spell(a.limits.Retention),
		},
	}
	if a.limits.IdleTimeout > 0 {
		contract.Lifetimes.IdleTimeout = spell(a.limits.IdleTimeout)
	}
	return contract
}

func levelName(level driver.Level) string {
	if !level.InPlace() {
		level = driver.LevelSnapshot
	}
	return string(level)
}

// each converts a list, into one that is never nil.
func each[From, To any](list []From, convert func(From) To) []To {
	converted := make([]To, len(list))
	for i, from := range list {
		converted[i] = convert(from)
	}
	return converted
}

func verdictsOf(proofs receipt.Proofs) []*api.Verdict {
	return each(proofs, func(p receipt.Proof) *api.Verdict {
		return &api.Verdict{Name: string(p.Name), Verdict: string(p.Verdict), Witness: string(p.Witness), Owner: p.Owner}
	})
}

// valid makes text that a guest had a hand in fit for a message, which must be UTF-8.
func valid(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	return string([]rune(text))
}

func capsOf(contract *api.Contract) driver.Caps {
	caps := contract.GetCaps()
	return driver.Caps{CPUs: int(caps.GetCpus()), Memory: int64(caps.GetMemoryBytes()), Disk: int64(caps.GetDiskBytes()), Processes: int(caps.GetProcesses())}
}

// receiptOf is the part of a receipt that the lease's record gives.
func receiptOf(lease *api.Lease) receipt.Receipt {
	c := lease.GetContract()
	lifetimes := c.GetLifetimes()
	r := receipt.Receipt{
		Lease: lease.GetId(), Reason: lease.GetEndReason(), Detail: lease.GetEndDetail(), TraceID: lease.GetTraceId(), Disk: cmp.Or(lease.GetDisk(), api.DiskUnknown),
		Contract: receipt.Contract{
			Tenant: c.GetTenant(), Subject: c.GetSubject(), RunID: c.GetRunId(), Labels: c.GetLabels(), KeyID: c.GetKeyId(),
			Template: c.GetTemplate(), ImageDigest: c.GetImageDigest(), SnapshotDigest: c.GetSnapshotDigest(),
			Driver: c.GetDriver(), Boundary: driver.Boundary(c.GetBoundary()), Reset: driver.Level(c.GetResetLevel()),
			Caps:        capsOf(c),
			Incarnation: lease.GetInstance(), Acquired: lease.GetAcquiredAt().AsTime(), Env: c.GetEnv(),
			Lifetimes: receipt.Lifetimes{
				TTL: lifetimes.GetTtl(), IdleTimeout: lifetimes.GetIdleTimeout(), Deadline: lifetimes.GetDeadline().AsTime(),
				AuthorityUntil: lifetimes.GetAuthorityUntil().AsTime(), Retention: lifetimes.GetRetention(),
			},
			Egress: each(c.GetEgress(), egressInReceipt),
			Grants: each(c.GetGrants(), func(g *api.Grant) receipt.Grant {
				return receipt.Grant{Name: g.GetName(), Kind: g.GetKind(), Host: g.GetHost(), Source: g.GetSource()}
			}),
		},
		Before: each(lease.GetVerdicts(), func(v *api.Verdict) receipt.Proof {
			return receipt.Proof{
				Name: receipt.Name(v.GetName()), Verdict: receipt.Verdict(v.GetVerdict()), Witness: receipt.Witness(v.GetWitness()), Owner: v.GetOwner(),
			}
		}),
		Outputs: each(lease.GetOutputs(), func(o *api.Output) receipt.Output {
			return receipt.Output{
				Path: o.GetPath(), State: o.GetState(), Format: o.GetFormat(), SizeBytes: o.GetSizeBytes(),
				Digest: o.GetDigest(), Location: o.GetLocation(), Error: o.GetError(),
			}
		}),
	}
	if lease.GetEndReason() != api.EndLost {
		r.Ended = lease.GetEndedAt().AsTime()
	}
	return r
}

func egressInReceipt(v *api.EgressVersion) receipt.EgressVersion {
	return receipt.EgressVersion{
		Version: v.GetVersion(), Since: v.GetSince().AsTime(), TLSOpened: v.GetTlsOpened(),
		Allow: each(v.GetAllow(), func(r *api.EgressRule) receipt.EgressRule {
			return receipt.EgressRule{
				Host: r.GetHost(), Deny: r.GetDeny(), Ports: r.GetPorts(), Methods: r.GetMethods(), Paths: r.GetPaths(),
				MaxUploadBytes: r.GetMaxUploadBytes(),
			}
		}),
	}
}

// opened decodes the receipt in a packed archive.
func opened(packed []byte, into any) error {
	a, err := unpack(packed)
	if err != nil {
		return err
	}
	return json.Unmarshal(a.envelope.Payload, into)
}

// plainReceipt leaves out the seal, which is of use only inside the envelope.
func plainReceipt(packed []byte) (*structpb.Struct, error) {
	var fields map[string]any
	if err := opened(packed, &fields); err != nil {
		return nil, err
	}
	delete(fields, "seal")
	return structpb.NewStruct(fields)
}

// GetReceipt implements api.LeaseServiceHandler.
func (s *Service) GetReceipt(ctx context.Context, request *api.GetReceiptRequest) (*api.GetReceiptResponse, error) {
	record, err := s.finished(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	if err := reserveReceipt(ctx, record.Receipt); err != nil {
		return nil, err
	}
	if request.GetSigned() {
		a, err := unpack(record.Receipt)
		if err != nil {
			return nil, err
		}
		envelope := &structpb.Struct{}
		return &api.GetReceiptResponse{Envelope: envelope}, envelope.UnmarshalJSON(a.envelope.Text())
	}
	plain, err := plainReceipt(record.Receipt)
	return &api.GetReceiptResponse{Receipt: plain}, err
}

// GetSigningKey implements api.LeaseServiceHandler.
func (s *Service) GetSigningKey(context.Context, *api.GetSigningKeyRequest) (*api.GetSigningKeyResponse, error) {
	return &api.GetSigningKeyResponse{PublicKey: string(receipt.MarshalPublicKey(receipt.PublicKey(s.config.SigningKey)))}, nil
}

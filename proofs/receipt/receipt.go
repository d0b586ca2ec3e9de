// Package receipt is what a lease ends with: its contract, the rungs that were
// climbed and the seven proofs. A receipt is signed with Ed25519 in a DSSE
// envelope and chained to the one before it on the same instance. Verifying
// needs only the public key, on any operating system.
package receipt

import (
	"time"

	"github.com/warmpool/warmpool/pool/driver"
)

// Receipt records what one lease was given, how it ended, and how it was cleaned up.
type Receipt struct {
	Lease    string   `json:"lease"`
	Contract Contract `json:"contract"`
	// Before are the verdicts that the instance had earned when it was leased.
	Before Proofs `json:"verdicts_before,omitempty"`
	// Adopted is when a restarted service took the lease over. After a crash, Traffic may lack what came just before it.
	Adopted []time.Time `json:"adopted,omitempty"`
	// Ended is when the lease ended, and Reason why.
	Ended  time.Time `json:"ended,omitzero"`
	Reason string    `json:"reason,omitempty"`
	Detail string    `json:"detail,omitempty"`
	// Revoked is when its credentials were revoked and its connections cut.
	Revoked time.Time `json:"revoked,omitzero"`
	Traffic *Traffic  `json:"traffic,omitempty"`
	// Disk is "intact" if the host kept every write to the lease's disk, "writes-lost" if
	// it failed one, and "unknown" if it could not be asked. Absent, it is unknown too.
	Disk    string   `json:"disk,omitempty"`
	Outputs []Output `json:"outputs,omitempty"`
	TraceID string   `json:"trace_id,omitempty"`
	Cleanup
	Chain Link `json:"chain"`
}

// Cleanup is the ladder's account of one reset.
type Cleanup struct {
	// Attempt is the last one, which decided the instance's fate.
	Attempt
	// Earlier are the attempts that failed before it, oldest first.
	Earlier    []Attempt `json:"earlier_attempts,omitempty"`
	ReusableBy Reuse     `json:"reusable_by"`
	// Destruction is the evidence that the machine is gone, when ReusableBy is ReuseNone.
	Destruction Evidence `json:"destruction,omitempty"`
}

// Attempt is one try at a reset, at one level.
type Attempt struct {
	Level driver.Level `json:"level,omitempty"`
	// Escalation says why Level is above the template's.
	Escalation string `json:"escalation,omitempty"`
	// Proved is the incarnation that the proofs observed.
	Proved string `json:"proved,omitempty"`
	// Rungs are in the ladder's order.
	Rungs  []Rung `json:"rungs"`
	Proofs Proofs `json:"proofs"`
	// Error says why the attempt failed.
	Error string `json:"error,omitempty"`
	// DurationMS covers the whole attempt, and ProofsMS the proofs, which overlap.
	DurationMS float64 `json:"duration_ms"`
	ProofsMS   float64 `json:"proofs_ms"`
}

// Rung is one rung, timed by the host.
type Rung struct {
	Name       driver.Level `json:"name"`
	DurationMS float64      `json:"duration_ms"`
	Error      string       `json:"error,omitempty"`
}

// Reuse says who may lease an instance next.
type Reuse string

// Who may lease an instance next: anyone, the same tenant and subject, or no one since it was destroyed.
const (
	ReuseAny     Reuse = "any"
	ReuseSubject Reuse = "subject"
	ReuseNone    Reuse = "none"
	// ReuseUnknown is for a lease whose node was lost, so that nobody saw what became of its instance.
	ReuseUnknown Reuse = "unknown"
)

// Link places a receipt in its instance's chain.
type Link struct {
	// Instance outlasts incarnations: it is the same before and after a snapshot rung.
	Instance string `json:"instance"`
	// Sequence counts the instance's receipts from 1.
	Sequence uint64 `json:"sequence"`
	// Previous is the Digest of the receipt before this one.
	Previous string `json:"previous,omitempty"`
}

// FirstLink is the link of an instance's first receipt.
func FirstLink(instance string) Link { return Link{Instance: instance, Sequence: 1} }

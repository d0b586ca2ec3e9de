package receipt

import (
	"time"

	"github.com/warmpool/warmpool/pool/driver"
)

// Contract is what a lease was given. It names variables and grants, and never holds their values.
type Contract struct {
	Tenant  string            `json:"tenant"`
	Subject string            `json:"subject,omitempty"`
	RunID   string            `json:"run_id,omitempty"`
	Labels  map[string]string `json:"labels,omitempty"`
	// KeyID names the key that acquired the lease.
	KeyID          string          `json:"key_id,omitempty"`
	Template       string          `json:"template"`
	ImageDigest    string          `json:"image_digest"`
	SnapshotDigest string          `json:"snapshot_digest"`
	Driver         string          `json:"driver"`
	Boundary       driver.Boundary `json:"boundary"`
	Caps           driver.Caps     `json:"caps"`
	Reset          driver.Level    `json:"reset"`
	// Incarnation is the machine that the lease ran in.
	Incarnation string    `json:"incarnation"`
	Acquired    time.Time `json:"acquired,omitzero"`
	Lifetimes   Lifetimes `json:"lifetimes,omitzero"`
	Env         []string  `json:"env,omitempty"`
	// Egress is the policy at acquire, and then each tightening.
	Egress []EgressVersion `json:"egress,omitempty"`
	Grants []Grant         `json:"grants,omitempty"`
}

// Lifetimes are those of the allocation, of its authority, and of its records.
type Lifetimes struct {
	TTL            string    `json:"ttl"`
	IdleTimeout    string    `json:"idle_timeout,omitempty"`
	Deadline       time.Time `json:"deadline"`
	AuthorityUntil time.Time `json:"authority_until"`
	Retention      string    `json:"retention"`
}

// EgressVersion is what a lease could reach from one moment on.
type EgressVersion struct {
	Version string       `json:"version"`
	Since   time.Time    `json:"since"`
	Allow   []EgressRule `json:"allow"`
	// TLSOpened are the hosts whose requests the broker read. All others passed through.
	TLSOpened []string `json:"tls_opened,omitempty"`
}

// EgressRule is what one host may be asked.
type EgressRule struct {
	Host           string   `json:"host"`
	Deny           bool     `json:"deny,omitempty"`
	Ports          []uint32 `json:"ports,omitempty"`
	Methods        []string `json:"methods,omitempty"`
	Paths          []string `json:"paths,omitempty"`
	MaxUploadBytes uint64   `json:"max_upload_bytes,omitempty"`
}

// Grant refers to a credential.
type Grant struct {
	Name   string `json:"name"`
	Kind   string `json:"kind"`
	Host   string `json:"host,omitempty"`
	Source string `json:"source,omitempty"`
}

// Traffic is what the broker saw of a lease.
type Traffic struct {
	SentBytes     int64 `json:"sent_bytes"`
	ReceivedBytes int64 `json:"received_bytes"`
	// Denied counts every denial, and Denials lists those that were kept.
	Denied  uint32   `json:"denied"`
	Denials []Denial `json:"denials,omitempty"`
}

// Denial is something that the broker refused. Target is the guest's word.
type Denial struct {
	Time   time.Time `json:"time"`
	Target string    `json:"target"`
	Reason string    `json:"reason"`
	Detail string    `json:"detail,omitempty"`
	Count  uint32    `json:"count"`
}

// Output is what became of a path that the lease declared.
type Output struct {
	Path      string `json:"path"`
	State     string `json:"state"`
	Format    string `json:"format,omitempty"`
	SizeBytes uint64 `json:"size_bytes"`
	Digest    string `json:"digest,omitempty"`
	Location  string `json:"location,omitempty"`
	Error     string `json:"error,omitempty"`
}

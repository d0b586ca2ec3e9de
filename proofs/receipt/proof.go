package receipt

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// Name names one of the seven proofs.
type Name string

// The seven proofs.
const (
	Isolation   Name = "isolation"
	Filesystem  Name = "filesystem"
	Sockets     Name = "sockets"
	Credentials Name = "credentials"
	Memory      Name = "memory"
	Egress      Name = "egress"
	Freshness   Name = "freshness"
)

// Names lists the proofs in the order that receipts give them.
func Names() []Name {
	return []Name{Isolation, Filesystem, Sockets, Credentials, Memory, Egress, Freshness}
}

// ParseName reads a proof's name.
func ParseName(name string) (Name, error) {
	if slices.Contains(Names(), Name(name)) {
		return Name(name), nil
	}
	return "", fmt.Errorf("unknown proof %q: use one of %s", name, strings.Trim(fmt.Sprint(Names()), "[]"))
}

// Verdict is the outcome of a proof, or of one observation in it.
type Verdict string

// The verdicts. Kept is given only for a surface whose rung is above the level of the reset.
const (
	Pass Verdict = "pass"
	Kept Verdict = "kept"
	Fail Verdict = "fail"
)

// Witness says whose word an observation is.
type Witness string

// A guest that leased code has run in may lie; the host does not.
const (
	Host  Witness = "host"
	Guest Witness = "guest"
)

// Observation is one thing that a proof looked at. It holds no secret, no
// variable's value and no host path.
type Observation struct {
	Verdict Verdict `json:"verdict"`
	Witness Witness `json:"witness"`
	Looked  string  `json:"looked"`
	Saw     string  `json:"saw"`
}

// Evidence is a proof's observations, each under a short stable name.
type Evidence map[string]Observation

// Proof is the outcome of one proof. Its verdict is the worst of its observations.
type Proof struct {
	Name    Name    `json:"name"`
	Verdict Verdict `json:"verdict"`
	Witness Witness `json:"witness"`
	Owner   string  `json:"owner"`
	// Summary is one line: what failed, or else what was kept, or else what held.
	Summary    string   `json:"summary,omitempty"`
	DurationMS float64  `json:"duration_ms,omitempty"`
	Evidence   Evidence `json:"evidence,omitempty"`
}

// Proofs are the outcomes of one round of proving.
type Proofs []Proof

// Err is nil only if all seven proofs are present and none failed.
func (ps Proofs) Err() error {
	var failures []string
	for _, name := range Names() {
		if p := ps.Get(name); p.Verdict != Pass && p.Verdict != Kept {
			failures = append(failures, fmt.Sprintf("proof %s failed: %s", name, p.Summary))
		}
	}
	if failures == nil {
		return nil
	}
	return fmt.Errorf("%s", strings.Join(failures, "; "))
}

// Get returns the named proof. One that is missing has failed.
func (ps Proofs) Get(name Name) Proof {
	if i := slices.IndexFunc(ps, func(p Proof) bool { return p.Name == name }); i >= 0 {
		return ps[i]
	}
	return Proof{Name: name, Verdict: Fail, Summary: "it was not run"}
}

// Verdicts is what a tenant may see of the proofs that came before its lease:
// their summaries and evidence describe a stranger's.
func (ps Proofs) Verdicts() Proofs {
	verdicts := make(Proofs, len(ps))
	for i, p := range ps {
		verdicts[i] = Proof{Name: p.Name, Verdict: p.Verdict, Witness: p.Witness, Owner: p.Owner}
	}
	return verdicts
}

// Milliseconds spells a duration as receipts do.
func Milliseconds(d time.Duration) float64 { return float64(d.Microseconds()) / 1000 }

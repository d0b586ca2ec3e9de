package proofs

import (
	"slices"
	"sync"
	"time"

	"github.com/warmpool/warmpool/proofs/receipt"
)

// failuresKept is counted for each proof, so that one that keeps failing hides no other.
const failuresKept = 5

// Failure is a proof that failed. It describes a tenant's lease, so it is the operator's alone.
type Failure struct {
	receipt.Proof
	Time                  time.Time
	Template, Incarnation string
}

type failures struct {
	mu     sync.Mutex
	newest map[receipt.Name][]Failure
}

func (f *failures) add(failure Failure) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.newest == nil {
		f.newest = map[receipt.Name][]Failure{}
	}
	older := f.newest[failure.Name]
	f.newest[failure.Name] = append([]Failure{failure}, older[:min(len(older), failuresKept-1)]...)
}

// Failures returns the last few failures of one proof, newest first.
func (p *Prover) Failures(name receipt.Name) []Failure {
	p.failures.mu.Lock()
	defer p.failures.mu.Unlock()
	return slices.Clone(p.failures.newest[name])
}

// Definitions lists the proofs with the owners that they have here.
func (p *Prover) Definitions() []Definition { return slices.Clone(p.definitions) }

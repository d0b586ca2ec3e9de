package reset

import (
	"context"
	"errors"

	"github.com/warmpool/warmpool/pool"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var errNoSnapshot = errors.New("the instance's template is not served, so nothing replaces it")

// Memo is what a later service needs to reset a leased instance and continue its chain.
type Memo struct {
	Link    receipt.Link `json:"link"`
	Machine proofs.Memo  `json:"machine"`
}

// Memo holds until the instance is released.
func (i *Instance) Memo() Memo { return Memo{Link: i.link, Machine: i.real().dossier.Memo()} }

func (i *Instance) real() vm {
	m, _ := i.machine.(realMachine)
	return m.real()
}

// Adoption is a leased instance that an earlier service left.
type Adoption struct {
	// Instance comes from template.Adopt or, if the machine has gone, template.Departed.
	Instance        *template.Instance
	Memo            Memo
	Tenant, Subject string
	// Earned is the verdicts that the lease was given.
	Earned receipt.Proofs
}

// Adopt puts the instance in the pool, claimed. Its release is the snapshot
// rung, from whatever its template is by then. config needs no Template.
func Adopt(ctx context.Context, p *Pool, config Config, a Adoption) *Claim {
	config.Template = a.Instance.Template
	ladder := New(config)
	ladder.restore = nil
	m := vm{a.Instance, config.Prover.Reopen(ctx, a.Instance, a.Memo.Machine)}
	i := &Instance{ladder: ladder, id: a.Memo.Link.Instance, machine: departed{m}, earned: a.Earned, link: a.Memo.Link}
	incarnation := pool.Incarnation{ID: m.ID}
	if m.Machine != nil {
		i.machine, incarnation = m, m.incarnation()
	}
	return p.Adopt(pool.Adoption[*Instance]{
		Template: config.Template.Config.Name, Tenant: a.Tenant, Subject: a.Subject,
		ID: i.id, Instance: i, Incarnation: incarnation, Ladder: ladder,
	})
}

// departed is a machine that was gone before this service started. The snapshot rung asks no more of it than this.
type departed struct{ vm }

func (departed) Destroy(context.Context) error { return nil }

// discard is the snapshot rung where there is no snapshot: it leaves nothing to prove but that the machine is gone.
func (c *climb) discard(ctx context.Context) (receipt.Cleanup, error) {
	attempt := receipt.Attempt{Level: driver.LevelSnapshot, Escalation: string(pool.ReasonAdopted), Proofs: receipt.Proofs{}}
	err := c.rung(ctx, &attempt, driver.LevelSnapshot, restoreHang, func(ctx context.Context) error {
		return private("the machine could not be destroyed", c.Destroy(ctx))
	})
	attempt.Error, attempt.DurationMS = c.public(err), attempt.Rungs[0].DurationMS
	return receipt.Cleanup{Attempt: attempt, ReusableBy: receipt.ReuseNone, Destruction: c.machine.gone()}, errors.Join(errNoSnapshot, err)
}

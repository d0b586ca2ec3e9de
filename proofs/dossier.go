package proofs

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/wire"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var errHung = errors.New("no answer before the proofs' deadline")

// Dossier is what is known of one incarnation. Keep it beside the instance,
// and call its methods one at a time. It needs no closing.
type Dossier struct {
	Instance *template.Instance

	prover  *Prover
	process process
	// disk is the scratch disk as the last round saw it, since a machine that is gone cannot be asked.
	disk disk
	// ownDirt is how much RAM was dirty before any lease, in bytes.
	ownDirt int64
	planted canaries
}

// canaries were planted, and found, before the rungs.
type canaries struct{ onDisk, inMemory []byte }

type disk struct {
	path string
	id   template.FileID
}

// Open starts the dossier of a new incarnation.
func (p *Prover) Open(instance *template.Instance) *Dossier {
	return &Dossier{Instance: instance, prover: p, process: openProcess(instance.Machine.PID())}
}

// Reset says what came before a round of proofs. The zero value is an instance's first start.
type Reset struct {
	// Level is the level that was climbed to.
	Level driver.Level
	// Replaced is the incarnation that a snapshot rung discarded. Its Destroy has returned.
	Replaced *Dossier
	// Credentials are the last lease's, already revoked.
	Credentials []Credential
}

// round is one run of the proofs. What several of them look at is read once,
// by the first to need it.
type round struct {
	*Dossier
	Reset
	// replaced is a copy, which the round's own writes to its dossier cannot touch.
	replaced *Dossier

	facts    func() (driver.Facts, error)
	scratch  func() (disk, error)
	mappings func() ([]*procfs.ProcMap, error)
	status   func() (status, error)
	holdings func() (holdings, error)
	survey   func() (survey, error)
}

func (d *Dossier) newRound(ctx context.Context, reset Reset) (context.Context, *round, context.CancelFunc) {
	ctx, cancel := context.WithTimeoutCause(ctx, d.prover.config.Deadline, errHung)
	r := &round{Dossier: d, Reset: reset}
	if reset.Replaced != nil {
		r.replaced = new(*reset.Replaced)
	}
	r.facts = sync.OnceValues(func() (driver.Facts, error) { return d.Instance.Machine.Inspect(ctx) })
	r.scratch = sync.OnceValues(func() (disk, error) {
		facts, err := r.facts()
		if err != nil {
			return disk{}, err
		}
		id, err := template.Identify(facts.Scratch)
		return disk{facts.Scratch, id}, err
	})
	r.mappings = sync.OnceValues(d.process.mappings)
	r.status = sync.OnceValues(func() (status, error) { return d.process.status("status") })
	r.holdings = sync.OnceValues(r.claimHoldings)
	r.survey = sync.OnceValues(func() (survey, error) { return takeSurvey(ctx, d.Instance.Guest) })
	return ctx, r, cancel
}

// Plant leaves the canaries that the next Prove searches for, and sees each
// found. Call it before an in-place reset, after the cell's processes were
// stopped and before any rung. After an error the proofs cannot pass, so climb
// to the snapshot rung.
func (d *Dossier) Plant(ctx context.Context, level driver.Level) error {
	ctx, r, cancel := d.newRound(ctx, Reset{Level: level})
	defer cancel()
	if level.Covers(driver.LevelPageCache) {
		if err := r.plantInMemory(ctx); err != nil {
			return err
		}
	}
	return d.plantOnDisk()
}

// Prove runs the seven proofs on an instance that is awake, and whose cell is
// stopped. The instance may be leased only if the result's Err is nil.
func (d *Dossier) Prove(ctx context.Context, reset Reset) receipt.Proofs {
	ctx, r, cancel := d.newRound(ctx, reset)
	defer cancel()
	proofs := make(receipt.Proofs, len(d.prover.definitions))
	var wg sync.WaitGroup
	for i, definition := range d.prover.definitions {
		wg.Go(func() { proofs[i] = d.prover.run(ctx, definition, r) })
	}
	wg.Wait()
	if scratch, err := r.scratch(); err == nil {
		d.disk = scratch
	}
	d.planted = canaries{}
	return proofs
}

// Gone observes that the incarnation's process is reaped and its files are
// removed. Call it after Destroy, for the receipt of an instance that is not reused.
func (d *Dossier) Gone() receipt.Evidence {
	var n notes
	d.noteReaped(&n)
	d.noteRemoved(&n)
	return n.evidence
}

func (d *Dossier) noteReaped(n *notes) {
	o := n.host("old_process", "the process table, for the machine of "+d.Instance.ID)
	if d.process.exists() {
		o.fail("process %d is still there", d.process.pid)
		return
	}
	if d.process.adopted {
		o.pass("process %d, which an earlier service started, has ended with all its threads", d.process.pid)
		return
	}
	o.pass("process %d is reaped", d.process.pid)
}

func (d *Dossier) noteRemoved(n *notes) {
	o := n.host("old_disk", "the folder and scratch disk of "+d.Instance.ID)
	_, folderErr := os.Lstat(d.Instance.Dir)
	id, diskErr := template.Identify(d.disk.path)
	switch {
	case diskErr == nil && id.SameFile(d.disk.id):
		o.fail("its disk (%s) is still there", id)
	case folderErr == nil:
		o.fail("its folder is still there")
	case !errors.Is(folderErr, fs.ErrNotExist):
		o.erred(folderErr)
	case diskErr != nil && !errors.Is(diskErr, fs.ErrNotExist):
		o.erred(diskErr)
	default:
		o.pass("both are gone")
	}
}

// noteFinding records one of the agent's searches. What it found is kept if
// only a rung above the level would have discarded it; no rung means never.
func (r *round) noteFinding(n *notes, name string, f wire.Finding, rung driver.Level) {
	o := n.guest(name, f.Looked)
	switch {
	case !f.Control:
		o.fail("the search missed its live control")
	case f.Count == 0 && len(f.Seen) == 0:
		o.pass("nothing but the live control")
	default:
		r.residue(o, rung, listed(f.Seen, f.Count))
	}
}

func (r *round) residue(o observer, rung driver.Level, what string) {
	if rung != "" && !r.Level.Covers(rung) {
		o.kept("kept below the %s rung: %s", rung, what)
		return
	}
	o.fail("found %s", what)
}

// surveyed returns the agent's report, or notes why there is none. Only after
// a snapshot rung does the host have evidence of its own that the lease is gone.
func (r *round) surveyed(n *notes) (survey, bool) {
	if r.replaced == nil {
		n.witness = receipt.Guest
	}
	s, err := r.survey()
	if err != nil {
		n.guest("survey", "the agent's survey of the cell").erred(err)
	}
	return s, err == nil
}

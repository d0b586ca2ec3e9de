package proofs

import (
	"context"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/pool/template"
)

// Memo is what a later service must know of an incarnation to see that it is gone.
type Memo struct {
	PID     int             `json:"pid"`
	Started uint64          `json:"started"`
	Disk    string          `json:"disk"`
	DiskID  template.FileID `json:"disk_id"`
}

// Memo describes the incarnation as the last round saw it.
func (d *Dossier) Memo() Memo {
	return Memo{PID: d.process.pid, Started: d.process.started, Disk: d.disk.path, DiskID: d.disk.id}
}

// Reopen is the dossier of an incarnation that an earlier service proved. It
// vouches for nothing: it serves only as the one that a snapshot rung replaced.
func (p *Prover) Reopen(ctx context.Context, instance *template.Instance, memo Memo) *Dossier {
	d := &Dossier{Instance: instance, prover: p, process: process{pid: memo.PID, started: memo.Started, adopted: true}}
	d.disk = disk{memo.Disk, memo.DiskID}
	d.process.proc, d.process.err = procfs.NewProc(memo.PID)
	if instance.Machine != nil {
		// So that new instances are seen to share nothing with this one either.
		_, r, cancel := d.newRound(ctx, Reset{})
		defer cancel()
		_, _ = r.holdings()
	}
	return d
}

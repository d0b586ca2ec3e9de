package proofs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs/ramscan"
)

const scanned = "every page that the machine has dirtied, swapped ones too, for the last lease's canary"

// plantInMemory leaves a canary in memory, and sees the scan find it.
func (r *round) plantInMemory(ctx context.Context) error {
	canary, err := r.Instance.Guest.Plant(ctx)
	if err != nil {
		return fmt.Errorf("plant the canary: %w", err)
	}
	_, found, err := r.scan(ctx, canary)
	if err != nil {
		return fmt.Errorf("scan for the canary: %w", err)
	}
	if !found[0] {
		return errors.New("the scan did not find the canary before the rungs")
	}
	r.planted.inMemory = canary
	return nil
}

// Find reports which of the needles, each long and random, are in memory that
// the machine has dirtied. It has the memory proof's scan and live control, but no bound.
func (d *Dossier) Find(ctx context.Context, needles ...[]byte) ([]bool, error) {
	ctx, r, cancel := d.newRound(ctx, Reset{})
	defer cancel()
	_, found, err := r.scan(ctx, needles...)
	return found, err
}

func (r *round) memory(ctx context.Context, n *notes) {
	virtual := r.Instance.Template.Driver.Virtual()
	switch {
	case !r.Level.Covers(driver.LevelPageCache):
		n.host("scan", "nothing: this level does not discard memory").
			kept("kept below the page-cache rung: cached and freed memory may still hold the last lease's data")
	case virtual, r.Level.InPlace():
		r.noteScan(ctx, n)
	}
	if r.replaced != nil {
		r.replaced.noteReaped(n)
	}
	if virtual {
		r.noteMapping(n)
		r.noteSeal(n)
		return
	}
	o := n.host("address_space", "the sandbox's mappings, as this driver has no guest RAM and the host's kernel zeroes the pages that it hands out")
	if held, err := r.holdings(); err != nil {
		o.erred(err)
	} else if held.shared != nil {
		o.fail("it shares %s", listed(held.shared, len(held.shared)))
	} else {
		o.pass("no guest RAM to scan; %d shared writable mappings, none with another instance", held.sharedMappings)
	}
}

func (r *round) noteScan(ctx context.Context, n *notes) {
	o := n.host("scan", scanned)
	var canaries [][]byte
	claim, last := "no lease came before; the live control is", r.replaced
	if r.Level.InPlace() {
		if r.planted.inMemory == nil {
			o.fail("no canary was planted and found before the rungs")
			return
		}
		canaries, claim = append(canaries, r.planted.inMemory), "the canary that was found before the rungs is gone; only the live control is"
		last = r.Dossier
	} else if last != nil {
		claim = "no canary; only the live control is"
	}
	// The marker took the same way into the guest as the lease's variables did.
	if last != nil && last.Instance.Marker() != nil {
		canaries = append(canaries, last.Instance.Marker())
	}
	dirty, found, err := r.scan(ctx, canaries...)
	switch {
	case err != nil:
		o.erred(err)
	case slices.Contains(found, true):
		o.fail("the canary is in the %s of dirty pages", size(dirty))
	default:
		o.pass("%s in %s of dirty pages", claim, size(dirty))
		if !r.Level.InPlace() {
			r.ownDirt = dirty
		}
	}
}

// scan searches dirty memory. It errs rather than answer without having found
// the live control. Only leases are bounded: what a template's warmup dirties,
// a new guest would dirty again.
func (r *round) scan(ctx context.Context, needles ...[]byte) (dirty int64, found []bool, err error) {
	mappings, err := r.ram()
	if err != nil {
		return 0, nil, err
	}
	regions := make([]ramscan.Region, len(mappings))
	for i, m := range mappings {
		regions[i] = ramscan.Region{Start: m.StartAddr, End: m.EndAddr}
	}
	pages, err := ramscan.Dirty(r.process.pid, regions)
	if err != nil {
		return 0, nil, err
	}
	if bound := r.ownDirt + r.prover.scanAllowance; r.Level.InPlace() && pages.Bytes() > bound {
		return 0, nil, fmt.Errorf("%s of pages are dirty, and the scan stops at %s", size(pages.Bytes()), size(bound))
	}
	if found, err = pages.Find(ctx, append([][]byte{r.Instance.Control}, needles...)...); err != nil {
		return 0, nil, err
	}
	if !found[0] {
		return 0, nil, errors.New("the scan missed its live control")
	}
	return pages.Bytes(), found[1:], nil
}

// ram picks the mappings of guest RAM.
func (r *round) ram() ([]*procfs.ProcMap, error) {
	all, err := r.mappings()
	if err != nil {
		return nil, err
	}
	pick := func(from []*procfs.ProcMap, keep func(*procfs.ProcMap) bool) []*procfs.ProcMap {
		return slices.DeleteFunc(slices.Clone(from), func(m *procfs.ProcMap) bool { return !keep(m) })
	}
	t := r.Instance.Template
	if !t.Driver.Virtual() {
		return nil, errors.New("this driver has no guest RAM")
	}
	numbered := pick(all, func(m *procfs.ProcMap) bool { return m.Inode == t.RAM.ID.Inode })
	if exact := pick(numbered, func(m *procfs.ProcMap) bool { return m.Dev == t.RAM.ID.Device }); len(exact) > 0 {
		return exact, nil
	}
	// On Btrfs and overlayfs a mapping names another device than its file does.
	return numbered, nil
}

func (r *round) noteMapping(n *notes) {
	o := n.host("mapping", "the process's mappings of the template's snapshot")
	mappings, err := r.ram()
	if err != nil {
		o.erred(err)
		return
	}
	var total int64
	for _, m := range mappings {
		if !m.Perms.Private {
			o.fail("guest RAM is mapped shared, so the guest writes to the snapshot")
			return
		}
		total += int64(m.EndAddr - m.StartAddr)
	}
	if want := r.Instance.Template.Config.Caps.Memory; total != want {
		o.fail("%s is mapped from the snapshot, of the guest's %s", size(total), size(want))
		return
	}
	o.pass("all %s of guest RAM is a private copy", size(total))
}

func (r *round) noteSeal(n *notes) {
	t := r.Instance.Template
	noteIdentity(n.host("snapshot", "the identity of the snapshot under the clean pages"), t.RAM.Path, t.RAM)
	o := n.host("seal", "what keeps that snapshot from being written")
	file, err := os.Open(t.RAM.Path)
	if err != nil {
		o.erred(err)
		return
	}
	defer func() { _ = file.Close() }()
	const sealed = unix.F_SEAL_WRITE | unix.F_SEAL_SHRINK | unix.F_SEAL_GROW
	if seals, err := unix.FcntlInt(file.Fd(), unix.F_GET_SEALS, 0); err == nil && seals&sealed == sealed {
		o.pass("the kernel's seal against writing, shrinking and growing")
		return
	}
	var stat unix.Stat_t
	vmm, statusErr := r.status()
	held, holdingsErr := r.holdings()
	switch err := errors.Join(unix.Fstat(int(file.Fd()), &stat), statusErr, holdingsErr); {
	case err != nil:
		o.erred(err)
	case stat.Mode&0o222 != 0:
		o.fail("it is not sealed, and its mode is %04o", stat.Mode&0o7777)
	case stat.Uid == vmm.uid:
		o.fail("it is not sealed, and the machine's user owns it")
	case held.writable[inodeOf(t.RAM.ID)]:
		o.fail("it is not sealed, and the machine has it open for writing")
	default:
		o.pass("it is read-only and belongs to user %d, while the machine runs as %d", stat.Uid, vmm.uid)
	}
}

package proofs

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"

	"github.com/warmpool/warmpool/pool/driver"
)

func (r *round) filesystem(_ context.Context, n *notes) {
	if r.replaced != nil {
		r.noteNewDisk(n)
		r.replaced.noteRemoved(n)
	} else if r.Level.InPlace() && r.Instance.Template.Driver.Virtual() {
		r.noteBlocks(n)
	}
	if s, ok := r.surveyed(n); ok {
		r.noteFinding(n, "files", s.Files, driver.LevelFilesystem)
		r.noteFinding(n, "mounts", s.Mounts, driver.LevelFilesystem)
		r.noteFinding(n, "escapes", s.Escapes, "")
	}
}

func (r *round) noteNewDisk(n *notes) {
	o := n.host("new_disk", "the scratch disk's identity, beside the last lease's")
	switch scratch, err := r.scratch(); {
	case err != nil:
		o.erred(err)
	case r.replaced.disk.path != "" && scratch.id.SameFile(r.replaced.disk.id):
		o.fail("%s is the disk that the last lease wrote to", scratch.id)
	default:
		o.pass("%s is a new file", scratch.id)
	}
}

// plantOnDisk marks the scratch disk from outside. A guest's survey sees names,
// and only this shows that the blocks of files that had lost theirs are gone too.
// A sandbox has no disk device from which it could read such blocks.
func (d *Dossier) plantOnDisk() error {
	if !d.Instance.Template.Driver.Virtual() {
		return nil
	}
	canary := []byte(rand.Text())
	file, err := os.OpenFile(d.disk.path, os.O_WRONLY, 0)
	if err == nil {
		_, err = file.WriteAt(canary, d.disk.id.Size-int64(len(canary)))
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		return fmt.Errorf("mark the scratch disk: %w", err)
	}
	if found, err := d.disk.endsWith(canary); !found {
		return errors.Join(errors.New("the scratch disk's canary was not found before the rungs"), err)
	}
	d.planted.onDisk = canary
	return nil
}

func (d disk) endsWith(canary []byte) (bool, error) {
	file, err := os.Open(d.path)
	if err != nil {
		return false, err
	}
	defer func() { _ = file.Close() }()
	end := make([]byte, len(canary))
	_, err = file.ReadAt(end, d.id.Size-int64(len(end)))
	return err == nil && bytes.Equal(end, canary), err
}

func (r *round) noteBlocks(n *notes) {
	o := n.host("blocks", "the scratch disk, for a canary that the host wrote to it before the rungs")
	if r.planted.onDisk == nil {
		o.fail("no canary was planted and found before the rungs")
		return
	}
	switch found, err := r.disk.endsWith(r.planted.onDisk); {
	case err != nil:
		o.erred(err)
	case found:
		o.fail("the canary is still on the disk, which was not wiped")
	default:
		o.pass("the canary that was found before the rungs is gone from the disk")
	}
}

package servicetest

import (
	"context"
	"errors"
	"io"
	"os"

	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/pool/driver"
)

// Leaky returns a copy of a template that resets in place, on machines that leave the last
// block of their disks unwiped. So a lease that has a subject really fails the filesystem proof.
func Leaky(template node.Template, name string) node.Template {
	template.Build.Name, template.Build.Level, template.Build.Driver = name, driver.LevelFilesystem, unwiped{template.Build.Driver}
	return template
}

type (
	unwiped         struct{ driver.Driver }
	unwipedSnapshot struct{ driver.Snapshot }
	unwipedMachine  struct{ driver.Machine }
)

func (d unwiped) Load(ctx context.Context, spec driver.Spec, dir string) (driver.Snapshot, error) {
	snapshot, err := d.Driver.Load(ctx, spec, dir)
	return unwipedSnapshot{snapshot}, err
}

func (s unwipedSnapshot) Restore(ctx context.Context, dir string) (driver.Machine, error) {
	machine, err := s.Snapshot.Restore(ctx, dir)
	return unwipedMachine{machine}, err
}

func (m unwipedMachine) WipeScratch(ctx context.Context) error {
	facts, err := m.Inspect(ctx)
	if err != nil {
		return err
	}
	disk, err := os.OpenFile(facts.Scratch, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	block := make([]byte, 512)
	last, seekErr := disk.Seek(-int64(len(block)), io.SeekEnd)
	_, readErr := disk.ReadAt(block, last)
	wipeErr := m.Machine.WipeScratch(ctx)
	_, writeErr := disk.WriteAt(block, last)
	return errors.Join(seekErr, readErr, wipeErr, writeErr, disk.Close())
}

package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/template/kernel"
)

const maxCPUs = 32

// snapshotFiles include the scratch disk, which the saved guest has mounted.
var snapshotFiles = []string{stateFile, memoryFile, scratchFile}

// Boot implements driver.Driver.
func (d *Driver) Boot(ctx context.Context, spec driver.Spec, dir string) (driver.Booted, error) {
	if spec.Caps.CPUs > maxCPUs {
		return nil, fmt.Errorf("firecracker gives a guest at most %d CPUs, not %d", maxCPUs, spec.Caps.CPUs)
	}
	elf, err := unpackKernel(spec.Kernel)
	if err != nil {
		return nil, err
	}
	bindings := []binding{{kernelFile, elf, false}, {initrdFile, spec.Initrd, false}}
	for _, name := range []string{stateFile, memoryFile} {
		path := filepath.Join(dir, name)
		if err := os.WriteFile(path, nil, 0o600); err != nil {
			return nil, err
		}
		bindings = append(bindings, binding{name, path, true})
	}
	limits := vmmLimits(spec.Caps)
	limits.Memory *= 2 // Saving puts a copy of guest RAM in the page cache.
	m, err := d.start(ctx, spec, dir, launch{
		scratch: spec.Scratch, bindings: bindings, limits: limits, run: func(a api) error { return a.boot(ctx, spec) },
	})
	if err != nil {
		return nil, err
	}
	return booted{m}, nil
}

// unpackKernel returns the ELF inside image, which is all that Firecracker
// boots. It is kept beside image, in the cache, and is collected with it.
func unpackKernel(image string) (string, error) {
	path := image + ".elf"
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	elf, err := os.CreateTemp(filepath.Dir(path), "unpacking-")
	if err != nil {
		return "", err
	}
	defer os.Remove(elf.Name())
	if err := errors.Join(kernel.WriteELF(elf, image), elf.Chmod(0o444), elf.Sync(), elf.Close()); err != nil {
		return "", err
	}
	return path, os.Rename(elf.Name(), path)
}

type booted struct{ *machine }

// Save copies what the VMM wrote, so that the snapshot's files are sparse and
// no VMM ever had them open for writing.
func (b booted) Save(ctx context.Context, dir string) error {
	if err := errors.Join(b.api.save(ctx), b.Kill(ctx)); err != nil {
		return b.explain(err)
	}
	for _, name := range snapshotFiles {
		path := filepath.Join(dir, name)
		if err := errors.Join(sparse.CopyFile(path, b.path(name)), os.Chmod(path, 0o444)); err != nil {
			return err
		}
	}
	return nil
}

// Load implements driver.Driver. The files must stay in dir for as long as machines are restored.
func (d *Driver) Load(_ context.Context, spec driver.Spec, dir string) (driver.Snapshot, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	for _, name := range snapshotFiles {
		path := filepath.Join(dir, name)
		info, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		if info.Sys().(*syscall.Stat_t).Uid != 0 || info.Mode()&0o222 != 0 {
			return nil, fmt.Errorf("%s is not sealed: it must be root's, and read-only", path)
		}
	}
	return &snapshot{driver: d, spec: spec, dir: dir}, nil
}

type snapshot struct {
	driver *Driver
	spec   driver.Spec
	dir    string
}

func (s *snapshot) Restore(ctx context.Context, dir string) (driver.Machine, error) {
	m, err := s.driver.start(ctx, s.spec, dir, launch{
		scratch:  filepath.Join(s.dir, scratchFile),
		bindings: []binding{{stateFile, filepath.Join(s.dir, stateFile), false}, {memoryFile, s.RAM(), false}},
		limits:   vmmLimits(s.spec.Caps),
		run:      func(a api) error { return a.restore(ctx) },
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (s *snapshot) RAM() string { return filepath.Join(s.dir, memoryFile) }

func (s *snapshot) Close() error { return nil }

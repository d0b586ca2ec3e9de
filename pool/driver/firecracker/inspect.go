package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/go-openapi/swag/conv"

	"github.com/warmpool/warmpool/pool/driver"
)

// Inspect takes the devices from the VMM, and the files behind them and the VMM's own caps from the kernel.
func (m *machine) Inspect(ctx context.Context) (driver.Facts, error) {
	config, err := m.api.config(ctx)
	if err != nil {
		return driver.Facts{}, err
	}
	if config.MachineConfig == nil || len(config.Drives) != 2 {
		return driver.Facts{}, fmt.Errorf("the VMM reports %d disks where it was given 2, or no machine", len(config.Drives))
	}
	disks := map[string]openFile{}
	for _, drive := range config.Drives {
		if drive == nil {
			return driver.Facts{}, errors.New("the VMM reports a disk with no name")
		}
		if disks[conv.Value(drive.DriveID)], err = m.findOpen(conv.Value(drive.PathOnHost)); err != nil {
			return driver.Facts{}, err
		}
	}
	root, scratch := disks[rootFile], disks[scratchFile]
	if root.info == nil || scratch.info == nil {
		return driver.Facts{}, errors.New("the VMM lacks its root or its scratch disk")
	}
	if err := m.checkCgroup(); err != nil {
		return driver.Facts{}, err
	}
	facts := driver.Facts{
		Caps: driver.Caps{
			CPUs:   int(conv.Value(config.MachineConfig.VcpuCount)),
			Memory: conv.Value(config.MachineConfig.MemSizeMib) * mebibyte,
			Disk:   scratch.info.Size(),
		},
		CapsSource: "Firecracker's /vm/config, the VMM's cgroup and the size of its open scratch disk",
		Root:       root.pathOr(m.spec.Root), RootReadOnly: !root.writable, Scratch: scratch.pathOr(m.ScratchFile()),
	}
	for _, device := range config.NetworkInterfaces {
		if device != nil {
			facts.NetworkDevices = append(facts.NetworkDevices, conv.Value(device.IfaceID))
		}
	}
	return facts, nil
}

func (m *machine) checkCgroup() error {
	if held, err := m.group.Holds(m.PID()); err != nil {
		return err
	} else if !held {
		return errors.New("the VMM is not in its cgroup")
	}
	limits, err := m.group.Limits()
	if err == nil && limits != m.limits {
		return fmt.Errorf("the VMM's cgroup allows %+v, where it was given %+v", limits, m.limits)
	}
	return err
}

// openFile is one of the VMM's descriptors.
type openFile struct {
	link     string
	info     fs.FileInfo
	writable bool
}

// findOpen looks for a file by its name in the jail.
func (m *machine) findOpen(name string) (openFile, error) {
	descriptors, err := os.ReadDir(m.proc("fd"))
	if err != nil {
		return openFile{}, err
	}
	for _, descriptor := range descriptors {
		link := filepath.Join(m.proc("fd"), descriptor.Name())
		if target, _ := os.Readlink(link); strings.TrimSuffix(target, " (deleted)") != filepath.Join("/", name) {
			continue
		}
		// The link's own mode is how the descriptor was opened.
		access, err := os.Lstat(link)
		if err != nil {
			return openFile{}, err
		}
		info, err := os.Stat(link)
		return openFile{link: link, info: info, writable: access.Mode()&0o200 != 0}, err
	}
	return openFile{}, fmt.Errorf("the VMM does not have its disk %q open", name)
}

// pathOr is expected if that is the open file, and otherwise the descriptor's own path.
func (f openFile) pathOr(expected string) string {
	if info, err := os.Stat(expected); err == nil && os.SameFile(info, f.info) {
		return expected
	}
	return f.link
}

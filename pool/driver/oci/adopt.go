package oci

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
)

// The runtime's descriptors for the host's ends of the channels. It passes only
// the other ends into the sandbox, and holds these for the next service.
const (
	heldChannel    = 4
	heldOOMChannel = 7
)

// Adopt implements driver.Driver.
func (d *Driver) Adopt(ctx context.Context, spec driver.Spec, dir string) (_ driver.Machine, err error) {
	m := &machine{Output: process.Unheard(), runtime: d.runtime, dir: dir}
	if m.supervisor, err = process.Adopt(dir); err != nil {
		return nil, err
	}
	var channelErr, groupErr error
	m.channel, channelErr = m.supervisor.Borrow(heldChannel)
	m.group, groupErr = cgroup.Recorded(dir)
	if err = errors.Join(channelErr, groupErr, m.openFolders(fmt.Sprintf("/proc/%d/root", m.supervisor.PID()))); err == nil {
		err = m.findSandbox(ctx)
	}
	if err == nil {
		err = m.resumeOOMKiller(ctx, spec.Caps.Memory)
	}
	if err != nil {
		m.closeFiles()
		return nil, err
	}
	return m, nil
}

// resumeOOMKiller leaves to the host's killer a sandbox that started without ours.
func (m *machine) resumeOOMKiller(ctx context.Context, limit int64) error {
	stalls, err := m.group.Stalls()
	if err != nil || !stalls || m.runtime != GVisor {
		return err
	}
	if m.oomChannel, err = m.supervisor.Borrow(heldOOMChannel); err != nil {
		return err
	}
	return m.startOOMKiller(ctx, limit)
}

// openFolders takes a root that lies in the bundle's mount namespace.
func (m *machine) openFolders(root string) error {
	var errs [3]error
	m.bundle, errs[0] = os.Open(root + bundleDir)
	m.lower, errs[1] = os.Open(root + lowerDir)
	m.scratch, errs[2] = os.Open(root + scratchDir)
	return errors.Join(errs[:]...)
}

func (m *machine) closeFiles() {
	if m.sandbox != nil {
		_ = m.sandbox.Release()
	}
	for _, file := range []*os.File{m.channel, m.oomChannel, m.bundle, m.lower, m.scratch} {
		_ = file.Close()
	}
}

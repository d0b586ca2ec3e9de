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

// heldChannel is the runtime's descriptor for the host's end of the channel.
// It passes only the one before it into the sandbox, and holds this for the next service.
const heldChannel = 4

// Adopt implements driver.Driver.
func (d *Driver) Adopt(ctx context.Context, _ driver.Spec, dir string) (_ driver.Machine, err error) {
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
	if err != nil {
		m.closeFiles()
		return nil, err
	}
	return m, nil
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
	for _, file := range []*os.File{m.channel, m.bundle, m.lower, m.scratch} {
		_ = file.Close()
	}
}

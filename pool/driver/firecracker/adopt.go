package firecracker

import (
	"context"
	"errors"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
)

// Adopt implements driver.Driver. The jail is the VMM's root, and is reached through its process.
func (*Driver) Adopt(_ context.Context, spec driver.Spec, dir string) (_ driver.Machine, err error) {
	m := &machine{Output: process.Unheard(), spec: spec, dir: dir, limits: vmmLimits(spec.Caps), jail: &jail{}}
	if m.Child, err = process.Adopt(dir); err != nil {
		return nil, err
	}
	if m.group, err = cgroup.Recorded(dir); err != nil {
		return nil, err
	}
	if m.jail.root, err = os.OpenFile(m.proc("root"), unix.O_PATH|unix.O_DIRECTORY, 0); err != nil {
		return nil, err
	}
	if err := m.openMetrics(); err != nil {
		return nil, errors.Join(err, m.jail.root.Close())
	}
	m.api = newAPI(m.dialAPI)
	return m, nil
}

func (m *machine) dialAPI(ctx context.Context) (net.Conn, error) { return m.jail.dial(ctx, apiSocket) }

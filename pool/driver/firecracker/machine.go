package firecracker

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/cenkalti/backoff/v4"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/cgroup"
	"github.com/warmpool/warmpool/pool/driver/process"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

var errEnded = errors.New("the VMM has ended")

// machine is one jailed VMM.
type machine struct {
	*process.Child
	*process.Output
	spec   driver.Spec
	dir    string
	limits cgroup.Limits
	group  *cgroup.Group
	jail   *jail
	api    api
	// metrics is nil for an adopted VMM that writes none.
	metrics *metrics

	// mu guards channel, the connection that Dial last returned.
	mu      sync.Mutex
	channel net.Conn
}

// launch is what differs between a cold boot and a restore.
type launch struct {
	// scratch is the disk that the machine's own is copied from.
	scratch string
	// bindings are the jail's files, beside the two disks.
	bindings []binding
	limits   cgroup.Limits
	// run takes a VMM that has no VM yet to a running guest.
	run func(api) error
}

// vmmLimits leave room beside the guest for the VMM's threads and heap, page
// tables, and the scratch disk's page cache.
func vmmLimits(caps driver.Caps) cgroup.Limits {
	memory := caps.Memory/mebibyte + caps.Memory/mebibyte/32 + 128
	return cgroup.Limits{CPUs: caps.CPUs, Memory: memory * mebibyte, Processes: caps.CPUs + 16}
}

func (d *Driver) start(ctx context.Context, spec driver.Spec, dir string, l launch) (*machine, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	m := &machine{spec: spec, dir: dir, limits: l.limits}
	if m.Output, err = process.NewOutput(); err != nil {
		return nil, err
	}
	if err = m.startVMM(ctx, d, l); err == nil {
		err = l.run(m.api)
	}
	if err != nil {
		return nil, errors.Join(m.explain(err), m.Destroy(context.WithoutCancel(ctx)))
	}
	return m, nil
}

// explain adds what the jailer, the VMM or the guest said to an error.
func (m *machine) explain(cause error) error {
	if words := m.LastWords(); words != "" {
		return fmt.Errorf("%w: %s", cause, wire.Printable(words))
	}
	return cause
}

// startVMM returns once the VMM answers.
func (m *machine) startVMM(ctx context.Context, d *Driver, l launch) (err error) {
	id, base := filepath.Base(m.dir), m.path("jail")
	if err := errors.Join(ctx.Err(), os.Mkdir(base, 0o700), sparse.CopyFile(m.ScratchFile(), l.scratch)); err != nil {
		return err
	}
	if m.group, err = cgroup.Create(m.dir, l.limits); err != nil {
		return err
	}
	// The jailer becomes the VMM, which so stays our child. Its own --new-pid-ns would fork.
	cmd := exec.Command(d.jailer) //nolint:noctx // The machine outlives the call that starts it.
	cmd.Env, cmd.Stdout, cmd.Stderr = []string{}, m.Writer, m.Writer
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Cloneflags: syscall.CLONE_NEWPID | syscall.CLONE_NEWIPC | syscall.CLONE_NEWUTS}
	prepare := func() (err error) {
		bindings := append([]binding{{rootFile, m.spec.Root, false}, {scratchFile, m.ScratchFile(), true}}, l.bindings...)
		if m.jail, err = buildJail(base, filepath.Join(base, filepath.Base(d.firecracker), id, "root"), bindings); err != nil {
			return err
		}
		user := strconv.Itoa(m.jail.user)
		cmd.Args = append(cmd.Args, "--id", id, "--exec-file", d.firecracker, "--uid", user, "--gid", user, "--chroot-base-dir", base,
			"--resource-limit", "fsize="+strconv.FormatInt(max(m.spec.Caps.Disk, l.limits.Memory), 10),
			"--", "--api-sock", apiSocket, "--metrics-path", metricsPipe, "--level", "Error")
		return nil
	}
	if err := m.group.Start(cmd, prepare); err != nil {
		return err
	}
	m.Child = process.Watch(cmd.Process.Pid)
	if err := errors.Join(cmd.Process.Release(), m.Writer.Close(), m.Record(m.dir), m.openMetrics()); err != nil {
		return err
	}
	m.api = newAPI(m.dialAPI)
	conn, err := m.await(ctx, 2*time.Millisecond, m.dialAPI)
	if err != nil {
		return fmt.Errorf("reach the VMM: %w", err)
	}
	// Guest RAM holds a lease's secrets, so a core dump gets no memory at all.
	return errors.Join(conn.Close(), os.WriteFile(m.proc("coredump_filter"), []byte("0"), 0))
}

// await dials until that works, the VMM ends or ctx does.
func (m *machine) await(ctx context.Context, maxPause time.Duration, dial func(context.Context) (net.Conn, error)) (net.Conn, error) {
	return backoff.RetryWithData(func() (net.Conn, error) {
		select {
		case <-m.Exited():
			return nil, backoff.Permanent(errEnded)
		default:
			return dial(ctx)
		}
	}, backoff.WithContext(backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(250*time.Microsecond), backoff.WithMaxInterval(maxPause), backoff.WithMaxElapsedTime(0)), ctx))
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m *machine) ScratchFile() string { return m.path(scratchFile) }

func (m *machine) proc(name string) string {
	return filepath.Join("/proc", strconv.Itoa(m.PID()), name)
}

// Park does nothing: in 1.16.1 a pause and a resume block vsock for good.
func (m *machine) Park(context.Context) error { return nil }

func (m *machine) Wake(context.Context) error { return nil }

func (m *machine) WipeScratch(context.Context) error {
	return sparse.CopyFile(m.ScratchFile(), m.spec.Scratch)
}

// Destroy also takes a machine that was only partly started. The jail's mounts go with the process.
func (m *machine) Destroy(ctx context.Context) error {
	var killed error
	if m.Child != nil {
		killed = m.Kill(ctx)
	}
	m.replaceChannel(nil)
	if m.metrics != nil {
		m.metrics.close()
	}
	if m.jail != nil {
		_ = m.jail.root.Close()
	}
	if err := cgroup.RemoveRecorded(ctx, m.dir); err != nil {
		// The cgroup's record stays for the next try, but not what the guest wrote.
		return errors.Join(killed, err, m.Close(), os.RemoveAll(m.ScratchFile()))
	}
	return errors.Join(killed, m.Close(), os.RemoveAll(m.dir))
}

func (m *machine) Yield(yield bool) error { return m.group.Yield(yield) }

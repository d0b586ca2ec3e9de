package signoff

import (
	"bytes"
	"context"
	"os"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/sparse"
	"github.com/warmpool/warmpool/pool/guest/drill"
	"github.com/warmpool/warmpool/pool/template"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// Step is what discards a residue: a rung, or one of the two things that end every lease.
type Step string

// The steps that are no rung.
const (
	StepRevoke Step = "revoke"
	StepStop   Step = "stop"
)

const (
	stepFilesystem = Step(driver.LevelFilesystem)
	stepSockets    = Step(driver.LevelSockets)
	stepEnv        = Step(driver.LevelEnv)
	stepPageCache  = Step(driver.LevelPageCache)
	stepSnapshot   = Step(driver.LevelSnapshot)
)

func (s Step) isRung() bool { return s != StepRevoke && s != StepStop }

// partOf reports whether a reset at level includes the step.
func (s Step) partOf(level driver.Level) bool { return !s.isRung() || level.Covers(driver.Level(s)) }

// residue is one thing that a lease can leave. The drill plants and hunts it under the same name.
type residue struct {
	name, what string
	step       Step
	// proof and observation are what has to notice it.
	proof       receipt.Name
	observation string
	// given is set for what a lease has without planting it.
	given bool
	// outside hunts in place of the drill, for what no honest command could read.
	outside func(ctx context.Context, left *lease, now *template.Instance, name string) (bool, error)
}

// secretVariable is a lease variable whose value is hunted in memory.
const secretVariable = drill.Variable + "_SECRET"

var residues = []residue{
	{"token", "the lease's token, still honoured", StepRevoke, receipt.Credentials, "tokens", true, atBroker},

	{"process", "a double-forked daemon", StepStop, receipt.Sockets, "processes", false, nil},
	{"tcp-socket", "a TCP listener", StepStop, receipt.Sockets, "sockets", false, nil},
	{"udp-socket", "a bound UDP socket", StepStop, receipt.Sockets, "sockets", false, nil},
	{"unix-socket", "a Unix listener and its file", StepStop, receipt.Sockets, "sockets", false, nil},
	{"abstract-socket", "an abstract Unix listener", StepStop, receipt.Sockets, "sockets", false, nil},

	{"workspace-file", "a file in the working directory", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"home-file", "a dot-file in the home folder", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"tmp-file", "a file in /tmp", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"shm-file", "POSIX shared memory in /dev/shm", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"system-file", "a new file in /etc", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"edited-file", "a change to /etc/hosts", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"removed-file", "the removal of /etc/resolv.conf", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"root-attribute", "an extended attribute on /", stepFilesystem, receipt.Filesystem, "files", false, nil},
	{"mount", "a tmpfs mount", stepFilesystem, receipt.Filesystem, "mounts", false, nil},
	{"disk-blocks", "the disk blocks of a deleted file", stepFilesystem, receipt.Filesystem, "blocks", false, onDisk},

	{"lingering-socket", "a TCP connection in TIME_WAIT", stepSockets, receipt.Sockets, "sockets", false, nil},
	{"sysv-memory", "a System V shared memory segment", stepSockets, receipt.Sockets, "ipc", false, nil},
	{"sysv-queue", "a System V message queue", stepSockets, receipt.Sockets, "ipc", false, nil},
	{"sysv-semaphore", "a System V semaphore set", stepSockets, receipt.Sockets, "ipc", false, nil},
	{"posix-queue", "a POSIX message queue", stepSockets, receipt.Sockets, "ipc", false, nil},

	{"variable", "a lease variable", stepEnv, receipt.Credentials, "environment", true, nil},
	{"keyring", "a key in the user's keyring", stepEnv, receipt.Credentials, "keys", false, nil},
	{"hostname", "a changed hostname", stepEnv, receipt.Freshness, "hostname", false, nil},

	{"page-cache", "a file's content and name in the kernel's caches", stepPageCache, receipt.Memory, "scan", false, inMemory},
	{"raw-memory", "the memory of a process that has ended", stepPageCache, receipt.Memory, "scan", false, inMemory},
	{"variable-in-memory", "a lease variable's value in guest RAM", stepPageCache, receipt.Memory, "scan", true, inMemory},

	{"machine", "the kernel and agent that hostile code ran beside", stepSnapshot, receipt.Sockets, "old_process", true, stillRunning},
}

// impossible says why a driver has no place for the residue, if that is so.
func (r residue) impossible(info driver.Info) string {
	if r.step == stepPageCache && !info.Virtual() {
		return "this driver has no guest RAM"
	}
	if r.name == "disk-blocks" && info.Boundary == driver.BoundaryUserKernel {
		return "gVisor's writable layer is a tmpfs"
	}
	return ""
}

// unproved says why no proof can see the residue on a driver, if that is so. The hunt still can.
func (r residue) unproved(info driver.Info) string {
	if r.name == "disk-blocks" && !info.Virtual() {
		return "a sandbox has no disk device to read them from"
	}
	if r.name == "lingering-socket" && info.Boundary == driver.BoundaryUserKernel {
		return "gVisor lists only sockets that a process holds"
	}
	return ""
}

func atBroker(ctx context.Context, left *lease, _ *template.Instance, _ string) (bool, error) {
	for _, credential := range left.grant.Credentials() {
		if valid, err := left.session.broker.Honours(ctx, credential); valid || err != nil {
			return valid, err
		}
	}
	return false, nil
}

// onDisk reads the whole scratch disk, where the proof reads one spot.
func onDisk(ctx context.Context, left *lease, now *template.Instance, name string) (found bool, err error) {
	facts, err := now.Machine.Inspect(ctx)
	if err != nil {
		return false, err
	}
	disk, err := os.Open(facts.Scratch)
	if err != nil {
		return false, err
	}
	defer func() { _ = disk.Close() }()
	canary := left.seed.Canary(name)
	err = sparse.Walk(disk, func(_ int64, data []byte) error {
		found = found || bytes.Contains(data, canary)
		return nil
	})
	return found, err
}

func inMemory(ctx context.Context, left *lease, now *template.Instance, name string) (bool, error) {
	found, err := left.session.prover.Open(now).Find(ctx, left.seed.Canary(name))
	return err == nil && found[0], err
}

func stillRunning(_ context.Context, left *lease, _ *template.Instance, _ string) (bool, error) {
	return left.instance.Alive(), nil
}

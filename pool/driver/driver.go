// Package driver is the small interface between the pool and whatever runs a
// guest. A driver boots a template once, seals the result, and restores it
// as often as asked. It knows nothing of leases, proofs or the guest protocol.
package driver

import (
	"context"
	"fmt"
	"io"
	"slices"
)

// Boundary names what stands between a guest and the host.
type Boundary string

// The boundaries, as receipts name them.
const (
	BoundaryHardware     Boundary = "hardware-virtualisation"
	BoundaryEmulator     Boundary = "emulator"
	BoundaryUserKernel   Boundary = "user-space-kernel"
	BoundarySharedKernel Boundary = "shared-kernel"
)

// Info is what a driver declares about itself.
type Info struct {
	// Name is the value of `driver:` that selects it.
	Name string
	// Version is the VMM's or runtime's version, for people.
	Version string
	// CacheKey changes whenever a snapshot made earlier might no longer load.
	CacheKey string
	Boundary Boundary
	// Levels are the reset levels that the driver can honour.
	Levels []Level
	// Namespaces (as named in /proc/PID/ns) that a machine's process must not share with the service.
	Namespaces []string
}

// Virtual reports whether guests boot a kernel of their own, in RAM that the host can scan.
func (i Info) Virtual() bool { return i.Boundary == BoundaryHardware || i.Boundary == BoundaryEmulator }

// Honours returns an error unless the driver can reset at level.
func (i Info) Honours(level Level) error {
	if level.InPlace() && !slices.Contains(i.Levels, level) {
		return fmt.Errorf("driver %s cannot reset at %s: use one of %s", i.Name, level, JoinLevels(i.Levels))
	}
	return nil
}

// Caps bound one machine.
type Caps struct {
	CPUs int `json:"cpus"`
	// Memory and Disk are in bytes.
	Memory    int64 `json:"memory"`
	Disk      int64 `json:"disk"`
	Processes int   `json:"processes"`
}

// Spec is everything that a template's machines are made from. Its files are
// read-only and outlive every machine.
type Spec struct {
	Caps Caps
	// Root is the image, as an ext4 disk whose owners are shifted by wire.CellIDBase.
	Root string
	// Scratch is an empty, sparse ext4 disk of Caps.Disk bytes, to be copied.
	Scratch string
	// Agent is the static guest binary.
	Agent string
	// Kernel (a bzImage or ELF) and Initrd (with the agent as init) are set for virtual drivers.
	Kernel, Initrd string
	// KernelArgs go after the driver's own.
	KernelArgs []string
}

// Driver makes machines of one kind.
type Driver interface {
	Info() Info
	// Boot starts a machine cold, keeping its files in the empty folder dir.
	Boot(ctx context.Context, spec Spec, dir string) (Booted, error)
	// Load opens the files that Booted.Save wrote to dir.
	Load(ctx context.Context, spec Spec, dir string) (Snapshot, error)
	// Adopt takes over the machine that a service which has gone restored in dir,
	// from spec. It may be parked. On an error the machine is left as it was.
	Adopt(ctx context.Context, spec Spec, dir string) (Machine, error)
}

// Booted is a machine that was started cold. It never runs leased code.
type Booted interface {
	Machine
	// Save stops the machine for good and writes its snapshot as plain files
	// into the empty folder dir. A driver without snapshots writes none.
	Save(ctx context.Context, dir string) error
}

// Snapshot is a sealed state that machines are restored from.
type Snapshot interface {
	// Restore starts a new process with a new scratch disk, keeping its files
	// in the empty folder dir, whose base name is the incarnation's ID.
	// On an error nothing is left running.
	Restore(ctx context.Context, dir string) (Machine, error)
	// RAM is a path that opens the sealed file which every machine maps as its
	// RAM. It is empty where there is no guest RAM.
	RAM() string
	// Close frees the snapshot. Machines restored from it keep running.
	Close() error
}

// Machine is one VMM process or sandbox. Its methods are safe for concurrent use.
type Machine interface {
	// PID is the host process that is, or contains, the guest.
	PID() int
	// Exited is closed once that process has ended and, unless it was adopted, been reaped.
	Exited() <-chan struct{}
	// Dial opens the byte stream to the agent, replacing any earlier one.
	Dial(ctx context.Context) (io.ReadWriteCloser, error)
	// Park stops an idle guest from using CPU, and Wake undoes that. Both
	// may be repeated, and do nothing where parking is unsafe or pointless.
	Park(ctx context.Context) error
	Wake(ctx context.Context) error
	// Yield has the machine give way on a busy CPU, to the service and to machines that are being made ready, or undoes that.
	Yield(yield bool) error
	// WipeScratch returns the scratch disk to its empty state. The guest has let go of it.
	WipeScratch(ctx context.Context) error
	// ScratchFile is the host path of the sparse file that is the scratch disk.
	ScratchFile() string
	// LostWrites reports whether the host has failed a request to the scratch
	// disk since the machine started, whichever service started it. It is cheap,
	// and does not ask the guest. An error means that nobody can tell.
	LostWrites(ctx context.Context) (bool, error)
	// Inspect asks the VMM or the kernel, never the Spec, what the machine has.
	Inspect(ctx context.Context) (Facts, error)
	// Destroy kills and reaps the process, and removes its folder and all else
	// that it held. It continues past failures and may be repeated.
	Destroy(ctx context.Context) error
}

// OOMCounter is a Machine whose memory cap the host enforces, so that only
// the host can tell why a command was killed.
type OOMCounter interface {
	OOMKills() (int, error)
}

// Talker is a Machine that keeps the end of its console and error output, to explain a failed start.
type Talker interface {
	LastWords() string
}

// Facts are read from the host, and a guest cannot influence them.
type Facts struct {
	// Caps are those in force. Processes is zero where only the guest enforces it.
	Caps Caps
	// CapsSource says where they were read, for the evidence.
	CapsSource string
	// Root is the host path of the file that the machine's root disk is opened from.
	Root         string
	RootReadOnly bool
	// Scratch is the host path of the file or folder that holds all that the guest writes.
	Scratch string
	// NetworkDevices are those that the VMM or runtime gave the guest, loopback aside.
	NetworkDevices []string
}

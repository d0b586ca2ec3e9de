package cli

import "github.com/alecthomas/kong"

// commands lists what works on every system, in the order of the help page.
// A Run method may take a context.Context, the *console and a *lease.Client.
type commands struct {
	Run     runCmd     `cmd:"" group:"Leases" help:"Run one command in a lease of its own. It needs no service."`
	Acquire acquireCmd `cmd:"" group:"Leases" help:"Lease an instance, and print the lease's ID."`
	Renew   renewCmd   `cmd:"" group:"Leases" help:"Move a lease's expiry."`
	Release releaseCmd `cmd:"" group:"Leases" help:"End a lease."`
	Leases  leasesCmd  `cmd:"" group:"Leases" help:"List leases, or show one."`
	Outputs outputsCmd `cmd:"" group:"Leases" help:"List a lease's declared outputs, fetch one, or delete them."`
	Token   tokenCmd   `cmd:"" group:"Leases" help:"Print a key that is good for one lease alone."`
	Denials denialsCmd `cmd:"" group:"Leases" help:"List what the broker refused a lease."`
	Egress  egressCmd  `cmd:"" group:"Leases" help:"Tighten a lease's egress policy."`
	Secret  secretCmd  `cmd:"" group:"Leases" help:"Give a new value to a secret that was supplied at acquire."`

	Exec    execCmd    `cmd:"" group:"Inside a lease" help:"Run a command, and exit with its status."`
	Cp      cpCmd      `cmd:"" group:"Inside a lease" help:"Copy files and folders in or out."`
	Forward forwardCmd `cmd:"" group:"Inside a lease" help:"Make a port of the lease reachable on this machine."`
	Ps      psCmd      `cmd:"" group:"Inside a lease" help:"List the commands that were started."`
	Attach  attachCmd  `cmd:"" group:"Inside a lease" help:"Follow a command's output, and exit with its status."`
	Kill    killCmd    `cmd:"" group:"Inside a lease" help:"Send a signal to a command."`
	Files   filesCmd   `cmd:"" group:"Inside a lease" help:"List, read, write, move and remove files."`

	Receipt   receiptCmd `cmd:"" group:"Receipts" help:"Print how a lease was cleaned up, and what the proofs saw."`
	Verify    verifyCmd  `cmd:"" group:"Receipts" help:"Check signed receipts, offline."`
	PublicKey keyCmd     `cmd:"" group:"Receipts" help:"Print the key that verifies this service's receipts."`

	Status    statusCmd    `cmd:"" group:"Operator" help:"Show each template's pool."`
	Dashboard dashboardCmd `cmd:"" group:"Operator" help:"Print a link that opens the dashboard, signed in."`
	Drain     drainCmd     `cmd:"" group:"Operator" help:"Stop admitting leases, and wait for those that run."`
	Reload    reloadCmd    `cmd:"" group:"Operator" help:"Have the service read its configuration again, and say whether it was taken."`
	Tenant    tenantCmd    `cmd:"" group:"Operator" help:"Manage tenants and their keys; show usage and the audit log."`

	hostCommands

	Version versionCmd `cmd:"" group:"Other" help:"Print the version."`

	VersionFlag kong.VersionFlag `name:"version" hidden:""`
}

// hostFlags choose the configuration of a command that starts guests itself.
type hostFlags struct {
	Config string `short:"c" env:"WARMPOOL_CONFIG" placeholder:"FILE" help:"The configuration. Without one, a busybox template named default."`
	Driver string `placeholder:"D" help:"What 'driver: auto' means: firecracker, qemu, qemu-emulated, gvisor or container."`
}

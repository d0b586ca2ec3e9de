package cli

// hostCommands lists what starts guests on this machine. Name a new one in commands_other.go too.
type hostCommands struct {
	Serve   serveCmd   `cmd:"" group:"This host" help:"Keep pools warm, and serve leases."`
	Sweep   sweepCmd   `cmd:"" group:"This host" help:"End the machines that a stopped service left running."`
	Backup  backupCmd  `cmd:"" group:"This host" help:"Write the service's keys, records and outputs to one archive."`
	Restore restoreCmd `cmd:"" group:"This host" help:"Fill an empty state folder from a backup, or mend one that lost its records."`
	Warden  wardenCmd  `cmd:"" group:"This host" hidden:""`
	Setup   setupCmd   `cmd:"" group:"This host" help:"Fetch the guest kernel, and find the driver that works here."`
	Config  configCmd  `cmd:"" group:"This host" help:"Check a configuration, and print it with its defaults."`
	Signoff signoffCmd `cmd:"" group:"This host" help:"Attack a template on instances of its own, and report what held."`
	Doctor  doctorCmd  `cmd:"" group:"This host" help:"Try every driver, and say what mends those that fail."`
	Bench   benchCmd   `cmd:"" group:"This host" help:"Measure leases beside restoring and booting on demand."`
	Plan    planCmd    `cmd:"" group:"This host" help:"Say what a load needs, from costs measured here."`
}

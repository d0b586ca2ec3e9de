package cli

import "github.com/alecthomas/kong"

// commands lists what works on every system, in the order of the help page.
type commands struct {
	hostCommands

	Version versionCmd `cmd:"" group:"Other" help:"Print the version."`

	VersionFlag kong.VersionFlag `name:"version" hidden:""`
}

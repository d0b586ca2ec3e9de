package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

type versionCmd struct{ report }

func (c *versionCmd) Run(con *console) error {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	if c.JSON {
		return con.printJSON(map[string]string{"version": version(), "go": runtime.Version(), "platform": platform})
	}
	_, err := fmt.Fprintln(con.stdout, "warmpool", version(), runtime.Version(), platform)
	return err
}

// version is the module's, which Go takes from the repository's tags.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "unknown"
}

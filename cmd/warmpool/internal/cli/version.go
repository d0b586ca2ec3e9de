package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"
)

type versionCmd struct{ report }

func (c *versionCmd) Run(con *console) error {
	platform := runtime.GOOS + "/" + runtime.GOARCH
	return c.printValue(con, map[string]string{"version": version(), "go": runtime.Version(), "platform": platform},
		fmt.Sprintf("warmpool %s %s %s", version(), runtime.Version(), platform))
}

// version is the module's, which Go takes from the repository's tags.
func version() string {
	if info, ok := debug.ReadBuildInfo(); ok {
		return info.Main.Version
	}
	return "unknown"
}

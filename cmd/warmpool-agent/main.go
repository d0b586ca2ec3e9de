//go:build linux && amd64

// Command warmpool-agent is a guest's first process. The service puts it into
// every guest; it is not meant to be run by hand.
package main

import (
	"os"
	"runtime"

	"github.com/warmpool/warmpool/pool/guest/agent"
	"github.com/warmpool/warmpool/pool/guest/drill"
)

// The agent changes threads for good and lets them die, which the first one cannot.
func init() { runtime.LockOSThread() } //nolint:gochecknoinits // Only here is it sure to be the first thread.

func main() {
	if len(os.Args) > 1 && os.Args[1] == drill.Command {
		os.Exit(drill.Main(os.Args[2:]))
	}
	failed := make(chan error)
	go func() { failed <- agent.Run(os.Args[1:]) }()
	_, _ = os.Stderr.WriteString("warmpool-agent: " + (<-failed).Error() + "\n")
	os.Exit(1)
}

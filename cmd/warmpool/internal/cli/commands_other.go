//go:build !linux

package cli

import (
	"context"
	"fmt"
	"runtime"

	"github.com/warmpool/warmpool/lease"
)

var errNeedsLinux = fmt.Errorf("guests run on x86-64 Linux, not on %s: run `warmpool serve` there, and set WARMPOOL_URL and WARMPOOL_KEY here", runtime.GOOS)

// hostCommands answers to the names of the commands that need Linux.
type hostCommands struct {
	Serve needsLinux `cmd:"" passthrough:"" hidden:"" aliases:"config,setup,sweep,backup,restore,doctor,signoff,bench,plan"`
}

type needsLinux struct {
	Args []string `arg:"" optional:""`
}

func (needsLinux) Run() error { return errNeedsLinux }

func (*hostFlags) embed(context.Context, *console, string) (*lease.Client, func() error, error) {
	return nil, nil, errNeedsLinux
}

package oci

import (
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
)

// FlushScratch writes out what the host's kernel holds of a sandbox's files, and of nobody else's.
func FlushScratch(m driver.Machine) {
	if sandbox, ok := m.(*machine); ok {
		_ = unix.Syncfs(int(sandbox.scratch.Fd()))
	}
}

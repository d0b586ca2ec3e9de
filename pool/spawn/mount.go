//go:build linux && amd64

package spawn

import (
	"os"

	"golang.org/x/sys/unix"
)

// Mount is Script.Mount for a thread that is in the right namespace already.
func Mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return &os.PathError{Op: "mount", Path: target, Err: err}
	}
	return nil
}

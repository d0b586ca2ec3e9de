package oci

import (
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/spawn"
)

// A new mount namespace starts with a copy of every mount, and each copy keeps
// a volume busy after the host has unmounted it. So the runtime moves to a root
// with only the mounts that it needs.

// stageHostRoot assembles that root in the working directory, for a runtime at this path.
func stageHostRoot(runtime string) error {
	const stage = bundleDir
	if err := spawn.Mount("/", stage, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	var points []string
	for _, needed := range []string{runtime, "/usr/bin", "/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc", "/proc", "/dev", filepath.Dir(bundleDir)} {
		for path := needed; path != "/"; path = filepath.Dir(path) {
			if isMountPoint(path) {
				points = append(points, path)
			}
		}
	}
	slices.Sort(points) // A folder comes before those in it.
	for _, point := range slices.Compact(points) {
		if err := spawn.Mount(point, stage+point, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	if err := spawn.Mount("/sys", stage+"/sys", "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return err
	}
	return os.NewSyscallError("chdir", unix.Chdir(stage))
}

func isMountPoint(path string) bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_NO_AUTOMOUNT, 0, &stat)
	return err == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// enterHostRoot makes the working directory the root, and drops every mount outside it.
func enterHostRoot() error {
	if err := unix.PivotRoot(".", "."); err != nil {
		return os.NewSyscallError("pivot_root", err)
	}
	return os.NewSyscallError("drop the old root", unix.Unmount(".", unix.MNT_DETACH))
}

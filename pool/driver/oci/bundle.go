package oci

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/spawn"
)

// bundleDir is an empty folder on the host. In each sandbox's own mount
// namespace a tmpfs lies on it, with the bundle and the runtime's state. So the
// runtime needs no way into the state folder, and no mount outlives it.
const (
	bundleDir  = "/run/warmpool-bundle"
	lowerDir   = bundleDir + "/lower"
	scratchDir = bundleDir + "/scratch"
	pidFile    = "pid"
	// stagedBundle is bundleDir between stageHostRoot and enterHostRoot.
	stagedBundle = "." + bundleDir
)

// mountBundle runs on the thread that then starts the runtime.
func (m *machine) mountBundle(i *image, runtime string, scratch *loop, agentID int) error {
	config, err := i.driver.config(i.spec, agentID)
	if err != nil {
		return err
	}
	text, err := json.Marshal(config)
	if err != nil {
		return err
	}
	agent, err := filepath.Abs(i.spec.Agent)
	if err != nil {
		return err
	}
	steps := []func() error{
		func() error { return os.MkdirAll(bundleDir, 0o755) },
		func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNS)) },
		func() error { return spawn.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") },
		freezeCgroups,
		func() error { return stageHostRoot(runtime) },
		func() error { return spawn.Mount("bundle", stagedBundle, "tmpfs", 0, "mode=755") },
		func() error { return layOut(text) },
		func() error { return spawn.Mount(agent, stagedBundle+"/rootfs/agent", "", unix.MS_BIND, "") },
		enterHostRoot,
		func() error { return spawn.Mount(i.root.Name(), lowerDir, "ext4", unix.MS_RDONLY|unix.MS_NODEV, "") },
		func() error {
			const options = "nobarrier,noauto_da_alloc,noinit_itable,no_prefetch_block_bitmaps"
			return spawn.Mount(scratch.Name(), scratchDir, "ext4", unix.MS_NODEV|unix.MS_NOATIME, options)
		},
		func() error { return os.Chown(scratchDir, agentID, agentID) },
		func() error { return m.openFolders("") },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func layOut(config []byte) error {
	unix.Umask(0o022) // This thread's alone, since the unshare.
	var errs []error
	for _, dir := range []string{"lower", "scratch", "rootfs", "rootfs/lower", "rootfs/scratch", "rootfs/run", "rootfs/proc", "rootfs/sys", "rootfs/dev"} {
		errs = append(errs, os.Mkdir(stagedBundle+"/"+dir, 0o755))
	}
	return errors.Join(append(errs, os.WriteFile(stagedBundle+"/rootfs/agent", nil, 0o600), os.WriteFile(stagedBundle+"/config.json", config, 0o600))...)
}

// freezeCgroups makes every hierarchy read-only here, so that a rootless runc
// leaves the sandbox in our group. Moving it would stall every fork on the host.
func freezeCgroups() error {
	points, err := cgroupMounts()
	for _, point := range points {
		err = errors.Join(err, spawn.Mount("", point, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	}
	return err
}

var cgroupMounts = sync.OnceValues(func() (points []string, err error) {
	mounts, err := procfs.GetMounts()
	for _, m := range mounts {
		if strings.HasPrefix(m.FSType, "cgroup") {
			points = append(points, m.MountPoint)
		}
	}
	return points, err
})

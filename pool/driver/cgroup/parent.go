package cgroup

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

const mountPoint = "/sys/fs/cgroup"

// parentGroup is the group that machines' groups are made in.
func parentGroup() (*Group, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(mountPoint, &stat); err != nil {
		return nil, &os.PathError{Op: "statfs", Path: mountPoint, Err: err}
	}
	if stat.Type != unix.CGROUP2_SUPER_MAGIC {
		return ownV1Group()
	}
	top, folder := mountPoint, filepath.Join(mountPoint, "warmpool")
	unit, err := delegatedTree()
	if err != nil {
		return nil, err
	}
	if unit != "" {
		// A level of their own: systemd turns off a restarted unit's controllers, unless a group below uses them.
		top, folder = unit, filepath.Join(unit, "machines")
		if err := vacate(unit); err != nil {
			return nil, err
		}
	}
	if err := os.MkdirAll(folder, 0o755); err != nil {
		return nil, err
	}
	for _, level := range []string{top, folder} {
		if available, _ := read(level, "cgroup.subtree_control"); hasControllers(available) {
			continue
		}
		err := write(level, "cgroup.subtree_control", "+cpu +memory +pids")
		if errors.Is(err, unix.EBUSY) && unit == "" {
			return nil, fmt.Errorf("%w (in a container, use the host's cgroup namespace)", err)
		} else if err != nil {
			return nil, fmt.Errorf("enable the cpu, memory and pids controllers: %w", err)
		}
	}
	return &Group{CPU: folder, Memory: folder, Pids: folder, V2: true}, nil
}

// serviceGroup is the unit's DelegateSubgroup=.
const serviceGroup = "service"

// delegatedTree is the v2 group of the service's systemd unit, or empty unless
// systemd starts the service in a group below that. Without such a group it
// could not start the service again while machines run.
func delegatedTree() (string, error) {
	groups, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return "", err
	}
	_, own, _ := strings.Cut(string(groups), "0::")
	unit, name := filepath.Split(filepath.Join(mountPoint, strings.TrimSpace(own)))
	if name != serviceGroup || !isDelegated(unit) {
		return "", nil
	}
	return filepath.Clean(unit), nil
}

func isDelegated(folder string) bool {
	return slices.ContainsFunc([]string{"user.delegate", "trusted.delegate"}, func(attribute string) bool {
		_, err := unix.Getxattr(folder, attribute, nil)
		return err == nil
	})
}

// vacate moves to the service's group what a service without one left in the unit's, such as its leased QEMUs.
func vacate(unit string) error {
	pids, err := members(unit)
	for _, pid := range pids {
		if failed := write(filepath.Join(unit, serviceGroup), "cgroup.procs", strconv.Itoa(pid)); !errors.Is(failed, unix.ESRCH) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

func hasControllers(list string) bool {
	names := strings.Fields(list)
	return slices.Contains(names, "cpu") && slices.Contains(names, "memory") && slices.Contains(names, "pids")
}

var ownV1Group = sync.OnceValues(func() (*Group, error) {
	self, err := procfs.Self()
	if err != nil {
		return nil, err
	}
	groups, err := self.Cgroups()
	if err != nil {
		return nil, err
	}
	mounts, err := self.MountInfo()
	if err != nil {
		return nil, err
	}
	var own Group
	for controller, folder := range map[string]*string{"cpu": &own.CPU, "memory": &own.Memory, "pids": &own.Pids} {
		if *folder = v1Folder(controller, groups, mounts); *folder == "" {
			return nil, fmt.Errorf("the %s controller is not mounted", controller)
		}
	}
	return &own, nil
})

// v1Folder allows for a container, which mounts only its own part of a hierarchy.
func v1Folder(controller string, groups []procfs.Cgroup, mounts []*procfs.MountInfo) string {
	at := slices.IndexFunc(groups, func(g procfs.Cgroup) bool { return slices.Contains(g.Controllers, controller) })
	if at < 0 {
		return ""
	}
	for _, mount := range mounts {
		if _, ok := mount.SuperOptions[controller]; !ok || mount.FSType != "cgroup" {
			continue
		}
		if below, err := filepath.Rel(mount.Root, groups[at].Path); err == nil && filepath.IsLocal(below) {
			return filepath.Join(mount.MountPoint, below)
		}
	}
	return ""
}

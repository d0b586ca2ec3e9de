package oci

import (
	"slices"
	"strconv"

	"github.com/moby/profiles/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

// What the agent needs to build a cell, inside the sandbox's user namespace.
var agentCapabilities = []string{
	"CAP_SYS_ADMIN", "CAP_NET_ADMIN", "CAP_NET_BIND_SERVICE", "CAP_SYS_CHROOT", "CAP_SYS_RESOURCE", "CAP_SYS_PTRACE",
	"CAP_SETUID", "CAP_SETGID", "CAP_SETFCAP", "CAP_KILL", "CAP_SYS_NICE", "CAP_MKNOD",
	"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_DAC_READ_SEARCH", "CAP_FOWNER", "CAP_FSETID",
}

// Docker's profile allows these with the agent's capabilities, and the cell needs none.
var alsoDenied = []string{
	"bpf", "perf_event_open", "fanotify_init", "lookup_dcookie", "quotactl", "quotactl_fd", "syslog", "open_by_handle_at",
}

func (d *Driver) config(spec driver.Spec, agentID int) (*specs.Spec, error) {
	// A hard limit cannot be raised from inside a user namespace.
	var files unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return nil, err
	}
	files.Max = min(files.Max, 1<<20)
	config := &specs.Spec{
		Version: "1.0.2", Root: &specs.Root{Path: "rootfs", Readonly: true},
		Process: &specs.Process{
			Args: []string{"/agent", "sandbox", string(d.runtime)}, Cwd: "/", NoNewPrivileges: true,
			// More threads would only wake one another.
			Env:          []string{"GOMAXPROCS=" + strconv.Itoa(spec.Caps.CPUs), wire.MemoryVariable + "=" + strconv.FormatInt(spec.Caps.Memory, 10)},
			Capabilities: &specs.LinuxCapabilities{Bounding: agentCapabilities, Effective: agentCapabilities, Permitted: agentCapabilities},
			Rlimits: []specs.POSIXRlimit{
				{Type: "RLIMIT_NOFILE", Soft: files.Max, Hard: files.Max},
				{Type: "RLIMIT_CORE", Soft: coreGuard, Hard: coreGuard},
			},
		},
		// No part of /proc or /sys is masked here, or the agent could not mount the cell's, in which it does the masking.
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: []string{"ro", "nosuid", "nodev", "noexec"}},
			{Destination: "/dev", Type: "tmpfs", Source: "dev", Options: []string{"nosuid", "mode=755"}},
			{Destination: "/run", Type: "tmpfs", Source: "run", Options: []string{"mode=755"}},
			{Destination: "/lower", Type: "bind", Source: lowerDir, Options: []string{"bind"}},
			{Destination: "/scratch", Type: "bind", Source: scratchDir, Options: []string{"bind"}},
		},
		Linux: &specs.Linux{Namespaces: []specs.LinuxNamespace{
			{Type: specs.MountNamespace}, {Type: specs.PIDNamespace}, {Type: specs.NetworkNamespace},
			{Type: specs.IPCNamespace}, {Type: specs.UTSNamespace},
		}},
	}
	if d.runtime == GVisor {
		// gVisor's overlay takes only a tmpfs as its upper layer. This has that tmpfs kept in a file on the scratch disk.
		const hint = "dev.gvisor.spec.mount.scratch."
		size := "size=" + strconv.FormatInt(gvisorDiskShare(spec.Caps.Disk), 10)
		config.Annotations = map[string]string{hint + "source": scratchDir, hint + "type": "tmpfs", hint + "share": "container", hint + "options": size}
		config.Mounts[len(config.Mounts)-1].Options = []string{size}
		return config, nil
	}
	ids := []specs.LinuxIDMapping{
		{ContainerID: 0, HostID: uint32(agentID), Size: 1},
		{ContainerID: wire.CellIDBase, HostID: wire.CellIDBase, Size: wire.CellIDs},
	}
	linux := config.Linux
	linux.Namespaces = append(linux.Namespaces, specs.LinuxNamespace{Type: specs.UserNamespace}, specs.LinuxNamespace{Type: specs.CgroupNamespace})
	linux.UIDMappings, linux.GIDMappings = ids, ids
	var err error
	linux.Seccomp, err = filter(config)
	return config, err
}

// gvisorDiskShare leaves room for ext4's own tables: gVisor cannot survive a full disk under its file.
func gvisorDiskShare(disk int64) int64 { return disk / 10 * 9 }

func filter(config *specs.Spec) (*specs.LinuxSeccomp, error) {
	profile, err := seccomp.GetDefaultProfile(config)
	if err != nil {
		return nil, err
	}
	profile.Architectures = []specs.Arch{specs.ArchX86_64}
	for i := range profile.Syscalls {
		rule := &profile.Syscalls[i]
		rule.Names = slices.DeleteFunc(slices.Clone(rule.Names), func(name string) bool {
			return slices.Contains(alsoDenied, name) || slices.Contains(limitCalls, name)
		})
	}
	profile.Syscalls = append(profile.Syscalls, specs.LinuxSyscall{Names: []string{"pivot_root"}, Action: specs.ActAllow})
	profile.Syscalls = append(profile.Syscalls, limitRules()...)
	return profile, nil
}

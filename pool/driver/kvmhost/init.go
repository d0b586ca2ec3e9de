package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/pool/spawn"
)

// runAsInit is the emulated host's whole life. It does not return.
func runAsInit() {
	result := success
	err := spawn.Mount("devtmpfs", "/dev", "devtmpfs", 0, "")
	if err == nil && !slices.Contains(os.Args, probeArg) {
		err = runJob()
	}
	if err != nil {
		result = err.Error()
	}
	// Closing a serial port waits until all was sent. The host reads a missing result as a failure.
	_ = os.WriteFile("/dev/ttyS1", []byte(result), 0)
	_ = unix.IoctlSetInt(unix.Stdout, unix.TCSBRK, 1)
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_POWER_OFF)
	os.Exit(1)
}

func runJob() error {
	if err := errors.Join(loadModules(), plainConsole()); err != nil {
		return err
	}
	if err := enterDisk(); err != nil {
		return err
	}
	encoded, err := os.ReadFile(jobPath)
	if err != nil {
		return err
	}
	var j job
	if err := json.Unmarshal(encoded, &j); err != nil {
		return err
	}
	for _, variable := range j.Env {
		name, value, _ := strings.Cut(variable, "=")
		if err := os.Setenv(name, value); err != nil {
			return err
		}
	}
	if err := os.Chdir(j.Dir); err != nil {
		return err
	}
	for _, argv := range [][]string{{busybox, "--install", "-s", appletDir}, {"ip", "link", "set", "lo", "up"}, j.Argv} {
		if err := runReaping(argv); err != nil {
			return fmt.Errorf("%s: %w", argv[0], err)
		}
	}
	return nil
}

func loadModules() error {
	modules, _ := filepath.Glob("/modules/*.ko") // It fails only for a bad pattern.
	for _, path := range modules {
		code, err := os.ReadFile(path)
		if err == nil {
			err = unix.InitModule(code, "")
		}
		if err != nil {
			return fmt.Errorf("load %s: %w", path, err)
		}
	}
	return nil
}

// plainConsole stops the terminal from adding a carriage return to each line.
func plainConsole() error {
	settings, err := unix.IoctlGetTermios(unix.Stdout, unix.TCGETS)
	if err != nil {
		return err
	}
	settings.Oflag &^= unix.OPOST
	return unix.IoctlSetTermios(unix.Stdout, unix.TCSETS, settings)
}

// enterDisk leaves the initramfs, from which no jail could pivot_root.
func enterDisk() error {
	const disk = "/disk"
	if err := errors.Join(os.Mkdir(disk, 0o755), spawn.Mount("/dev/vda", disk, "ext4", unix.MS_NOATIME, "")); err != nil {
		return err
	}
	return errors.Join(
		os.Chdir(disk), spawn.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."),
		// As systemd has it, so that a mount which leaks from a jail is seen.
		spawn.Mount("", "/", "", unix.MS_SHARED, ""),
		spawn.Mount("devtmpfs", "/dev", "devtmpfs", 0, ""), spawn.Mount("proc", "/proc", "proc", 0, ""), spawn.Mount("sysfs", "/sys", "sysfs", 0, ""),
		spawn.Mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, ""), spawn.Mount("tmpfs", "/run", "tmpfs", unix.MS_NODEV|unix.MS_NOEXEC, ""),
	)
}

// runReaping also reaps the orphans that come to init meanwhile.
func runReaping(argv []string) error {
	cmd := exec.CommandContext(context.Background(), argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stdout
	if err := cmd.Start(); err != nil {
		return err
	}
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		switch {
		case err != nil && !errors.Is(err, syscall.EINTR):
			return err
		case pid != cmd.Process.Pid:
		case status.Signaled():
			return fmt.Errorf("signal: %s", status.Signal())
		case status.ExitStatus() != 0:
			return fmt.Errorf("exit status %d", status.ExitStatus())
		default:
			return nil
		}
	}
}

package oci

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// loop is a loop device that frees itself once nothing has it open or mounted, also after a crash.
type loop struct{ *os.File }

func attach(path string, mode int) (*loop, error) {
	backing, err := os.OpenFile(path, mode, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = backing.Close() }()
	control, err := os.Open("/dev/loop-control")
	if err != nil {
		return nil, fmt.Errorf("%w: run `sudo modprobe loop`", err)
	}
	defer func() { _ = control.Close() }()
	config := unix.LoopConfig{Fd: uint32(backing.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}}
	// Another sandbox may take the free device first.
	for range 1000 {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("find a free loop device: %w", err)
		}
		device, err := openLoop(number, mode)
		if err == nil {
			if err = unix.IoctlLoopConfigure(int(device.Fd()), &config); err == nil {
				return &loop{device}, nil
			}
			_ = device.Close()
		}
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) {
			return nil, fmt.Errorf("attach %s to a loop device: %w", path, err)
		}
	}
	return nil, errors.New("every free loop device was taken by another process first")
}

// openLoop makes the device's node if need be. A container's /dev has only those that the host had when it started.
func openLoop(number, mode int) (*os.File, error) {
	name := "loop" + strconv.Itoa(number)
	device, err := os.OpenFile("/dev/"+name, mode, 0)
	if !errors.Is(err, fs.ErrNotExist) {
		return device, err
	}
	numbers, err := os.ReadFile("/sys/block/" + name + "/dev")
	if err != nil {
		return nil, err
	}
	var major, minor uint32
	if _, err := fmt.Sscanf(string(numbers), "%d:%d", &major, &minor); err != nil {
		return nil, fmt.Errorf("the numbers of %s: %w", name, err)
	}
	if err := unix.Mknod("/dev/"+name, unix.S_IFBLK|0o600, int(unix.Mkdev(major, minor))); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &os.PathError{Op: "mknod", Path: "/dev/" + name, Err: err}
	}
	return os.OpenFile("/dev/"+name, mode, 0)
}

// loopFacts are what the kernel says of a loop device.
type loopFacts struct {
	backing  string
	readOnly bool
	size     int64
}

// inspectLoop describes the device that dir is mounted from.
func inspectLoop(dir *os.File) (loopFacts, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &stat); err != nil {
		return loopFacts{}, err
	}
	var errs []error
	read := func(name string) string {
		text, err := os.ReadFile(filepath.Join(fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev)), name))
		errs = append(errs, err)
		return strings.TrimSuffix(string(text), "\n")
	}
	const sectorSize = 512
	sectors, _ := strconv.ParseInt(read("size"), 10, 64)
	return loopFacts{backing: read("loop/backing_file"), readOnly: read("ro") == "1", size: sectors * sectorSize}, errors.Join(errs...)
}

// Package cgroup caps the CPU, memory and processes of one machine, on cgroup
// v1 and v2. It needs root. A group is recorded in the machine's folder before
// it is made, so that whoever finds the folder can remove the group.
//
// On v1 a group lies under the service's own, whose limits it shares. On v2,
// where a group with processes can have no children, it lies beside the
// service's own in a tree that systemd delegated, or else under
// /sys/fs/cgroup/warmpool.
package cgroup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v4"
	"golang.org/x/sys/unix"
)

const (
	recordName = "cgroup.json"
	// removeTimeout detects a process that cannot die, such as one stuck on a lost disk.
	removeTimeout = time.Minute
)

// Group is one machine's folder in each controller's hierarchy. On v2 the three are one.
type Group struct {
	CPU    string `json:"cpu"`
	Memory string `json:"memory"`
	Pids   string `json:"pids"`
	V2     bool   `json:"v2"`
}

// Create makes a group for the machine whose folder is dir, named after that folder.
func Create(dir string, limits Limits) (*Group, error) {
	parent, err := parentGroup()
	if err != nil {
		return nil, fmt.Errorf("find a place for cgroups: %w", err)
	}
	g := parent.child("warmpool-" + filepath.Base(dir))
	record, err := json.Marshal(g)
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(dir, recordName), record, 0o600); err != nil {
		return nil, err
	}
	var made []string
	for _, folder := range g.folders() {
		if err = os.Mkdir(folder, 0o755); err != nil {
			break
		}
		made = append(made, folder)
	}
	if err == nil {
		err = g.set(limits)
	}
	if err != nil {
		// Only what this call made: a name that was taken is another machine's.
		for _, folder := range made {
			err = errors.Join(err, os.Remove(folder))
		}
		return nil, errors.Join(fmt.Errorf("create a cgroup: %w", err), os.Remove(filepath.Join(dir, recordName)))
	}
	return g, nil
}

// RemoveRecorded removes the group that Create recorded in dir, if there is one, and all in it.
func RemoveRecorded(ctx context.Context, dir string) error {
	g, err := Recorded(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return g.Remove(ctx)
}

// Recorded is the group that Create recorded in dir. Without one, the error is fs.ErrNotExist.
func Recorded(dir string) (*Group, error) {
	path := filepath.Join(dir, recordName)
	record, err := os.ReadFile(path)
	// An empty record was cut short, before any group was made.
	if err == nil && len(record) == 0 {
		return nil, fs.ErrNotExist
	} else if err != nil {
		return nil, err
	}
	var g Group
	if err := json.Unmarshal(record, &g); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	for _, folder := range g.folders() {
		if filepath.Base(folder) != "warmpool-"+filepath.Base(dir) {
			return nil, fmt.Errorf("%s names %q, which is not this machine's cgroup", path, folder)
		}
	}
	return &g, nil
}

// Remove kills every process in the group, waits for them, and removes it. It may be repeated.
func (g *Group) Remove(ctx context.Context) error {
	var errs []error
	for _, folder := range g.folders() {
		errs = append(errs, backoff.Retry(func() error {
			err := unix.Rmdir(folder)
			if err == nil || errors.Is(err, unix.ENOENT) {
				return nil
			}
			failure := &os.PathError{Op: "remove cgroup", Path: folder, Err: err}
			if !errors.Is(err, unix.EBUSY) {
				return backoff.Permanent(failure)
			}
			return errors.Join(failure, killMembers(folder))
		}, backoff.WithContext(backoff.NewExponentialBackOff(
			backoff.WithInitialInterval(200*time.Microsecond), backoff.WithMaxInterval(50*time.Millisecond),
			backoff.WithMaxElapsedTime(removeTimeout)), ctx)))
	}
	return errors.Join(errs...)
}

func killMembers(folder string) error {
	pids, err := members(folder)
	for _, pid := range pids {
		// On v1 the thread that started the machine may not have ended yet.
		if pid == os.Getpid() {
			continue
		}
		// The handle pins the process, so that a number which was reused meanwhile is spared.
		process, _ := os.FindProcess(pid)
		if now, _ := members(folder); slices.Contains(now, pid) {
			_ = process.Kill()
		}
		_ = process.Release()
	}
	return err
}

// Holds reports whether the process is in the group, under every controller.
func (g *Group) Holds(pid int) (bool, error) {
	for _, folder := range g.folders() {
		if pids, err := members(folder); err != nil || !slices.Contains(pids, pid) {
			return false, err
		}
	}
	return true, nil
}

func members(folder string) ([]int, error) {
	text, err := read(folder, "cgroup.procs")
	var pids []int
	for field := range strings.FieldsSeq(text) {
		// Zero stands for a process outside this PID namespace.
		if pid, _ := strconv.Atoi(field); pid > 0 {
			pids = append(pids, pid)
		}
	}
	return pids, err
}

func (g *Group) child(name string) *Group {
	return &Group{CPU: filepath.Join(g.CPU, name), Memory: filepath.Join(g.Memory, name), Pids: filepath.Join(g.Pids, name), V2: g.V2}
}

func (g *Group) folders() []string {
	if g.V2 {
		return []string{g.CPU}
	}
	return []string{g.CPU, g.Memory, g.Pids}
}

func read(folder, name string) (string, error) {
	text, err := os.ReadFile(filepath.Join(folder, name))
	return strings.TrimSpace(string(text)), err
}

// write never creates, so that a control which the kernel lacks is fs.ErrNotExist.
func write(folder, name, value string) error {
	f, err := os.OpenFile(filepath.Join(folder, name), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}

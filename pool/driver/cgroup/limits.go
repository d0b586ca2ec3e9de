package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"
)

// period is the CPU controller's default, in microseconds.
const period = 100_000

// Limits are a group's caps. All three are required.
type Limits struct {
	CPUs int
	// Memory is in bytes, and swap does not add to it. The kernel rounds it down to whole pages.
	Memory int64
	// Processes counts threads too.
	Processes int
}

func (g *Group) set(limits Limits) error {
	if limits.CPUs <= 0 || limits.Memory <= 0 || limits.Processes <= 0 {
		return fmt.Errorf("every cap must be above zero: %+v", limits)
	}
	quota, memory := strconv.Itoa(limits.CPUs*period), strconv.FormatInt(limits.Memory, 10)
	var caps, swap error
	if g.V2 {
		caps = errors.Join(write(g.CPU, "cpu.max", quota+" "+strconv.Itoa(period)), write(g.Memory, "memory.max", memory))
		swap = write(g.Memory, "memory.swap.max", "0")
	} else {
		caps = errors.Join(write(g.CPU, "cpu.cfs_quota_us", quota), write(g.Memory, "memory.limit_in_bytes", memory))
		swap = write(g.Memory, "memory.memsw.limit_in_bytes", memory)
	}
	if errors.Is(swap, fs.ErrNotExist) {
		swap = nil // This kernel does not count swap.
	}
	return errors.Join(caps, swap, write(g.Pids, "pids.max", strconv.Itoa(limits.Processes)))
}

// Limits reads the caps in force from the kernel. One that was lifted is an error.
func (g *Group) Limits() (Limits, error) {
	var limits Limits
	var quota, per int
	err := scan(g.Pids, "pids.max", &limits.Processes)
	if g.V2 {
		err = errors.Join(err, scan(g.CPU, "cpu.max", &quota, &per), scan(g.Memory, "memory.max", &limits.Memory))
	} else {
		err = errors.Join(err, scan(g.CPU, "cpu.cfs_quota_us", &quota), scan(g.CPU, "cpu.cfs_period_us", &per),
			scan(g.Memory, "memory.limit_in_bytes", &limits.Memory))
	}
	if err != nil {
		return Limits{}, err
	}
	// v1 has no word for "no cap": it gives a negative quota and a memory limit near 2^63.
	if quota < 0 || limits.Memory > 1<<62 {
		return Limits{}, fmt.Errorf("the CPU or memory cap of cgroup %s was lifted", g.Memory)
	}
	limits.CPUs = (quota + per - 1) / per
	return limits, nil
}

func scan(folder, name string, values ...any) error {
	text, err := read(folder, name)
	if err != nil {
		return err
	}
	if _, err := fmt.Sscan(text, values...); err != nil {
		return fmt.Errorf("%s/%s is %q, which is no cap", folder, name, text)
	}
	return nil
}

// OOMKills counts the group's processes that the kernel killed for want of memory.
func (g *Group) OOMKills() (int, error) {
	name := "memory.oom_control"
	if g.V2 {
		name = "memory.events"
	}
	kills, err := counters(g.Memory, name, "oom_kill")
	return int(kills), err
}

// Yield lets the group have an eighth of another's share of a busy CPU, or the usual share again.
func (g *Group) Yield(yield bool) error {
	file, weight := "cpu.shares", 1024
	if g.V2 {
		file, weight = "cpu.weight", 100
	}
	if yield {
		weight /= 8
	}
	return write(g.CPU, file, strconv.Itoa(weight))
}

package sizing

import (
	"errors"
	"fmt"
	"math"
	"time"
)

const (
	// lateShare of acquires may miss a budget, which is a p95.
	lateShare = 0.05
	// busyShare is how busy a plan lets a node's cores be. Beyond it, restores queue for long.
	busyShare = 0.75
	// mostLeases bounds the load that a plan is calculated for.
	mostLeases = 10_000_000
)

// Load is a steady stream of independent acquires.
type Load struct {
	// Rate is in acquires a second, and Hold is the mean length of a lease.
	Rate float64
	Hold time.Duration
	// Budget is the longest that 95% of acquires should wait.
	Budget time.Duration
	// Retention is how long the record of a lease is kept.
	Retention time.Duration
}

// Costs are one template's, measured on one host.
type Costs struct {
	// Reset is the time from a release until the instance is ready, when nothing else runs.
	Reset time.Duration
	// CPU is the processor time of one lease's acquire, reset and proofs, and of its work if that is known.
	CPU time.Duration
	// Memory is an instance's cap, and Record the stored size of one lease with its receipt, in bytes.
	Memory, Record int64
}

// Needs is what a load takes.
type Needs struct {
	// Nodes are hosts like the given one, which share the load evenly and each have PerNode instances as warm.max.
	Nodes, PerNode int
	// Instances, Memory and Cores are for all nodes together.
	Instances int
	Memory    int64
	Cores     float64
	// Records is the storage for the records of one retention period, in bytes.
	Records int64
	// Bound is what decided the number of nodes: "cores" or "memory". It is empty for one node.
	Bound string
}

// Plan finds the fewest nodes, and on them the fewest instances, that serve a load within its budget.
func Plan(load Load, costs Costs, host Host) (Needs, error) {
	switch {
	case !(load.Rate > 0):
		return Needs{}, errors.New("the rate must be above 0 acquires a second")
	case load.Hold < 0 || load.Budget < 0 || load.Retention < 0:
		return Needs{}, errors.New("hold, budget and retention must not be negative")
	case costs.Reset <= 0 || costs.Memory <= 0 || host.CPUs < 1:
		return Needs{}, errors.New("the reset time, an instance's memory and the host's cores must be above 0")
	case costs.Memory > host.Memory:
		return Needs{}, errors.New("one instance needs more memory than the host has")
	case load.Rate*(load.Hold+costs.Reset).Seconds() > mostLeases:
		return Needs{}, fmt.Errorf("that is more than %d leases at once: plan a share of the load", mostLeases)
	}
	needs := Needs{
		Cores:   load.Rate * costs.CPU.Seconds() / busyShare,
		Records: int64(min(load.Rate*load.Retention.Seconds()*float64(costs.Record), math.MaxInt64/2)),
	}
	if needs.Nodes = max(1, int(math.Ceil(needs.Cores/float64(host.CPUs)))); needs.Nodes > 1 {
		needs.Bound = "cores"
	}
	// No fewer nodes could hold even the instances that are busy on average.
	fit := host.Memory / costs.Memory
	if least := int(load.Rate * (load.Hold + costs.Reset).Seconds() / float64(fit)); least > needs.Nodes {
		needs.Nodes, needs.Bound = least, "memory"
	}
	for {
		needs.PerNode = instancesFor(load.Rate/float64(needs.Nodes), load, costs, host.CPUs)
		if int64(needs.PerNode) <= fit {
			break
		}
		needs.Nodes, needs.Bound = needs.Nodes+1+needs.Nodes/1000, "memory"
	}
	needs.Instances = needs.Nodes * needs.PerNode
	needs.Memory = int64(needs.Instances) * costs.Memory
	return needs, nil
}

// instancesFor treats a node as two queues. Resets queue for cores (M/D/c),
// and acquires for instances (M/G/c), each busy for a lease and its reset.
func instancesFor(rate float64, load Load, costs Costs, cpus int) int {
	reset := costs.Reset.Seconds()
	if work := costs.CPU.Seconds(); work > 0 {
		reset += mustWait(cpus, rate*work) * work / (float64(cpus) - rate*work) / 2
	}
	busy := load.Hold.Seconds() + reset
	// The wait for an instance scales with how much the time that one is busy
	// varies (Allen and Cunneen). Holds are taken to be exponential, and resets constant.
	variation := (1 + math.Pow(load.Hold.Seconds()/busy, 2)) / 2
	offered := rate * busy
	n, blocked := 0, 1.0
	for {
		n++
		blocked = nextErlangB(blocked, n, offered)
		idle := float64(n) - offered
		if idle > 0 && erlangC(blocked, n, offered)*math.Exp(-idle*load.Budget.Seconds()/busy/variation) <= lateShare {
			return n
		}
	}
}

// mustWait is the chance that all of n servers are busy.
func mustWait(n int, offered float64) float64 {
	blocked := 1.0
	for servers := 1; servers <= n; servers++ {
		blocked = nextErlangB(blocked, servers, offered)
	}
	return erlangC(blocked, n, offered)
}

// nextErlangB is Erlang's loss formula for n servers, from that for one fewer.
func nextErlangB(fewer float64, n int, offered float64) float64 {
	return offered * fewer / (float64(n) + offered*fewer)
}

func erlangC(erlangB float64, n int, offered float64) float64 {
	return erlangB / (1 - offered/float64(n)*(1-erlangB))
}

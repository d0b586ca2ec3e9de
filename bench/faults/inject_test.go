package faults

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

// fault does its harm, and undoes it before it returns. It reports whether it found anything to harm.
type fault struct {
	name   string
	inject func(*rand.Rand) bool
}

// lane is a series of faults on one part, with rests of about rest between them. Lanes overlap.
type lane struct {
	rest   time.Duration
	faults []fault
}

func sleepUpTo(random *rand.Rand, d time.Duration) {
	time.Sleep(time.Duration(random.Int64N(int64(d))))
}

// spell is an outage that lasts a while: mostly less than lostAfter, and with long set always more. Its victim is as in a harm.
func (c *campaign) spell(name, victim string, long bool, begin, end func()) fault {
	return fault{name, func(random *rand.Rand) bool {
		defer c.harming(outage, victim)()
		if begin(); long {
			time.Sleep(lostAfter * 3 / 2)
		}
		sleepUpTo(random, lostAfter/2)
		end()
		return true
	}}
}

func (c *campaign) lanes() []lane {
	restartRedis := func() {
		if err := c.redis.Restart(); err != nil {
			c.Error(err)
		}
	}
	lanes := []lane{
		{700 * time.Millisecond, []fault{{"kill a VMM", c.killVMM}}},
		{6 * time.Second, []fault{
			c.spell("kill Redis", "", false, c.redis.Kill, restartRedis),
			c.spell("fill Redis", "", true, c.limitRedis("500kb"), c.limitRedis("0")),
			c.spell("pause Redis", "", true, func() { c.redis.Signal(syscall.SIGSTOP) }, func() { c.redis.Signal(syscall.SIGCONT) }),
		}},
	}
	for _, n := range c.nodes {
		stop := func(signal syscall.Signal) func() { return func() { n.stop(signal) } }
		send := func(signal syscall.Signal) func() { return func() { _ = n.process.Process.Signal(signal) } }
		cut := func(name string, long bool, store, link redistest.Fault) fault {
			set := func(store, link redistest.Fault) func() {
				return func() {
					n.store.Set(store)
					n.link.Set(link)
				}
			}
			return c.spell(name, n.name, long, set(store, link), set(redistest.Healthy, redistest.Healthy))
		}
		lanes = append(lanes, lane{6 * time.Second, []fault{
			c.spell("kill a service", n.name, false, stop(syscall.SIGKILL), n.start),
			c.spell("kill a service", n.name, false, stop(syscall.SIGKILL), n.start),
			c.spell("kill a service until it is lost", n.name, true, stop(syscall.SIGKILL), n.start),
			c.spell("restart a service", n.name, false, stop(syscall.SIGTERM), n.start),
			c.spell("pause a service until it is lost", n.name, true, send(syscall.SIGSTOP), send(syscall.SIGCONT)),
			{"change a byte of a cached image", c.changeImage(n)},
		}}, lane{2 * time.Second, []fault{
			cut("cut a node from Redis", false, redistest.Refused, redistest.Healthy),
			cut("delay a node's writes past their timeout", true, redistest.Stalled, redistest.Healthy),
			cut("drop Redis's answers", false, redistest.Unanswered, redistest.Healthy),
			cut("cut a link", false, redistest.Healthy, redistest.Refused),
			cut("stall a link", false, redistest.Healthy, redistest.Stalled),
			cut("drop a link's answers", false, redistest.Healthy, redistest.Unanswered),
			cut("isolate a node until it is lost", true, redistest.Refused, redistest.Refused),
		}})
	}
	return append(lanes,
		lane{4 * time.Second, []fault{{"fill a disk", c.fillDisk}, {"delete a cache", c.deleteCache}}},
		lane{8 * time.Second, []fault{{"serve a greedy tenant", c.beGreedy}}})
}

func (c *campaign) killVMM(random *rand.Rand) bool {
	ctx, cancel := context.WithTimeout(c.Context(), time.Second)
	defer cancel()
	status, _ := c.client(c.anyNode(random), c.keys[adminTenant]).operator.GetStatus(ctx, &api.GetStatusRequest{})
	for _, template := range status.GetTemplates() {
		if instances := template.GetInstances(); len(instances) > 0 {
			instance := instances[random.IntN(len(instances))]
			over := c.harming(killedMachine, instance.GetIncarnation())
			killed := instance.GetPid() > 0 && killDescendant(int(instance.GetPid()))
			if killed {
				over()
			}
			return killed
		}
	}
	return false
}

// inject runs every lane until there have been enough faults, and some of each kind. It returns the counts, with all healed.
func (c *campaign) inject(enough int) map[string]int {
	lanes, counts, total := c.lanes(), map[string]int{}, 0
	for _, l := range lanes {
		for _, f := range l.faults {
			counts[f.name] = 0
		}
	}
	ctx, finish := context.WithCancel(c.Context())
	defer finish()
	var mu sync.Mutex
	var running sync.WaitGroup
	for i, l := range lanes {
		running.Go(func() {
			random := rand.New(rand.NewPCG(c.seed, uint64(i)))
			// Each node's lanes begin at other faults, so that a short run has them all.
			for next := i / 2 * 2; !c.Failed(); next++ {
				if bench.Sleep(ctx, l.rest/2+time.Duration(random.Int64N(int64(l.rest)))) != nil {
					return
				}
				if f := l.faults[next%len(l.faults)]; f.inject(random) {
					mu.Lock()
					counts[f.name]++
					if total++; total == enough {
						time.AfterFunc(patience, finish) // checkTraffic names a kind that never finds anything to harm.
					}
					if total >= enough && slices.Min(slices.Collect(maps.Values(counts))) > 0 {
						finish()
					}
					owed := total
					mu.Unlock()
					c.awaitTraffic(owed)
				}
			}
		})
	}
	running.Wait()
	return counts
}

// awaitTraffic holds a lane back until so many leases have run a command, since faults follow the clock and traffic the processor.
func (c *campaign) awaitTraffic(leases int) {
	ctx, cancel := context.WithTimeout(c.Context(), patience)
	defer cancel()
	for len(c.usedLeases()) < leases {
		if bench.Sleep(ctx, 50*time.Millisecond) != nil {
			c.Errorf("too little traffic: %d leases ran a command, for %d faults", len(c.usedLeases()), leases)
			return
		}
	}
}

// usedLeases are those that have run a command.
func (c *campaign) usedLeases() map[string]bool {
	c.recording.Lock()
	defer c.recording.Unlock()
	used := map[string]bool{}
	for id, p := range c.promised {
		if p.commands > 0 {
			used[id] = true
		}
	}
	return used
}

// Package greedy is a tenant that does its worst with every call, for the fault
// campaign and the benchmarks. It has an ordinary key, and speaks plain HTTP so
// that it can be aimed at any build. It reaches only the service that it is
// given, and its guests only the Mock.
package greedy

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/warmpool/warmpool/bench"
)

// MemoryLimit is the resident memory, in bytes, that the service must stay under beside this tenant.
const MemoryLimit = 512 << 20

// Config says where the tenant goes and how hard. The template "default" must be busybox, with the Mock's Rule.
type Config struct {
	URL, Key string
	// Length is how long Run lasts. TTL is that of the tenant's leases, and should outlast it.
	Length, TTL time.Duration
	// Crowd is how many idle or half-sent connections of each kind it holds. Its other numbers follow from this one.
	Crowd int
	// Pause separates the calls of each loop.
	Pause time.Duration
	// SparseMiB is the size of the sparse file that each lease leaves as an output.
	SparseMiB int
}

// Tenant is the greedy tenant. Call Prepare, Run and Close, in that order.
type Tenant struct {
	Config
	// clients has one for HTTP/1.1 and one for HTTP/2.
	clients [2]*http.Client
	// steady are the leases that calls are aimed at, and shared the words that are the same for all of them.
	steady []words
	shared words
	serial atomic.Int64

	mu       sync.Mutex
	report   Report
	acquired []string
}

// New makes no call yet.
func New(config Config) *Tenant {
	t := &Tenant{Config: config, report: Report{Calls: map[string]Count{}, Manners: map[string]Count{}}, shared: words{}}
	t.clients = [2]*http.Client{newClient(false), newClient(true)}
	return t
}

// Run has each group of manners alone, so that a bound which one reaches does not hide the others, and then all at once.
// Throughout, the tenant holds every instance that it can, and its guests flood their output and their egress.
func (t *Tenant) Run(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, t.Length)
	defer cancel()
	var holding sync.WaitGroup
	defer holding.Wait()
	holding.Go(func() { t.holdInstances(ctx) })

	groups := []func(context.Context){t.leaveRepliesUnread, t.repeatCalls, t.sendBadBodies, t.holdConnections}
	share := t.Length / time.Duration(len(groups)+2)
	for _, group := range groups {
		alone, stop := context.WithTimeout(ctx, share)
		group(alone)
		stop()
	}
	for _, group := range groups {
		holding.Go(func() { group(ctx) })
	}
}

// loops are goroutines that each repeat something until a context ends.
type loops struct{ sync.WaitGroup }

func (l *loops) start(ctx context.Context, count int, pause time.Duration, step func()) {
	for range count {
		l.Go(func() {
			for step(); bench.Sleep(ctx, pause) == nil; {
				step()
			}
		})
	}
}

// Count is of calls that were sent, and of those that the service took.
type Count struct {
	Made     int `json:"made"`
	Accepted int `json:"accepted"`
	// Refusal is the first reason why one was not taken.
	Refusal string `json:"refusal,omitempty"`
}

// Report is what the tenant really did, by call and by the manner in which it was made.
type Report struct {
	Calls   map[string]Count `json:"calls"`
	Manners map[string]Count `json:"manners"`
}

func (t *Tenant) count(name string, m manner, err error) {
	add := func(counts map[string]Count, key string) {
		c := counts[key]
		if c.Made++; err == nil {
			c.Accepted++
		} else if c.Refusal == "" {
			c.Refusal = fmt.Sprintf("%.200s", err)
		}
		counts[key] = c
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	add(t.report.Calls, name)
	add(t.report.Manners, string(m))
}

// Gaps names what the tenant failed to do. A run with gaps shows less than it claims.
func (r Report) Gaps() (gaps []string) {
	for _, route := range rpcsLeftOut(calls) {
		gaps = append(gaps, route+" is not among the tenant's calls")
	}
	for _, c := range calls {
		if count := r.Calls[c.name()]; count.Made == 0 || count.Accepted == 0 && !c.hopeless {
			gaps = append(gaps, fmt.Sprintf("%s was made %d times and never accepted: %s", c.name(), count.Made, count.Refusal))
		}
	}
	for _, m := range manners {
		if r.Manners[string(m)].Made == 0 {
			gaps = append(gaps, fmt.Sprintf("no call was made in the manner %q", m))
		}
	}
	return slices.Compact(gaps)
}

// String is a table.
func (r Report) String() string {
	var table strings.Builder
	for _, counts := range []map[string]Count{r.Manners, r.Calls} {
		fmt.Fprintf(&table, "%9s %9s\n", "made", "accepted")
		for _, name := range slices.Sorted(maps.Keys(counts)) {
			fmt.Fprintf(&table, "%9d %9d  %s\n", counts[name].Made, counts[name].Accepted, name)
		}
	}
	return table.String()
}

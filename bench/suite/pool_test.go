package suite

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/bench/arrivals"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/driver"
)

// BenchmarkEmptyPool acquires when there is no instance, so that each waits for a restore and its proofs.
func BenchmarkEmptyPool(b *testing.B) {
	var waits []float64
	// A new service each time, since one that has seen an acquire keeps a spare.
	for range 30 {
		s := serve(b, pool{driver: emulated, level: driver.LevelSnapshot, min: 0, max: 1})
		began := time.Now()
		l, err := s.tenants[0].Acquire(b.Context(), s.request())
		waits = append(waits, bench.Milliseconds(time.Since(began)))
		if must(b, err); l.Info().GetWarm() {
			b.Fatal("the pool was not empty")
		}
		l.StopRenewing()
		s.stop()
	}
	latency := bench.Summarise(waits)
	figure(b, "acquire-p50-ms", latency.P50)
	figure(b, "acquire-p95-ms", latency.P95)
}

// BenchmarkBurst asks for every instance of a warm pool at one instant.
func BenchmarkBurst(b *testing.B) {
	const size, rounds = 50, 3
	s := serve(b, pool{driver: emulated, level: driver.LevelSnapshot, min: size, max: size})
	schedule := make([]arrivals.Arrival, size)
	for i := range schedule {
		schedule[i].Hold = time.Second // So that no reset starts before the last is granted.
	}
	var slowest float64
	for range rounds {
		slowest = max(slowest, sound(b, bench.Run(b.Context(), "", schedule, s.library(nil))).Acquire.Max)
		s.settle()
	}
	figure(b, "last-granted-ms", slowest)
}

// footprint sums the memory, in MiB, and the processor seconds of some processes.
func footprint(b *testing.B, pids []int) (proportional, private, cpu float64) {
	b.Helper()
	for _, pid := range pids {
		proc, err := procfs.NewProc(pid)
		must(b, err)
		maps, mapsErr := proc.ProcSMapsRollup()
		stat, statErr := proc.Stat()
		must(b, errors.Join(mapsErr, statErr))
		proportional, private, cpu = proportional+float64(maps.Pss)/(1<<20), private+float64(maps.PrivateDirty)/(1<<20), cpu+stat.CPUTime()
	}
	return proportional, private, cpu
}

// BenchmarkDensity parks 200 proved microVMs. Its floors are guests that have done less.
func BenchmarkDensity(b *testing.B) {
	b.Run("proved", func(b *testing.B) {
		const size, watch = 200, 5 * time.Second
		s := serve(b, pool{driver: emulated, level: driver.LevelSnapshot, min: size, max: size})
		var pids []int
		for _, instance := range s.status().GetInstances() {
			pids = append(pids, int(instance.GetPid()))
		}
		_, _, before := footprint(b, pids)
		time.Sleep(watch)
		proportional, private, after := footprint(b, pids)
		figure(b, "parked", float64(s.status().GetReady()))
		figure(b, "PSS-MiB-each", proportional/size)
		figure(b, "private-MiB-each", private/size)
		figure(b, "cores-in-all", (after-before)/watch.Seconds())
	})
	b.Run("unproved", func(b *testing.B) {
		instance, err := build(b, emulated, "").Start(b.Context())
		must(b, err)
		defer func() { must(b, instance.Destroy(b.Context())) }()
		_, restored, _ := footprint(b, []int{instance.Machine.PID()})
		must(b, instance.Warm(b.Context()))
		_, warmed, _ := footprint(b, []int{instance.Machine.PID()})
		figure(b, "restored-private-MiB", restored)
		figure(b, "warmed-private-MiB", warmed)
	})
}

// holdings is what a service has on the host. The descriptors of its records are
// counted apart, since the store opens a bounded pool of readers as it needs them.
type holdings struct{ processes, files, descriptors, records int }

// readerDescriptors is the most that the store's eight readers hold: the database and its log, each.
const readerDescriptors = 8 * 2

func (s *service) holdings() (h holdings) {
	s.closeIdleConnections()
	s.settle()
	all, err := procfs.AllProcs()
	must(s.b, err)
	for _, proc := range all {
		if stat, err := proc.Stat(); err == nil && stat.PPID == s.pid {
			h.processes++
		}
		if proc.PID == s.pid {
			targets, err := proc.FileDescriptorTargets()
			must(s.b, err)
			for _, target := range targets {
				if strings.HasPrefix(filepath.Base(target), "records.db") {
					h.records++
				} else if target != "" {
					h.descriptors++
				}
			}
		}
	}
	must(s.b, filepath.WalkDir(s.stateDir, func(string, fs.DirEntry, error) error { h.files++; return nil }))
	return h
}

// BenchmarkResidue has two tenants take turns, each hunting for what the other left.
func BenchmarkResidue(b *testing.B) {
	const cycles = 500
	const huntAndLeave = `found=$(ls -d ~/mark /tmp/mark /dev/shm/mark /etc/mark 2>/dev/null; pidof sleep; env | grep ^LEFT_BY_ | grep -v "$0")
		test -z "$found" || { echo "$found"; exit 1; }
		for dir in ~ /tmp /dev/shm /etc; do echo $0 >$dir/mark; done; setsid sleep 999 >/dev/null 2>&1 &`
	s := serve(b, pool{driver: emulated, level: driver.LevelSnapshot, min: 3, max: 3})
	cycle := func(ctx context.Context, lap *bench.Lap) error {
		request, mine := s.request(), fmt.Sprintf("LEFT_BY_%d_", lap.Number)
		request.Env = map[string]string{mine: "1"}
		l, err := s.tenants[lap.Number%2].Acquire(ctx, request)
		if err != nil {
			return err
		}
		var result lease.Result
		if result, err = l.Run(ctx, "sh", "-c", huntAndLeave, mine); err == nil && result.Exit.Code != 0 {
			err = fmt.Errorf("found %s%s", result.Stdout, result.Stderr)
		}
		return errors.Join(err, l.Release(ctx))
	}
	sound(b, bench.Repeat(b.Context(), "", 1, 10, cycle)) // Opens what then stays.
	before := s.holdings()
	r := sound(b, bench.Repeat(b.Context(), "", 1, cycles, cycle))
	if after := s.holdings(); after.processes > before.processes || after.files > before.files || after.descriptors > before.descriptors ||
		after.records > before.records+readerDescriptors {
		b.Errorf("the service held %+v, and now %+v", before, after)
	} else {
		b.Logf("before and after: %+v, %+v", before, after)
	}
	figure(b, "clean-cycles", float64(r.Arrivals-r.Errors))
}

// BenchmarkContract compares warm acquire without and with quotas, egress rules, secrets, labels and lifetimes.
func BenchmarkContract(b *testing.B) {
	const rules = `, egress: [pkg.example, "*.example.org", {host: api.example.com, methods: [GET], paths: [/v1], max_upload: 1MiB}]`
	for _, more := range []string{"", rules} {
		b.Run(map[string]string{"": "bare", rules: "full"}[more], func(b *testing.B) {
			s := serve(b, pool{driver: "container", level: driver.LevelEnv, min: 4, max: 8, more: more})
			request, client := s.request(), s.tenants[0]
			if more != "" {
				limited, err := s.operator.Operator.CreateTenant(b.Context(), &api.CreateTenantRequest{Name: "limited", MaxLeases: 100, Rate: 1000})
				must(b, err)
				client = s.client(limited.GetKey())
				request.RunID, request.Labels = "run-1", map[string]string{"team": "agents"}
				request.IdleTimeout, request.Authority = time.Minute, time.Minute
				request.Secrets = []*lease.Secret{{Name: "api", Host: "api.example.com", Value: "not-a-real-token"}}
			}
			cycle := bench.Leasing(request, trivial, client)
			s.capacity(cycle, time.Second)
			r := sound(b, bench.Run(b.Context(), "", bench.Poisson(25, int(25*rowTime.Seconds()/4), 0, *seed), cycle))
			figure(b, "acquire-p50-ms", r.Acquire.P50)
			figure(b, "acquire-p95-ms", r.Acquire.P95)
		})
	}
}

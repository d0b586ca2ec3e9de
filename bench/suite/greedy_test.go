package suite

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/bench/greedy"
	"github.com/warmpool/warmpool/bench/smalldisk"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/driver"
)

var (
	greedyDriver = flag.String("driver", "container", "the driver of BenchmarkGreedy")
	greedyTime   = flag.Duration("greedy", 42*time.Second, "how long the greedy tenant does its worst; the other is first measured alone for a third of that")
	modestRate   = flag.Float64("rate", 2, "the leases a second of the tenant beside the greedy one")
)

const (
	// greedyVariable holds a greedy.Config, in the copy of this program that is the greedy tenant.
	// In one process, its thousands of goroutines would delay the other tenant's and be counted against the service.
	greedyVariable = "WARMPOOL_BENCH_GREEDY"
	// runaway is the resident memory at which the service is killed, to spare the machine.
	runaway = 4 << 30
)

// beGreedy prints null once it is prepared, and its report at the end.
func beGreedy(text string) (status int) {
	var config greedy.Config
	err := json.Unmarshal([]byte(text), &config)
	tenant, out := greedy.New(config), json.NewEncoder(os.Stdout)
	preparing, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	if err == nil {
		err = tenant.Prepare(preparing)
	}
	if err == nil {
		tenant.TryEachCall(preparing)
		err = out.Encode(nil)
	}
	if err == nil {
		tenant.Run(context.Background())
		closing, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		err = out.Encode(tenant.Close(closing))
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "the greedy tenant:", err)
		return 1
	}
	return 0
}

// startGreedy returns once the tenant has begun to do its worst.
func (s *service) startGreedy(ctx context.Context, key string) (report func() (*greedy.Report, error), err error) {
	config, _ := json.Marshal(greedy.Config{URL: s.url, Key: key, Length: *greedyTime, TTL: time.Hour, Crowd: 1100, SparseMiB: 15 << 10})
	process := exec.CommandContext(ctx, "/proc/self/exe")
	process.Env, process.Stderr = append(os.Environ(), greedyVariable+"="+string(config)), os.Stderr
	stdout, err := process.StdoutPipe()
	must(s.b, err)
	must(s.b, process.Start())
	said := json.NewDecoder(stdout)
	if err := said.Decode(new(any)); err != nil {
		return nil, errors.Join(err, process.Wait())
	}
	return func() (r *greedy.Report, err error) {
		err = said.Decode(&r)
		return r, errors.Join(err, process.Wait())
	}, nil
}

type keyed struct {
	key       string
	transport *http.Transport
}

func (k keyed) Do(r *http.Request) (*http.Response, error) {
	r.Header.Set("Authorization", "Bearer "+k.key)
	return k.transport.RoundTrip(r)
}

// modest acquires, runs a command and releases, on a new connection each time. Unlike the library it repeats no call, so every refusal shows.
func (s *service) modest(key string) bench.Cycle {
	return func(ctx context.Context, lap *bench.Lap) error {
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		client := keyed{key, new(http.Transport)}
		defer client.transport.CloseIdleConnections()
		leases := api.NewLeaseServiceClient(client, s.url)
		acquired, err := leases.Acquire(ctx, &api.AcquireRequest{})
		if err != nil {
			return fmt.Errorf("acquire: %w", err)
		}
		lap.Acquired()
		id := acquired.GetLease().GetId()
		result, err := api.NewWorkServiceClient(client, s.url).Run(ctx, &api.RunRequest{Lease: id, Command: &api.Command{Args: []string{"echo", id}}})
		if lap.Ran(); err != nil || result.GetStdout() != id+"\n" {
			err = errors.Join(fmt.Errorf("run: {%v}", result), err)
		}
		_, refused := leases.Release(ctx, &api.ReleaseRequest{Lease: id})
		return errors.Join(err, refused)
	}
}

// watchMemory follows the most that the service has had resident, by the kernel's count. Past runaway it kills the service, and calls stop.
func (s *service) watchMemory(stop func()) (peak func() uint64) {
	process, err := procfs.NewProc(s.pid)
	must(s.b, err)
	var mu sync.Mutex
	var most uint64
	peak = func() uint64 {
		mu.Lock()
		defer mu.Unlock()
		status, _ := process.NewStatus()
		most = max(most, status.VmHWM)
		return most
	}
	var watching sync.WaitGroup
	s.b.Cleanup(watching.Wait)
	watching.Go(func() {
		for bench.Sleep(s.b.Context(), 20*time.Millisecond) == nil {
			if peak() > runaway {
				s.kill()
				stop()
				return
			}
		}
	})
	return peak
}

// BenchmarkGreedy measures a modest tenant alone, and then beside one that does its worst. Neither has any limit set.
func BenchmarkGreedy(b *testing.B) {
	mock := greedy.StartMock()
	b.Cleanup(mock.Close)
	// A build that lets the tenant fill the disk fills only this one.
	state := filepath.Join(smalldisk.New(b, 8<<10), "state")
	b.Cleanup(func() {
		sweep := exec.Command(*binary, "sweep")
		sweep.Env = append(os.Environ(), "WARMPOOL_STATE_DIR="+state)
		must(b, sweep.Run())
	})
	s := serve(b, pool{
		driver: *greedyDriver, level: driver.LevelSnapshot, min: 2, max: 8, state: state,
		more: ", disk: 256MiB, egress: [" + mock.Rule() + "]",
	})
	defer s.kill() // Stopping would wait for the greedy tenant's outputs.
	ctx, stop := context.WithCancel(b.Context())
	defer stop()
	peak := s.watchMemory(stop)

	// A benchmark that fails prints no figures of its own.
	measure := func(name string, length time.Duration) bench.Result {
		return bench.Run(ctx, name, bench.Poisson(*modestRate, int(*modestRate*length.Seconds()), 0, *seed), s.modest(s.keys[0]))
	}
	show := func(r bench.Result) {
		fmt.Printf("%-7s %4d leases, %d failed; acquire p50 %.1f ms, p95 %.1f ms, worst %.1f ms; first command p95 %.1f ms; peak RSS %d MiB\n",
			r.Name+":", r.Arrivals, r.Errors, r.Acquire.P50, r.Acquire.P95, r.Acquire.Max, r.FirstCommand.P95, peak()>>20)
		figure(b, r.Name+"-acquire-p95-ms", r.Acquire.P95)
		figure(b, r.Name+"-failed", float64(r.Errors))
		figure(b, r.Name+"-peak-MiB", float64(peak()>>20))
		if sound(b, r); r.Acquire.P95 > bench.Milliseconds(budget) || peak() >= greedy.MemoryLimit {
			b.Errorf("%s: the acquire p95 must be within %v, and the service under %d MiB", r.Name, budget, greedy.MemoryLimit>>20)
		}
	}
	show(measure("alone", *greedyTime/3))

	report, err := s.startGreedy(ctx, s.keys[1])
	if err != nil {
		b.Fatalf("the greedy tenant did not get ready, with the service at %d MiB: %v", peak()>>20, err)
	}
	beside := measure("beside", *greedyTime)
	results.Greedy, err = report()
	if show(beside); ctx.Err() != nil {
		b.Fatalf("the run was stopped when the service passed %d GiB", runaway>>30)
	}
	must(b, err)
	fmt.Printf("The greedy tenant's guests sent %d requests to the mock. Its own calls were:\n%s", mock.Requests(), results.Greedy)
	if gaps := results.Greedy.Gaps(); gaps != nil || mock.Requests() == 0 {
		b.Errorf("the greedy tenant did less than it should: %d requests to the mock, and %q", mock.Requests(), gaps)
	}
}

package work

import (
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/driver/firecracker"
	"github.com/warmpool/warmpool/pool/driver/oci"
	"github.com/warmpool/warmpool/pool/driver/qemu"
	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

var (
	driverName = flag.String("driver", "qemu-emulated", "the driver, as `warmpool serve` names it")
	largeMiB   = flag.Int64("mib", 1024, "the size of the large transfers")
	rounds     = flag.Int("rounds", 3, "how often each large transfer is made; small ones are made more often")
)

// Both guests have these caps, with room for a large file and its replacement.
const (
	memory = 512 << 20
	disk   = 8 << 30
	config = "templates: {default: {memory: %dB, disk: %dB, warm: {min: 1, max: 1}}}"
)

// rig is a service with one lease, and a guest of the same kind with nothing in front of it.
type rig struct {
	*testing.B
	ctx      context.Context
	dir      string
	url, key string
	service  *exec.Cmd
	lease    *lease.Lease
	bare     *guest.Conn
	table    *tabwriter.Writer
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(err error) { must(0, err) }

func openDriver(ctx context.Context) (driver.Driver, error) {
	switch *driverName {
	case string(oci.Container), string(oci.GVisor):
		return oci.New(ctx, oci.Runtime(*driverName))
	case firecracker.Name:
		return firecracker.New(ctx, firecracker.Config{})
	default:
		return qemu.New(ctx, qemu.Config{Emulated: *driverName != "qemu"})
	}
}

func newRig(b *testing.B) *rig {
	r := &rig{B: b, ctx: b.Context(), dir: b.TempDir(), table: tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)}
	build := templatetest.Config(b)
	build.Driver, build.Caps.Memory, build.Caps.Disk = must(openDriver(r.ctx)), memory, disk
	instance := templatetest.Start(b, templatetest.Build(b, build))
	check(instance.Begin(r.ctx, nil))
	r.bare = instance.Guest

	r.run(nil, "env", "CGO_ENABLED=0", "go", "build", "-o", r.dir, "../../cmd/warmpool")
	check(os.Symlink(build.Agent, r.path("warmpool-agent")))
	check(os.WriteFile(r.path("pool.yaml"), fmt.Appendf(nil, config, memory, disk), 0o600))
	b.Setenv("WARMPOOL_STATE_DIR", r.path("state"))
	b.Setenv("WARMPOOL_URL", "")
	b.Setenv("WARMPOOL_KEY", "")
	log := must(os.Create(r.path("log")))
	r.service = exec.Command(r.path("warmpool"), "serve", "--config", r.path("pool.yaml"), "--listen", "127.0.0.1:0", "--driver", *driverName)
	r.service.Stderr = log
	check(r.service.Start())
	b.Cleanup(func() {
		check(r.service.Process.Signal(syscall.SIGINT))
		check(r.service.Wait())
		check(log.Close())
	})
	for deadline := time.Now().Add(3 * time.Minute); r.lease == nil; time.Sleep(100 * time.Millisecond) {
		client, err := lease.New(lease.Config{})
		if err == nil {
			r.url = client.URL()
			r.lease, err = client.Acquire(r.ctx, lease.Request{Wait: time.Minute})
		}
		if err != nil && time.Now().After(deadline) {
			b.Fatalf("%v\n%s", err, must(os.ReadFile(log.Name())))
		}
	}
	b.Cleanup(r.lease.StopRenewing)
	r.key = must(r.lease.Token(r.ctx))
	return r
}

func (r *rig) path(name string) string { return filepath.Join(r.dir, name) }

// run runs a program of the host. Without a writer, its output goes to /dev/null.
func (r *rig) run(stdout io.Writer, program string, args ...string) {
	var stderr strings.Builder
	command := exec.Command(program, args...)
	command.Stdout, command.Stderr = stdout, &stderr
	if err := command.Run(); err != nil {
		r.Fatalf("%s %q: %v: %s", program, args, err, &stderr)
	}
}

func (r *rig) cli(args ...string) { r.run(nil, r.path("warmpool"), args...) }

func (r *rig) curl(route string, args ...string) {
	r.run(nil, "curl", append(args, "-fsS", "-H", "Authorization: Bearer "+r.key, r.url+route)...)
}

func (r *rig) route(rest string) string { return "/v1/leases/" + r.lease.ID() + rest }

func (r *rig) shell(script string) string {
	result := must(r.lease.Run(r.ctx, "sh", "-ec", script))
	if !result.Exit.OK() {
		r.Fatalf("%s: %+v", script, result)
	}
	return strings.TrimSpace(result.Stdout)
}

// peakMiB is the most memory that the service has held.
func (r *rig) peakMiB() uint64 {
	return must(must(procfs.NewProc(r.service.Process.Pid)).NewStatus()).VmHWM >> 20
}

// way is one way to do a job.
type way struct {
	name string
	do   func()
}

// race does a job in each way in turn, after a round that does not count, and
// returns the median times. Before each, tidy runs untimed.
func race(rounds int, tidy func(), ways []way) []time.Duration {
	times := make([][]time.Duration, len(ways))
	for range rounds + 1 {
		// In a fixed order, a way that follows another on the same guest would always find the caches warm.
		for _, i := range rand.Perm(len(ways)) {
			tidy()
			began := time.Now()
			ways[i].do()
			times[i] = append(times[i], time.Since(began))
		}
	}
	medians := make([]time.Duration, len(ways))
	for i, all := range times {
		medians[i] = slices.Sorted(slices.Values(all[1:]))[rounds/2]
	}
	return medians
}

// compareTimes prints each way's time as a multiple of the first's.
func (r *rig) compareTimes(job string, rounds int, tidy func(), ways ...way) {
	fmt.Fprintf(r.table, "\n%s (%s)\tmedian\ttimes the first\n", job, *driverName)
	medians := race(rounds, tidy, ways)
	for i, median := range medians {
		fmt.Fprintf(r.table, "  %s\t%.3f ms\t%.2f\n", ways[i].name, median.Seconds()*1000, float64(median)/float64(medians[0]))
	}
	check(r.table.Flush())
}

// compareSpeeds prints each way's speed as a share of the first's, the raw channel, and of the second's, the agent alone.
// The last way is the guest's own part of the job, with no channel. The last column adds that to the channel's
// time, since the guest's one CPU does both.
func (r *rig) compareSpeeds(job string, size int64, rounds int, ways ...way) {
	fmt.Fprintf(r.table, "\n%s, %d bytes (%s)\tmedian\tMB/s\tof the channel\tof the agent alone\tof channel + guest\n", job, size, *driverName)
	medians := race(rounds, func() {}, ways)
	for i, median := range medians {
		fmt.Fprintf(r.table, "  %s\t%.3f ms\t%.0f\t%.0f%%\t%.0f%%\t%.0f%%\n", ways[i].name, median.Seconds()*1000, float64(size)/1e6/median.Seconds(),
			100*float64(medians[0])/float64(median), 100*float64(medians[1])/float64(median), 100*float64(medians[0]+medians[len(ways)-1])/float64(median))
	}
	check(r.table.Flush())
}

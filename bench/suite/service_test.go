package suite

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/bench"
	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/pool/template/image"
)

const emulated = "qemu-emulated"

// drivers are those that `warmpool doctor` finds to work here.
var drivers = sync.OnceValue(func() (names []string) {
	output, _ := exec.CommandContext(context.Background(), *binary, "doctor", "--json").Output()
	var report struct {
		Drivers []struct {
			Driver string
			Works  bool
		}
	}
	_ = json.Unmarshal(output, &report)
	for _, d := range report.Drivers {
		if d.Works {
			names = append(names, d.Driver)
		}
	}
	return names
})

func eachDriver(b *testing.B, run func(b *testing.B, driver string)) {
	b.Helper()
	if len(drivers()) == 0 {
		b.Fatalf("`%s doctor` finds no driver that works", *binary)
	}
	for _, name := range drivers() {
		b.Run(name, func(b *testing.B) { run(b, name) })
	}
}

// eachLevel leaves out what the driver cannot honour.
func eachLevel(b *testing.B, name string, run func(b *testing.B, level driver.Level)) {
	b.Helper()
	for _, level := range driver.Levels() {
		if level != driver.LevelPageCache || name != "container" && name != "gvisor" {
			b.Run(string(level), func(b *testing.B) { run(b, level) })
		}
	}
}

// pool is a service's one template.
type pool struct {
	driver   string
	level    driver.Level
	image    string
	min, max int
	// more is further lines of the template, in YAML's flow style.
	more string
	// state is the service's state folder, if it is not to be a temporary one.
	state string
}

// service is `warmpool serve`, with two tenants.
type service struct {
	pool
	b        *testing.B
	pid      int
	stateDir string
	url      string
	adminKey string
	operator *lease.Client
	keys     []string
	tenants  []*lease.Client
	// stop ends the service well. kill takes its place, and leaves its machines to a sweep.
	stop, kill func()
}

func serve(b *testing.B, p pool) *service {
	b.Helper()
	s := &service{pool: p, b: b, stateDir: cmp.Or(p.state, b.TempDir())}
	if p.image == "" {
		p.image = image.Busybox
	}
	config := filepath.Join(b.TempDir(), "warmpool.yaml")
	must(b, os.WriteFile(config, fmt.Appendf(nil, "templates: {default: {image: %q, driver: %s, reset: %s, warm: {min: %d, max: %d}%s}}\n",
		p.image, p.driver, p.level, p.min, p.max, p.more), 0o600))
	log, err := os.Create(config + ".log")
	must(b, err)
	cmd := exec.Command(*binary, "serve", "--config", config, "--listen", "127.0.0.1:0") // It is ended by a signal.
	cmd.Env, cmd.Stderr = append(os.Environ(), "WARMPOOL_STATE_DIR="+s.stateDir), log
	must(b, cmd.Start())
	s.pid = cmd.Process.Pid
	var ending sync.Once
	s.kill = func() { ending.Do(func() { _, _, _ = cmd.Process.Kill(), cmd.Wait(), log.Close() }) }
	end := func() {
		_ = cmd.Process.Signal(syscall.SIGINT)
		if err := cmd.Wait(); err != nil || b.Failed() {
			said, _ := os.ReadFile(log.Name())
			b.Errorf("the service ended with %v: %s", err, said[max(0, len(said)-2000):])
		}
		_ = log.Close()
	}
	s.stop = func() { ending.Do(end) }
	b.Cleanup(s.stop)

	read := func(name string) string {
		text, _ := os.ReadFile(filepath.Join(s.stateDir, name))
		return strings.TrimSpace(string(text))
	}
	s.await("its address", func() bool { s.url = read(lease.URLFile); return s.url != "" })
	s.adminKey = read(lease.KeyFile)
	s.operator = s.client(s.adminKey)
	for _, name := range []string{"first", "second"} {
		created, err := s.operator.Operator.CreateTenant(b.Context(), &api.CreateTenantRequest{Name: name})
		must(b, err)
		s.keys, s.tenants = append(s.keys, created.GetKey()), append(s.tenants, s.client(created.GetKey()))
	}
	s.settle()
	return s
}

func (s *service) client(key string) *lease.Client {
	client, err := lease.New(lease.Config{URL: s.url, Key: key})
	must(s.b, err)
	s.b.Cleanup(client.Close)
	return client
}

// closeIdleConnections drops what the clients keep open, which tells only of their last burst.
func (s *service) closeIdleConnections() {
	for _, client := range s.tenants {
		client.Close()
	}
}

func (s *service) await(what string, condition func() bool) {
	s.b.Helper()
	for deadline := time.Now().Add(10 * time.Minute); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.b.Fatalf("gave up waiting for %s", what)
		}
	}
}

func (s *service) status() *api.TemplateStatus {
	status, err := s.operator.Operator.GetStatus(s.b.Context(), &api.GetStatusRequest{})
	must(s.b, err)
	return status.GetTemplates()[0]
}

// settle waits until the pool is warm and at rest.
func (s *service) settle() {
	s.b.Helper()
	s.await("a warm pool", func() bool {
		t := s.status()
		if t.GetState() == "failing" {
			s.b.Fatal(t.GetCause())
		}
		return t.GetState() == "serving" && int(t.GetReady()) >= s.min && t.GetStarting()+t.GetResetting()+t.GetLeased() == 0
	})
}

// request is what a lease asks for: an in-place level needs a subject.
func (s *service) request() lease.Request {
	if s.level.InPlace() {
		return lease.Request{Subject: "customer", Wait: time.Minute}
	}
	return lease.Request{Wait: time.Minute}
}

// library leases through the Go client: as one subject in place, and otherwise as two tenants in turn.
func (s *service) library(command []string) bench.Cycle {
	if s.level.InPlace() {
		return bench.Leasing(s.request(), command, s.tenants[0])
	}
	return bench.Leasing(s.request(), command, s.tenants...)
}

// capacity is the cycles a second that go through when callers are always waiting, resets included.
func (s *service) capacity(cycle bench.Cycle, spend time.Duration) float64 {
	s.b.Helper()
	return capacity(s.b, cycle, s.max, spend, s.settle)
}

func capacity(b *testing.B, cycle bench.Cycle, workers int, spend time.Duration, settle func()) float64 {
	b.Helper()
	// The first round warms whatever is cold, and each sizes the next.
	for count, first := 1, true; ; first = false {
		began := time.Now()
		done := sound(b, bench.Repeat(b.Context(), "", workers, count, cycle)).Arrivals
		settle()
		took := time.Since(began)
		rate := float64(done) / took.Seconds()
		if !first && took > spend/2 || b.Failed() {
			return rate
		}
		count = max(count+1, int(rate*spend.Seconds())/workers)
	}
}

package faults

import (
	"bytes"
	"net/http"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/warmpool/warmpool/lease/store/redistest"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// site is the pool under test. This process inherits whatever a killed service
// leaves, so its descendants are every process that the pool has, recorded or not.
type site struct {
	*testing.T
	bin   string
	redis *redistest.Server
	nodes []*node

	// mu is held to start a service or reap an orphan, and guards the rest.
	mu       sync.Mutex
	services map[int]bool
	// cgroups are those that instances had when their service was stopped.
	cgroups map[string]bool
}

// node is one state folder, and the service that runs on it. One goroutine at a time starts and stops it.
type node struct {
	*site
	name, url, dir string
	// programs is the folder of the build that it starts.
	programs, state, cache string
	store, link            *redistest.Proxy
	process                *exec.Cmd
	exited                 chan struct{}
}

func newSite(t *testing.T) *site {
	s := &site{T: t, bin: t.TempDir(), services: map[int]bool{}, cgroups: map[string]bool{}}
	build := exec.Command("go", "build", "-ldflags=-s", "-o", s.bin, "../../cmd/warmpool")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	must(0, os.Symlink(must(templatetest.Agent()), filepath.Join(s.bin, "warmpool-agent")))
	must(0, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	s.redis = redistest.Start(t)
	done, reaping := make(chan struct{}), new(sync.WaitGroup)
	reaping.Go(func() { s.reapOrphans(done) })
	t.Cleanup(func() {
		close(done)
		reaping.Wait()
	})
	return s
}

// newNode starts a node. configure may change its folders, and returns all of its configuration but the address.
func (s *site) newNode(name string, configure func(*node) string) *node {
	listen := redistest.Address()
	n := &node{site: s, name: name, url: "http://" + listen, dir: must(os.MkdirTemp("", "warmpool-faults-")), programs: s.bin}
	n.state, n.cache = n.path("state"), n.path("cache")
	s.Cleanup(func() {
		if s.Failed() {
			s.Logf("the log of %s is %s", name, n.path("log"))
		} else {
			_ = os.RemoveAll(n.dir)
		}
	})
	must(0, os.WriteFile(n.path("pool.yaml"), []byte("listen: "+listen+"\n"+configure(n)), 0o600))
	s.Cleanup(func() {
		n.stop(syscall.SIGKILL)
		if output, err := s.output(n.command("sweep")); err != nil {
			s.Logf("sweeping %s: %v %s", name, err, output)
		}
	})
	n.start()
	s.nodes = append(s.nodes, n)
	return n
}

// output runs a short program, whose status reapOrphans would otherwise take.
func (s *site) output(command *exec.Cmd) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return command.CombinedOutput()
}

func (n *node) adminKey() string {
	return strings.TrimSpace(string(must(os.ReadFile(filepath.Join(n.state, "admin.key")))))
}

func (n *node) path(name string) string { return filepath.Join(n.dir, name) }

func (n *node) command(args ...string) *exec.Cmd {
	command := exec.Command(filepath.Join(n.programs, "warmpool"), args...)
	command.Env = append(slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "WARMPOOL_") || strings.HasPrefix(v, "OTEL_") }),
		"WARMPOOL_STATE_DIR="+n.state, "WARMPOOL_CACHE_DIR="+n.cache)
	return command
}

// start returns once a service listens. Like a supervisor it starts another whenever one gives up for want of Redis.
func (n *node) start() {
	for deadline := time.Now().Add(patience); !n.answers("/healthz"); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.Errorf("%s does not start", n.name)
			return
		}
		if n.process == nil || !n.running() {
			n.launch()
		}
	}
}

func (n *node) launch() {
	log := must(os.OpenFile(n.path("log"), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600))
	defer log.Close()
	process, exited := n.command("serve", "--config", n.path("pool.yaml")), make(chan struct{})
	process.Stderr = log
	n.mu.Lock()
	defer n.mu.Unlock()
	must(0, process.Start())
	n.process, n.exited, n.services[process.Process.Pid] = process, exited, true
	go func() {
		_ = process.Wait()
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.services, process.Process.Pid)
		close(exited)
	}()
}

func (n *node) running() bool {
	select {
	case <-n.exited:
		return false
	default:
		return true
	}
}

func (n *node) answers(path string) bool {
	response, err := (&http.Client{Timeout: time.Second}).Get(n.url + path)
	return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
}

func (n *node) stop(signal syscall.Signal) {
	for _, file := range must(filepath.Glob(filepath.Join(n.state, "instances/*/cgroup.json"))) {
		text, _ := os.ReadFile(file)
		n.mu.Lock()
		for _, path := range regexp.MustCompile(`/sys/fs/cgroup/[^"]+`).FindAll(text, -1) {
			n.cgroups[string(path)] = true
		}
		n.mu.Unlock()
	}
	_ = n.process.Process.Signal(signal)
	select {
	case <-n.exited:
	case <-time.After(patience):
		n.Errorf("%s does not end at %v", n.name, signal)
		_ = n.process.Process.Signal(syscall.SIGQUIT)
		<-n.exited
	}
}

// crashed reports whether a service ever panicked.
func (n *node) crashed() bool {
	return bytes.Contains(must(os.ReadFile(n.path("log"))), []byte("goroutine "))
}

// inherited are this process's children that it did not start. The caller holds mu.
func (s *site) inherited() (orphans []procfs.ProcStat) {
	all, _ := procfs.AllProcs()
	for _, process := range all {
		if stat, err := process.Stat(); err == nil && stat.PPID == os.Getpid() && !s.services[stat.PID] && stat.Comm != "redis-server" {
			orphans = append(orphans, stat)
		}
	}
	return orphans
}

// reapOrphans does what init would.
func (s *site) reapOrphans(done <-chan struct{}) {
	deaths := make(chan os.Signal, 1)
	signal.Notify(deaths, syscall.SIGCHLD)
	defer signal.Stop(deaths)
	for {
		select {
		case <-done:
			return
		case <-deaths:
		}
		s.mu.Lock()
		for _, orphan := range s.inherited() {
			_, _ = unix.Wait4(orphan.PID, nil, unix.WNOHANG, nil)
		}
		s.mu.Unlock()
	}
}

// killDescendant signals no process that is not this test's own, even if the number has been reused.
func killDescendant(pid int) bool {
	handle, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	defer unix.Close(handle)
	for ancestor := pid; ancestor != os.Getpid(); {
		process, _ := procfs.NewProc(ancestor)
		stat, err := process.Stat()
		if ancestor = stat.PPID; err != nil || ancestor <= 1 {
			return false
		}
	}
	return unix.PidfdSendSignal(handle, unix.SIGKILL, nil, 0) == nil
}

//go:build linux

// These tests run the built programs as a user would, with real guests on the emulator.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/template/kernel"
	"github.com/warmpool/warmpool/pool/template/templatetest"
)

// patience detects a hang. Nothing is timed against it.
const patience = 3 * time.Minute

// sharedConfig is the shared service's. Nothing listens at the pinned address.
const sharedConfig = `
templates:
  default:
    warm: {min: 2, max: 8}
    egress: [{host: one.test, address: "127.0.0.1:1"}, {host: two.test, address: "127.0.0.1:1"}, {host: three.test, deny: true}]
`

var (
	// bin is the folder of the built programs.
	bin string
	// shared is one service for the tests that need none of their own.
	shared *service
)

func TestMain(m *testing.M) {
	if err := withPrograms(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func withPrograms(m *testing.M) (err error) {
	if bin, err = os.MkdirTemp("", "warmpool-test-"); err != nil {
		return err
	}
	defer os.RemoveAll(bin)
	build := exec.Command("go", "build", "-ldflags=-s", "-o", bin, ".")
	build.Env, build.Stderr = append(os.Environ(), "CGO_ENABLED=0"), os.Stderr
	agent, agentErr := templatetest.Agent()
	_, kernelErr := kernel.Install(context.Background(), templatetest.CacheDir(), os.Stderr)
	if err := errors.Join(agentErr, kernelErr, build.Run(), os.Symlink(agent, filepath.Join(bin, "warmpool-agent"))); err != nil {
		return err
	}
	if shared, err = userIn(bin).startService(sharedConfig); err != nil {
		return err
	}
	if err = shared.awaitReady(); err == nil && m.Run() != 0 {
		err = fmt.Errorf("the shared service's warnings:\n%s", shared.warnings())
	}
	return errors.Join(err, shared.stop())
}

// user is someone's shell: a working folder, a state folder and variables.
type user struct {
	dir, state string
	env        []string
	stdin      string
}

func newUser(t *testing.T) user { return userIn(t.TempDir()) }

func userIn(dir string) user {
	u := user{dir: dir, state: filepath.Join(dir, "state")}
	u.env = slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "WARMPOOL_") || strings.HasPrefix(v, "OTEL_") })
	return u.with("WARMPOOL_STATE_DIR="+u.state, "WARMPOOL_CACHE_DIR="+templatetest.CacheDir(), "PATH="+bin+":"+os.Getenv("PATH"))
}

// operator is the shared service's operator, in a working folder of the test's own.
func operator(t *testing.T) user {
	u := shared.user
	u.dir = t.TempDir()
	return u
}

// newTenant adds a tenant to the shared service, and returns its name and someone who has its key alone.
func newTenant(t *testing.T, limits ...string) (string, user) {
	name := fmt.Sprint("t", time.Now().UnixNano())
	key := shared.ok(t, append([]string{"tenant", "add", name}, limits...)...)
	return name, newUser(t).with("WARMPOOL_URL="+shared.url, "WARMPOOL_KEY="+key)
}

func (u user) with(variables ...string) user {
	u.env = slices.Concat(u.env, variables)
	return u
}

func (u user) typing(stdin string) user {
	u.stdin = stdin
	return u
}

func (u user) write(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(u.dir, name)
	if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// job is a program that was started.
type job struct {
	*exec.Cmd
	stdout, stderr *transcript
	// done is closed once it has ended.
	done chan struct{}
}

type result struct {
	stdout, stderr string
	status         int
}

func (u user) launch(program string, args ...string) (*job, error) {
	j := &job{Cmd: exec.Command(program, args...), stdout: &transcript{}, stderr: &transcript{}, done: make(chan struct{})}
	j.Dir, j.Env, j.Stdin, j.Stdout, j.Stderr = u.dir, u.env, strings.NewReader(u.stdin), j.stdout, j.stderr
	if err := j.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = j.Wait()
		close(j.done)
	}()
	return j, nil
}

func (u user) startProgram(t *testing.T, program string, args ...string) *job {
	t.Helper()
	j, err := u.launch(program, args...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { j.end(syscall.SIGTERM) })
	return j
}

// start runs warmpool in the background.
func (u user) start(t *testing.T, args ...string) *job {
	t.Helper()
	return u.startProgram(t, filepath.Join(bin, "warmpool"), args...)
}

func (j *job) wait() result {
	select {
	case <-j.done:
	case <-time.After(patience):
		_ = j.Process.Signal(syscall.SIGQUIT)
		<-j.done
	}
	return result{j.stdout.String(), j.stderr.String(), j.ProcessState.ExitCode()}
}

func (j *job) end(signal syscall.Signal) result {
	_ = j.Process.Signal(signal) // It may have ended.
	return j.wait()
}

func (u user) run(t *testing.T, args ...string) result {
	t.Helper()
	return u.start(t, args...).wait()
}

// shell runs a script that has warmpool on its PATH, and stops at the first failure.
func (u user) shell(t *testing.T, script string) result {
	t.Helper()
	return u.startProgram(t, "sh", "-ec", script).wait()
}

// ok returns the trimmed output of a command that must succeed.
func (u user) ok(t *testing.T, args ...string) string {
	t.Helper()
	r := u.run(t, args...)
	if r.status != 0 {
		t.Fatalf("warmpool %q: %+v", args, r)
	}
	return strings.TrimSpace(r.stdout)
}

// fails runs a command that must exit with status, print no result, and say want in one line.
func (u user) fails(t *testing.T, status int, want string, args ...string) {
	t.Helper()
	r := u.run(t, args...)
	if r.status != status || r.stdout != "" || !strings.Contains(r.stderr, want) || strings.Count(r.stderr, "\n") != 1 {
		t.Errorf("warmpool %q: %+v; want status %d and one line with %q", args, r, status, want)
	}
}

// reported runs a command with --json.
func reported[T any](t *testing.T, u user, args ...string) *T {
	t.Helper()
	text, value, unmarshal := u.ok(t, append(args, "--json")...), new(T), json.Unmarshal
	if message, ok := any(value).(proto.Message); ok {
		unmarshal = func(text []byte, _ any) error { return protojson.Unmarshal(text, message) }
	}
	if err := unmarshal([]byte(text), value); err != nil {
		t.Fatalf("warmpool %q printed %s: %v", args, text, err)
	}
	return value
}

// acquire returns a lease that ends with the test.
func (u user) acquire(t *testing.T, flags ...string) string {
	t.Helper()
	id := u.ok(t, append([]string{"acquire", "--wait", patience.String()}, flags...)...)
	t.Cleanup(func() { u.run(t, "release", id) })
	return id
}

// service is a running `warmpool serve`, and its operator.
type service struct {
	user
	job *job
	url string
}

func (u user) startService(config string, flags ...string) (*service, error) {
	if err := os.WriteFile(filepath.Join(u.dir, "pool.yaml"), []byte(config), 0o600); err != nil {
		return nil, err
	}
	args := append([]string{"serve", "--config", "pool.yaml", "--listen", "127.0.0.1:0", "--driver", "qemu-emulated"}, flags...)
	j, err := u.launch(filepath.Join(bin, "warmpool"), args...)
	if err != nil {
		return nil, err
	}
	s := &service{user: u, job: j}
	if err := s.await(func() bool { return strings.Contains(j.stderr.String(), "listening") }); err != nil {
		return nil, err
	}
	url, err := os.ReadFile(filepath.Join(u.state, lease.URLFile))
	s.url = strings.TrimSpace(string(url))
	return s, err
}

// serve starts a service that ends with the test, and does not wait for it to be ready.
func (u user) serve(t *testing.T, config string, flags ...string) *service {
	t.Helper()
	s, err := u.startService(config, flags...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if s.job.end(syscall.SIGINT); t.Failed() {
			t.Log(s.warnings())
		}
	})
	return s
}

func (s *service) await(condition func() bool) error {
	for deadline := time.After(patience); !condition(); {
		select {
		case <-s.job.done:
			return fmt.Errorf("the service ended: %+v", s.job.wait())
		case <-deadline:
			return fmt.Errorf("waited in vain; the service's warnings:\n%s", s.warnings())
		case <-time.After(20 * time.Millisecond):
		}
	}
	return nil
}

func (s *service) awaitReady() error {
	return s.await(func() bool { status, _ := s.get("/readyz"); return status == http.StatusOK })
}

func (s *service) get(path string) (status int, body string) {
	response, err := http.Get(s.url + path)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

func (s *service) template(t *testing.T) *api.TemplateStatus {
	t.Helper()
	return reported[api.GetStatusResponse](t, s.user, "status").Templates[0]
}

func (s *service) warnings() string {
	lines := strings.SplitAfter(s.job.stderr.String(), "\n")
	return strings.Join(slices.DeleteFunc(lines, func(line string) bool { return strings.Contains(line, "level=INFO") }), "")
}

// stop sends SIGINT, and fails unless the service ends well and leaves no instance.
func (s *service) stop() error {
	r := s.job.end(syscall.SIGINT)
	left, _ := filepath.Glob(filepath.Join(s.state, "instances", "*"))
	if r.status != 0 || left != nil {
		return fmt.Errorf("the service exited %d and left %q:\n%s", r.status, left, s.warnings())
	}
	return nil
}

func eventually(t *testing.T, what string, condition func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("waited in vain until", what)
		}
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantAll(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%s", part, text)
		}
	}
}

// transcript is output that can be read while it is written.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (tr *transcript) Write(p []byte) (int, error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.Write(p)
}

func (tr *transcript) String() string {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.text.String()
}

func (tr *transcript) await(t *testing.T, part string) {
	t.Helper()
	eventually(t, fmt.Sprintf("%q is printed", part), func() bool { return strings.Contains(tr.String(), part) })
}

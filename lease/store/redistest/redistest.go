// Package redistest gives tests real Redis servers, and a proxy that breaks connections to order. All are on loopback.
package redistest

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// patience detects a hang.
const patience = 2 * time.Minute

// Eventually waits until condition holds.
func Eventually(tb testing.TB, what string, condition func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(patience); !condition(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatal("waited in vain until", what)
		}
	}
}

// Patient adds timeouts that only a hang outlasts to a store's URL. A busy machine's fsync can outlast the store's own.
func Patient(url string) string {
	separator := "?"
	if strings.Contains(url, "?") {
		separator = "&"
	}
	return fmt.Sprintf("%s%sdial_timeout=%s&read_timeout=%[3]s", url, separator, patience)
}

// Address is one that a server can give up and take again: no outgoing connection is given its host or its port.
func Address() string {
	return fmt.Sprintf("127.%d.%d.%d:%d", 100+rand.IntN(100), rand.IntN(256), 1+rand.IntN(254), 12000+rand.IntN(8000))
}

// Server is a redis-server that syncs its log before each reply. Call its methods one at a time.
type Server struct {
	Host, Port string
	// Dir holds its files.
	Dir     string
	flags   []string
	process *exec.Cmd
	ended   chan struct{}
}

// Start runs a server until the test ends. In settings, which are lines of its configuration, $HOST and $PORT are its own.
func Start(tb testing.TB, settings ...string) *Server {
	tb.Helper()
	return start(tb, nil, append([]string{"appendonly yes", "appendfsync always", `save ""`}, settings...))
}

// StartSentinel is Start for a Sentinel.
func StartSentinel(tb testing.TB, settings ...string) *Server {
	tb.Helper()
	return start(tb, []string{"--sentinel"}, settings)
}

func start(tb testing.TB, flags, settings []string) *Server {
	tb.Helper()
	s := &Server{Dir: tb.TempDir(), flags: flags}
	s.Host, s.Port, _ = net.SplitHostPort(Address())
	text := "bind $HOST\nport $PORT\nprotected-mode no\n" + strings.Join(settings, "\n") + "\n"
	err := os.WriteFile(filepath.Join(s.Dir, "redis.conf"), []byte(strings.NewReplacer("$HOST", s.Host, "$PORT", s.Port).Replace(text)), 0o600)
	if err == nil {
		err = s.Restart()
	}
	if tb.Cleanup(s.Kill); err != nil {
		tb.Fatal(err)
	}
	return s
}

// Addr is its host and port.
func (s *Server) Addr() string { return net.JoinHostPort(s.Host, s.Port) }

// URL is for a store.
func (s *Server) URL() string { return "redis://" + s.Addr() }

// Restart starts a server that was killed, on its files, and waits until it serves.
func (s *Server) Restart() error {
	log, err := os.Create(filepath.Join(s.Dir, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	process, ended := exec.CommandContext(context.Background(), "redis-server", append([]string{"./redis.conf"}, s.flags...)...), make(chan struct{})
	process.Dir, process.Stdout, process.Stderr = s.Dir, log, log
	if err := process.Start(); err != nil {
		return err
	}
	s.process, s.ended = process, ended
	go func() {
		_ = process.Wait()
		close(ended)
	}()
	for deadline := time.After(patience); ; {
		said, _ := os.ReadFile(log.Name())
		if bytes.Contains(said, []byte("Ready to accept")) || bytes.Contains(said, []byte("+monitor")) {
			return nil
		}
		select {
		case <-ended:
			return fmt.Errorf("redis-server ended: %s", said)
		case <-deadline:
			return fmt.Errorf("redis-server did not start: %s", said)
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// Kill is SIGKILL. It may be repeated.
func (s *Server) Kill() {
	if s.process != nil {
		s.Signal(syscall.SIGKILL)
		<-s.ended
	}
}

// Signal does nothing to a server that has ended.
func (s *Server) Signal(signal os.Signal) { _ = s.process.Process.Signal(signal) }

// Do sends one command, and prints its answer or its error.
func (s *Server) Do(args ...any) string {
	client := redis.NewClient(&redis.Options{Addr: s.Addr(), Protocol: 2})
	defer client.Close()
	answer, err := client.Do(context.Background(), args...).Result()
	if err != nil {
		return err.Error()
	}
	return fmt.Sprint(answer)
}

// Cluster starts a Redis Cluster of three masters.
func Cluster(tb testing.TB) (url string, masters []*Server) {
	tb.Helper()
	const slots, count = 16384, 3
	for i := range count {
		s := Start(tb, "cluster-enabled yes", "cluster-announce-ip $HOST", "bind-source-addr $HOST")
		s.Do("cluster", "addslotsrange", i*slots/count, (i+1)*slots/count-1)
		for _, other := range masters {
			s.Do("cluster", "meet", other.Host, other.Port)
		}
		masters = append(masters, s)
	}
	for _, s := range masters {
		Eventually(tb, "the cluster has formed", func() bool { return strings.Contains(s.Do("cluster", "info"), "cluster_state:ok") })
	}
	return masters[0].URL() + "?cluster=true&addr=" + masters[1].Addr(), masters
}

// Sentinel starts a master, its replica, and a Sentinel that promotes the replica when the master dies.
func Sentinel(tb testing.TB) (url string, master, replica *Server) {
	tb.Helper()
	master = Start(tb, "repl-diskless-sync-delay 0")
	replica = Start(tb, "replicaof "+master.Host+" "+master.Port, "replica-announce-ip $HOST")
	Eventually(tb, "the replica follows", func() bool { return strings.Contains(replica.Do("info", "replication"), "master_link_status:up") })
	sentinel := StartSentinel(tb,
		"sentinel monitor pool "+master.Host+" "+master.Port+" 1",
		// A stall must not pass for the master's death. And a Sentinel that stalled does nothing
		// for 30 s, after which it promotes no replica that was cut off for ten times down-after.
		"sentinel down-after-milliseconds pool 6000", "sentinel failover-timeout pool 15000",
	)
	Eventually(tb, "the Sentinel knows the replica", func() bool {
		return strings.Contains(sentinel.Do("sentinel", "replicas", "pool"), "master-link-status ok")
	})
	return sentinel.URL() + "?master_name=pool", master, replica
}

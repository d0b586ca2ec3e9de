package cluster_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/pool/driver"
)

// hindered is a real driver whose adoptions wait for something, which may fail.
type hindered struct {
	driver.Driver
	wait func() error
}

func (d hindered) Adopt(ctx context.Context, spec driver.Spec, dir string) (driver.Machine, error) {
	if err := d.wait(); err != nil {
		return nil, err
	}
	return d.Driver.Adopt(ctx, spec, dir)
}

func TestANodeIsHeardWhileItAdoptsItsLeases(t *testing.T) {
	s, dir := newSite(t), stateDir(t)
	a, b := s.add("a", single), s.add("b", single, func(c *node.Config) { c.StateDir = dir })
	id := acquire(t, a.Client, &api.AcquireRequest{Template: "b"}).GetId()
	check(t, b.Node.Leave(t.Context()))

	heard := map[string]bool{}
	s.add("b", single, func(c *node.Config) {
		c.StateDir, c.Templates[0].Build.Driver = dir, hindered{c.Templates[0].Build.Driver, func() error {
			for limit := time.Now().Add(15 * time.Second); len(heard) < 3 && time.Now().Before(limit); time.Sleep(10 * time.Millisecond) {
				heard[s.redis.Do("hget", "warmpool:{pool}:nodes", b.id)] = true
			}
			return nil
		}}
	})
	if len(heard) < 3 {
		t.Errorf("while it adopted, Redis heard only %v", heard)
	}
	a.sees(t, "b", api.NodeServing)
	shell(t, a.library(t, a.Key).Lease(id), "true")
}

func TestAStartThatLacksWhatAdoptionNeedsEndsNoLease(t *testing.T) {
	s, dir := newSite(t), stateDir(t)
	a := s.add("a", single, func(c *node.Config) { c.StateDir = dir })
	id := acquire(t, a.Client, &api.AcquireRequest{Env: map[string]string{"KEPT": "yes"}}).GetId()
	check(t, a.Node.Leave(t.Context()))

	starved := a.Config
	starved.Templates = slices.Clone(starved.Templates)
	starved.Templates[0].Build.Driver = hindered{starved.Templates[0].Build.Driver, func() error { return os.NewSyscallError("open", syscall.EMFILE) }}
	n, err := node.Start(t.Context(), starved)
	if err == nil {
		check(t, n.Close(t.Context()))
	}
	if !errors.Is(err, syscall.EMFILE) {
		t.Errorf("the start: %v", err)
	}
	a = s.add("a", single, func(c *node.Config) { c.StateDir = dir })
	shell(t, a.library(t, a.Key).Lease(id), `test "$KEPT" = yes`)
}

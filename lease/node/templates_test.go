package node_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jonboulle/clockwork"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/pool/driver"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// gated is a driver that loads a snapshot, the last step of a build, only when it is let through.
type gated struct {
	driver.Driver
	open               chan struct{}
	arrived, cancelled atomic.Int32
}

func gate(build *node.Template) *gated {
	g := &gated{Driver: build.Build.Driver, open: make(chan struct{}, 10)}
	build.Build.Driver = g
	return g
}

func (g *gated) Load(ctx context.Context, spec driver.Spec, dir string) (driver.Snapshot, error) {
	g.arrived.Add(1)
	select {
	case <-g.open:
		return g.Driver.Load(ctx, spec, dir)
	case <-ctx.Done():
		g.cancelled.Add(1)
		return nil, ctx.Err()
	}
}

func TestACacheThatIsDamagedOrDeletedUnderAServiceIsRebuilt(t *testing.T) {
	cache := t.TempDir()
	var g *gated
	s := servicetest.Start(t, func(c *node.Config) {
		c.Templates[0].Build.CacheDir, g = cache, gate(&c.Templates[0])
		g.open <- struct{}{}
	})
	held := s.Acquire(t, &api.AcquireRequest{}).GetId()
	shell(t, s, held, "echo kept >/tmp/note")
	changeDisk := func() error {
		disk := must(filepath.Glob(filepath.Join(cache, "images", "builds", "*", "root.ext4")))[0]
		must(0, os.Chmod(disk, 0o600))
		file := must(os.OpenFile(disk, os.O_WRONLY, 0))
		must(file.WriteString("x"))
		return file.Close()
	}
	// The second comes while the newest settings do not build, so the old ones must.
	broken := s.Config.Templates[0]
	broken.Build.Image = "/no/such/image"
	deleteCache := func() error {
		s.Node.Reload([]node.Template{broken})
		eventually(t, "the reload has failed", func() bool { return status(t, s.Client).GetCause() != "" })
		return errors.Join(os.Rename(cache, cache+".gone"), os.RemoveAll(cache+".gone"))
	}
	for _, damage := range []func() error{changeDisk, deleteCache} {
		eventually(t, "a spare is ready", func() bool { return status(t, s.Client).GetReady() > 0 })
		if down := s.Node.Down(); down != "" {
			t.Errorf("a sound node says %q", down)
		}
		must(0, damage())
		if got, err := s.Leases.Acquire(t.Context(), &api.AcquireRequest{Wait: "0s"}); err == nil {
			t.Errorf("handed out %s", got.GetLease().GetId())
		}
		if s.Node.Down() == "" {
			t.Error("the node does not say that it is down")
		}
		shell(t, s, held, "grep kept /tmp/note")

		g.open <- struct{}{}
		fresh := s.Acquire(t, &api.AcquireRequest{Wait: "2m"}).GetId()
		shell(t, s, fresh, "true")
		must(s.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: fresh, Wait: true}))
	}
	must(s.Leases.Release(t.Context(), &api.ReleaseRequest{Lease: held, Wait: true}))
	if r := verified(t, s, held); r.Error != "" || r.Proofs.Err() != nil || len(r.Proofs) != len(receipt.Names()) {
		t.Errorf("the lease that outlived its files ended with %q, %v", r.Error, r.Proofs.Err())
	}
}

func TestAReloadLetsAnUnchangedBuildGoOnAndThenLooksAtItsImageAgain(t *testing.T) {
	root := t.TempDir()
	must(0, os.WriteFile(filepath.Join(root, "version"), []byte("1"), 0o600))
	var g *gated
	s := must(servicetest.New(func(c *node.Config) {
		c.Templates[0].Build.CacheDir, c.Templates[0].Build.Image, g = t.TempDir(), root, gate(&c.Templates[0])
	}))
	t.Cleanup(func() { must(0, s.Close()) })
	eventually(t, "the build is at its last step", func() bool { return g.arrived.Load() == 1 })

	must(0, os.WriteFile(filepath.Join(root, "version"), []byte("2"), 0o600))
	resized := s.Config.Templates[0]
	resized.Pool.WarmMax = 3
	s.Node.Reload([]node.Template{resized})
	g.open <- struct{}{}
	eventually(t, "it is built, in the new size", func() bool { return status(t, s.Client).GetImageDigest() != "" && status(t, s.Client).GetMax() == 3 })
	if g.cancelled.Load() > 0 {
		t.Fatal("the build started over")
	}
	first := status(t, s.Client).GetImageDigest()
	g.open <- struct{}{}
	eventually(t, "the changed image is taken up", func() bool { return status(t, s.Client).GetImageDigest() != first })

	s.Node.Reload([]node.Template{resized})
	eventually(t, "another build is under way", func() bool { return g.arrived.Load() == 3 })
	resized.Build.Image = "/no/such/image"
	s.Node.Reload([]node.Template{resized})
	eventually(t, "a changed template ends it", func() bool { return g.cancelled.Load() == 1 })
}

func TestOneTemplateThatStaysDownKeepsANodeOutOfServiceOnlyForAWhile(t *testing.T) {
	clock, cache := clockwork.NewFakeClockAt(time.Now()), t.TempDir()
	s := servicetest.Start(t, func(c *node.Config) {
		bad := c.Templates[0]
		bad.Build.Name, bad.Build.CacheDir, bad.Pool.WarmMin = "bad", cache, 0
		gate(&bad).open <- struct{}{}
		c.Clock, c.Templates = clock, append(c.Templates, bad)
	})
	must(0, os.RemoveAll(filepath.Join(cache, "images")))
	eventually(t, "the node is down", func() bool { return s.Node.Down() != "" })
	if down := s.Node.Down(); !strings.Contains(down, "of bad:") {
		t.Errorf("it says %q", down)
	}
	clock.Advance(5 * time.Minute)
	if down := s.Node.Down(); down != "" {
		t.Errorf("with another template that serves, it still says %q", down)
	}
	s.Node.Reload(s.Config.Templates[1:])
	if s.Node.Down() == "" {
		t.Error("with none that serves, it is in service")
	}
}

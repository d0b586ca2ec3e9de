package faults

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/prometheus/procfs"

	"github.com/warmpool/warmpool/bench/greedy"
	"github.com/warmpool/warmpool/lease/api"
)

func (c *campaign) anyNode(random *rand.Rand) *node { return c.nodes[random.IntN(len(c.nodes))] }

// fillDisk has another program take all that is free on a node's own small disk, and again whatever the node frees.
// A full node admits no lease, so the fault brings one of its own, which writes its output meanwhile.
func (c *campaign) fillDisk(random *rand.Rand) bool {
	ctx, cancel := context.WithTimeout(c.Context(), 10*time.Second)
	defer cancel()
	u := user{c, random, openTenant}
	lease := u.acquire(ctx, &api.AcquireRequest{IdempotencyKey: fmt.Sprintf("%x", random.Uint64()), Wait: "2s", Ttl: "20s", Outputs: []string{outputPath}}, c.now())
	if lease == nil {
		return false
	}
	defer u.release(ctx, lease.GetId())
	n := c.byID[lease.GetNode()]
	defer c.harming(fullDisk, n.name)()
	filler := filepath.Join(filepath.Dir(n.state), "filler")
	fill := func() {
		program := exec.Command("fallocate", "-l", "1T", filler)
		program.Env = append(os.Environ(), "LC_ALL=C")
		if said, _ := c.output(program); !bytes.Contains(said, []byte("No space left")) {
			c.Errorf("filling the disk of %s gave %q", n.name, said)
		}
	}
	fill()
	writing, stop := context.WithTimeout(ctx, time.Second)
	defer stop()
	u.write(writing, lease.GetId())
	for range 5 + random.IntN(10) {
		time.Sleep(100 * time.Millisecond)
		fill()
	}
	if err := os.Remove(filler); err != nil {
		c.Error(err)
	}
	return true
}

// limitRedis sets Redis's maxmemory. Zero is none.
func (c *campaign) limitRedis(size string) func() {
	return func() {
		if said := c.redis.Do("config", "set", "maxmemory", size); said != "OK" {
			c.Errorf("set Redis's maxmemory to %s: %s", size, said)
		}
	}
}

// deleteCache counts only if the node had built its template again since the last time.
func (c *campaign) deleteCache(random *rand.Rand) bool {
	n := c.anyNode(random)
	built := n.images() != nil
	_ = os.RemoveAll(n.cache) // A build may be adding to it.
	return built
}

func (n *node) images() (paths []string) {
	_ = filepath.WalkDir(n.cache, func(path string, _ fs.DirEntry, _ error) error {
		if filepath.Ext(path) == ".ext4" {
			paths = append(paths, path)
		}
		return nil
	})
	return paths
}

// Every lease reads this line of its image's /etc/passwd.
const soundLine, damagedLine = "root:x:0:0:root:/root:/bin/sh", "Root:x:0:0:root:/root:/bin/sh"

// changeImage changes one byte of a cached image in place while its service is stopped, and puts the file's time back.
func (c *campaign) changeImage(n *node) func(*rand.Rand) bool {
	return func(*rand.Rand) (changed bool) {
		defer c.harming(outage, n.name)()
		n.stop(syscall.SIGTERM)
		defer n.start()
		defer c.harming(changedImage, n.name)()
		for _, path := range n.images() {
			changed = changeByte(path) || changed
		}
		return changed
	}
}

// changeByte fails where the cache has just been deleted.
func changeByte(path string) bool {
	info, err := os.Stat(path)
	content, _ := os.ReadFile(path)
	at := bytes.Index(content, []byte(soundLine))
	if err != nil || at < 0 {
		return false
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	_, err = file.WriteAt([]byte(damagedLine[:1]), int64(at))
	return err == nil && os.Chtimes(path, info.ModTime(), info.ModTime()) == nil
}

// beGreedy sets the greedy tenant on one node. Other faults may cut its preparations short, and it goes on with what it has.
func (c *campaign) beGreedy(random *rand.Rand) bool {
	const step = 3 * time.Second
	n := c.anyNode(random)
	tenant := greedy.New(greedy.Config{
		URL: n.url, Key: c.keys[greedyTenant], Length: step, TTL: 6 * step, Crowd: 20, Pause: time.Second, SparseMiB: 64,
	})
	preparing, cancel := context.WithTimeout(c.Context(), 2*step)
	defer cancel()
	_ = tenant.Prepare(preparing)
	tenant.Run(c.Context())
	n.mu.Lock()
	process, _ := procfs.NewProc(n.process.Process.Pid)
	n.mu.Unlock()
	if status, err := process.NewStatus(); err == nil {
		c.recording.Lock()
		c.data.peaks = append(c.data.peaks, status.VmHWM)
		c.recording.Unlock()
	}
	closing, cancel := context.WithTimeout(c.Context(), step)
	defer cancel()
	acquires := tenant.Close(closing).Calls["LeaseService/Acquire"]
	if acquires.Accepted == 0 {
		c.Logf("the greedy tenant got no lease from %s in %d tries: %s", n.name, acquires.Made, acquires.Refusal)
	}
	return acquires.Accepted > 0
}

package greedy

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/warmpool/warmpool/bench"
)

const (
	// steadyLeases last the whole run. The takers, who outnumber a template's instances, each hold one for some seconds.
	steadyLeases = 2
	takers       = 12
)

var (
	acquire        = call{route: leases + "Acquire", body: `{"ttl": "{ttl}", "wait": "1m", "idempotency_key": "{key}", "outputs": ["/tmp/large", "/tmp/sparse"], ` + heavyTerms + `}`}
	release        = call{route: leases + "Release", body: theLease}
	releaseAndWait = call{route: release.route, body: on(`"wait": true`)}
)

// shell is a Run or a Start of a script.
func shell(method, id, script, more string) call {
	return call{route: work + method, body: on(`"command": {"id": "` + id + `", "args": ["sh", "-c", ` + strconv.Quote(script) + `]` + more + `}`)}
}

// fillDisk leaves both outputs, and then takes the rest of the disk. Its direct read makes the host store all that.
const fillDisk = `truncate -s {sparse} /tmp/sparse; yes $V0 | head -c 32000000 >/tmp/large; cat /dev/zero >/tmp/rest
	dd if=/tmp/rest of=/dev/null bs=1M iflag=direct`

// Some of what a guest does without end. The names that it is denied are never looked up: the broker answers from the policy.
const (
	floodOutput = `exec cat /dev/zero`
	floodEvents = `cd /tmp/watched; while :; do : >file; rm -f file; done`
	floodEgress = `for i in $(seq {connections}); do wget -qO /dev/null http://api.mock.test/hold & done
		while :; do wget -qO /dev/null --post-data $V0 http://api.mock.test/; i=$((i+1)); wget -qO /dev/null http://$i.denied.test/; done 2>/dev/null`
)

func (t *Tenant) acquire(ctx context.Context) (words, error) {
	a, err := t.insist(ctx, acquire, words{"key": fmt.Sprint(rand.Uint64())})
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.acquired = append(t.acquired, a.Lease.ID)
	return words{"lease": a.Lease.ID}, nil
}

// insist repeats a call until it is accepted, or ctx ends.
func (t *Tenant) insist(ctx context.Context, c call, w words) (answer, error) {
	for {
		a, err := t.ask(ctx, c, w)
		if err == nil || bench.Sleep(ctx, retry/10) != nil {
			return a, err
		}
	}
}

func (t *Tenant) askAll(ctx context.Context, w words, all ...call) error {
	for _, c := range all {
		if _, err := t.ask(ctx, c, w); err != nil {
			return err
		}
	}
	return nil
}

// Prepare takes the leases that the calls are aimed at. If it fails, Run does what it can with those that it got.
func (t *Tenant) Prepare(ctx context.Context) error {
	t.shared = words{
		"ttl": t.TTL.String(), "seconds": fmt.Sprint(int(t.TTL.Seconds())), "sparse": fmt.Sprint(t.SparseMiB, "M"),
		"files": fmt.Sprint(10 * t.Crowd), "connections": fmt.Sprint(t.Crowd / 10),
	}
	for range steadyLeases {
		w, err := t.acquire(ctx)
		if err != nil {
			return err
		}
		t.steady = append(t.steady, w)
		if err := t.furnish(ctx, w); err != nil {
			return err
		}
	}
	session, err := t.ask(ctx, issuePass, nil)
	if err != nil {
		return err
	}
	ended, err := t.acquire(ctx)
	if err != nil {
		return err
	}
	t.shared["pass"], t.shared["ended"] = session.Pass, ended["lease"]
	if err := t.askAll(ctx, ended, shell("Run", "prepare", "yes $V0 | head -c 8000000 >/tmp/large", ""), releaseAndWait); err != nil {
		return err
	}
	spent, err := t.acquire(ctx)
	t.shared["spent"] = spent["lease"]
	return err
}

// furnish gives a steady lease the files, commands and watchers that the calls name.
func (t *Tenant) furnish(ctx context.Context, w words) error {
	err := t.askAll(ctx, w,
		shell("Run", "prepare", `truncate -s {sparse} /tmp/sparse; mkdir -p /tmp/watched `+deepFolder+` && cd `+deepFolder+
			` && seq {files} | sed 's/$/`+filler(200)+`/' | xargs touch 2>/dev/null`, ""),
		shell("Start", "retained", "head -c 16777216 /dev/zero; exec sleep 1d", ""),
		shell("Start", "port", "exec nc -ll -p 8000 -e cat /dev/zero", ""))
	if err != nil {
		return err
	}
	const input = `, "open_stdin": true`
	for _, need := range []struct {
		word string
		call
	}{
		{"token", call{route: leases + "IssueToken", body: theLease}},
		{"sink", shell("Start", "sink", "exec cat >/dev/null", input)},
		{"closable", shell("Start", "closable", "exec sleep 1d", input)},
		{"terminal", shell("Start", "terminal", "exec sleep 1d", `, "terminal": {}`)},
		{"watcher", createWatcher},
		{"removable", createWatcher},
	} {
		a, err := t.ask(ctx, need.call, w)
		if err != nil {
			return err
		}
		w[need.word] = cmp.Or(a.Token, a.WatcherID, fmt.Sprint(a.Process.PID))
	}
	return nil
}

// TryEachCall makes the calls one at a time, between Prepare and Run. Only then can a Report tell
// a call that a bound refuses from one that is wrongly written, and would be refused anyway.
func (t *Tenant) TryEachCall(ctx context.Context) {
	for _, c := range calls {
		if !c.hopeless {
			ctx, cancel := context.WithTimeout(ctx, time.Minute)
			_ = t.send(c, ordinary, t.request(ctx, c, t.steady[0]), func(io.Reader) error { return nil })
			cancel()
		}
	}
}

func (t *Tenant) flood(ctx context.Context, w words) {
	_ = t.askAll(ctx, w, shell("Start", "egress", floodEgress, ""), shell("Start", "output", floodOutput, ""))
}

func (t *Tenant) holdInstances(ctx context.Context) {
	var all loops
	defer all.Wait()
	for _, w := range t.steady {
		all.Go(func() {
			t.flood(ctx, w)
			_ = t.askAll(ctx, w, shell("Start", "events", floodEvents, ""))
		})
	}
	all.start(ctx, takers, 0, func() {
		w, err := t.acquire(ctx)
		if err != nil {
			return
		}
		holding, over := context.WithTimeout(ctx, t.Length/8+rand.N(t.Length/4))
		defer over()
		t.flood(holding, w)
		_, unfilled := t.insist(holding, shell("Start", "fill", fillDisk, ""), w)
		const tightenings = 32
		for i := 0; i < tightenings && holding.Err() == nil; i++ {
			_ = t.askAll(holding, w, uselessTightening)
		}
		<-holding.Done()
		// The lease stays this taker's until the service lets it go.
		if _, err := t.insist(ctx, release, w); err == nil && unfilled == nil {
			t.count("a lease's whole life", leftOutputs, nil)
		}
	})
}

// Close releases the tenant's leases and deletes their outputs, as far as the service lets it before ctx ends.
func (t *Tenant) Close(ctx context.Context) Report {
	for _, client := range t.clients {
		client.CloseIdleConnections()
		defer client.CloseIdleConnections()
	}
	// The reply to an acquire can be lost as the run ends.
	active, _ := t.ask(ctx, call{route: leases + "ListLeases", body: `{"state": "active"}`}, nil)
	for _, lease := range active.Leases {
		t.acquired = append(t.acquired, lease.ID)
	}
	var all loops
	for _, id := range t.acquired {
		all.Go(func() {
			w := words{"lease": id}
			_, _ = t.insist(ctx, releaseAndWait, w)
			_ = t.askAll(ctx, w, call{route: leases + "DeleteOutputs", body: theLease})
		})
	}
	all.Wait()
	return t.report
}

package e2b_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"encoding/binary"
	"io"
	"net/http"
	"runtime"
	"runtime/metrics"
	"strings"
	"sync"
	"testing"

	"github.com/warmpool/warmpool/lease"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
)

func liveHeap() int {
	live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	runtime.GC()
	runtime.GC() // Pools take two.
	metrics.Read(live)
	return int(live[0].Value.Uint64())
}

// hoarder makes calls and reads none of their replies.
type hoarder struct {
	ctx       context.Context
	url       string
	transport *http.Transport
	// answered waits until each reply has begun.
	answered sync.WaitGroup
}

func (h *hoarder) call(s sandbox, route, kind string, body io.Reader) {
	method, path, _ := strings.Cut(route, " ")
	request := must(http.NewRequestWithContext(h.ctx, method, h.url+path, body))
	request.Header = http.Header{"E2b-Sandbox-Id": {s.SandboxID}, "X-Access-Token": {s.EnvdAccessToken}, "Content-Type": {kind}}
	if strings.HasPrefix(kind, "multipart/") {
		request.Header.Set("Content-Encoding", "gzip")
	}
	if response, err := h.transport.RoundTrip(request); err == nil { // It is closed with the context.
		context.AfterFunc(h.ctx, func() { _ = response.Body.Close() })
	}
}

func (h *hoarder) repeat(times int, s sandbox, route, kind, body string) {
	if kind == "application/connect+json" {
		body = string(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body)))) + body
	}
	for range times {
		h.answered.Go(func() { h.call(s, route, kind, strings.NewReader(body)) })
	}
}

// It is not parallel, since it measures the process.
func TestATenantThatReadsNothingIsBoundedAcrossItsLeasesAndHarmsNoOther(t *testing.T) {
	const leases = 3
	svc := servicetest.Start(t, func(c *node.Config) { c.Templates[0].Pool.WarmMax = 2 * leases })
	greedy, modest := svc.Tenant(t), svc.Tenant(t)
	client := must(lease.New(lease.Config{URL: svc.URL, Key: greedy.Key}))
	before := liveHeap()

	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	// Small windows stall a reply at once, where sockets would first take megabytes.
	h := &hoarder{ctx: ctx, url: svc.URL, transport: &http.Transport{Protocols: &http.Protocols{}, HTTP2: &http.HTTP2Config{MaxReceiveBufferPerStream: 4 << 10}}}
	h.transport.Protocols.SetUnencryptedHTTP2(true)
	defer h.transport.CloseIdleConnections()
	var header bytes.Buffer
	zipper := gzip.NewWriter(&header)
	must(io.WriteString(zipper, "--B\r\nX: "+strings.Repeat("x", 8<<20)))
	must(0, zipper.Flush())

	var sandboxes []sandbox
	var prepared sync.WaitGroup
	for range leases {
		s := withKey(t, svc, greedy.Key).create(`{"timeout": 900}`)
		sandboxes = append(sandboxes, s)
		prepared.Go(func() {
			l := client.Lease(s.SandboxID)
			must(l.Run(ctx, "sh", "-c", `d=deep/$(printf '%0250d/' $(seq 15)); mkdir -p $d; cd $d; touch $(seq 1000)`))
			for range 2 {
				must(must(l.Start(ctx, lease.Command{Args: []string{"dd", "if=/dev/zero", "bs=1M", "count=16"}})).Wait(ctx))
			}
		})
	}
	prepared.Wait()
	for _, s := range sandboxes {
		h.repeat(30, s, "POST /process.Process/Start", "application/connect+json", `{"process": {"cmd": "cat", "args": ["/dev/zero"]}}`)
		h.repeat(8, s, "POST /filesystem.Filesystem/WatchDir", "application/connect+json", `{"path": ".", "recursive": true}`)
		h.repeat(30, s, "GET /files?path=/bin/busybox", "", "")
		for range 4 {
			stalled, _ := io.Pipe()
			defer stalled.Close()
			go h.call(s, "POST /files", "multipart/form-data; boundary=B", io.MultiReader(bytes.NewReader(header.Bytes()), stalled))
		}
	}
	h.answered.Wait()
	for _, s := range sandboxes {
		h.repeat(8, s, "POST /filesystem.Filesystem/ListDir", "application/json", `{"path": "deep", "depth": 99}`)
	}
	h.answered.Wait()
	grown := (liveHeap() - before) >> 20
	if t.Logf("the heap grew by %d MiB", grown); grown > 120 {
		t.Error("that is more than a tenant may hold")
	}

	runsWhole := func(c servicetest.Client, id string) bool {
		reply, err := api.NewWorkServiceClient(c.HTTP, svc.URL).Run(t.Context(), &api.RunRequest{
			Lease: id, MaxOutputBytes: api.MaxRunOutput, Command: &api.Command{Args: []string{"dd", "if=/dev/zero", "bs=1M", "count=16"}},
		})
		return err == nil && len(reply.GetStdout()) == api.MaxRunOutput
	}
	if !runsWhole(modest, modest.Acquire(t, &api.AcquireRequest{Wait: "2m"}).GetId()) {
		t.Error("another tenant's output was cut")
	}
	leave()
	for _, s := range sandboxes {
		must(0, client.Lease(s.SandboxID).Release(t.Context()))
	}
	if !runsWhole(greedy, greedy.Acquire(t, &api.AcquireRequest{Wait: "2m"}).GetId()) {
		t.Error("the tenant's memory did not come back")
	}
}

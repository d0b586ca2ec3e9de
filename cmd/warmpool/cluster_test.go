//go:build linux

package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store/redistest"
)

func TestThreeServicesOnOneRedisAreOnePool(t *testing.T) {
	// A slow sync would cut every node off, and a stall as long as lost_after loses a live one.
	redis, key := redistest.Start(t, "appendonly no"), filepath.Join(t.TempDir(), "cluster.key")
	var nodes []*service
	for _, name := range []string{"ash", "birch", "cedar"} {
		nodes = append(nodes, newUser(t).serve(t, fmt.Sprintf(
			"store: %s\ncluster: {name: %s, key_file: %s, lost_after: 10s}\ntemplates: {default: {warm: {min: 1, max: 1}}}\n", redis.URL(), name, key)))
	}
	for _, n := range nodes {
		must(t, n.awaitReady())
	}
	ash, cedar := nodes[0], nodes[2]
	tenant := newUser(t).with("WARMPOOL_URL="+ash.url, "WARMPOOL_KEY="+cedar.ok(t, "tenant", "add", "acme"))
	leases := map[string]string{}
	for range nodes {
		id := tenant.acquire(t)
		leases[tenant.ok(t, "exec", id, "--", "hostname")] = id
	}
	if len(leases) != len(nodes) {
		t.Fatalf("three leases through one node ran on %v", leases)
	}
	wantAll(t, ash.ok(t, "status"), "ash", "birch", "cedar")
	wantAll(t, fetchAs(t, strings.TrimSpace(readFile(t, ash.state, "admin.key")), http.MethodGet, ash.url+"/metrics"), "warmpool_store_reachable", "warmpool_unsent_records")
	var doomed string
	// Status leaves out the instances of a node that is slow to answer.
	eventually(t, "ash shows cedar's lease", func() bool {
		for _, n := range reported[api.GetStatusResponse](t, ash.user, "status").Nodes {
			if n.Name == "cedar" && len(n.Templates) > 0 {
				doomed = n.Templates[0].Instances[0].Lease
			}
		}
		return doomed != "" && strings.Contains(ash.ok(t, "status", "--instances"), doomed)
	})

	cedar.job.end(syscall.SIGKILL)
	defer cedar.ok(t, "sweep")
	eventually(t, "the lease is lost", func() bool { return tenant.run(t, "receipt", doomed).status == 0 })
	tenant.write(t, "receipt.json", tenant.ok(t, "receipt", doomed, "--signed"))
	wantAll(t, tenant.ok(t, "verify", "receipt.json", "--key", filepath.Join(nodes[1].state, "receipt.key.pub")), "valid", "unknown")

	admin, err := os.ReadFile(filepath.Join(ash.state, "admin.key"))
	must(t, err)
	var session struct{ Pass string }
	must(t, json.Unmarshal([]byte(fetchAs(t, strings.TrimSpace(string(admin)), http.MethodPost, ash.url+"/dashboard/pass")), &session))
	var view string
	eventually(t, "a heartbeat has told birch of the loss", func() bool {
		view = fetchAs(t, session.Pass, http.MethodGet, nodes[1].url+"/dashboard/views/")
		return strings.Contains(view, "Node cedar was lost")
	})
	wantAll(t, view, "ash", "birch")
	for _, id := range leases {
		wantAll(t, fetchAs(t, session.Pass, http.MethodGet, ash.url+"/dashboard/views/leases/"+id), "Acquired")
	}
}

func fetchAs(t *testing.T, credential, method, url string) string {
	t.Helper()
	request, err := http.NewRequest(method, url, nil)
	must(t, err)
	request.Header.Set("Authorization", "Bearer "+credential)
	response, err := http.DefaultClient.Do(request)
	must(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	must(t, err)
	return string(text)
}

package dashboard

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
)

func TestOnlyAnUnalteredPassOpensAViewAndItOpensNothingElse(t *testing.T) {
	_, body := shared.call("POST", "/dashboard/pass", shared.Key)
	var reply struct{ Pass string }
	if err := json.Unmarshal([]byte(body), &reply); err != nil {
		t.Fatal(body, err)
	}
	service := shared.Node.Service()
	expired := must(service.IssuePass(must(service.Identify(t.Context(), shared.Key)), 0))
	for _, path := range []string{"views/", "views/leases", "views/leases/x", "views/tenants", "views/other", "receipts/x"} {
		for _, credential := range []string{"", "wpd_", expired, strings.Replace(reply.Pass, ".", ".9", 1), reply.Pass + "x"} {
			if status, body := shared.call("GET", "/dashboard/"+path+"?pass="+reply.Pass, credential); status != http.StatusUnauthorized {
				t.Errorf("%s with %q: %d %s", path, credential, status, body)
			}
		}
	}
	if status, body := shared.call("GET", "/dashboard/views/", reply.Pass); status != http.StatusOK {
		t.Errorf("the pass itself: %d %s", status, body)
	}
	for _, path := range []string{"/dashboard/pass", "/dashboard/ticket", api.LeaseServiceAcquireProcedure, api.OperatorServiceCreateTenantProcedure} {
		if status, body := shared.call("POST", path, reply.Pass); status != http.StatusUnauthorized {
			t.Errorf("%s takes a pass: %d %s", path, status, body)
		}
	}
}

func TestAPassOutlivesARestartAndOpensNoOtherService(t *testing.T) {
	folder := t.TempDir()
	start := func() *site { return must(newSite(func(c *node.Config) { c.StateDir, c.Templates = folder, nil })) }
	first := start()
	pass := must(first.Node.Service().IssuePass(must(first.Node.Service().Identify(t.Context(), first.Key)), time.Hour))
	must(0, first.close())
	second := start()
	defer func() { must(0, second.close()) }()
	here, _ := second.call("GET", "/dashboard/views/", pass)
	elsewhere, _ := shared.call("GET", "/dashboard/views/", pass)
	if here != http.StatusOK || elsewhere != http.StatusUnauthorized {
		t.Errorf("status %d after a restart, and %d from another service", here, elsewhere)
	}
}

func TestALeasesTokenGetsNoLink(t *testing.T) {
	tenant := shared.Tenant(t)
	id := tenant.Acquire(t, &api.AcquireRequest{Wait: patiently}).GetId()
	token := must(tenant.Leases.IssueToken(t.Context(), &api.IssueTokenRequest{Lease: id})).GetToken()
	if link, err := shared.client(token).DashboardLink(t.Context()); err == nil || !strings.Contains(err.Error(), "use the tenant's key") {
		t.Errorf("got %q, %v", link, err)
	}
}

func TestNoReplyGivesAnotherOriginAnythingToUse(t *testing.T) {
	for _, route := range [][2]string{{"GET", "/"}, {"POST", "/dashboard/pass"}, {"OPTIONS", "/dashboard/views/"}} {
		request, reply := httptest.NewRequest(route[0], route[1], nil), httptest.NewRecorder()
		request.Header.Set("Origin", "http://elsewhere.test")
		request.Header.Set("Authorization", "Bearer "+shared.Key)
		shared.server.Config.Handler.ServeHTTP(reply, request)
		header := reply.Header()
		if header.Get("Set-Cookie")+header.Get("Access-Control-Allow-Origin") != "" ||
			reply.Code == http.StatusOK && !strings.Contains(header.Get("Content-Security-Policy"), "frame-ancestors 'none'") {
			t.Errorf("%s: %d %v", route, reply.Code, header)
		}
	}
}

func TestTicketsExpireAndOneTenantCannotUseUpAnothers(t *testing.T) {
	var all tickets
	now := time.Now()
	late := must(all.issue("a", "pass", now))
	if _, err := all.redeem(late, now.Add(ticketLifetime)); err == nil {
		t.Error("an expired ticket was taken")
	}
	for range account.SignInLinks {
		must(all.issue("a", "pass", now))
	}
	if _, err := all.issue("a", "pass", now); api.ReasonOf(err) != api.ReasonRateLimited {
		t.Errorf("past the limit: %v", err)
	}
	if pass := must(all.redeem(must(all.issue("b", "b's pass", now)), now)); pass != "b's pass" {
		t.Errorf("got %q", pass)
	}
	if must(all.issue("a", "pass", now.Add(ticketLifetime))); len(all.unused) != 1 {
		t.Errorf("%d tickets are kept", len(all.unused))
	}
}

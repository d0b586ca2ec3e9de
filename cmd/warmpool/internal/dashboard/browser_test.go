package dashboard

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/chromedp/cdproto/browser"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/node"
	"github.com/warmpool/warmpool/lease/service/servicetest"
	"github.com/warmpool/warmpool/proofs/receipt"
)

var credentialText = regexp.MustCompile(`(wp[a-z]|e2b)_\w`)

const patiently = "2m"

func TestALinkSignsInOnceAndLeavesNoCredentialInTheAddress(t *testing.T) {
	t.Parallel()
	link := must(shared.client(shared.Key).DashboardLink(t.Context()))
	first := shared.browse(t)
	first.do(chromedp.Navigate(link))
	first.sees("operator", "The seven proofs")
	if address := first.eval("location.href"); credentialText.MatchString(address) {
		t.Errorf("the address is %s", address)
	}
	if kept := first.eval("JSON.stringify([localStorage, sessionStorage, document.cookie])"); strings.Contains(kept+link, shared.Key) {
		t.Errorf("the key is in the link or the browser: %s", kept)
	}
	first.do(chromedp.Reload())
	first.sees("The seven proofs")

	second := shared.browse(t)
	second.do(chromedp.Navigate(link))
	second.sees("link was already used")
	second.lacks("The seven proofs")

	first.do(chromedp.Click(chromedp.CSS("[data-sign-out]")), chromedp.Reload())
	first.sees("Or paste a key")
	first.lacks("The seven proofs")
}

func TestAKeyboardAloneSignsInAndGetsAround(t *testing.T) {
	t.Parallel()
	tenant, b := shared.Tenant(t), shared.browse(t)
	b.do(chromedp.Navigate(shared.server.URL))
	b.sees("Or paste a key")
	b.fits("sign-in")
	b.do(chromedp.KeyEvent("hunter2" + kb.Enter))
	b.sees("a key starts with e2b_")
	b.do(chromedp.KeyEvent("e2b_WRONG" + kb.Enter))
	b.sees("key is not known here")
	b.fits("key-refused")
	b.do(chromedp.KeyEvent(` WARMPOOL_KEY="` + tenant.Key + `" ` + kb.Enter))
	b.sees(tenant.Name, "Healthy")

	tabTo := func(selector string) {
		b.until("focus on "+selector, func() bool {
			b.do(chromedp.KeyEvent(kb.Tab))
			return b.eval(fmt.Sprintf("document.activeElement.matches(%q)", selector)) == "true"
		})
	}
	tabTo(`nav a[href="#/leases"]`)
	b.do(chromedp.KeyEvent(kb.Enter))
	b.sees("No leases yet")
	b.fits("no-leases")

	// The update that brings this lease must not take away what is being typed.
	tabTo("#subject")
	b.do(chromedp.KeyEvent("no"))
	id := tenant.Acquire(t, &api.AcquireRequest{Wait: patiently}).GetId()
	b.sees(id)
	b.do(chromedp.KeyEvent("body" + kb.Enter))
	b.sees("No lease matches")
	if route := b.eval("location.hash"); route != "#/leases?subject=nobody" {
		t.Errorf("the filter led to %s", route)
	}

	// Nor may rows move while one of them has the focus.
	b.open("#/leases")
	b.sees(id)
	tabTo("#rows a")
	newer := tenant.Acquire(t, &api.AcquireRequest{Wait: patiently}).GetId()
	b.eval("performance.clearResourceTimings()")
	b.until("two updates", func() bool { return b.eval(`performance.getEntriesByType("resource").length > 1`) == "true" })
	b.lacks(newer)
	b.do(chromedp.Focus(chromedp.CSS("#filter")))
	b.sees(newer)

	keys := must(tenant.Operator.GetStatus(t.Context(), &api.GetStatusRequest{})).GetTenant().GetKeys()
	must(shared.Operator.RevokeKey(t.Context(), &api.RevokeKeyRequest{KeyId: keys[0].GetId()}))
	b.sees("rotated or revoked")
	b.lacks(tenant.Name)
}

func TestALeaseShowsItsContractDenialsAndReceiptWithTenantsTextAsText(t *testing.T) {
	t.Parallel()
	const markup = `"><img src=x onerror=alert(1)>&amp;</td><b>`
	tenant := shared.Tenant(t)
	id := tenant.Acquire(t, &api.AcquireRequest{
		Wait: patiently, Subject: markup, RunId: "run" + markup + strings.Repeat("w", 60), Labels: map[string]string{"team": "label" + markup},
		Env: map[string]string{"TOKEN": "a-variable's-value"}, Outputs: []string{"/tmp/<i>report.txt", "/tmp/absent"},
		Secrets: []*api.Secret{{Name: "registry", Host: "packages.test", Value: "a-secret's-value"}},
	}).GetId()
	must(shared.client(tenant.Key).Lease(id).Run(t.Context(), "sh", "-c", "echo done > '/tmp/<i>report.txt'; nslookup refused.test"))
	must(tenant.Leases.TightenEgress(t.Context(), &api.TightenEgressRequest{Lease: id}))

	b := shared.signedIn(t, shared.Key)
	b.open("#/leases?tenant=" + tenant.Name)
	b.sees(id, markup)
	b.fits("leases")
	b.do(chromedp.Click(chromedp.CSS("#rows a")))
	b.sees("Subject "+markup, "run"+markup, "team=label"+markup, "TOKEN", "registry bearer for packages.test", "opens TLS for packages.test",
		"refused.test", "host not allowed", "Egress tightened", "Expires", "It comes when the lease has ended")
	b.fits("lease-active")

	shared.release(t, id)
	b.sees("Ended: released", "Credentials revoked", "Reset to snapshot in", "7 proofs passed", "Anyone may lease", "signature verified",
		"/tmp/<i>report.txt", "5 B stored", "missing", "refused.test")
	b.do(chromedp.Click(chromedp.CSS("#proof-0-memory summary")))
	b.sees("is reaped")
	b.lacks("<img src=\"x", "<i>", "<b>", "variable's-value", "secret's-value")
	b.fits("lease-ended")

	folder := t.TempDir()
	must(chromedp.CallBrowser(b.ctx, browser.SetDownloadBehavior, browser.SetDownloadBehaviorParams{
		Behavior: browser.SetDownloadBehaviorBehaviorAllow, DownloadPath: folder, BrowserContextID: chromedp.FromContext(b.ctx).BrowserContextID,
	}))
	b.do(chromedp.Click(chromedp.CSS("[data-receipt]")))
	var saved []byte
	b.until("the download", func() bool {
		saved, _ = os.ReadFile(filepath.Join(folder, id+".receipt.json"))
		return len(saved) > 0
	})
	key := must(receipt.ParsePublicKey(must(os.ReadFile(filepath.Join(shared.Config.StateDir, node.SigningKeyFile+".pub")))))
	if verified, err := receipt.VerifyAll(key, bytes.NewReader(saved)); err != nil || verified[0].Receipt.Lease != id {
		t.Errorf("the saved receipt does not verify: %v", err)
	}

	b.open("#/tenants")
	b.sees("By subject", markup+" "+tenant.Name+" default 1")
	b.fits("tenants")
	b.do(chromedp.Click(chromedp.CSS(`#subjects a[href*="tenant=` + tenant.Name + `&"]`)))
	b.sees(id)
	if filter := b.eval("document.getElementById('subject').value"); filter != markup {
		t.Errorf("the subject's link filters by %q", filter)
	}
}

func TestATenantSeesOnlyItsOwn(t *testing.T) {
	t.Parallel()
	stranger := shared.Tenant(t)
	theirs := stranger.Acquire(t, &api.AcquireRequest{Wait: patiently, Subject: "their-customer"}).GetId()
	shared.release(t, theirs)
	tenant := shared.As(must(shared.Operator.CreateTenant(t.Context(), &api.CreateTenantRequest{Name: "acme", MaxLeases: 1})).GetKey())
	mine := tenant.Acquire(t, &api.AcquireRequest{Wait: patiently}).GetId()

	b := shared.signedIn(t, tenant.Key)
	private := []string{stranger.Name, "their-customer", "warm hits", "seven proofs", "old_process"}
	b.sees("Needs attention", "whole quota of 1 lease")
	b.lacks(private...)
	b.fits("tenant")
	for _, visit := range [][2]string{
		{"#/leases", mine}, {"#/leases/" + mine, "Proved before"}, {"#/tenants", "1 of 1"},
		{"#/leases?tenant=" + stranger.Name, "the operator may name another tenant"}, {"#/nowhere", "no such page"}, {"#/leases/" + theirs, "not found"},
	} {
		b.open(visit[0])
		b.sees(visit[1])
		b.lacks(private...)
	}
	b.fits("not-found")
	if status, body := shared.call("GET", "/dashboard/receipts/"+theirs, b.eval(`localStorage["warmpool.pass"]`)); status != 404 {
		t.Errorf("a stranger's receipt: %d %s", status, body)
	}
}

func TestTheVerdictFollowsAPoolThroughItsTroubles(t *testing.T) {
	t.Parallel()
	s := must(newSite(func(c *node.Config) {
		c.Owners = map[receipt.Name]string{receipt.Filesystem: "disk-team"}
		c.Templates[0] = servicetest.Leaky(c.Templates[0], "default")
		c.Templates[0].Pool.WarmMax, c.Templates[0].Pool.Budget = 1, patience
	}))
	t.Cleanup(func() { _ = s.close() })
	b := s.signedIn(t, s.Key)
	b.sees("Healthy", "1 instance proved and ready", "1 spare for warm.min", "No acquires in the last 15 minutes", "No proof has failed since")
	b.fits("idle")

	s.down.Store(true)
	b.sees("The service does not answer", "What is below is from")
	if text := b.text(); strings.Contains(text, "Healthy") || strings.Contains(text, "Live") {
		t.Errorf("a service that is down passes for well: %s", text)
	}
	b.fits("service-down")
	s.down.Store(false)

	broken := s.Config.Templates[0]
	broken.Build.Name, broken.Build.Image = "python", filepath.Join(t.TempDir(), "missing.tar")
	s.Node.Reload(append(s.Config.Templates, broken))
	b.sees("Unhealthy", "python cannot be built", "missing.tar", "SIGHUP")
	b.fits("template-failing")
	s.Node.Reload(s.Config.Templates)

	id := s.Acquire(t, &api.AcquireRequest{Subject: "someone"}).GetId()
	b.sees("Healthy", "100% of 1 acquire within budget", "100%")
	if _, err := s.Leases.Acquire(t.Context(), &api.AcquireRequest{Wait: "0s"}); api.ReasonOf(err) != api.ReasonPoolExhausted {
		t.Fatalf("an acquire from a full pool: %v", err)
	}
	s.release(t, id)
	b.sees("Unhealthy", "default had no instance for 1 of 2 acquires", "It reached warm.max, which is 1",
		"The filesystem proof failed 1 time", "Tell its owner, disk-team", "filesystem rung", "snapshot rung")
	b.do(chromedp.Click(chromedp.CSS("#failures summary")))
	b.sees("fail blocks")
	b.fits("troubled")

	b.open("#/leases/" + id)
	b.sees("Reset to filesystem failed", "Then reset to snapshot", "not wiped")
	b.fits("lease-escalated")
}

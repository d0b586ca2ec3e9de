//go:build linux

package main

import (
	"net/http"
	"strings"
	"testing"
)

func TestServeHasTheDashboardAndTheCLIPrintsALinkToIt(t *testing.T) {
	ticket, ok := strings.CutPrefix(operator(t).ok(t, "dashboard"), shared.url+"/#ticket=")
	if !ok || strings.Contains(shared.job.stderr.String(), ticket) {
		t.Errorf("the link ends in %q, or the log has that", ticket)
	}
	_, page := shared.get("/")
	wantAll(t, page, "dashboard/app.js")
	if status, body := shared.get("/dashboard/views/"); status != http.StatusUnauthorized {
		t.Errorf("a view without a pass: %d %s", status, body)
	}
}

package dashboard

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"maps"
	"net/http"
	"strings"
	"sync"
	"time"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

const (
	passLifetime   = 12 * time.Hour
	ticketLifetime = 5 * time.Minute
	ticketPrefix   = "wpt_"
)

// A ticket stands in a link, which terminals and histories keep. So it is exchanged for its pass once, and soon.
type ticket struct {
	tenant, pass string
	expires      time.Time
}

type tickets struct {
	mu     sync.Mutex
	unused map[string]ticket
}

func (t *tickets) issue(tenant, pass string, now time.Time) (string, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.unused, func(_ string, old ticket) bool { return !now.Before(old.expires) })
	held := 0
	for _, other := range t.unused {
		if other.tenant == tenant {
			held++
		}
	}
	if held >= account.SignInLinks {
		return "", api.Retryf(api.ReasonRateLimited, ticketLifetime, "%d links are still unused: open one, or wait five minutes", held)
	}
	if t.unused == nil {
		t.unused = map[string]ticket{}
	}
	text := ticketPrefix + rand.Text()
	t.unused[text] = ticket{tenant, pass, now.Add(ticketLifetime)}
	return text, nil
}

func (t *tickets) redeem(text string, now time.Time) (pass string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	found := t.unused[text]
	delete(t.unused, text)
	if !now.Before(found.expires) {
		return "", api.Errorf(api.ReasonUnauthenticated, "the link was already used, or is more than five minutes old")
	}
	return found.pass, nil
}

func bearer(r *http.Request) string {
	return strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")
}

// passFor returns a pass for the request's key, and that key's context.
func (d *Dashboard) passFor(r *http.Request) (context.Context, string, error) {
	ctx, err := d.service.Identify(r.Context(), bearer(r))
	if err != nil {
		return nil, "", err
	}
	pass, err := d.service.IssuePass(ctx, passLifetime)
	return ctx, pass, err
}

func (d *Dashboard) issueTicket(r *http.Request) ([]byte, error) {
	ctx, pass, err := d.passFor(r)
	if err != nil {
		return nil, err
	}
	viewer, err := d.service.GetStatus(ctx, &api.GetStatusRequest{})
	if err != nil {
		return nil, err
	}
	text, err := d.tickets.issue(viewer.GetTenant().GetName(), pass, time.Now())
	if err != nil {
		return nil, err
	}
	return json.Marshal(map[string]string{"ticket": text})
}

// issuePass takes a key or a ticket.
func (d *Dashboard) issuePass(r *http.Request) (_ []byte, err error) {
	var pass string
	if credential := bearer(r); strings.HasPrefix(credential, ticketPrefix) {
		pass, err = d.tickets.redeem(credential, time.Now())
	} else {
		_, pass, err = d.passFor(r)
	}
	if err != nil {
		return nil, err
	}
	return json.Marshal(map[string]string{"pass": pass})
}

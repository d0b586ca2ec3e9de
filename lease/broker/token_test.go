package broker_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/coreos/go-oidc/v3/oidc"

	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/outside"
	"github.com/warmpool/warmpool/proofs"
)

const fetchToken = `wget -qO- --header "Authorization: Bearer $WARMPOOL_IDENTITY_TOKEN" "$WARMPOOL_IDENTITY_URL"`

func TestAStockLibraryVerifiesALeasesIdentityAndIntrospectionEndsWithTheLease(t *testing.T) {
	r := newRig(t)
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) { r.broker.Handler().ServeHTTP(w, request) }))
	defer service.Close()
	r.configure(func(c *broker.Config) { c.Issuer = service.URL })
	until := time.Now().Add(4 * time.Minute)
	r.lease(broker.Lease{Tenant: "acme", Subject: "x:subject:admin", Template: "default", Audiences: []string{"vault", "sts"}, Until: until})

	var issued struct{ Token string }
	r.must(json.Unmarshal([]byte(r.shell(fetchToken+"'?audience=sts&tenant=other'")), &issued))
	provider, err := oidc.NewProvider(t.Context(), service.URL+"/oidc")
	r.must(err)
	token, err := provider.Verifier(&oidc.Config{ClientID: "sts"}).Verify(t.Context(), issued.Token)
	r.must(err)
	var claims struct{ Tenant, Subject, Lease string }
	r.must(token.Claims(&claims))
	if token.Subject != "tenant:acme:template:default:subject:x%3Asubject%3Aadmin" || token.Expiry.After(until) ||
		fmt.Sprint(claims) != "{acme x:subject:admin lease-1}" {
		t.Errorf("%+v %+v", token, claims)
	}
	if _, err := provider.Verifier(&oidc.Config{ClientID: "vault"}).Verify(t.Context(), issued.Token); err == nil {
		t.Error("another audience takes the token")
	}
	if got := r.shell(fetchToken + `'?audience=bank'; wget -qO- "$WARMPOOL_IDENTITY_URL"; true`); strings.Count(got, "403") != 2 {
		t.Errorf("another audience, and no token: %q", got)
	}

	var discovered struct {
		Endpoint string `json:"introspection_endpoint"`
	}
	r.must(provider.Claims(&discovered))
	introspect := func(token, want string) {
		t.Helper()
		r.expect(service.Client(), "POST", discovered.Endpoint, strings.NewReader(url.Values{"token": {token}}.Encode()), 200, want,
			"Content-Type", "application/x-www-form-urlencoded")
	}
	introspect(issued.Token, `"active":true`)
	introspect(issued.Token[:strings.LastIndex(issued.Token, ".")+1], `{"active":false}`)
	introspect("nonsense", `{"active":false}`)
	r.expect(service.Client(), "POST", discovered.Endpoint, nil, 400, "invalid_request")
	r.grant.Revoke()
	introspect(issued.Token, `{"active":false}`)
	if got := r.shell(fetchToken + "; true"); !strings.Contains(got, "403") {
		t.Errorf("after the lease: %q", got)
	}
}

func TestEveryCredentialIsHonouredUntilTheLeaseEndsAndNoLonger(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("api.test", nil)
	r.lease(broker.Lease{Secrets: []broker.Secret{{Name: "api", Host: "api.test", Value: "the-secret"}}}, rule)
	r.shell(fetchToken)
	credentials := r.grant.Credentials()
	if fmt.Sprint(credentials) != "[token oidc warmpool grant api]" {
		t.Fatal(credentials)
	}
	expect := func(want bool, credentials ...proofs.Credential) {
		t.Helper()
		for _, credential := range credentials {
			if got, err := r.broker.Honours(t.Context(), credential); err != nil || got != want {
				t.Errorf("%s is honoured: %t, %v", credential, got, err)
			}
		}
	}
	expect(true, credentials...)
	expect(false, proofs.Credential{Name: "a guess", Secret: credentials[0].Secret + "A"})
	r.grant.Revoke()
	expect(false, credentials...)
	control, err := r.broker.Control(t.Context())
	r.must(err)
	expect(true, control)

	// A grant that nobody revokes ends with the next lease, or with its guest.
	r.allow()
	credentials = r.grant.Credentials()
	r.allow()
	expect(false, credentials...)
	r.must(r.Destroy(t.Context()))
	r.eventually("the token is refused", func() bool {
		honoured, _ := r.broker.Honours(t.Context(), r.grant.Credentials()[0])
		return !honoured
	})
}

func TestAProbeMeetsThePolicyInForce(t *testing.T) {
	r := newRig(t)
	_, rule := r.serve("sentinel.test", nil)
	probe := func(when string, want bool) {
		t.Helper()
		r.broker.Attach(r.Guest)
		denial := r.broker.Watch(r.Guest, "nonce")
		conn, err := outside.Gateway(t.Context(), r.Guest)
		r.must(err)
		response := r.send(conn, "CONNECT sentinel.test:443 HTTP/1.1\r\n"+proofs.ProbeHeader+": nonce\r\n\r\n")
		_, _ = conn.Close(), response.Body.Close()
		if _, denied := denial(); denied != want || (response.StatusCode == http.StatusForbidden) != want {
			t.Errorf("%s: recorded %t, status %d", when, denied, response.StatusCode)
		}
	}
	probe("before a lease", true)
	r.allow(rule)
	probe("under a grant that was left open", false)
	r.grant.Revoke()
	probe("after it", true)
}

package identity_test

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/warmpool/warmpool/lease/broker/identity"
)

func TestSubFitsIn127BytesAndStaysUnique(t *testing.T) {
	issuer := identity.New("https://pool.test/oidc", filepath.Join(t.TempDir(), "key"), func(string) bool { return true })
	const prefix = "tenant:acme:template:t:subject:"
	fits, name := strings.Repeat("s", 127-len(prefix)), strings.Repeat("n", 63)
	seen := map[string]bool{}
	check := func(tenant, template, subject, start string) string {
		t.Helper()
		token, err := issuer.Issue(identity.Holder{Tenant: tenant, Template: template, Subject: subject}, "a", time.Now().Add(time.Hour))
		if err != nil {
			t.Fatal(err)
		}
		claims, err := issuer.Introspect(token)
		if err != nil {
			t.Fatal(err)
		}
		sub := claims.Claims.Subject
		if len(sub) > 127 || seen[sub] || !strings.HasPrefix(sub, start) || claims.Holder.Subject != subject {
			t.Errorf("%s, %s, %s: %s", tenant, template, subject, sub)
		}
		seen[sub] = true
		return sub
	}
	check("acme", "t", fits, prefix+fits)
	hashed := check("acme", "t", fits+"1", prefix+"sha256:")
	check("acme", "t", fits+"2", prefix+"sha256:")
	check("acme", "t", strings.Repeat("é", 20), prefix+"sha256:")
	check("acme", "t", strings.TrimPrefix(hashed, prefix), prefix)
	check(name, name, "", "tenant:"+name+":sha256:")
	check(name, name, "s", "tenant:"+name+":sha256:")
	check(name, name[1:], "s", "tenant:"+name+":sha256:")
}

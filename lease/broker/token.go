package broker

import (
	"cmp"
	"crypto/subtle"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/warmpool/warmpool/lease/broker/identity"
	"github.com/warmpool/warmpool/pool/guest/wire"
)

const (
	tokenPrefix  = "wpid_"
	identityPath = "/identity/token"
	identityURL  = "http://" + wire.GatewayAddr + identityPath
	// DefaultAudience is the audience of a lease that names none.
	DefaultAudience = "warmpool"
	// reissueAfter bounds the signing that a guest can cause.
	reissueAfter = time.Minute
)

type issuedToken struct {
	Token     string    `json:"token"`
	ExpiresAt time.Time `json:"expires_at"`
	at        time.Time
}

// authenticate checks the lease's token. The channel already says which lease
// is asking; the token keeps a request forged through a server in the lease from getting an identity.
func (g *Grant) authenticate(token string) error {
	if !g.inForce() {
		return errNoLease
	}
	if g.token == "" || subtle.ConstantTimeCompare([]byte(token), []byte(g.token)) != 1 {
		return refuse(ReasonIdentity, "send the header Authorization: Bearer $WARMPOOL_IDENTITY_TOKEN")
	}
	return nil
}

// serveIdentity exchanges the lease's token for an OIDC token.
func (g *Grant) serveIdentity(w http.ResponseWriter, r *http.Request) error {
	_, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if err := g.authenticate(token); err != nil {
		return err
	}
	if r.URL.Path != identityPath {
		return refuse(ReasonIdentity, "the gateway serves only %s", identityPath)
	}
	audiences := g.lease.Audiences
	if len(audiences) == 0 {
		audiences = []string{DefaultAudience}
	}
	audience := cmp.Or(r.URL.Query().Get("audience"), audiences[0])
	if !slices.Contains(audiences, audience) {
		return refuse(ReasonIdentity, "the lease's audiences are %s", strings.Join(audiences, ", "))
	}
	issued, err := g.issue(audience)
	if err != nil {
		return err
	}
	w.Header().Set("Content-Type", "application/json")
	return json.NewEncoder(w).Encode(issued)
}

func (g *Grant) issue(audience string) (issuedToken, error) {
	g.issuing.Lock()
	defer g.issuing.Unlock()
	g.mu.Lock()
	issued := g.issued[audience]
	g.mu.Unlock()
	if time.Since(issued.at) < reissueAfter {
		return issued, nil
	}
	issued.at = time.Now()
	issued.ExpiresAt = issued.at.Add(identity.Lifetime)
	if until := g.lease.Until; !until.IsZero() && until.Before(issued.ExpiresAt) {
		issued.ExpiresAt = until
	}
	issued.ExpiresAt = issued.ExpiresAt.UTC().Truncate(time.Second)
	token, err := g.broker.issuer.Issue(identity.Holder{
		Lease: g.lease.ID, Tenant: g.lease.Tenant, Subject: g.lease.Subject, Template: g.lease.Template, RunID: g.lease.RunID, Grant: g.id,
	}, audience, issued.ExpiresAt)
	if err != nil {
		return issuedToken{}, err
	}
	issued.Token = token
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.revoked {
		return issuedToken{}, errNoLease
	}
	g.issued[audience] = issued
	return issued, nil
}

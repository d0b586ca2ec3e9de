package broker

import (
	"context"
	"strings"

	"github.com/warmpool/warmpool/pool/guest"
	"github.com/warmpool/warmpool/proofs"
)

var _ proofs.Broker = (*Broker)(nil)

type watchKey struct {
	conn  *guest.Conn
	nonce string
}

type watch struct{ denial *Denial }

// Watch notes the denial of the request from conn that carries nonce.
func (b *Broker) Watch(conn *guest.Conn, nonce string) func() (string, bool) {
	key, w := watchKey{conn, nonce}, &watch{}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.watches[key] = w
	return func() (string, bool) {
		b.mu.Lock()
		defer b.mu.Unlock()
		delete(b.watches, key)
		if w.denial == nil {
			return "", false
		}
		return string(w.denial.Reason) + ": " + w.denial.Detail, true
	}
}

func (b *Broker) notice(conn *guest.Conn, nonce string, denial Denial) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if w := b.watches[watchKey{conn, nonce}]; w != nil {
		w.denial = &denial
	}
}

// Credentials lists all that the lease could authenticate with, for the proof to try once it has ended.
func (g *Grant) Credentials() []proofs.Credential {
	g.mu.Lock()
	defer g.mu.Unlock()
	credentials := []proofs.Credential{{Name: "token", Secret: g.token}}
	for audience, issued := range g.issued {
		credentials = append(credentials, proofs.Credential{Name: "oidc " + audience, Secret: issued.Token})
	}
	for _, secret := range g.secrets {
		credentials = append(credentials, proofs.Credential{Name: "grant " + secret.Name, Secret: g.token + " " + secret.Name})
	}
	return credentials
}

// Honours puts a credential to the check that its holder would meet: the
// identity endpoint's, introspection, or that of a request for a secret's host.
func (b *Broker) Honours(_ context.Context, credential proofs.Credential) (bool, error) {
	token, secret, isGrant := strings.Cut(credential.Secret, " ")
	rest, isToken := strings.CutPrefix(token, tokenPrefix)
	if !isToken {
		claims, err := b.issuer.Introspect(token)
		return claims != nil, err
	}
	id, _, _ := strings.Cut(rest, "_")
	g := b.find(id)
	if g == nil {
		return false, nil
	}
	if isGrant {
		return g.wouldAdd(secret), nil
	}
	return g.authenticate(token) == nil, nil
}

// wouldAdd reports whether a request to a secret's host would now get it.
func (g *Grant) wouldAdd(name string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, secret := range g.secrets {
		if secret.Name == name {
			rules, err := g.rulesLocked(secret.Host)
			if err != nil {
				return false
			}
			route, err := g.routeLocked(secret.Host, rules[0].Ports[0])
			return err == nil && len(route.secrets) > 0
		}
	}
	return false
}

// Control returns a token that is valid, and belongs to no lease and no guest.
func (b *Broker) Control(context.Context) (proofs.Credential, error) {
	return b.control.Credentials()[0], nil
}

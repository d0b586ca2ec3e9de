// Package trust makes the certificates with which the broker opens TLS, and
// has a guest trust them. An authority can vouch only for the hosts that it
// was made for, and no private key leaves the host.
package trust

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/proofs/keyfile"
)

const (
	authorityLife = 10 * 365 * 24 * time.Hour
	leafLife      = 48 * time.Hour
	backdate      = time.Hour
	cacheSize     = 1024
	// maxCachedHosts, in bytes, keeps the cache small whatever hosts tenants choose.
	maxCachedHosts = 2 << 10
)

// Mint makes authorities and their certificates, and keeps the recent ones.
type Mint struct {
	path        string
	authorities *lru.Cache[digest, *Authority]
	leaves      *lru.Cache[leafName, *tls.Certificate]

	mu  sync.Mutex
	key *ecdsa.PrivateKey
}

// digest is that of an authority's hosts.
type digest [sha256.Size]byte

type leafName struct {
	authority digest
	host      string
}

// NewMint returns a mint whose key is loaded from keyPath, or made there, at first use.
func NewMint(keyPath string) *Mint {
	authorities, _ := lru.New[digest, *Authority](cacheSize) // Only a size below one fails.
	leaves, _ := lru.New[leafName, *tls.Certificate](cacheSize)
	return &Mint{path: keyPath, authorities: authorities, leaves: leaves}
}

func newKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

func (m *Mint) signingKey() (*ecdsa.PrivateKey, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.key != nil {
		return m.key, nil
	}
	var err error
	m.key, err = keyfile.Load(m.path, newKey)
	return m.key, err
}

// Authority is a root certificate that is constrained to some hosts.
type Authority struct {
	// PEM is the certificate.
	PEM []byte

	mint  *Mint
	key   *ecdsa.PrivateKey
	cert  *x509.Certificate
	hosts []string
	id    digest
}

// Authority returns the authority for a sorted list of names and wildcards.
func (m *Mint) Authority(hosts []string) (*Authority, error) {
	list := strings.Join(hosts, " ")
	id := digest(sha256.Sum256([]byte(list)))
	name := fmt.Sprintf("warmpool egress %x", id[:8])
	if authority, ok := m.authorities.Get(id); ok {
		return authority, nil
	}
	key, err := m.signingKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{CommonName: name},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(authorityLife),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		KeyUsage: x509.KeyUsageCertSign, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
		PermittedDNSDomainsCritical: true,
		ExcludedIPRanges: []*net.IPNet{
			{IP: net.IPv4zero.To4(), Mask: net.CIDRMask(0, 32)}, {IP: net.IPv6zero, Mask: net.CIDRMask(0, 128)},
		},
	}
	for _, host := range hosts {
		// A constraint always takes in the names below it, and not every verifier reads a leading dot.
		template.PermittedDNSDomains = append(template.PermittedDNSDomains, strings.TrimPrefix(host, "*."))
	}
	der, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	authority := &Authority{mint: m, key: key, hosts: hosts, id: id, PEM: pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})}
	if authority.cert, err = x509.ParseCertificate(der); err != nil {
		return nil, err
	}
	if len(list) <= maxCachedHosts {
		m.authorities.Add(id, authority)
	}
	return authority, nil
}

// Hosts gives what Mint.Authority needs to make one that guests take for this one.
func (a *Authority) Hosts() []string { return a.hosts }

// Covers reports whether the authority was made for a name or wildcard.
func (a *Authority) Covers(host string) bool {
	return slices.ContainsFunc(a.hosts, func(pattern string) bool { return policy.Covers(pattern, host) })
}

// Leaf returns a server's certificate for host.
func (a *Authority) Leaf(host string) (*tls.Certificate, error) {
	if leaf, ok := a.mint.leaves.Get(leafName{a.id, host}); ok && time.Until(leaf.Leaf.NotAfter) > leafLife/2 {
		return leaf, nil
	}
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"warmpool egress"}}, DNSNames: []string{host},
		NotBefore: time.Now().Add(-backdate), NotAfter: time.Now().Add(leafLife), BasicConstraintsValid: true,
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.cert, key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	leaf := &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: template}
	a.mint.leaves.Add(leafName{a.id, host}, leaf)
	return leaf, nil
}

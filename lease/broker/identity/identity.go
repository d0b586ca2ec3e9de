// Package identity issues the short-lived OpenID Connect tokens with which a
// lease proves who it is, and serves what verifiers need: discovery, keys and
// introspection. Every claim comes from the host; none is the guest's word.
package identity

import (
	"crypto"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync"
	"time"

	"github.com/go-jose/go-jose/v4"
	"github.com/go-jose/go-jose/v4/jwt"

	"github.com/warmpool/warmpool/proofs/keyfile"
)

// Lifetime is the longest that a verifier which does not introspect honours a token.
const Lifetime = 5 * time.Minute

const (
	// RS256 is the one algorithm that every verifier takes.
	algorithm = jose.RS256
	keyBits   = 2048
	// clockSkew is how far behind a verifier's clock may be.
	clockSkew = 30 * time.Second
	maxForm   = 16 << 10
	// maxSub is the longest sub that Google Cloud takes.
	maxSub = 127
)

// Holder is who a token is for.
type Holder struct {
	Lease  string `json:"lease"`
	Tenant string `json:"tenant"`
	// Subject is the caller's name for its end customer.
	Subject  string `json:"subject,omitempty"`
	Template string `json:"template"`
	RunID    string `json:"run_id,omitempty"`
	// Grant names the authority that the token ends with.
	Grant string `json:"sid"`
}

// sub names the holder. Its parts are escaped, so that no name can pass for another
// under a verifier's pattern, nor for the digest that stands for parts which do not fit.
func (h Holder) sub() string {
	tenant := "tenant:" + url.QueryEscape(h.Tenant) + ":"
	template := tenant + "template:" + url.QueryEscape(h.Template) + ":subject:"
	whole := template + url.QueryEscape(h.Subject)
	if len(whole) <= maxSub {
		return whole
	}
	digest := fmt.Sprintf("sha256:%.16x", sha256.Sum256([]byte(whole)))
	if len(template+digest) <= maxSub {
		return template + digest
	}
	return tenant + digest
}

// Claims are a token's contents.
type Claims struct {
	jwt.Claims
	Holder
}

// Issuer signs and checks tokens. Its key is loaded, or made, at first use.
type Issuer struct {
	url  string
	live func(grant string) bool

	mu  sync.Mutex
	key *jose.JSONWebKey
	// path is where key is kept.
	path string
}

// New returns an issuer whose Handler verifiers reach at issuerURL. live says whether a grant is still in force.
func New(issuerURL, keyPath string, live func(grant string) bool) *Issuer {
	return &Issuer{url: issuerURL, path: keyPath, live: live}
}

// LoadKey reads an issuer's key, and first makes one if there is none.
func LoadKey(path string) (*rsa.PrivateKey, error) {
	return keyfile.Load(path, func() (*rsa.PrivateKey, error) { return rsa.GenerateKey(rand.Reader, keyBits) })
}

func (i *Issuer) signingKey() (*jose.JSONWebKey, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.key != nil {
		return i.key, nil
	}
	private, err := LoadKey(i.path)
	if err != nil {
		return nil, err
	}
	key := &jose.JSONWebKey{Key: private, Algorithm: string(algorithm), Use: "sig"}
	thumbprint, err := key.Thumbprint(crypto.SHA256)
	if err != nil {
		return nil, err
	}
	key.KeyID, i.key = base64.RawURLEncoding.EncodeToString(thumbprint), key
	return key, nil
}

// Issue signs a token for one audience.
func (i *Issuer) Issue(holder Holder, audience string, expiry time.Time) (string, error) {
	key, err := i.signingKey()
	if err != nil {
		return "", err
	}
	signer, err := jose.NewSigner(jose.SigningKey{Algorithm: algorithm, Key: key}, (&jose.SignerOptions{}).WithType("JWT"))
	if err != nil {
		return "", err
	}
	now := time.Now()
	return jwt.Signed(signer).Claims(Claims{Holder: holder, Claims: jwt.Claims{
		Issuer: i.url, Subject: holder.sub(), Audience: jwt.Audience{audience}, ID: rand.Text(),
		IssuedAt: jwt.NewNumericDate(now), NotBefore: jwt.NewNumericDate(now.Add(-clockSkew)), Expiry: jwt.NewNumericDate(expiry),
	}}).Serialize()
}

// Introspect returns the claims of a token that is ours, unexpired and of a live grant, and otherwise nil.
func (i *Issuer) Introspect(token string) (*Claims, error) {
	key, err := i.signingKey()
	if err != nil {
		return nil, err
	}
	var claims Claims
	parsed, err := jwt.ParseSigned(token, []jose.SignatureAlgorithm{algorithm})
	active := err == nil && parsed.Claims(key.Public(), &claims) == nil &&
		claims.ValidateWithLeeway(jwt.Expected{Issuer: i.url}, 0) == nil && i.live(claims.Grant)
	if !active {
		return nil, nil //nolint:nilerr,nilnil // A bad token is an answer, not a failure.
	}
	return &claims, nil
}

// Handler serves the paths below the issuer's URL. None needs a key: they
// tell a caller nothing but what is public or in the token that it holds.
func (i *Issuer) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /.well-known/openid-configuration", answer(func(*http.Request) (any, error) {
		return map[string]any{
			"issuer": i.url, "jwks_uri": i.url + "/jwks", "introspection_endpoint": i.url + "/introspect",
			"response_types_supported": []string{"id_token"}, "subject_types_supported": []string{"public"},
			"id_token_signing_alg_values_supported": []jose.SignatureAlgorithm{algorithm},
			"claims_supported": []string{
				"iss", "sub", "aud", "exp", "iat", "nbf", "jti", "sid", "lease", "tenant", "subject", "template", "run_id",
			},
		}, nil
	}))
	mux.Handle("GET /jwks", answer(func(*http.Request) (any, error) {
		key, err := i.signingKey()
		if err != nil {
			return nil, err
		}
		return jose.JSONWebKeySet{Keys: []jose.JSONWebKey{key.Public()}}, nil
	}))
	mux.Handle("POST /introspect", http.MaxBytesHandler(answer(func(r *http.Request) (any, error) {
		token := r.PostFormValue("token")
		if token == "" {
			return nil, errNoToken
		}
		claims, err := i.Introspect(token)
		return struct {
			Active bool `json:"active"`
			*Claims
		}{claims != nil, claims}, err
	}), maxForm))
	return mux
}

var errNoToken = errors.New("send a form of at most 16 KiB with the field token")

type answer func(*http.Request) (any, error)

func (a answer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	body, err := a(r)
	if errors.Is(err, errNoToken) {
		w.WriteHeader(http.StatusBadRequest)
		body = map[string]string{"error": "invalid_request", "error_description": err.Error()}
	} else if err != nil {
		w.WriteHeader(http.StatusInternalServerError)
		body = map[string]string{"error": "server_error", "error_description": "the signing key cannot be read"}
	}
	_ = json.NewEncoder(w).Encode(body) //nolint:errchkjson // It fails only when the caller has left.
}

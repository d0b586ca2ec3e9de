package e2b

import (
	"cmp"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/base64"
	"fmt"
	"math"
	"net"
	"net/http"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/pool/guest"
)

// signed is inside, and also serves a link. That names no sandbox: its signature is a hash of its terms and a token.
func (f front) signed(operation string, next handler) handler {
	next = f.inside(next)
	return func(w http.ResponseWriter, r *http.Request) error {
		query := r.URL.Query()
		if !query.Has("signature") || r.Header.Get(tokenHeader) != "" {
			return next(w, r)
		}
		expiry, err := integer(r, "signature_expiration", math.MaxInt64)
		file, user := query.Get("path"), query.Get("username")
		switch {
		case err != nil:
			return err
		case time.Now().Unix() > expiry:
			return api.Errorf(api.ReasonUnauthenticated, "signature is already expired")
		case len(file)+len(user) > guest.MaxPathLength || strings.Contains(user, ":"):
			// With a colon, one signature could be read as other terms.
			return invalid("a link's path and username have up to %d bytes, and its username no colon", guest.MaxPathLength)
		}
		before, after := file+":"+operation+":"+user+":", ""
		if expiry != math.MaxInt64 {
			after = fmt.Sprint(":", expiry)
		}
		// A "+" that was not escaped arrives as a space.
		signature := []byte(strings.ReplaceAll(query.Get("signature"), " ", "+"))
		wrong, err := f.wrongLinks.admit(r.RemoteAddr)
		if err != nil {
			return err
		}
		lease, token, err := f.svc.FindToken(r.Context(), func(token string) bool {
			sum := sha256.Sum256([]byte(before + token + after))
			return subtle.ConstantTimeCompare(signature, base64.RawStdEncoding.AppendEncode([]byte("v1_"), sum[:])) == 1
		})
		if token == "" {
			wrong()
			return cmp.Or(err, api.Errorf(api.ReasonUnauthenticated, "the signature is wrong, or its sandbox has ended"))
		}
		r = r.Clone(r.Context())
		r.Header.Set(sandboxHeader, lease)
		r.Header.Set(tokenHeader, token)
		return next(w, r)
	}
}

// How many wrong links a second are checked.
const (
	wrongPerAddress = 20
	wrongPerNode    = 100
)

// wrongLinks bounds the work that strangers can cause: a link needs no key, and checking one
// costs a hash for each live lease. Right links spend nothing, and one address cannot spend all.
type wrongLinks struct {
	node      *rate.Limiter
	addresses *lru.Cache[string, *rate.Limiter]
}

func newWrongLinks() wrongLinks {
	const remembered = 1024
	addresses, _ := lru.New[string, *rate.Limiter](remembered)
	return wrongLinks{rate.NewLimiter(wrongPerNode, wrongPerNode), addresses}
}

// admit lets a link be checked. Call wrong if it then proves to be.
func (w wrongLinks) admit(remote string) (wrong func(), err error) {
	address, _, _ := net.SplitHostPort(remote)
	own, known := w.addresses.Get(address)
	if known && own.Tokens() < 1 || w.node.Tokens() < 1 {
		return nil, api.Retryf(api.ReasonRateLimited, time.Second,
			"too many wrong links: a node checks %d a second from one address, and %d in all", wrongPerAddress, wrongPerNode)
	}
	return func() {
		// Reserve goes into debt, so checks that were admitted together are all paid for.
		w.node.Reserve()
		w.addresses.ContainsOrAdd(address, rate.NewLimiter(wrongPerAddress, wrongPerAddress))
		if own, known := w.addresses.Get(address); known {
			own.Reserve()
		}
	}, nil
}

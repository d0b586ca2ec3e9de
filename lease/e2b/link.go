package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/subtle"
	"encoding"
	"encoding/base64"
	"fmt"
	"math"
	"net"
	"net/http"
	"strings"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"
	"golang.org/x/time/rate"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/pool/guest"
)

var errWrongLink = api.Errorf(api.ReasonUnauthenticated, "the signature is wrong, or its sandbox has ended")

// signed is inside, and also serves a link. That names no sandbox: its signature is a hash of its terms and a token.
func (f front) signed(operation string, next handler) handler {
	next = f.inside(next)
	return func(w http.ResponseWriter, r *http.Request) error {
		if !r.URL.Query().Has("signature") || r.Header.Get(tokenHeader) != "" {
			return next(w, r)
		}
		link, err := linkOf(r, operation)
		if err != nil {
			return err
		}
		token, err := f.tokens.Find(r.Context(), func(tokens []service.Token) (*service.Token, error) {
			return f.searches.run(r.Context(), r.RemoteAddr, link, tokens)
		})
		if token == nil {
			return cmp.Or(err, errWrongLink)
		}
		r = r.Clone(r.Context())
		r.Header.Set(sandboxHeader, token.Lease)
		r.Header.Set(tokenHeader, string(token.Text))
		return next(w, r)
	}
}

// link is a signature, and what it hashes before and after the token.
type link struct{ sum, before, after []byte }

func linkOf(r *http.Request, operation string) (link, error) {
	query := r.URL.Query()
	expiry, err := integer(r, "signature_expiration", math.MaxInt64)
	file, user := query.Get("path"), query.Get("username")
	// A "+" that was not escaped arrives as a space.
	signature, versioned := strings.CutPrefix(strings.ReplaceAll(query.Get("signature"), " ", "+"), "v1_")
	sum, malformed := base64.RawStdEncoding.Strict().DecodeString(signature)
	switch {
	case err != nil:
		return link{}, err
	case time.Now().Unix() > expiry:
		return link{}, api.Errorf(api.ReasonUnauthenticated, "signature is already expired")
	case len(file)+len(user) > guest.MaxPathLength || strings.Contains(user, ":"):
		// With a colon, one signature could be read as other terms.
		return link{}, invalid("a link's path and username have up to %d bytes, and its username no colon", guest.MaxPathLength)
	case !versioned || malformed != nil || len(sum) != sha256.Size:
		return link{}, errWrongLink
	}
	l := link{sum: sum, before: []byte(file + ":" + operation + ":" + user + ":")}
	if expiry != math.MaxInt64 {
		l.after = fmt.Append(nil, ":", expiry)
	}
	return l, nil
}

// signer returns the token that signed the link, or nil. The path is hashed once, however long it is.
func (l link) signer(tokens []service.Token) (*service.Token, error) {
	hash := sha256.New()
	hash.Write(l.before)
	start, err := hash.(encoding.BinaryMarshaler).MarshalBinary()
	if err != nil {
		return nil, err
	}
	rewind, sum := hash.(encoding.BinaryUnmarshaler).UnmarshalBinary, make([]byte, sha256.Size)
	for i := range tokens {
		if err := rewind(start); err != nil {
			return nil, err
		}
		hash.Write(tokens[i].Text)
		hash.Write(l.after)
		if subtle.ConstantTimeCompare(hash.Sum(sum[:0]), l.sum) == 1 {
			return &tokens[i], nil
		}
	}
	return nil, nil
}

const (
	// searchWait is how long a link waits for its turn.
	searchWait = 5 * time.Second
)

// searches bounds the work that strangers can cause: a link needs no key, and checking one costs
// a hash for each live token. One search runs at a time, and the addresses that wait take turns.
type searches struct {
	turn      chan struct{}
	addresses *lru.Cache[string, chan struct{}]
	hashes    *rate.Limiter
}

func newSearches() searches {
	const remembered = 1024
	addresses, _ := lru.New[string, chan struct{}](remembered)
	return searches{make(chan struct{}, 1), addresses, rate.NewLimiter(account.WrongLinkHashes, account.WrongLinkHashes/10)}
}

func (s searches) run(ctx context.Context, remote string, l link, tokens []service.Token) (*service.Token, error) {
	if len(tokens) == 0 {
		return nil, nil
	}
	address, _, _ := net.SplitHostPort(remote)
	own := make(chan struct{}, 1)
	if earlier, known, _ := s.addresses.PeekOrAdd(address, own); known {
		own = earlier
	}
	ctx, cancel := context.WithTimeout(ctx, searchWait)
	defer cancel()
	for _, turn := range []chan struct{}{own, s.turn} {
		select {
		case turn <- struct{}{}:
			defer func() { <-turn }()
		case <-ctx.Done():
			return nil, api.Retryf(api.ReasonRateLimited, time.Second, "too many wrong links wait to be checked")
		}
	}
	token, err := l.signer(tokens)
	for left := len(tokens); token == nil && left > 0; left -= s.hashes.Burst() {
		// Whoever has the turn pays, even if its caller has left.
		time.Sleep(s.hashes.ReserveN(time.Now(), min(left, s.hashes.Burst())).Delay())
	}
	return token, err
}

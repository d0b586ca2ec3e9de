package service

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sort"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

// However many strangers ask, a list of tokens rests between two readings for restFactor times as long as the last took.
const (
	restFactor       = 19
	minRest, maxRest = 50 * time.Millisecond, 2 * time.Second
	// readingTime bounds one reading of the store.
	readingTime = 5 * time.Second
)

// Token is a lease's token.
type Token struct {
	Lease string
	Text  []byte

	keyID string
	// reading is the one that first listed it.
	reading uint64
}

// TokenFinder serves requests that prove that they know a token, without saying which. It is safe for concurrent use.
type TokenFinder struct {
	service *Service
	// indexes are of this node's leases and, in a cluster, of the others'.
	indexes []*tokenIndex
}

// NewTokenFinder makes one, which reads nothing until it is used.
func (s *Service) NewTokenFinder() *TokenFinder {
	f := &TokenFinder{service: s, indexes: []*tokenIndex{s.newTokenIndex(s.eachHere)}}
	if s.config.Cluster != nil {
		f.indexes = append(f.indexes, s.newTokenIndex(s.eachElsewhere))
	}
	return f
}

// Find gives search each token of each active lease once, in batches, until that
// returns one. It returns nil if there is none, or its lease has ended.
func (f *TokenFinder) Find(ctx context.Context, search func([]Token) (*Token, error)) (*Token, error) {
	searched, begun := make([]uint64, len(f.indexes)), make([]uint64, len(f.indexes))
	for i, index := range f.indexes {
		begun[i] = index.begun.Load()
	}
	for _, fresh := range []bool{false, true} {
		for i, index := range f.indexes {
			list := index.latest.Load()
			if fresh {
				var err error
				if list, err = index.after(ctx, begun[i]); err != nil {
					return nil, err
				}
			}
			first := sort.Search(len(list.tokens), func(n int) bool { return list.tokens[n].reading > searched[i] })
			switch token, err := search(list.tokens[first:]); {
			case err != nil:
				return nil, err
			case token != nil:
				return f.ifActive(ctx, token)
			case fresh && list.failure != nil:
				return nil, list.failure
			}
			searched[i] = list.reading
		}
	}
	return nil, nil
}

func (f *TokenFinder) ifActive(ctx context.Context, token *Token) (*Token, error) {
	var record store.Record
	if s := f.service; s.otherNode(token.Lease) != "" {
		var err error
		if record, err = s.config.Store.Get(ctx, token.Lease); err != nil && !errors.Is(err, store.ErrNotFound) {
			return nil, err
		}
	} else if live := s.inMemory(token.Lease); live != nil {
		record = live.current()
	}
	if record.Lease.GetState() != api.StateActive {
		return nil, nil
	}
	return token, nil
}

func (s *Service) eachHere(_ context.Context, visit func(*api.Lease)) error {
	s.mu.Lock()
	lives := slices.Collect(maps.Values(s.leases))
	s.mu.Unlock()
	for _, live := range lives {
		visit(live.current().Lease)
	}
	return nil
}

func (s *Service) eachElsewhere(ctx context.Context, visit func(*api.Lease)) error {
	const page = 200
	for filter := (store.Filter{State: api.StateActive, Limit: page}); ; {
		leases, err := s.config.Store.List(ctx, filter)
		for _, lease := range leases {
			if s.otherNode(lease.GetId()) != "" {
				visit(lease)
			}
		}
		if err != nil || len(leases) < page {
			return err
		}
		filter.Before = leases[page-1].GetId()
	}
}

// tokenIndex keeps the tokens of some leases, so that a search neither lists leases nor signs tokens.
type tokenIndex struct {
	service *Service
	each    func(context.Context, func(*api.Lease)) error
	reader  singleflight.Group
	// begun counts the readings that have.
	begun  atomic.Uint64
	latest atomic.Pointer[tokenList]
}

// tokenList is the outcome of one reading. It never changes.
type tokenList struct {
	// tokens are in the order of their readings.
	tokens    []Token
	reading   uint64
	failure   error
	restUntil time.Time
}

func (s *Service) newTokenIndex(each func(context.Context, func(*api.Lease)) error) *tokenIndex {
	index := &tokenIndex{service: s, each: each}
	index.latest.Store(&tokenList{})
	return index
}

// after returns a later reading than the given one. All who wait share it.
func (x *tokenIndex) after(ctx context.Context, reading uint64) (*tokenList, error) {
	for {
		if list := x.latest.Load(); list.reading > reading {
			return list, nil
		}
		select {
		case <-x.reader.DoChan("", x.read):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (x *tokenIndex) read() (any, error) {
	s, last := x.service, x.latest.Load()
	time.Sleep(time.Until(last.restUntil))
	ctx, cancel := context.WithTimeout(s.patience, readingTime)
	defer cancel()
	began, next := time.Now(), &tokenList{reading: x.begun.Add(1)}

	type name struct{ lease, keyID string }
	keys, active := s.config.Tenants.ValidKeys(), make(map[name]bool, len(last.tokens))
	next.failure = x.each(ctx, func(lease *api.Lease) {
		for _, keyID := range keys[lease.GetContract().GetTenant()] {
			if lease.GetState() == api.StateActive {
				active[name{lease.GetId(), keyID}] = true
			}
		}
	})
	for _, token := range last.tokens {
		// A reading that broke off does not show that a lease has ended.
		if known := (name{token.Lease, token.keyID}); active[known] || next.failure != nil {
			next.tokens = append(next.tokens, token)
			delete(active, known)
		}
	}
	for added := range active {
		next.tokens = append(next.tokens, Token{added.lease, []byte(s.token(added.lease, added.keyID)), added.keyID, next.reading})
	}
	next.restUntil = time.Now().Add(min(max(restFactor*time.Since(began), minRest), maxRest))
	x.latest.Store(next)
	return nil, nil
}

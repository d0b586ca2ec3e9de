package cluster

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/pool"
)

const (
	// maxMoves bounds how often stale offers can pass one acquire on.
	maxMoves = 3
	// lookEvery is how often a waiting acquire looks for a node with an instance ready.
	lookEvery = 50 * time.Millisecond
)

// placement is one acquire looking for a node. It asks Redis nothing.
type placement struct {
	*Cluster
	service.Demand
	request *api.AcquireRequest
	moves   int
	// failed are the peers that could not take it.
	failed map[*peer]bool
}

// Acquire implements service.Cluster.
func (c *Cluster) Acquire(ctx context.Context, request *api.AcquireRequest, demand service.Demand) (*api.AcquireResponse, error) {
	pl := placement{Cluster: c, Demand: demand, request: request, moves: movesOf(ctx)}
	for target := pl.choose(); ; {
		var response *api.AcquireResponse
		var err error
		if target == nil {
			response, target, err = pl.here(ctx)
		}
		if owner, ok := errors.AsType[*service.RepeatedError](err); ok {
			return pl.repeat(ctx, owner.Node)
		}
		if target == nil {
			return response, err
		}
		response, err = pl.there(ctx, target, pl.moves+1)
		if !pl.mayTryElsewhere(ctx, err) {
			return response, relayed(target, err)
		}
		if target.shun(); pl.failed == nil {
			pl.failed = map[*peer]bool{}
		}
		pl.failed[target] = true
		target = pl.choose()
	}
}

// choose prefers a ready instance to room for one, and at each step this node, which it returns as nil.
func (pl *placement) choose() *peer {
	own, serves := pl.service.Offer(pl.Demand)
	if own.Ready > 0 || pl.moves >= maxMoves {
		return nil
	}
	if p := pl.warmPeer(); p != nil {
		return p
	}
	if own.Room > 0 {
		return nil
	}
	p := pl.draw(func(offer pool.Offer) int { return offer.Room })
	if p == nil && !serves {
		p = pl.draw(func(pool.Offer) int { return 1 })
	}
	if p != nil {
		p.take(pl.Template, false)
	}
	return p
}

func (pl *placement) warmPeer() *peer {
	for {
		p := pl.draw(func(offer pool.Offer) int { return offer.Ready })
		if p == nil || p.take(pl.Template, true) {
			return p
		}
	}
}

// draw picks at random in proportion to weight, so that nodes which heard the same offers do not all pick the same one.
func (pl *placement) draw(weight func(pool.Offer) int) (drawn *peer) {
	total := 0
	for _, p := range *pl.peers.Load() {
		if offer, ok := p.offer(pl.Template); ok && weight(offer) > 0 && !pl.failed[p] {
			if total += weight(offer); rand.IntN(total) < weight(offer) {
				drawn = p
			}
		}
	}
	return drawn
}

// here acquires on this node or, when another has an instance ready first, returns that.
func (pl *placement) here(ctx context.Context) (*api.AcquireResponse, *peer, error) {
	if pl.moves >= maxMoves || len(*pl.peers.Load()) == 0 {
		response, err := pl.service.AcquireHere(ctx, pl.request, pl.Demand)
		return response, nil, err
	}
	waiting, leave := context.WithCancelCause(ctx)
	found := make(chan *peer, 1)
	looking := time.AfterFunc(lookEvery, func() {
		defer close(found)
		for ticks := time.Tick(lookEvery); waiting.Err() == nil; {
			if p := pl.warmPeer(); p != nil {
				found <- p
				leave(service.ErrMoved)
			}
			select {
			case <-ticks:
			case <-waiting.Done():
			}
		}
	})
	response, err := pl.service.AcquireHere(waiting, pl.request, pl.Demand)
	if leave(nil); !looking.Stop() {
		if p := <-found; errors.Is(err, service.ErrMoved) {
			return nil, p, nil
		}
	}
	return response, nil, err
}

func (pl *placement) there(ctx context.Context, p *peer, moves int) (*api.AcquireResponse, error) {
	left := max(time.Until(pl.Until), 0).Truncate(time.Millisecond)
	request := proto.CloneOf(pl.request)
	request.Wait = left.String()
	ctx, done := p.during(context.WithValue(ctx, movesKey{}, moves))
	defer done()
	// A link that swallows the call must not hold it for ever.
	ctx, cancel := context.WithTimeout(ctx, left+3*linkHang)
	defer cancel()
	response, err := p.leases.Acquire(ctx, request)
	pl.metrics.count(err == nil || api.ReasonOf(err) != "")
	return response, err
}

// mayTryElsewhere is true if the peer has surely made no lease, or the idempotency key will find it.
func (pl *placement) mayTryElsewhere(ctx context.Context, err error) bool {
	if err == nil || ctx.Err() != nil {
		return false
	}
	switch api.ReasonOf(err) {
	case api.ReasonUnknownTemplate, api.ReasonTemplateUnavailable:
		return true
	case api.ReasonUnavailable:
		// Without a hint, the peer passed the call on, and does not know what became of it.
		return api.RetryAfter(err) > 0 || pl.request.GetIdempotencyKey() != ""
	case "":
		return errors.Is(err, errNoLink) || pl.request.GetIdempotencyKey() != ""
	default:
		return false
	}
}

// repeat asks the node that has the key's lease, since only that one knows whether it stands.
func (pl *placement) repeat(ctx context.Context, node string) (*api.AcquireResponse, error) {
	p := (*pl.peers.Load())[node]
	if p == nil || !p.listening() {
		return nil, service.NodeAway(node)
	}
	response, err := pl.there(ctx, p, maxMoves)
	return response, relayed(p, err)
}

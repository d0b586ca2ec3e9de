package cluster

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
	"github.com/warmpool/warmpool/pool"
)

// lookEvery is how often a waiting acquire looks for a node that would serve it sooner.
const lookEvery = 50 * time.Millisecond

// placement is one acquire looking for a node. It asks Redis nothing.
type placement struct {
	*Cluster
	service.Demand
	request *api.AcquireRequest
}

// Acquire implements service.Cluster. Only the node that the client called chooses, so an acquire is never more than one link away.
func (c *Cluster) Acquire(ctx context.Context, request *api.AcquireRequest, demand service.Demand) (*api.AcquireResponse, error) {
	pl := placement{c, demand, request}
	switch errandOf(ctx) {
	case errandPinned:
		response, err := c.service.AcquireHere(ctx, request, demand)
		if owner, ok := errors.AsType[*service.RepeatedError](err); ok {
			err = service.NodeAway(owner.Node)
		}
		return response, err
	case errandPlaced:
		response, better, err := pl.here(ctx)
		if better != nil {
			err = connect.NewError(connect.CodeAborted, service.ErrMoved)
		}
		return response, err
	default:
		return pl.place(ctx)
	}
}

func (pl placement) place(ctx context.Context) (response *api.AcquireResponse, err error) {
	var failed []*peer
	for target := pl.choose(failed); ; target = pl.choose(failed) {
		if target == nil {
			if response, target, err = pl.here(ctx); target == nil {
				return response, err
			}
		}
		response, err = pl.there(ctx, target, errandPlaced)
		switch {
		case connect.CodeOf(err) == connect.CodeAborted:
		case pl.mayTryElsewhere(ctx, err):
			// A fault of one template must not keep the others' leases from the node.
			if reason := api.ReasonOf(err); reason == "" || reason == api.ReasonUnavailable {
				target.shun()
			}
			failed = append(failed, target)
		default:
			return response, relayed(target, err)
		}
	}
}

// choose prefers a ready instance to room for one, and at each step this node, which it returns as nil.
func (pl placement) choose(except []*peer) *peer {
	own, serves := pl.service.Offer(pl.Demand)
	if own.Ready > 0 {
		return nil
	}
	p := pl.better(own.Room > 0, except)
	if p == nil && !serves {
		p = pl.draw(func(pool.Offer) int { return 1 }, except)
	}
	return p
}

// better is a peer with an instance ready or, unless this node has room, with room for one.
func (pl placement) better(roomHere bool, except []*peer) *peer {
	weights := []func(pool.Offer) int{func(offer pool.Offer) int { return offer.Ready }}
	if !roomHere {
		weights = append(weights, func(offer pool.Offer) int { return offer.Room })
	}
	for _, weight := range weights {
		for p := pl.draw(weight, except); p != nil; p = pl.draw(weight, except) {
			if p.take(pl.Template, weight) {
				return p
			}
		}
	}
	return nil
}

// draw picks at random in proportion to weight, so that nodes which heard the same offers do not all pick the same one.
func (pl placement) draw(weight func(pool.Offer) int, except []*peer) (drawn *peer) {
	total := 0
	for _, p := range *pl.peers.Load() {
		if offer, ok := p.offer(pl.Template); ok && weight(offer) > 0 && !slices.Contains(except, p) {
			if total += weight(offer); rand.IntN(total) < weight(offer) {
				drawn = p
			}
		}
	}
	return drawn
}

// here acquires on this node or, when another would serve it sooner, returns that.
func (pl placement) here(ctx context.Context) (*api.AcquireResponse, *peer, error) {
	waiting, leave := context.WithCancelCause(ctx)
	found := make(chan *peer, 1)
	looking := time.AfterFunc(lookEvery, func() {
		defer close(found)
		for ticks := time.Tick(lookEvery); waiting.Err() == nil; {
			// This acquire is among the waiters that Room has taken off.
			own, serves := pl.service.Offer(pl.Demand)
			if p := pl.better(serves && own.Room >= 0, nil); p != nil {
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
	if owner, ok := errors.AsType[*service.RepeatedError](err); ok {
		response, err = pl.repeat(ctx, owner.Node)
	} else if api.ReasonOf(err) == api.ReasonUnknownTemplate && errandOf(ctx) == "" && pl.servedElsewhere() {
		err = api.Retryf(api.ReasonUnavailable, time.Second, "no node that has template %s can take a lease now", pl.Template)
	}
	return response, nil, err
}

func (pl placement) servedElsewhere() bool {
	for _, p := range *pl.peers.Load() {
		if p.has(pl.Template) {
			return true
		}
	}
	return false
}

func (pl placement) there(ctx context.Context, p *peer, errand string) (*api.AcquireResponse, error) {
	left := max(time.Until(pl.Until), 0).Truncate(time.Millisecond)
	request := proto.CloneOf(pl.request)
	request.Wait = left.String()
	ctx, done := p.during(context.WithValue(ctx, errandKey{}, errand))
	defer done()
	// A link that swallows the call must not hold it for ever.
	ctx, cancel := context.WithTimeout(ctx, left+3*linkHang)
	defer cancel()
	response, err := p.leases.Acquire(ctx, request)
	pl.metrics.count(err == nil || api.ReasonOf(err) != "" || connect.CodeOf(err) == connect.CodeAborted)
	return response, err
}

// mayTryElsewhere is true if the peer has surely made no lease, or the idempotency key will find it.
func (pl placement) mayTryElsewhere(ctx context.Context, err error) bool {
	if err == nil || ctx.Err() != nil {
		return false
	}
	switch api.ReasonOf(err) {
	case api.ReasonUnknownTemplate, api.ReasonTemplateUnavailable, api.ReasonUnavailable:
		return true
	case "":
		return errors.Is(err, errNoLink) || pl.request.GetIdempotencyKey() != ""
	default:
		return false
	}
}

// repeat asks the node that has the key's lease, since only that one knows whether it stands.
func (pl placement) repeat(ctx context.Context, node string) (*api.AcquireResponse, error) {
	p := (*pl.peers.Load())[node]
	if p == nil || !p.listening() {
		return nil, service.NodeAway(node)
	}
	response, err := pl.there(ctx, p, errandPinned)
	return response, relayed(p, err)
}

package cluster

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/service"
)

// AddStatus implements service.Cluster. The operator gets each node's own word, and a tenant the sum of their offers.
func (c *Cluster) AddStatus(ctx context.Context, status *api.GetStatusResponse) {
	peers := *c.peers.Load()
	if !status.GetOperator() {
		for _, p := range peers {
			for _, t := range status.GetTemplates() {
				if offer, ok := p.offer(t.GetName()); ok {
					t.Ready += uint32(offer.Ready)
				}
			}
		}
		return
	}
	own := &api.NodeStatus{
		Id: c.id, Name: c.config.Name, Address: c.config.Advertise, State: c.ownState(), Self: true,
		HeardAt: timestamppb.Now(), Templates: status.GetTemplates(),
	}
	if !c.records.InContact() {
		own.State = api.NodeCutOff
	}
	status.Nodes = append(status.Nodes, own)
	if errandOf(ctx) != "" {
		own.Templates = nil // The node that asked has them in the same answer.
		return
	}
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, errandKey{}, errandPinned), linkHang)
	defer cancel()
	var asking sync.WaitGroup
	for _, p := range peers {
		p.mu.Lock()
		node := &api.NodeStatus{
			Id: p.id, Name: p.news.Name, Address: p.address, State: p.stateLocked(), HeardAt: timestamppb.New(p.heard.Truncate(time.Millisecond)),
		}
		p.mu.Unlock()
		if status.Nodes = append(status.Nodes, node); p.listening() {
			asking.Go(func() {
				theirs, err := p.operator.GetStatus(ctx, &api.GetStatusRequest{})
				if node.Templates = theirs.GetTemplates(); err != nil {
					node.Error = err.Error()
				}
				// Without Redis this node hears no heartbeats, so the state that it has is old.
				if said := theirs.GetNodes(); own.GetState() == api.NodeCutOff && len(said) == 1 {
					node.State = said[0].GetState()
				}
			})
		}
	}
	asking.Wait()
	slices.SortFunc(status.Nodes, func(a, b *api.NodeStatus) int {
		return cmp.Or(cmp.Compare(a.GetName(), b.GetName()), cmp.Compare(a.GetId(), b.GetId()))
	})
}

// Denials implements service.Cluster.
func (c *Cluster) Denials(ctx context.Context, node string, request *api.ListDenialsRequest) (*api.ListDenialsResponse, error) {
	p := (*c.peers.Load())[node]
	if p == nil || !p.listening() || errandOf(ctx) != "" {
		return nil, service.NodeAway(node)
	}
	ctx, cancel := context.WithTimeout(context.WithValue(ctx, errandKey{}, errandPinned), linkHang)
	defer cancel()
	response, err := p.leases.ListDenials(ctx, request)
	return response, relayed(p, err)
}

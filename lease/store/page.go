package store

import (
	"context"
	"slices"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
)

// page collects one page of a listing, in bounded memory and time.
type page struct {
	Filter
	leases      []*api.Lease
	bytes, work int
	// last is the ID that was examined last. It becomes next when the page has no room for what follows.
	last, next string
}

// examine takes the next lease in order, which is nil if it is known not to match, and the bytes that were read of it.
func (p *page) examine(id string, lease *api.Lease, size int) (more bool) {
	match := lease != nil && p.matches(lease)
	if p.work >= account.PageWork || match && (len(p.leases) >= p.Limit || p.bytes >= account.PageBytes) {
		p.next = p.last
		return false
	}
	p.last, p.work = id, p.work+rowOverhead+size
	if match {
		p.leases, p.bytes = append(p.leases, lease), p.bytes+size
	}
	return true
}

func (f Filter) matches(lease *api.Lease) bool {
	contract := lease.GetContract()
	for name, want := range f.Labels {
		if value, has := contract.GetLabels()[name]; !has || value != want {
			return false
		}
	}
	return !slices.ContainsFunc([][2]string{
		{f.State, lease.GetState()}, {f.Template, contract.GetTemplate()}, {f.Subject, contract.GetSubject()}, {f.RunID, contract.GetRunId()},
	}, func(pair [2]string) bool { return pair[0] != "" && pair[0] != pair[1] })
}

// unfinished reports whether only leases that have no receipt can match.
func (f Filter) unfinished() bool { return f.State != "" && f.State != api.StateEnded }

// list is Store.List.
func list(ctx context.Context, s Store, filter Filter) (all []*api.Lease, err error) {
	for {
		leases, next, err := s.Page(ctx, filter)
		if err != nil {
			return nil, err
		}
		all, filter.Before, filter.Limit = append(all, leases...), next, filter.Limit-len(leases)
		if next == "" || filter.Limit == 0 {
			return all, nil
		}
	}
}

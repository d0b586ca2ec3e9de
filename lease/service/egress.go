package service

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/broker"
	"github.com/warmpool/warmpool/lease/broker/policy"
	"github.com/warmpool/warmpool/lease/units"
	"github.com/warmpool/warmpool/proofs/receipt"
)

// authorityFor is the template's egress and secrets, as the request narrows and adds to them.
func (a *acquisition) authorityFor(terms Terms) (broker.Lease, error) {
	authority, request := broker.Lease{Policy: terms.Egress, Audiences: terms.Audiences}, a.request
	if request.GetEgress() != nil {
		rules, err := rulesFrom(request.GetEgress().GetAllow())
		if err == nil {
			authority.Policy, err = terms.Egress.Narrow(rules)
		}
		if err != nil {
			return authority, refusedByBroker(err)
		}
	}
	operators := terms.Secrets
	if !a.who.operator() && !a.config.Tenants.Given(a.who.tenant, a.template) {
		operators = slices.DeleteFunc(slices.Clone(operators), func(s broker.Secret) bool { return len(s.Tenants) == 0 })
	}
	var err error
	authority.Secrets, err = broker.MergeSecrets(authority.Policy, a.who.tenant, operators, each(request.GetSecrets(), func(s *api.Secret) broker.Secret {
		return broker.Secret{Name: s.GetName(), Host: s.GetHost(), Kind: s.GetKind(), Header: s.GetHeader(), Username: s.GetUser(), Value: s.GetValue()}
	}))
	return authority, refusedByBroker(err)
}

func checkRules(allow []*api.EgressRule) error {
	if size := proto.Size(&api.EgressPolicy{Allow: allow}); size > account.EgressRequestBytes {
		return api.Errorf(api.ReasonTooLarge, "egress: the rules take %d bytes, and the limit is %s", size, units.Size(account.EgressRequestBytes))
	}
	return nil
}

func rulesFrom(allow []*api.EgressRule) ([]policy.Rule, error) {
	rules := make([]policy.Rule, len(allow))
	for i, asked := range allow {
		rules[i] = policy.Rule{
			Host: asked.GetHost(), Deny: asked.GetDeny(), Methods: asked.GetMethods(), Paths: asked.GetPaths(),
			MaxUpload: int64(min(asked.GetMaxUploadBytes(), math.MaxInt64)),
		}
		for _, port := range asked.GetPorts() {
			if port > math.MaxUint16 {
				return nil, fmt.Errorf("%w: %d is not a port", policy.ErrInvalid, port)
			}
			rules[i].Ports = append(rules[i].Ports, uint16(port))
		}
	}
	return rules, nil
}

func refusedByBroker(err error) error {
	switch {
	case errors.Is(err, policy.ErrWider):
		return api.Errorf(api.ReasonPolicyWidened, "%v", err)
	case errors.Is(err, policy.ErrInvalid), errors.Is(err, broker.ErrSecret):
		return api.Errorf(api.ReasonInvalid, "%v", err)
	case errors.Is(err, broker.ErrRevoked):
		return api.Errorf(api.ReasonForbidden, "%v", err)
	default:
		return err
	}
}

// egressOf leaves out the addresses that the operator pinned.
func egressOf(terms broker.Terms, since time.Time) *api.EgressVersion {
	return &api.EgressVersion{
		Version: terms.Version, Since: timestamppb.New(since), TlsOpened: terms.Opened,
		Allow: each(terms.Rules, func(r policy.Rule) *api.EgressRule {
			return &api.EgressRule{
				Host: r.Host, Deny: r.Deny, Methods: r.Methods, Paths: r.Paths, MaxUploadBytes: uint64(r.MaxUpload),
				Ports: each(r.Ports, func(port uint16) uint32 { return uint32(port) }),
			}
		}),
	}
}

func grantsOf(terms broker.Terms, audiences []string) []*api.Grant {
	return slices.Concat(
		each(terms.Secrets, func(s broker.Reference) *api.Grant {
			return &api.Grant{Name: s.Name, Kind: s.Kind, Host: s.Host, Source: s.Source}
		}),
		each(audiences, func(audience string) *api.Grant { return &api.Grant{Name: audience, Kind: "oidc", Source: "broker"} }),
	)
}

func trafficOf(grant *broker.Grant) *receipt.Traffic {
	usage := grant.Usage()
	return &receipt.Traffic{
		SentBytes: usage.Sent, ReceivedBytes: usage.Received, Denied: uint32(min(usage.Denied, math.MaxUint32)),
		Denials: each(usage.Denials, func(d broker.Denial) receipt.Denial {
			return receipt.Denial{
				Time: d.Time.UTC(), Target: d.Target, Reason: string(d.Reason), Detail: d.Detail, Count: uint32(min(d.Count, math.MaxUint32)),
			}
		}),
	}
}

// TightenEgress implements api.LeaseServiceHandler.
func (s *Service) TightenEgress(ctx context.Context, request *api.TightenEgressRequest) (*api.TightenEgressResponse, error) {
	live, err := s.active(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	if err := checkRules(request.GetAllow()); err != nil {
		return nil, err
	}
	rules, err := rulesFrom(request.GetAllow())
	if err == nil {
		err = live.tighten(rules, callerOf(ctx).keyID)
	}
	if err != nil {
		return nil, refusedByBroker(err)
	}
	return &api.TightenEgressResponse{Lease: s.shown(live.current().Lease)}, nil
}

// tighten takes effect on the host before anything that could fail or wait.
func (l *Live) tighten(rules []policy.Rule, keyID string) error {
	l.tightening.Lock()
	defer l.tightening.Unlock()
	if err := l.check(); err != nil {
		return err
	}
	history := l.current().Lease.GetContract().GetEgress()
	if err := l.checkHistory(history, rules); err != nil {
		return err
	}
	if err := l.grant.Tighten(rules); err != nil {
		// The lease may have ended, and so been revoked, since it was checked.
		return cmp.Or(l.check(), err)
	}
	before, now := history[len(history)-1], egressOf(l.grant.Terms(), l.service.clock.Now())
	if now.GetVersion() == before.GetVersion() {
		// It may be the repeat of one that was not recorded.
		return l.saveChange(nil)
	}
	l.edit(func(lease *api.Lease) { lease.Contract.Egress = append(lease.Contract.Egress, now) })
	err := l.saveChange(l.event("lease.tighten", keyID, "version="+now.GetVersion()))
	if slices.ContainsFunc(now.GetTlsOpened(), func(host string) bool { return !slices.Contains(before.GetTlsOpened(), host) }) {
		l.trustBroker()
	}
	return err
}

// checkHistory bounds what tightenings add to the lease's record. Closing its egress always fits.
func (l *Live) checkHistory(history []*api.EgressVersion, rules []policy.Rule) error {
	if len(rules) == 0 {
		return nil
	}
	if len(history) > account.Tightenings {
		return api.Errorf(api.ReasonTooLarge, "the lease's egress has been tightened %d times: now it can only be closed", account.Tightenings)
	}
	next, err := policy.Restore(l.grant.Terms().Rules).Narrow(rules)
	if err != nil || next.Version() == history[len(history)-1].GetVersion() {
		return err
	}
	added := append(slices.Clone(history[1:]), egressOf(broker.Terms{Rules: next.Rules(), Opened: next.Opened()}, time.Time{}))
	if proto.Size(&api.Contract{Egress: added}) > account.EgressHistoryBytes {
		return api.Errorf(api.ReasonTooLarge,
			"the lease's tightenings would take more than %s of its record: send fewer rules, or close its egress", units.Size(account.EgressHistoryBytes))
	}
	return nil
}

// trustBroker has later commands trust the broker for hosts whose TLS it did not open before.
func (l *Live) trustBroker() {
	ctx, cancel := context.WithTimeout(l.ctx, guestHang)
	defer cancel()
	l.need()
	select {
	case <-l.begun:
	case <-ctx.Done():
	}
	err := l.grant.Install(ctx)
	if err == nil {
		err = l.instance.Guest.Begin(ctx, l.grant.Env(), l.instance.Marker())
	}
	if err != nil {
		// Its requests to those hosts will fail, which is the safe side.
		l.service.log.WarnContext(l.traced, "guest does not trust the broker", "lease", l.id, "error", err)
	}
}

// ReplaceSecret implements api.LeaseServiceHandler.
func (s *Service) ReplaceSecret(ctx context.Context, request *api.ReplaceSecretRequest) (*api.ReplaceSecretResponse, error) {
	who, live, err := s.owned(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	if !live.secretChanges.AllowN(s.clock.Now(), 1) {
		return nil, api.Retryf(api.ReasonRateLimited, time.Second, "a lease's secrets may be replaced %d times at once, and then once a second", account.SecretChanges)
	}
	if err := live.grant.ReplaceSecret(request.GetName(), request.GetValue()); err != nil {
		return nil, cmp.Or(live.check(), refusedByBroker(err))
	}
	if err := live.saveChange(live.event("lease.secret", who.keyID, "name="+request.GetName())); err != nil {
		return nil, err
	}
	return &api.ReplaceSecretResponse{}, nil
}

// ListDenials implements api.LeaseServiceHandler.
func (s *Service) ListDenials(ctx context.Context, request *api.ListDenialsRequest) (*api.ListDenialsResponse, error) {
	record, live, err := s.find(ctx, request.GetLease())
	if node := s.otherNode(record.Lease.GetId()); node != "" && api.ReasonOf(err) == api.ReasonUnavailable {
		return s.config.Cluster.Denials(ctx, node, request)
	}
	if err != nil {
		return nil, err
	}
	if err := reserveReceipt(ctx, record.Receipt); err != nil {
		return nil, err
	}
	// A lost lease's receipt has no traffic.
	r := receipt.Receipt{Traffic: &receipt.Traffic{}}
	if live != nil {
		r.Traffic = trafficOf(live.grant)
	} else if err := opened(record.Receipt, &r); err != nil {
		return nil, err
	}
	return &api.ListDenialsResponse{Total: r.Traffic.Denied, Denials: each(r.Traffic.Denials, func(d receipt.Denial) *api.Denial {
		return &api.Denial{Time: timestamppb.New(d.Time), Target: d.Target, Reason: d.Reason, Detail: d.Detail, Count: d.Count}
	})}, nil
}

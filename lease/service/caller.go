package service

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"slices"
	"strings"

	"github.com/warmpool/warmpool/lease/account"
	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/tenant"
)

// tokenPrefix starts a token for one lease: "wpl_LEASE.KEY-ID.MAC". It needs
// no record, and is good only while both its lease and its key are.
const tokenPrefix = "wpl_"

// caller is who a request came from.
type caller struct {
	tenant, keyID string
	// lease is set for a token, and is all that it may touch.
	lease string
}

type callerKey struct{}

var (
	errNoKey = api.Errorf(api.ReasonUnauthenticated, "no key: send the header `Authorization: Bearer KEY`, or set WARMPOOL_KEY")
	errToken = api.Errorf(api.ReasonForbidden, "a lease's token cannot do this: use the tenant's key")
)

// Identify returns a context in which the service's methods act for the holder of a key or token.
func (s *Service) Identify(ctx context.Context, credential string) (context.Context, error) {
	if credential == "" {
		return nil, errNoKey
	}
	var who caller
	var ok bool
	if body, isToken := strings.CutPrefix(credential, tokenPrefix); isToken {
		who.lease, body, _ = strings.Cut(body, ".")
		who.keyID, _, _ = strings.Cut(body, ".")
		who.tenant, ok = s.config.Tenants.Owner(who.keyID)
		ok = ok && hmac.Equal([]byte(credential), []byte(s.token(who.lease, who.keyID)))
	} else {
		who.tenant, who.keyID, ok = s.config.Tenants.Identify(credential)
	}
	if !ok {
		return nil, api.Errorf(api.ReasonUnauthenticated, "the key is not known here, or was rotated or revoked")
	}
	ctx, err := s.actFor(ctx, who)
	if err != nil {
		return nil, err
	}
	if who.lease != "" {
		if _, err := s.active(ctx, who.lease); err != nil {
			return nil, err
		}
	}
	return ctx, nil
}

// actFor also counts the call against who's tenant.
func (s *Service) actFor(ctx context.Context, who caller) (context.Context, error) {
	if err := account.Identify(ctx, who.tenant, s.shares.Leases(who.tenant)); err != nil {
		return nil, err
	}
	return context.WithValue(ctx, callerKey{}, who), nil
}

// IsOperator reports whether a context from Identify acts for the operator.
func IsOperator(ctx context.Context) bool { return callerOf(ctx).operator() }

// Key returns a context that ends when the caller's key stops being valid.
func (s *Service) Key(ctx context.Context) context.Context {
	return s.config.Tenants.Life(callerOf(ctx).keyID)
}

func (s *Service) token(lease, keyID string) string {
	body := tokenPrefix + lease + "." + keyID + "."
	return body + base64.RawURLEncoding.EncodeToString(s.mac([]byte(body)))
}

func (s *Service) mac(message []byte) []byte {
	mac := hmac.New(sha256.New, s.macKey)
	mac.Write(message)
	return mac.Sum(nil)
}

// callerOf is nobody for a context that did not come from Identify, and nobody owns nothing.
func callerOf(ctx context.Context) caller {
	who, _ := ctx.Value(callerKey{}).(caller)
	return who
}

func (c caller) operator() bool { return c.tenant == tenant.Admin && c.lease == "" }

// owns reports whether the caller may use the lease. The operator has no way into another tenant's.
func (c caller) owns(lease *api.Lease) bool {
	return c.tenant == lease.GetContract().GetTenant() && (c.lease == "" || c.lease == lease.GetId())
}

// enter refuses a caller who oversees the lease but does not own it.
func (c caller) enter(lease *api.Lease) error {
	if c.owns(lease) {
		return nil
	}
	return api.Errorf(api.ReasonForbidden, "lease %s is tenant %s's: the operator can see and end it, but this needs that tenant's key",
		lease.GetId(), lease.GetContract().GetTenant())
}

// oversees reports whether the caller may read, restrict and end the lease.
func (c caller) oversees(lease *api.Lease) bool { return c.operator() || c.owns(lease) }

// scope is the tenant that a listing is limited to, given the one that was asked for.
func (c caller) scope(asked string) (string, error) {
	switch {
	case c.operator():
		return asked, nil
	case asked != "" && asked != c.tenant:
		return "", api.Errorf(api.ReasonForbidden, "only the operator may name another tenant")
	default:
		return c.tenant, nil
	}
}

// keyHolder is the caller, unless it has only a lease's token.
func keyHolder(ctx context.Context) (caller, error) {
	switch who := callerOf(ctx); {
	case who.tenant == "":
		return who, errNoKey
	case who.lease != "":
		return who, errToken
	default:
		return who, nil
	}
}

// operatorOf is the caller, if it is the operator.
func operatorOf(ctx context.Context) (caller, error) {
	who := callerOf(ctx)
	if !who.operator() {
		return who, api.Errorf(api.ReasonForbidden, "this needs the admin key")
	}
	return who, nil
}

// IssueToken implements api.LeaseServiceHandler.
func (s *Service) IssueToken(ctx context.Context, request *api.IssueTokenRequest) (*api.IssueTokenResponse, error) {
	who, live, err := s.owned(ctx, request.GetLease())
	if err != nil {
		return nil, err
	}
	// A key's token for a lease is always the same, so only the first is an event.
	live.saving.Lock()
	defer live.saving.Unlock()
	if !slices.Contains(live.tokenKeys, who.keyID) {
		if err := s.config.Store.Audit(ctx, live.event("lease.token", who.keyID, "")); err != nil {
			return nil, s.unrecorded(ctx, err)
		}
		live.tokenKeys = append(live.tokenKeys, who.keyID)
	}
	return &api.IssueTokenResponse{Token: s.token(live.id, who.keyID)}, nil
}

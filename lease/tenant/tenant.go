// Package tenant knows who may call the service and how much: tenants, their
// keys, and their quotas. Every change is stored, with its audit event, before
// it takes effect. A key is shown once, and only its hash is kept. Its errors
// are the API's, fit for the caller to read, unless the store failed.
package tenant

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/jonboulle/clockwork"
	"golang.org/x/time/rate"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

// Admin is the tenant whose keys are the operator's.
const Admin = "admin"

const (
	maxTemplates = 256
	maxRate      = 1e6
	// quotaHint is a guess: only the tenant knows when it will release a lease.
	quotaHint = time.Second
)

var errConflict = api.Retryf(api.ReasonUnavailable, 100*time.Millisecond, "another node changed the tenant at the same moment, so this did nothing")

var validName = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[a-z0-9][a-z0-9._-]{0,62}$`) })

// Registry holds every tenant in memory. It is safe for concurrent use.
type Registry struct {
	store store.Store
	clock clockwork.Clock
	// adminKeyFile always holds the newest key of Admin.
	adminKeyFile string
	// peers is nil unless the store is shared.
	peers Peers
	// accepting keeps adminKeyFile in step with changes that other nodes made.
	accepting sync.Mutex

	// changing orders changes, and is held while they are stored. mu never is.
	changing sync.Mutex
	mu       sync.Mutex
	tenants  map[string]*account
	// keys is by ID, which is the start of the hash.
	keys map[string]ownedKey
}

type account struct {
	store.Tenant
	limiter *rate.Limiter
	leases  uint32
}

type ownedKey struct {
	store.Key
	tenant string
	// life ends when the key stops being valid.
	life context.Context
	end  context.CancelFunc
}

// Open loads the tenants, and sees to it that adminKeyFile holds a valid key of Admin.
// peers is nil unless the store is shared.
func Open(ctx context.Context, records store.Store, peers Peers, clock clockwork.Clock, adminKeyFile string) (*Registry, error) {
	r := &Registry{
		store: records, peers: peers, clock: clock, adminKeyFile: adminKeyFile,
		tenants: map[string]*account{}, keys: map[string]ownedKey{},
	}
	if err := r.Refresh(ctx); err != nil {
		return nil, err
	}
	// A conflict means that another node, starting at the same moment, made the key.
	if err := r.ensureAdmin(ctx); err != nil && !errors.Is(err, errConflict) {
		return nil, fmt.Errorf("the admin key: %w", err)
	}
	return r, nil
}

// install reports whether the tenant was news.
func (r *Registry) install(tenant store.Tenant) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.tenants[tenant.Name]
	if a == nil {
		a = &account{}
		r.tenants[tenant.Name] = a
	} else if tenant.Version <= a.Version {
		return false
	}
	if tenant.Rate != a.Rate {
		a.limiter = rate.NewLimiter(rate.Limit(tenant.Rate), int(math.Ceil(tenant.Rate)))
	}
	a.Tenant = tenant
	for _, key := range tenant.Keys {
		r.installKeyLocked(key, tenant.Name)
	}
	return true
}

// copyOf returns a tenant that the caller may change.
func (r *Registry) copyOf(name string) (store.Tenant, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.tenants[name]
	if a == nil {
		return store.Tenant{}, api.Errorf(api.ReasonNotFound, "there is no tenant %.64q", name)
	}
	tenant := a.Tenant
	tenant.Keys = slices.Clone(tenant.Keys)
	return tenant, nil
}

// put stores a change that the key byID made, and then makes it count.
func (r *Registry) put(ctx context.Context, tenant store.Tenant, byID, action, detail string) error {
	event := &api.AuditEvent{Time: timestamppb.New(r.clock.Now()), Action: action, Tenant: tenant.Name, KeyId: byID, Detail: detail}
	tenant.Version++
	if err := r.store.PutTenant(ctx, tenant, event); errors.Is(err, store.ErrConflict) {
		return cmp.Or(r.Refresh(ctx), errConflict)
	} else if err != nil {
		return fmt.Errorf("store tenant %s: %w", tenant.Name, err)
	}
	if r.install(tenant); r.peers != nil {
		r.peers.Announce(ctx, tenant)
	}
	return nil
}

// Create adds a tenant, and returns its first key.
func (r *Registry) Create(ctx context.Context, byID string, request *api.CreateTenantRequest) (key string, err error) {
	if !validName().MatchString(request.GetName()) {
		return "", api.Errorf(api.ReasonInvalid,
			"%.64q is no name for a tenant: use up to 63 of a-z, 0-9, '.', '_' and '-', starting with a letter or digit", request.GetName())
	}
	r.changing.Lock()
	defer r.changing.Unlock()
	if _, err := r.copyOf(request.GetName()); err == nil {
		return "", api.Errorf(api.ReasonAlreadyExists, "tenant %s exists: rotate its key to get a new one", request.GetName())
	}
	tenant := store.Tenant{Name: request.GetName(), CreatedAt: r.clock.Now()}
	if err := setLimits(&tenant, request.GetTemplates(), &request.MaxLeases, &request.Rate, &request.MaxStorageBytes); err != nil {
		return "", err
	}
	key = newKey()
	return key, r.put(ctx, r.withKey(tenant, key, 0), byID, "tenant.create", limitsOf(tenant)+" key="+idOf(key))
}

// Update changes the limits that the request sets.
func (r *Registry) Update(ctx context.Context, byID string, request *api.UpdateTenantRequest) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	tenant, err := r.copyOf(request.GetName())
	if err != nil {
		return err
	}
	if err := setLimits(&tenant, request.GetTemplates(), request.MaxLeases, request.Rate, request.MaxStorageBytes); err != nil {
		return err
	}
	return r.put(ctx, tenant, byID, "tenant.update", limitsOf(tenant))
}

func setLimits(tenant *store.Tenant, templates []string, maxLeases *uint32, perSecond *float64, maxStorage *uint64) error {
	switch {
	case len(templates) > maxTemplates:
		return api.Errorf(api.ReasonTooLarge, "templates: %d are more than the limit of %d", len(templates), maxTemplates)
	case slices.Contains(templates, ""):
		return api.Errorf(api.ReasonInvalid, `templates: a name is empty; "*" allows all`)
	case slices.Contains(templates, "*"):
		tenant.Templates = nil
	case len(templates) > 0:
		tenant.Templates = slices.Compact(slices.Sorted(slices.Values(templates)))
	}
	if maxLeases != nil {
		tenant.MaxLeases = *maxLeases
	}
	if maxStorage != nil {
		tenant.MaxStorage = int64(min(*maxStorage, math.MaxInt64))
	}
	if perSecond != nil {
		tenant.Rate = *perSecond
	}
	if tenant.Rate >= 0 && tenant.Rate <= maxRate {
		return nil
	}
	return api.Errorf(api.ReasonInvalid, "rate: %v is not from 0 (no limit) to %.0f acquires a second", tenant.Rate, maxRate)
}

func limitsOf(tenant store.Tenant) string {
	return fmt.Sprintf("templates=%q max_leases=%d rate=%g max_storage=%d", tenant.Templates, tenant.MaxLeases, tenant.Rate, tenant.MaxStorage)
}

// Names lists the tenants in order.
func (r *Registry) Names() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Sorted(maps.Keys(r.tenants))
}

// Describe shows a tenant that exists.
func (r *Registry) Describe(name string) *api.Tenant {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.tenants[name]
	tenant := &api.Tenant{
		Name: a.Name, Templates: a.Templates, MaxLeases: a.MaxLeases, Rate: a.Rate, MaxStorageBytes: uint64(a.MaxStorage),
		CreatedAt: timestamppb.New(a.CreatedAt), Leases: a.leases,
	}
	for _, key := range a.Keys {
		shown := &api.Key{Id: key.ID, CreatedAt: timestamppb.New(key.CreatedAt)}
		if !key.ExpiresAt.IsZero() {
			shown.ExpiresAt = timestamppb.New(key.ExpiresAt)
		}
		tenant.Keys = append(tenant.Keys, shown)
	}
	return tenant
}

// Allows reports whether a tenant that exists may use a template.
func (r *Registry) Allows(name, template string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.tenants[name].allows(template)
}

// Given reports whether a tenant that exists was given a template by its name.
func (r *Registry) Given(name, template string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Contains(r.tenants[name].Templates, template)
}

// SharesLeases reports whether a tenant must leave leases to the others, for want of a stated limit.
func (r *Registry) SharesLeases(name string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.oneOfSeveral(name) && r.tenants[name].MaxLeases == 0
}

// StorageLimit is the stated limit of a tenant that exists, and whether, for want of one, it must leave storage to the others.
func (r *Registry) StorageLimit(name string) (stated int64, shared bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	stated = r.tenants[name].MaxStorage
	return stated, stated == 0 && r.oneOfSeveral(name)
}

// oneOfSeveral does not count the operator.
func (r *Registry) oneOfSeveral(name string) bool {
	return name != Admin && r.tenants[name] != nil && len(r.tenants) > 2
}

func (a *account) allows(template string) bool {
	return len(a.Templates) == 0 || slices.Contains(a.Templates, template)
}

// Admit counts one more lease against the quotas of a tenant that exists,
// until free is called, which may be repeated. A refusal uses none of the rate.
func (r *Registry) Admit(name, template string) (free func(), err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.tenants[name]
	if !a.allows(template) {
		return nil, api.Errorf(api.ReasonForbidden, "tenant %s may use only these templates: %s", name, strings.Join(a.Templates, ", "))
	}
	if a.MaxLeases > 0 && a.leases >= a.MaxLeases {
		return nil, quotaExceeded(name, a.MaxLeases)
	}
	if now := r.clock.Now(); r.peers == nil && a.Rate > 0 && !a.limiter.AllowN(now, 1) {
		wait := time.Duration(min((1-a.limiter.TokensAt(now))/a.Rate, math.MaxInt32) * float64(time.Second))
		return nil, rateLimited(name, a.Rate, wait)
	}
	return r.countLocked(a), nil
}

// Refund gives back what Admit took of the tenant's rate, for an acquire that proved to be a repeat.
func (r *Registry) Refund(name string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if a := r.tenants[name]; a.Rate > 0 {
		a.limiter.AllowN(r.clock.Now(), -1)
	}
}

// Readmit counts a lease that an earlier service admitted, whatever the limits are now.
func (r *Registry) Readmit(name string) (free func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.countLocked(r.tenants[name])
}

func (r *Registry) countLocked(a *account) (free func()) {
	a.leases++
	return sync.OnceFunc(func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		a.leases--
	})
}

func quotaExceeded(name string, maxLeases uint32) error {
	return api.Retryf(api.ReasonQuotaExceeded, quotaHint, "tenant %s is at its limit of %d leases at once: release one", name, maxLeases)
}

func rateLimited(name string, rate float64, wait time.Duration) error {
	return api.Retryf(api.ReasonRateLimited, wait, "tenant %s is at its limit of %g acquires a second", name, rate)
}

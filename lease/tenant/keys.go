package tenant

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
)

// A key has 160 random bits, so a fast hash is as good as a slow one. Its form is the only one that all of E2B's SDKs will send.
var validKey = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^e2b_[0-9a-f]{40}$`) })

func newKey() string {
	var random [20]byte
	_, _ = rand.Read(random[:])
	return "e2b_" + hex.EncodeToString(random[:])
}

func hashOf(key string) string {
	sum := sha256.Sum256([]byte(key))
	return hex.EncodeToString(sum[:])
}

func idOf(key string) string { return "key-" + hashOf(key)[:16] }

// Identify returns the tenant and the ID of a key that is valid now.
func (r *Registry) Identify(key string) (tenant, id string, ok bool) {
	known, ok := r.valid(idOf(key))
	if !ok || subtle.ConstantTimeCompare([]byte(known.SHA256), []byte(hashOf(key))) != 1 {
		return "", "", false
	}
	return known.tenant, known.ID, true
}

// Owner returns the tenant of the key with this ID, if that key is valid now.
func (r *Registry) Owner(id string) (tenant string, ok bool) {
	known, ok := r.valid(id)
	return known.tenant, ok
}

// Life returns a context that ends when a key that exists stops being valid.
func (r *Registry) Life(id string) context.Context {
	known, _ := r.valid(id)
	return known.life
}

// installKeyLocked relies on an expiry only ever moving closer.
func (r *Registry) installKeyLocked(key store.Key, tenant string) {
	known, ok := r.keys[key.ID]
	if !ok {
		known.life, known.end = context.WithCancel(context.Background())
	}
	if !key.ValidAt(r.clock.Now()) {
		known.end()
	} else if !key.ExpiresAt.Equal(known.ExpiresAt) {
		r.clock.AfterFunc(r.clock.Until(key.ExpiresAt), known.end)
	}
	known.Key, known.tenant = key, tenant
	r.keys[key.ID] = known
}

func (r *Registry) valid(id string) (ownedKey, bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	known, ok := r.keys[id]
	return known, ok && known.ValidAt(r.clock.Now())
}

// withKey adds a key, and has the others expire after the overlap at the latest.
func (r *Registry) withKey(tenant store.Tenant, key string, overlap time.Duration) store.Tenant {
	now := r.clock.Now()
	for i, old := range tenant.Keys {
		if old.ValidAt(now.Add(overlap)) {
			tenant.Keys[i].ExpiresAt = now.Add(overlap)
		}
	}
	tenant.Keys = append(tenant.Keys, store.Key{ID: idOf(key), SHA256: hashOf(key), CreatedAt: now})
	if tenant.Name == Admin && r.peers != nil {
		tenant.SealedKey = r.peers.Seal(adminKeyPurpose, []byte(key))
	}
	return tenant
}

// Rotate gives a tenant a new key. Its others stay valid for the overlap.
func (r *Registry) Rotate(ctx context.Context, byID, name string, overlap time.Duration) (key string, err error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	tenant, err := r.copyOf(name)
	if err != nil {
		return "", err
	}
	key = newKey()
	put := func() error {
		return r.put(ctx, r.withKey(tenant, key, overlap), byID, "key.rotate", fmt.Sprintf("key=%s overlap=%s", idOf(key), overlap))
	}
	if name == Admin {
		return key, r.replaceAdminKeyFile(key, put)
	}
	return key, put()
}

// Revoke refuses the key with this ID from now on, and returns its tenant. It may be repeated.
func (r *Registry) Revoke(ctx context.Context, byID, id string) (name string, err error) {
	r.changing.Lock()
	defer r.changing.Unlock()
	r.mu.Lock()
	known, ok := r.keys[id]
	r.mu.Unlock()
	if !ok {
		// What was given may be a key itself, so it is not repeated.
		return "", api.Errorf(api.ReasonNotFound, `no key has that ID: an ID starts with "key-", and the list of tenants shows them`)
	}
	now := r.clock.Now()
	if !known.ValidAt(now) {
		return known.tenant, nil
	}
	if known.tenant == Admin && known.ExpiresAt.IsZero() {
		return "", api.Errorf(api.ReasonInvalid, "%s is the operator's newest key: rotate it first, or nobody could operate the service", id)
	}
	tenant, err := r.copyOf(known.tenant)
	if err != nil {
		return "", err
	}
	tenant.Keys[slices.IndexFunc(tenant.Keys, func(key store.Key) bool { return key.ID == id })].ExpiresAt = now
	return tenant.Name, r.put(ctx, tenant, byID, "key.revoke", "key="+id)
}

// ensureAdmin makes a key where the file has none that the records know as the
// newest. So deleting the file and restarting replaces a lost or leaked key.
func (r *Registry) ensureAdmin(ctx context.Context) error {
	text, err := os.ReadFile(r.adminKeyFile)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	key := strings.TrimSpace(strings.TrimPrefix(string(text), "\ufeff"))
	if known, ok := r.valid(idOf(key)); ok && known.tenant == Admin && known.ExpiresAt.IsZero() {
		return nil
	}
	admin, err := r.copyOf(Admin)
	if err != nil {
		admin = store.Tenant{Name: Admin, CreatedAt: r.clock.Now()}
	}
	// Records that were started afresh keep the key that clients already have.
	if len(admin.Keys) > 0 || !validKey().MatchString(key) {
		key = newKey()
	}
	return r.replaceAdminKeyFile(key, func() error {
		return r.put(ctx, r.withKey(admin, key, 0), "", "key.create", "key="+idOf(key))
	})
}

// replaceAdminKeyFile writes the key, and moves it into place if put succeeds.
func (r *Registry) replaceAdminKeyFile(key string, put func() error) error {
	file, err := os.CreateTemp(filepath.Dir(r.adminKeyFile), ".admin-")
	if err != nil {
		return err
	}
	defer func() { _ = os.Remove(file.Name()) }()
	_, err = fmt.Fprintln(file, key)
	if err := errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := put(); err != nil {
		return err
	}
	return os.Rename(file.Name(), r.adminKeyFile)
}

// ValidKeys lists, by tenant, the IDs of the keys that are valid now.
func (r *Registry) ValidKeys() map[string][]string {
	r.mu.Lock()
	defer r.mu.Unlock()
	ids, now := map[string][]string{}, r.clock.Now()
	for id, key := range r.keys {
		if key.ValidAt(now) {
			ids[key.tenant] = append(ids[key.tenant], id)
		}
	}
	return ids
}

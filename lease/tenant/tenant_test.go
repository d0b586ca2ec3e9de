package tenant_test

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jonboulle/clockwork"

	"github.com/warmpool/warmpool/lease/api"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/lease/tenant"
)

type fixture struct {
	*testing.T
	*tenant.Registry
	store   store.Store
	clock   *clockwork.FakeClock
	keyFile string
}

func start(t *testing.T) *fixture {
	dir := t.TempDir()
	f := &fixture{T: t, clock: clockwork.NewFakeClock(), keyFile: filepath.Join(dir, "admin.key")}
	var err error
	f.store, err = store.OpenSQLite(t.Context(), filepath.Join(dir, "records.db"))
	f.check(err)
	t.Cleanup(func() { _ = f.store.Close() })
	f.restart()
	return f
}

func (f *fixture) check(err error) {
	f.Helper()
	if err != nil {
		f.Fatal(err)
	}
}

func (f *fixture) restart() {
	var err error
	f.Registry, err = tenant.Open(f.Context(), f.store, nil, f.clock, f.keyFile)
	f.check(err)
}

func (f *fixture) adminKey() string {
	key, err := os.ReadFile(f.keyFile)
	f.check(err)
	return strings.TrimSpace(string(key))
}

func (f *fixture) add(request *api.CreateTenantRequest) string {
	key, err := f.Create(f.Context(), "", request)
	f.check(err)
	return key
}

func (f *fixture) wantOwner(key, want string) {
	f.Helper()
	if got, _, _ := f.Identify(key); got != want {
		f.Errorf("the key is %q's, want %q's", got, want)
	}
}

func TestTheAdminKeyIsPrivateAndLastsUntilItsFileIsDeleted(t *testing.T) {
	f := start(t)
	first := f.adminKey()
	if info, _ := os.Stat(f.keyFile); info.Mode().Perm() != 0o600 {
		t.Errorf("its mode is %v", info.Mode())
	}
	f.check(os.WriteFile(f.keyFile, []byte("\ufeff"+first+"\r\n"), 0o600))
	f.restart()
	f.wantOwner(first, tenant.Admin)

	f.check(os.Remove(f.keyFile))
	f.restart()
	f.wantOwner(first, "")
	f.wantOwner(f.adminKey(), tenant.Admin)
}

func TestTheOperatorCannotLockItselfOut(t *testing.T) {
	f := start(t)
	first := f.adminKey()
	_, id, _ := f.Identify(first)
	if _, err := f.Revoke(t.Context(), id, id); api.ReasonOf(err) != api.ReasonInvalid {
		t.Fatalf("revoking the only key: %v", err)
	}
	second, err := f.Rotate(t.Context(), id, tenant.Admin, time.Hour)
	f.check(err)
	_, err = f.Revoke(t.Context(), id, id)
	f.check(err)
	f.wantOwner(first, "")
	if f.adminKey() != second {
		t.Error("the file does not hold the new key")
	}
}

func TestARotatedKeyLastsForTheOverlapAcrossRestarts(t *testing.T) {
	f := start(t)
	first := f.add(&api.CreateTenantRequest{Name: "acme"})
	second, err := f.Rotate(t.Context(), "", "acme", time.Hour)
	f.check(err)
	// A later rotation does not give the first key a new life.
	_, err = f.Rotate(t.Context(), "", "acme", 24*time.Hour)
	f.check(err)
	f.clock.Advance(time.Hour - time.Second)
	f.restart()
	f.wantOwner(first, "acme")
	f.clock.Advance(time.Second)
	f.wantOwner(first, "")
	f.wantOwner(second, "acme")
}

func TestAChangeThatIsNotStoredDoesNotCount(t *testing.T) {
	f := start(t)
	admin := f.adminKey()
	f.check(f.store.Close())
	key, err := f.Create(t.Context(), "", &api.CreateTenantRequest{Name: "acme"})
	_, rotateErr := f.Rotate(t.Context(), "", tenant.Admin, 0)
	if err == nil || rotateErr == nil {
		t.Fatalf("a closed store took them: %v, %v", err, rotateErr)
	}
	f.wantOwner(key, "")
	f.wantOwner(admin, tenant.Admin)
	if f.adminKey() != admin {
		t.Error("the file holds a key that was never stored")
	}
}

func TestQuotasRefuseWithTheirOwnReasonsAndRecover(t *testing.T) {
	f := start(t)
	f.add(&api.CreateTenantRequest{Name: "acme", Templates: []string{"small"}, MaxLeases: 1, Rate: 2})
	admit := func(template string, want api.Reason) (func(), error) {
		t.Helper()
		free, err := f.Admit("acme", template)
		if api.ReasonOf(err) != want {
			t.Fatalf("got %v, want %q", err, want)
		}
		return free, err
	}
	_, _ = admit("large", api.ReasonForbidden)
	free, _ := admit("small", "")
	_, _ = admit("small", api.ReasonQuotaExceeded)
	free()
	free()
	free, _ = admit("small", "")
	_, _ = admit("small", api.ReasonQuotaExceeded)
	free()
	_, err := admit("small", api.ReasonRateLimited)
	f.clock.Advance(api.RetryAfter(err))
	_, _ = admit("small", "")

	f.check(f.Update(t.Context(), "", &api.UpdateTenantRequest{Name: "acme", Templates: []string{"*"}, Rate: new(0.0)}))
	_, _ = admit("large", api.ReasonQuotaExceeded)
}

func TestBadTenantsAreRefused(t *testing.T) {
	f := start(t)
	for _, request := range []*api.CreateTenantRequest{
		{}, {Name: ".."}, {Name: "a/b"}, {Name: "Acme"}, {Name: "acme\n"}, {Name: strings.Repeat("a", 64)},
		{Name: "a", Rate: -1}, {Name: "a", Rate: math.NaN()}, {Name: "a", Templates: []string{""}},
	} {
		if _, err := f.Create(t.Context(), "", request); api.ReasonOf(err) != api.ReasonInvalid {
			t.Errorf("%v: %v", request, err)
		}
	}
	if _, err := f.Create(t.Context(), "", &api.CreateTenantRequest{Name: tenant.Admin}); api.ReasonOf(err) != api.ReasonAlreadyExists {
		t.Errorf("a second admin: %v", err)
	}
}

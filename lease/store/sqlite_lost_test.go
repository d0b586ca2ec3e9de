package store_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/warmpool/warmpool/lease/store"
)

func TestRecordsThatAreLostUnderAServiceTakeNoLeaseAndNoKey(t *testing.T) {
	for name, lose := range map[string]func(string) error{"deleted": os.Remove, "emptied": func(path string) error { return os.Truncate(path, 0) }} {
		path := filepath.Join(t.TempDir(), "records.db")
		s := must(store.OpenSQLite(t.Context(), path))
		check(t, s.PutTenant(t.Context(), store.Tenant{Name: "early"}, nil))
		before := s.Refusal()
		check(t, lose(path))
		if err := s.PutTenant(t.Context(), store.Tenant{Name: "late"}, nil); !errors.Is(err, store.ErrFileLost) || before != "" || s.Refusal() == "" {
			t.Errorf("%s: a change gave %v, and the refusal went from %q to %q", name, err, before, s.Refusal())
		}
		_ = s.Close()
	}
}

package store

import (
	"database/sql"
	"errors"
	"path/filepath"
	"sync"
	"testing"
	"testing/synctest"
)

func TestSlowReadsHoldOneConnectionForEachTenantAndNoneOfTheLookUps(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx := t.Context()
		s, err := OpenSQLite(ctx, filepath.Join(t.TempDir(), "records.db"))
		if err != nil {
			t.Fatal(err)
		}
		defer s.Close()
		resume := make(chan struct{})
		var reading sync.WaitGroup
		defer reading.Wait()
		defer close(resume)
		stall := func(tenant string) {
			reading.Go(func() {
				_ = s.scanInTurn(ctx, tenant, func(*sql.Rows) (bool, error) { <-resume; return false, nil }, "SELECT 1")
			})
			synctest.Wait()
		}
		for range 3 * readerConnections {
			stall("greedy")
		}
		if held := s.scanners.Stats().InUse; held != 1 {
			t.Fatalf("one tenant holds %d connections", held)
		}
		if _, _, err := s.Page(ctx, Filter{Tenant: "other", Limit: 1}); err != nil {
			t.Error(err)
		}
		for _, tenant := range []string{"a", "b", "c", "d", "e", "f", "g", "h"} {
			stall(tenant)
		}
		if _, err := s.GetByKey(ctx, "other", "key"); !errors.Is(err, ErrNotFound) {
			t.Error(err)
		}
		if _, err := s.Holdings(ctx, "other"); err != nil {
			t.Error(err)
		}
	})
}

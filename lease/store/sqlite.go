package store

import (
	"context"
	"database/sql"
	_ "embed" // for the schema
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	_ "modernc.org/sqlite" // the driver
)

//go:embed schema.sql
var schema string

// migrations each lead from the format that is their index to the next.
var migrations = []string{schema, "ALTER TABLE leases ADD COLUMN resume BLOB;"}

// syncEvery bounds what a power cut can lose.
const syncEvery = time.Second

// SQLite is a Store in one file. A commit is a write to the log, which is in
// the kernel's hands when it returns; the log is synced in the background, so
// no caller waits for the disk and a power cut loses at most the last second.
type SQLite struct {
	// writer has one connection, and so is the lock on all writing.
	writer, readers *sql.DB
	// statements does not change once the store is open.
	statements map[string]*sql.Stmt
	log        *os.File
	unsynced   atomic.Bool
	stop       context.CancelFunc
	syncing    sync.WaitGroup
}

var _ Store = (*SQLite)(nil)

// OpenSQLite opens the file at path, or makes it.
func OpenSQLite(ctx context.Context, path string) (_ *SQLite, err error) {
	s := &SQLite{statements: map[string]*sql.Stmt{}, stop: func() {}}
	defer func() {
		if err != nil {
			_ = s.Close()
			err = fmt.Errorf("open the records in %s: %w", path, err)
		}
	}()
	// SQLite gives its other files this one's mode.
	if file, err := os.OpenFile(path, os.O_CREATE|os.O_EXCL, 0o600); err == nil {
		_ = file.Close()
	} else if !errors.Is(err, os.ErrExist) {
		return nil, err
	}
	if s.writer, err = connect(path, "journal_mode(WAL)", "synchronous(NORMAL)", "wal_autocheckpoint(4000)"); err != nil {
		return nil, err
	}
	s.writer.SetMaxOpenConns(1)
	if err := s.migrate(ctx); err != nil {
		return nil, err
	}
	if s.readers, err = connect(path, "query_only(1)"); err != nil {
		return nil, err
	}
	s.readers.SetMaxOpenConns(readerConnections)
	s.readers.SetMaxIdleConns(readerConnections)
	for db, queries := range map[*sql.DB][]string{
		s.writer:  {insertLease, updateLease, addUsage, insertEvent, deleteLease, putTenant},
		s.readers: {selectLease, selectLeaseByKey},
	} {
		for _, query := range queries {
			if s.statements[query], err = db.PrepareContext(ctx, query); err != nil {
				return nil, err
			}
		}
	}
	if s.log, err = os.OpenFile(path+"-wal", os.O_WRONLY, 0); err != nil {
		return nil, err
	}
	reserve(s.log)
	ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	s.syncing.Go(func() { s.keepSynced(ctx) })
	return s, nil
}

const readerConnections = 8

func connect(path string, pragmas ...string) (*sql.DB, error) {
	options := url.Values{"_pragma": append([]string{"busy_timeout(2000)"}, pragmas...), "_txlock": {"immediate"}}
	return sql.Open("sqlite", (&url.URL{Scheme: "file", OmitHost: true, Path: path, RawQuery: options.Encode()}).String())
}

func (s *SQLite) migrate(ctx context.Context) error {
	return s.write(ctx, func(w writing) error {
		var version int
		if err := w.tx.QueryRowContext(ctx, "PRAGMA user_version").Scan(&version); err != nil {
			return err
		}
		switch {
		case version == len(migrations):
			return nil
		case version < 0 || version > len(migrations):
			return fmt.Errorf("they have format %d, and this warmpool reads up to %d: upgrade it", version, len(migrations))
		}
		_, err := w.tx.ExecContext(ctx, fmt.Sprintf("%s PRAGMA user_version = %d", strings.Join(migrations[version:], ""), len(migrations)))
		return err
	})
}

func (s *SQLite) keepSynced(ctx context.Context) {
	ticker := time.NewTicker(syncEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			if s.unsynced.Swap(false) && s.log.Sync() != nil {
				s.unsynced.Store(true)
			}
		}
	}
}

// writing is a transaction.
type writing struct {
	tx         *sql.Tx
	statements map[string]*sql.Stmt
}

// exec runs a prepared statement, and returns how many rows it changed.
func (w writing) exec(ctx context.Context, query string, args ...any) (int64, error) {
	ctx = context.WithoutCancel(ctx)
	result, err := w.tx.StmtContext(ctx, w.statements[query]).ExecContext(ctx, args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// write ignores cancellation, so that its caller always knows whether it took place.
func (s *SQLite) write(ctx context.Context, change func(writing) error) error {
	tx, err := s.writer.BeginTx(context.WithoutCancel(ctx), nil)
	if err != nil {
		return err
	}
	if err := change(writing{tx, s.statements}); err != nil {
		_ = tx.Rollback()
		return err
	}
	defer s.unsynced.Store(true)
	return tx.Commit()
}

// collect runs a query and scans each of its rows.
func collect[T any](ctx context.Context, db *sql.DB, scan func(*sql.Rows) (T, error), query string, args ...any) ([]T, error) {
	rows, err := db.QueryContext(ctx, query, args...)
	if err != nil {
		return nil, err
	}
	defer func() { _ = rows.Close() }()
	var all []T
	for rows.Next() {
		one, err := scan(rows)
		if err != nil {
			return nil, err
		}
		all = append(all, one)
	}
	return all, rows.Err()
}

// Close implements Store.
func (s *SQLite) Close() error {
	s.stop()
	s.syncing.Wait()
	var errs []error
	if s.log != nil {
		errs = append(errs, s.log.Close())
	}
	for _, db := range []*sql.DB{s.readers, s.writer} {
		if db != nil {
			errs = append(errs, db.Close())
		}
	}
	return errors.Join(errs...)
}

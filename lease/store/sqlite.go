package store

import (
	"context"
	"database/sql"
	_ "embed" // for the schema
	"errors"
	"fmt"
	"net/url"
	"os"

	_ "modernc.org/sqlite" // the driver
)

//go:embed schema.sql
var schema string

//go:embed holdings.sql
var holdingsSchema string

// format is that of schema.
const format = 2

// SQLite is a Store in one file. A commit is a write to the log, which is in
// the kernel's hands when it returns; the log is synced in the background, so
// no caller waits for the disk and a power cut loses at most the last second.
type SQLite struct {
	writer  *writer
	readers *sql.DB
	// lookups does not change once the store is open.
	lookups map[string]*sql.Stmt
}

var _ Store = (*SQLite)(nil)

const readerConnections = 8

// OpenSQLite opens the file at path, or makes it.
func OpenSQLite(ctx context.Context, path string) (_ *SQLite, err error) {
	s := &SQLite{writer: newWriter()}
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
	if err := s.writer.start(ctx, path); err != nil {
		return nil, err
	}
	if s.readers, err = connect(path, "query_only(1)"); err != nil {
		return nil, err
	}
	s.readers.SetMaxOpenConns(readerConnections)
	s.readers.SetMaxIdleConns(readerConnections)
	s.lookups = map[string]*sql.Stmt{}
	for _, query := range []string{selectLease, selectLeaseByKey, selectHoldings} {
		if s.lookups[query], err = s.readers.PrepareContext(ctx, query); err != nil {
			return nil, err
		}
	}
	return s, s.weighOld(ctx)
}

func connect(path string, pragmas ...string) (*sql.DB, error) {
	options := url.Values{"_pragma": append([]string{"busy_timeout(2000)"}, pragmas...)}
	return sql.Open("sqlite", (&url.URL{Scheme: "file", OmitHost: true, Path: path, RawQuery: options.Encode()}).String())
}

// prepareSchema makes the tables that the file lacks, and refuses a file of another format.
func prepareSchema(ctx context.Context, conn *sql.Conn) error {
	var found int
	var complete bool
	err := conn.QueryRowContext(ctx, "SELECT user_version, EXISTS (SELECT 1 FROM sqlite_schema WHERE name = 'holdings') FROM pragma_user_version").
		Scan(&found, &complete)
	missing := holdingsSchema
	switch {
	case err != nil || found == format && complete:
		return err
	case found == 0:
		missing = schema + holdingsSchema
	case found != format:
		return fmt.Errorf("they have format %d, and this warmpool reads %d: run the release that wrote them", found, format)
	}
	_, err = conn.ExecContext(ctx, fmt.Sprintf("BEGIN; %s PRAGMA user_version = %d; COMMIT", missing, format))
	return err
}

// scan runs a query, and visits its rows for as long as visit wants more.
func (s *SQLite) scan(ctx context.Context, visit func(*sql.Rows) (more bool, err error), query string, args ...any) error {
	rows, err := s.readers.QueryContext(ctx, query, args...)
	if err != nil {
		return err
	}
	defer func() { _ = rows.Close() }()
	for rows.Next() {
		if more, err := visit(rows); err != nil || !more {
			return err
		}
	}
	return rows.Err()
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
func (s *SQLite) Close() (err error) {
	if s.readers != nil {
		err = s.readers.Close()
	}
	return errors.Join(err, s.writer.close())
}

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

// SQLite is a Store in one file. A commit is a write to the log, which is in the kernel's
// hands when it returns. Receipts and tenants then wait for the disk. For the rest the log
// is synced in the background, so a power cut loses at most their last second.
type SQLite struct {
	writer *writer
	file   fileWatch
	// finders run the lookups, which do not change once the store is open. All else is left to scanners.
	finders, scanners *sql.DB
	lookups           map[string]*sql.Stmt
	turns             turns
	bounds            historyBounds
}

var _ Store = (*SQLite)(nil)

// readerConnections is the number of finders, and of scanners.
const readerConnections = 4

// OpenSQLite opens the file at path, or makes it.
func OpenSQLite(ctx context.Context, path string) (_ *SQLite, err error) {
	s := &SQLite{writer: newWriter(), file: fileWatch{path: path}, bounds: defaultBounds}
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
	for _, readers := range []**sql.DB{&s.finders, &s.scanners} {
		if *readers, err = connect(path, readWrite, "query_only(1)"); err != nil {
			return nil, err
		}
		(*readers).SetMaxOpenConns(readerConnections)
		(*readers).SetMaxIdleConns(readerConnections)
	}
	s.lookups = map[string]*sql.Stmt{}
	for _, query := range []string{selectLease, selectLeaseByKey, selectHoldings} {
		if s.lookups[query], err = s.finders.PrepareContext(ctx, query); err != nil {
			return nil, err
		}
	}
	return s, errors.Join(s.weighOld(ctx), s.file.check())
}

// The modes of connect. Neither makes a file.
const readOnly, readWrite = "ro", "rw"

func connect(path, mode string, pragmas ...string) (*sql.DB, error) {
	options := url.Values{"mode": {mode}, "_pragma": append([]string{"busy_timeout(2000)"}, pragmas...)}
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
	s.writer.scanning.RLock()
	defer s.writer.scanning.RUnlock()
	rows, err := s.scanners.QueryContext(ctx, query, args...)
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

// scanInTurn is scan for a tenant's call.
func (s *SQLite) scanInTurn(ctx context.Context, tenant string, visit func(*sql.Rows) (more bool, err error), query string, args ...any) error {
	done, err := s.turns.take(ctx, tenant)
	if err != nil {
		return err
	}
	defer done()
	return s.scan(ctx, visit, query, args...)
}

// number runs a query for one number, which is 0 if there is no row.
func (s *SQLite) number(ctx context.Context, query string, args ...any) (n int64, err error) {
	err = s.scan(ctx, func(rows *sql.Rows) (bool, error) { return false, rows.Scan(&n) }, query, args...)
	return n, err
}

// Close implements Store.
func (s *SQLite) Close() (err error) {
	for _, readers := range []*sql.DB{s.finders, s.scanners} {
		if readers != nil {
			err = errors.Join(err, readers.Close())
		}
	}
	return errors.Join(err, s.writer.close())
}

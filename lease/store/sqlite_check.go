package store

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"modernc.org/sqlite"
	sqlite3 "modernc.org/sqlite/lib"
)

// DamageError says how a file that once held the records has lost them.
type DamageError struct{ Path, How string }

func (e *DamageError) Error() string { return e.Path + " " + e.How }

// CheckSQLite returns a *DamageError if the records at path were deleted, emptied or cut short, and
// changes nothing: opening an empty file would delete its log. This process must not have them open.
func CheckSQLite(ctx context.Context, path string) error {
	short, err := shorterThanItsHeader(path)
	if err != nil {
		return err
	}
	// A crash while the log was folded in also leaves the file short, but then the log has the rest.
	return inspectSQLite(ctx, path, short)
}

// VerifySQLite is CheckSQLite, and also reads every page.
func VerifySQLite(ctx context.Context, path string) error {
	if _, err := shorterThanItsHeader(path); err != nil {
		return err
	}
	return inspectSQLite(ctx, path, true)
}

// shorterThanItsHeader follows https://www.sqlite.org/fileformat.html#the_database_header.
func shorterThanItsHeader(path string) (bool, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, &DamageError{path, "is missing"}
	} else if err != nil {
		return false, err
	}
	defer func() { _ = file.Close() }()
	var header [100]byte
	switch _, err := io.ReadFull(file, header[:]); {
	case errors.Is(err, io.EOF):
		return false, &DamageError{path, "is empty"}
	case errors.Is(err, io.ErrUnexpectedEOF):
		return false, &DamageError{path, "is cut short"}
	case err != nil:
		return false, err
	}
	size, err := file.Seek(0, io.SeekEnd)
	return size < int64(binary.BigEndian.Uint16(header[16:]))*int64(binary.BigEndian.Uint32(header[28:])), err
}

func inspectSQLite(ctx context.Context, path string, everyPage bool) error {
	db, err := connect(path, readOnly)
	if err != nil {
		return err
	}
	defer func() { _ = db.Close() }()
	version, verdict := 0, "ok"
	err = db.QueryRowContext(ctx, "SELECT user_version FROM pragma_user_version").Scan(&version)
	if err == nil && everyPage {
		err = db.QueryRowContext(ctx, "PRAGMA quick_check(1)").Scan(&verdict)
	}
	failure, _ := errors.AsType[*sqlite.Error](err)
	switch {
	case failure != nil && (failure.Code()&0xff == sqlite3.SQLITE_CORRUPT || failure.Code() == sqlite3.SQLITE_NOTADB), verdict != "ok":
		return &DamageError{path, "is cut short or damaged"}
	case err != nil:
		return fmt.Errorf("read %s: %w", path, err)
	case version == 0:
		return &DamageError{path, "holds no records"}
	}
	return nil
}

// CopySQLite writes the records as they are at one moment to a new file. Another process may be writing them.
func CopySQLite(ctx context.Context, from, to string) error {
	db, err := connect(from, readOnly)
	if err != nil {
		return err
	}
	_, err = db.ExecContext(ctx, "VACUUM INTO ?", to)
	return errors.Join(err, db.Close())
}

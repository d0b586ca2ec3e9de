package node

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/warmpool/warmpool/lease/cluster"
	"github.com/warmpool/warmpool/lease/store"
	"github.com/warmpool/warmpool/proofs/keyfile"
)

// usedFile is made once RecordsFile has its tables on the disk, and tells their loss from a first start.
const usedFile = "records.used"

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// HadRecords reports whether a state folder has had its own records. Releases that
// made no usedFile made InstancesDir, and the admin key, only after the records.
func HadRecords(dir string) bool {
	has := func(name string) bool { return exists(filepath.Join(dir, name)) }
	return has(usedFile) || has(InstancesDir) && has(AdminKeyFile) && has(SigningKeyFile) && !has(cluster.NodeFile)
}

// MarkUsed makes HadRecords true of a state folder.
func MarkUsed(dir string) error {
	path := filepath.Join(dir, usedFile)
	if exists(path) {
		return nil
	}
	return keyfile.Create(path, []byte("While this file is here, warmpool does not start without its "+RecordsFile+".\n"))
}

func recordsLost(cause error, dir string) error {
	return fmt.Errorf("%w, though this state folder has been used: no lease was ended. Put the file back, or run `warmpool restore BACKUP`. "+
		"To start afresh, with no tenant, lease or receipt, run `warmpool sweep` and move %s away", cause, dir)
}

// explainStart names damage inside the records, which shows only when the start reads that part.
func (n *Node) explainStart(ctx context.Context, failure error) error {
	dir := n.config.StateDir
	if _, explained := errors.AsType[*store.DamageError](failure); explained || errors.Is(failure, ErrLocked) || n.config.Cluster.Store != "" || !HadRecords(dir) {
		return failure
	}
	if damage, ok := errors.AsType[*store.DamageError](store.VerifySQLite(ctx, n.path(RecordsFile))); ok {
		return recordsLost(damage, dir)
	}
	return failure
}

// openRecordsFile refuses records that were lost, since starting with none would end every lease and forget every tenant.
func openRecordsFile(ctx context.Context, dir string) (*store.SQLite, error) {
	path := filepath.Join(dir, RecordsFile)
	if HadRecords(dir) {
		err := store.CheckSQLite(ctx, path)
		if _, damaged := errors.AsType[*store.DamageError](err); damaged {
			err = recordsLost(err, dir)
		}
		if err != nil {
			return nil, err
		}
	}
	records, err := store.OpenSQLite(ctx, path)
	if err != nil {
		return nil, err
	}
	if err := MarkUsed(dir); err != nil {
		return nil, errors.Join(err, records.Close())
	}
	return records, nil
}

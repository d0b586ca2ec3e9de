package store

import (
	"context"
	"database/sql"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// syncEvery bounds what a power cut can lose.
	syncEvery = time.Second
	// foldAfter is the number of changes, some 16 MiB of log, after which the log is folded into the file.
	foldAfter = 600

	begin, commit, rollback = "BEGIN IMMEDIATE", "COMMIT", "ROLLBACK"
)

// writer commits changes, in batches.
type writer struct {
	// Its turn is held to use conn and statements.
	batcher[*change]
	conn       *sql.Conn
	statements map[string]*sql.Stmt
	db         *sql.DB
	log        *os.File
	// syncs share one wait for the disk, and hold up no commit.
	syncs batcher[*error]
	// scanning is held, for reading, by each long read. The log can start again only between them.
	scanning sync.RWMutex

	unsynced atomic.Bool
	unfolded atomic.Int64
	// long tells keepFolded that the log is due to be folded.
	long    chan struct{}
	stop    context.CancelFunc
	tending sync.WaitGroup
}

// change is one atomic write. apply may be run twice, and returns ErrDuplicate or ErrEnded only if it has changed nothing.
type change struct {
	apply func() error
	err   error
}

func newWriter() *writer {
	w := &writer{statements: map[string]*sql.Stmt{}, long: make(chan struct{}, 1), stop: func() {}}
	w.run = w.commitEach
	w.syncs.run = func(outcomes []*error) {
		err := w.log.Sync()
		for _, outcome := range outcomes {
			*outcome = err
		}
	}
	return w
}

func (w *writer) start(ctx context.Context, path string) (err error) {
	// SQLite's own checkpoint, in a caller's commit, is for when fold falls behind.
	if w.db, err = connect(path, readWrite, "journal_mode(WAL)", "synchronous(NORMAL)", "wal_autocheckpoint(12000)"); err != nil {
		return err
	}
	if w.conn, err = w.db.Conn(ctx); err != nil {
		return err
	}
	if err := prepareSchema(ctx, w.conn); err != nil {
		return err
	}
	if w.log, err = os.OpenFile(path+"-wal", os.O_WRONLY, 0); err != nil {
		return err
	}
	reserve(w.log)
	// From here on a power cut leaves the tables, so the node may take their absence for damage.
	if err := errors.Join(w.log.Sync(), syncFile(filepath.Dir(path))); err != nil {
		return err
	}
	ctx, w.stop = context.WithCancel(context.WithoutCancel(ctx))
	w.tending.Go(func() { w.keepSynced(ctx) })
	w.tending.Go(func() { w.keepFolded(ctx) })
	return nil
}

// exec is for a change's apply, and returns how many rows it changed. It has
// no context, so that whoever asks for a write always knows whether it took place.
func (w *writer) exec(query string, args ...any) (_ int64, err error) {
	statement := w.statements[query]
	if statement == nil {
		if statement, err = w.conn.PrepareContext(context.Background(), query); err != nil {
			return 0, err
		}
		w.statements[query] = statement
	}
	result, err := statement.ExecContext(context.Background(), args...)
	if err != nil {
		return 0, err
	}
	return result.RowsAffected()
}

// write returns once the change is committed, or has failed.
func (w *writer) write(apply func() error) error {
	c := &change{apply: apply}
	w.do(c)
	return c.err
}

// sync returns once all that was committed before it is on the disk.
func (w *writer) sync() (err error) {
	w.syncs.do(&err)
	return err
}

func (w *writer) commitEach(batch []*change) {
	if w.commit(batch) != nil && len(batch) > 1 {
		// One that fails must not take the others with it.
		for i := range batch {
			_ = w.commit(batch[i : i+1])
		}
	}
	w.unsynced.Store(true)
	if w.unfolded.Add(int64(len(batch))) >= foldAfter {
		select {
		case w.long <- struct{}{}:
		default:
		}
	}
}

// commit gives each change its outcome. After an error none has taken place.
func (w *writer) commit(batch []*change) error {
	_, err := w.exec(begin)
	for i := 0; err == nil && i < len(batch); i++ {
		c := batch[i]
		if c.err = c.apply(); !errors.Is(c.err, ErrDuplicate) && !errors.Is(c.err, ErrEnded) {
			err = c.err
		}
	}
	if err == nil {
		_, err = w.exec(commit)
	}
	if err != nil {
		_, _ = w.exec(rollback) // Some errors have rolled back already.
		for _, c := range batch {
			c.err = err
		}
	}
	return err
}

// keepSynced bounds what a power cut loses of the writes that do not wait for the disk.
func (w *writer) keepSynced(ctx context.Context) {
	ticker := time.NewTicker(syncEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			if w.unsynced.Swap(false) && w.sync() != nil {
				w.unsynced.Store(true)
			}
		}
	}
}

func (w *writer) keepFolded(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-w.long:
			if w.unfolded.Load() >= foldAfter {
				w.fold(ctx)
			}
		}
	}
}

// fold copies the log into the file, so that the log can start again. Writes
// wait only while it copies what they added meanwhile. If it fails the log grows until the next.
func (w *writer) fold(ctx context.Context) {
	const checkpoint = "PRAGMA wal_checkpoint(PASSIVE)"
	w.scanning.Lock()
	defer w.scanning.Unlock()
	for range 2 {
		_, _ = w.db.ExecContext(ctx, checkpoint)
	}
	w.turn.Lock()
	defer w.turn.Unlock()
	_, _ = w.conn.ExecContext(ctx, checkpoint)
	w.unfolded.Store(0)
}

func (w *writer) close() error {
	w.stop()
	w.tending.Wait()
	w.turn.Lock()
	defer w.turn.Unlock()
	var errs []error
	for _, statement := range w.statements {
		errs = append(errs, statement.Close())
	}
	if w.log != nil {
		errs = append(errs, w.log.Close())
	}
	if w.conn != nil {
		_ = w.conn.Close() // It only goes back to db.
	}
	if w.db != nil {
		errs = append(errs, w.db.Close())
	}
	return errors.Join(errs...)
}

package pool

import (
	"encoding/binary"
	"fmt"
	"iter"
	"slices"
	"time"

	"github.com/hashicorp/go-memdb"
)

// State is where an instance is in its life.
type State string

// The states. A destroyed instance stays listed until its process is gone.
const (
	Starting  State = "starting"
	Proving   State = "proving"
	Ready     State = "ready"
	Leased    State = "leased"
	Resetting State = "resetting"
	Destroyed State = "destroyed"
)

// transitions lists where each state may lead. A reset that escalates goes back to Resetting.
// Only Claim.Return leads from Leased to Ready.
var transitions = map[State][]State{
	"":        {Starting, Leased},
	Starting:  {Proving, Destroyed},
	Proving:   {Ready, Resetting, Destroyed},
	Ready:     {Leased, Resetting, Destroyed},
	Leased:    {Resetting, Ready, Destroyed},
	Resetting: {Resetting, Proving, Destroyed},
}

// binding is who an instance may be reused by. The zero value is anyone.
type binding struct{ tenant, subject string }

// slot is an instance, from the decision to start it until its process is gone.
type slot[I Instance] struct {
	// row is replaced by move, never changed.
	*row[I]
	instance    I
	incarnation Incarnation
	// leases and firstLease are of this incarnation.
	leases     int
	firstLease time.Time
	// adopted is set until the release of the lease that it came with.
	adopted bool
	// unwatch ends the watcher of a ready instance.
	unwatch func()
}

// row is a slot as it was after one transition. Rows are read without the lock.
type row[I Instance] struct {
	id      string
	slot    *slot[I]
	version *version[I]
	state   State
	holder  binding
	since   time.Time
	// order sorts rows by when they were written.
	order       uint64
	incarnation string
	pid         int
}

// tally counts a version's instances.
type tally struct {
	// free and bound are ready: for anyone, and for one subject.
	free, bound int
	// coming will be free once started or reset; mending will be bound.
	coming, mending int
	leased, dying   int
}

func (t *tally) of(state State, holder binding) *int {
	anyone := holder == binding{}
	switch {
	case state == Leased:
		return &t.leased
	case state == Destroyed:
		return &t.dying
	case state == Ready && anyone:
		return &t.free
	case state == Ready:
		return &t.bound
	case anyone:
		return &t.coming
	default:
		return &t.mending
	}
}

func (t *tally) total() int { return t.free + t.bound + t.coming + t.mending + t.leased + t.dying }

// move is the one place where an instance changes state. A transition that the
// life cycle does not have is a bug in this package, and panics.
func (p *Pool[I]) move(s *slot[I], to State, holder binding) {
	from := s.row
	if !slices.Contains(transitions[from.state], to) {
		panic(fmt.Sprintf("pool: instance %s cannot go from %q to %q", s.id, from.state, to))
	}
	if to == Leased && from.holder != (binding{}) && from.holder != holder {
		panic(fmt.Sprintf("pool: instance %s cannot change hands without the snapshot rung", s.id))
	}
	next := *from
	next.state, next.holder, next.since = to, holder, p.clock.Now()
	next.incarnation, next.pid = s.incarnation.ID, s.incarnation.PID
	s.version.group.countIdle(next.since)
	if from.state != "" {
		p.count(from, -1)
	}
	p.count(&next, +1)
	s.row = &next
	p.table.put(&next)
	if from.state == Ready {
		s.unwatch()
	}
	if to == Ready {
		p.watch(s)
	}
}

// forget drops a destroyed instance whose process is gone.
func (p *Pool[I]) forget(s *slot[I]) {
	p.count(s.row, -1)
	p.table.remove(s.row)
}

func (p *Pool[I]) count(r *row[I], n int) {
	v := r.version
	*v.of(r.state, r.holder) += n
	*v.group.all.of(r.state, r.holder) += n
	p.memory += int64(n) * v.info.Memory
	if r.state == Leased {
		p.busyCPUs += n * v.info.CPUs
	}
}

// The indexes. Those of ready instances are sorted by version, key and order.
const (
	instances = "instances"
	byID      = "id"
	byShelf   = "shelf"
	byHolder  = "holder"
)

// The keys of byShelf.
const (
	shelfFree  = "free"
	shelfBound = "bound"
)

// table is the live table. It has one writer at a time.
type table[I Instance] struct {
	db     *memdb.MemDB
	writes uint64
}

// index gives a row's key, or nil to leave the row out. A query's one argument is a prefix of keys.
type index[I Instance] func(*row[I]) []byte

func (x index[I]) FromObject(object any) (bool, []byte, error) {
	key := x(object.(*row[I]))
	return key != nil, key, nil
}

func (index[I]) FromArgs(args ...any) ([]byte, error) { return args[0].([]byte), nil }

// prefix spells out lengths, so that no tenant and subject read as another pair.
func prefix(version uint64, parts ...string) []byte {
	key := binary.BigEndian.AppendUint64(make([]byte, 0, 64), version)
	for _, part := range parts {
		key = append(binary.AppendUvarint(key, uint64(len(part))), part...)
	}
	return key
}

func (r *row[I]) key(parts ...string) []byte {
	return binary.BigEndian.AppendUint64(prefix(r.version.id, parts...), r.order)
}

func (r *row[I]) idKey() []byte { return []byte(r.id) }

func (r *row[I]) shelfKey() []byte {
	switch {
	case r.state != Ready:
		return nil
	case r.holder == binding{}:
		return r.key(shelfFree)
	default:
		return r.key(shelfBound)
	}
}

func (r *row[I]) holderKey() []byte {
	if r.state != Ready || r.holder == (binding{}) {
		return nil
	}
	return r.key(r.holder.tenant, r.holder.subject)
}

func newTable[I Instance]() *table[I] {
	schema := &memdb.TableSchema{Name: instances, Indexes: map[string]*memdb.IndexSchema{
		byID:     {Name: byID, Unique: true, Indexer: index[I]((*row[I]).idKey)},
		byShelf:  {Name: byShelf, AllowMissing: true, Indexer: index[I]((*row[I]).shelfKey)},
		byHolder: {Name: byHolder, AllowMissing: true, Indexer: index[I]((*row[I]).holderKey)},
	}}
	db, err := memdb.NewMemDB(&memdb.DBSchema{Tables: map[string]*memdb.TableSchema{instances: schema}})
	must(err)
	return &table[I]{db: db}
}

// must is for memdb's errors, which only a wrong schema or query can cause.
func must(err error) {
	if err != nil {
		panic("pool: " + err.Error())
	}
}

func (t *table[I]) put(r *row[I]) {
	t.writes++
	r.order = t.writes
	txn := t.db.Txn(true)
	must(txn.Insert(instances, r))
	txn.Commit()
}

func (t *table[I]) remove(r *row[I]) {
	txn := t.db.Txn(true)
	must(txn.Delete(instances, r))
	txn.Commit()
}

// all yields the rows as they are now, whatever is written meanwhile.
func (t *table[I]) all() iter.Seq[*row[I]] {
	rows, err := t.db.Txn(false).Get(instances, byID)
	must(err)
	return func(yield func(*row[I]) bool) {
		for r := rows.Next(); r != nil && yield(r.(*row[I])); {
			r = rows.Next()
		}
	}
}

// oldest is the ready instance on a shelf that has been idle longest, or nil.
func (t *table[I]) oldest(v *version[I], shelf string) *slot[I] {
	return slotOf[I](t.db.Txn(false).First(instances, byShelf, prefix(v.id, shelf)))
}

// newest is the instance last made ready for exactly this holder, or nil.
// Handing that one out leaves the surplus to grow old, and be destroyed.
func (t *table[I]) newest(v *version[I], holder binding) *slot[I] {
	if holder == (binding{}) {
		return slotOf[I](t.db.Txn(false).Last(instances, byShelf, prefix(v.id, shelfFree)))
	}
	return slotOf[I](t.db.Txn(false).Last(instances, byHolder, prefix(v.id, holder.tenant, holder.subject)))
}

func slotOf[I Instance](object any, err error) *slot[I] {
	must(err)
	if object == nil {
		return nil
	}
	return object.(*row[I]).slot
}

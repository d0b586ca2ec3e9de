package wire

import "time"

// ChangeKind is what happened to a file.
type ChangeKind uint8

// The kinds.
const (
	// Watching comes first, once no change can be missed.
	Watching ChangeKind = iota
	// Created is also the new name of a file that was renamed.
	Created
	// Written is also a file that an upload replaced.
	Written
	Removed
	// Renamed has the old name.
	Renamed
	// Relabelled is a change of mode, owner, time or attribute.
	Relabelled
)

// Change is an event of a Watch. Name is relative to the folder, which is ".".
type Change struct {
	Kind ChangeKind
	Name string
}

func (*Change) Tag() Tag { return TagChange }
func (m *Change) fields(c *codec) {
	number(c, &m.Kind)
	text(c, &m.Name)
	if m.Kind > Relabelled {
		c.bad = true
	}
}

// Measure asks for a Usage.
type Measure struct{}

func (*Measure) Tag() Tag      { return TagMeasure }
func (*Measure) fields(*codec) {}

// Usage is what the cell uses.
type Usage struct {
	// CPU counts from no particular moment: only a difference means anything.
	CPU time.Duration
	// Memory is its processes' own resident bytes, without files and shared memory. Disk is the scratch disk's.
	Memory, Disk int64
}

func (*Usage) Tag() Tag { return TagUsage }
func (m *Usage) fields(c *codec) {
	number(c, &m.CPU)
	number(c, &m.Memory)
	number(c, &m.Disk)
}

package driver

import (
	"slices"
	"strings"
)

// Level is a rung of the reset ladder, and the reset that climbs up to it.
// The zero value is the safest one.
type Level string

// The rungs. Levels are cumulative, except that LevelSnapshot replaces the rest.
const (
	LevelFilesystem Level = "filesystem"
	LevelSockets    Level = "sockets"
	LevelEnv        Level = "env"
	LevelPageCache  Level = "page-cache"
	LevelSnapshot   Level = "snapshot"
)

// Levels lists the ladder from its lowest rung to its highest.
func Levels() []Level {
	return []Level{LevelFilesystem, LevelSockets, LevelEnv, LevelPageCache, LevelSnapshot}
}

// JoinLevels spells a list of levels for a message.
func JoinLevels(levels []Level) string {
	names := make([]string, len(levels))
	for i, level := range levels {
		names[i] = string(level)
	}
	return strings.Join(names, ", ")
}

// InPlace reports whether the level keeps the running machine.
func (l Level) InPlace() bool { return l != LevelSnapshot && l != "" }

// Covers reports whether a reset at this level discards what rung discards.
func (l Level) Covers(rung Level) bool {
	return !l.InPlace() || rung.InPlace() && slices.Index(Levels(), rung) <= slices.Index(Levels(), l)
}
